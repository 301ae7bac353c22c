"""The content blocks of a report, independent of their rendering. Any string in a block may be user input."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from zoogate.arrays import Columns, Pixels

MAX_MODEL_COLUMNS = 6  # A wider table would make a browser shrink every printed page.


class ParagraphStyle(StrEnum):
    """The values are CSS classes of style.css."""

    NORMAL = "normal"
    HEADING = "heading"
    HEADLINE = "headline"
    NOTE = "note"
    WARNING = "warning"


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: ParagraphStyle = ParagraphStyle.NORMAL
    label: str = ""  # In bold, before the text.
    hint: str = ""  # After the text. Backticks enclose code, so it must have no name that a user chose.


@dataclass(frozen=True)
class BulletList:
    items: Sequence[tuple[str, str]]  # Each item's label, which is in bold, and its text.


@dataclass(frozen=True)
class MetricList:
    title: str
    subtitle: str
    metrics: dict[str, str]


@dataclass(frozen=True)
class Quantity:
    """A table cell that holds a number. A CSV file has `value` and `interval`, and other formats have the text."""

    text: str
    value: float  # NaN if there is none, and `text` may then say why.
    interval: tuple[float, float] | None = None  # At 95% confidence.
    detail: str = ""  # In parentheses after the text; usually the interval.
    is_emphasized: bool = False

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


type Cell = str | Quantity


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    is_figure_data: bool = False  # It holds the values of the preceding figure, and is exported but not rendered.

    @cached_property
    def numeric_flags(self) -> list[bool]:
        """For each column, whether it has a Quantity."""
        return [any(isinstance(row[index], Quantity) for row in self.rows) for index in range(len(self.columns))]

    def format_rows(self) -> list[list[str]]:
        """Return the rows with each cell as its text."""
        return [[str(cell) for cell in row] for row in self.rows]


class SeriesStyle(StrEnum):
    STEPS = "steps"
    LINE = "line"
    POINTS = "points"
    REFERENCE = "reference"  # A gray line, such as a fit.


@dataclass(frozen=True)
class Series:
    name: str
    x: Columns | Sequence[float]
    y: Columns | Sequence[float]
    style: SeriesStyle = SeriesStyle.STEPS
    is_dashed: bool = False  # For a reference line. Any other series gets a line style with its color.
    intervals: Sequence[tuple[float, float]] = ()  # For points, the error bar of each y.


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    series: Sequence[Series]
    is_y_fraction: bool = True  # The y axis runs from 0 to 100%.
    is_x_logarithmic: bool = False
    x_max: float | None = None
    vertical_lines: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    caption: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class HeatMap:
    caption: str
    rows: Sequence[str]
    columns: Sequence[str]
    panels: dict[str, Columns]  # A matrix of fractions for each panel title.


@dataclass(frozen=True)
class Example:
    caption: str
    images: Sequence[tuple[Pixels, str]]  # Each with its label.


@dataclass(frozen=True)
class ExampleGrid:
    examples: Sequence[Example]


@dataclass(frozen=True)
class SideBySide:
    left: Sequence[Block]
    right: Sequence[Block]


Block = Paragraph | BulletList | MetricList | Table | Chart | HeatMap | ExampleGrid | SideBySide
