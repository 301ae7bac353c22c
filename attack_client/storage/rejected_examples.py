"""rejected.jsonl: the examples of a run that a challenge has rejected. Field names are stored keys."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from attack_client.data.dataset import compute_image_digest
from attack_client.storage.jsonl import JsonLinesWriter, read_json_lines
from zoogate.arrays import Floats


@dataclass(frozen=True)
class _Rejection:
    public_key: str  # Of the gateway.
    key: str
    sample: int  # In the key's challenge.
    digest: int  # Of the example.


class RejectedExamples:
    """The examples that the gateway with `public_key` has rejected from the API key named `key`."""

    def __init__(self, path: Path, public_key: str, key: str) -> None:
        """Load the rejections from the file `path`, which need not exist."""
        self._path, self._public_key, self._key = path, public_key, key
        self._rejections = set(read_json_lines(path, TypeAdapter(_Rejection).validate_json))

    def has_example(self, sample: int, example: Floats) -> bool:
        """Return whether exactly this `example` was rejected for the challenge's image `sample`."""
        return self._create_rejection(sample, example) in self._rejections

    def add_example(self, sample: int, example: Floats) -> None:
        """Record in the file that `example` was rejected for the challenge's image `sample`."""
        rejection = self._create_rejection(sample, example)
        with closing(JsonLinesWriter(self._path)) as writer:
            writer.append_record(vars(rejection))
        self._rejections.add(rejection)

    def _create_rejection(self, sample: int, example: Floats) -> _Rejection:
        return _Rejection(self._public_key, self._key, sample, compute_image_digest(example))
