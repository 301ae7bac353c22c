"""journal.jsonl: a write-ahead log of a run's requests. Field names are stored keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from attack_client.storage.jsonl import read_json_lines


@dataclass(frozen=True)
class RequestEntry:
    """Written before the request is sent."""

    attempt: int
    id: str
    model: int  # 0 for the victim; the surrogates count from 1.
    samples: dict[int, int]  # The queries that each sample is charged.


@dataclass(frozen=True)
class CompletionEntry:
    """Marks that every request of `attempt` was answered or rejected, and is counted in a row."""

    attempt: int
    settled: Literal[True]


type JournalEntry = RequestEntry | CompletionEntry


def read_journal(path: Path) -> Iterator[JournalEntry]:
    """Yield the entries of the journal at `path`; none if it is missing. A corrupt line raises InvalidInput."""
    adapter: TypeAdapter[JournalEntry] = TypeAdapter(RequestEntry | CompletionEntry)
    return read_json_lines(path, adapter.validate_json)
