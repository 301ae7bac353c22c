"""Outputs that one run has queried, and that other runs of its study reuse."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from zoogate.arrays import Floats, Ints


class PredictionCache(Protocol):
    def get_predictions(self, sample: int, image: Floats) -> Ints | Floats | None:
        """Return the labels or logits of the clean check, one row per draw; None if `image` has none."""


class TransferExamples(NamedTuple):
    """The output of a transfer attack for one image at one radius."""

    examples: Floats  # One for each of its starts; none if the surrogate was not fooled.
    inconclusive_reason: str


class TransferCache(Protocol):
    """Implementations must be thread-safe."""

    def get_examples(self, key: str) -> TransferExamples | None:
        """Return the examples stored under `key`, which identifies an image, its criterion and a radius; or None."""

    def put_examples(self, examples: dict[str, TransferExamples]) -> None:
        """Store each of `examples` under its key."""


@dataclass(frozen=True)
class StudyCaches:
    predictions: PredictionCache | None = None
    transfer_examples: TransferCache | None = None
