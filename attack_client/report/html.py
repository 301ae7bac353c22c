"""Renders blocks with the HTML templates, which escape every string."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

from attack_client.report.blocks import Block
from zoogate.arrays import Pixels


class PageItem(NamedTuple):
    """A block, with what the templates need to show it."""

    block: Block
    name: str = ""  # Such as "Table 2".
    svg: bytes = b""  # Of a figure.
    columns: Sequence[Sequence[PageItem]] = ()  # Of a SideBySide.

    @property
    def kind(self) -> str:
        """The name of the block's class, such as "Table", by which the templates select its markup."""
        return type(self.block).__name__

    @property
    def image_url(self) -> str:
        """The figure's SVG as a data URL."""
        return _encode_data_url(self.svg, "image/svg+xml")


def load_template(name: str) -> Template:
    """Return the report's Jinja template `name`, with autoescaping on."""
    loader = PackageLoader("attack_client.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals["encode_png"] = _encode_png
    return environment.get_template(name)


def _encode_png(pixels: Pixels) -> str:
    """Return a uint8 C × H × W image as a PNG data URL. Unless it has 3 channels, only the first is shown."""
    array = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]
    buffer = BytesIO()
    Image.fromarray(array).save(buffer, "PNG", compress_level=3)
    return _encode_data_url(buffer.getvalue(), "image/png")


def _encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
