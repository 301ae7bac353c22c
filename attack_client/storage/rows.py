"""rows.jsonl: one line for each sample that an attempt finished. Field names are stored keys."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from attack_client.engine.result import SampleResult, is_final
from attack_client.storage.jsonl import create_corrupt_file_error, parse_line

_SAMPLE_PREFIX = re.compile(rb'\{"sample":(\d+),')


class CleverEstimate(NamedTuple):
    """An estimated lower bound on the adversarial distance, its Lipschitz constant, and the p-value of that fit."""

    clever: float
    lipschitz: float
    fit_quality: float


class Certificate(NamedTuple):
    """A certified L2 radius, or None for an abstention, from the top class's `votes` among `draws` noisy copies."""

    radius: float | None
    votes: int
    draws: int


type Measurement = CleverEstimate | Certificate


@dataclass(frozen=True)
class SampleRow(SampleResult):
    """A sample's result, with its provenance and any measurement. docs/results.md explains the fields."""

    attempt: int = 0  # 0 if no attempt reached the sample.
    file: str = ""
    digest: int = -1  # Of the clean image.
    unrounded_digest: int | None = None  # Of the data's image, if rounding to 8 bits changed it.
    source_index: int | None = None
    clever: float | None = None
    lipschitz: float | None = None
    fit_quality: float | None = None
    radius: float | None = None
    votes: int | None = None
    draws: int | None = None

    @property
    def is_final(self) -> bool:
        """Whether a resumed run skips this sample.

        An `unfinished` row is final too if the attack was inconclusive, or if a detector stopped it.
        """
        return is_final(self.status, self.stop)

    @property
    def total_queries(self) -> int:
        """The queries that the victim and the surrogates were charged together."""
        return self.queries + self.check_queries + self.surrogate_queries


_ROW_ADAPTER = TypeAdapter(SampleRow)


def parse_row(line: bytes) -> SampleRow:
    """Return the row in one `line` of rows.jsonl. Raise ValueError if it is not valid."""
    try:
        return _ROW_ADAPTER.validate_json(line)
    except ValidationError:  # pydantic's parser rejects the lone surrogates of a file name that is not UTF-8.
        return _ROW_ADAPTER.validate_python(json.loads(line))


def read_latest_rows(path: Path, sample_count: int) -> Iterator[SampleRow | None]:
    """Yield each sample's last row in sample order, or None if it has none. Only file offsets are kept in memory.

    An invalid line, or a sample out of range, raises the error for a corrupt file.
    """
    if not path.exists():
        yield from [None] * sample_count
        return
    offsets = np.full(sample_count, -1)
    with path.open("rb") as file:
        offset = 0
        for line in file:
            if line.endswith(b"\n"):
                sample = parse_line(line, path, _parse_sample_index)
                if not 0 <= sample < sample_count:
                    raise create_corrupt_file_error(path)
                offsets[sample] = offset
            offset += len(line)
        for offset in offsets:
            if offset < 0:
                yield None
            else:
                file.seek(offset)
                yield parse_line(file.readline(), path, parse_row)


def _parse_sample_index(line: bytes) -> int:
    """Return the sample index of a line of rows.jsonl, without parsing the whole row where possible."""
    match = _SAMPLE_PREFIX.match(line)
    return int(match[1]) if match else parse_row(line).sample
