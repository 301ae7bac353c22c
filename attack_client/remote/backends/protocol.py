"""What the client needs of a model: its metadata, and labels, scores or gradients for a batch of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from attack_client.remote.arrays import AnyArray
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.access import Access
from zoogate.arrays import Floats, Ints, Pixels
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss


class QuerySpec(NamedTuple):
    """What is computed for each image. Only queries with equal specs share a request."""

    access: Access
    loss: Loss | None = None  # None for gradients of cotangents.
    targeted: bool = False
    gradient_count: int = 1
    draws: int = 1
    fast: bool = False
    mode: GradientMode = GradientMode.DEFAULT

    @property
    def cost(self) -> int:
        """The queries charged for one image: `gradient_count` (its cotangents) times `draws` (random evaluations)."""
        return self.gradient_count * self.draws


LABELS, SCORES = QuerySpec(Access.LABEL), QuerySpec(Access.SCORES)


class RowInputs(NamedTuple):
    """The inputs other than images, each with one row per image."""

    labels: Ints | None = None
    targets: Ints | None = None
    cotangents: Floats | None = None  # N×gradient_count×classes.
    seeds: Pixels | None = None

    def select_rows(self, rows: Ints | slice) -> RowInputs:
        """Return these inputs for only those `rows`. A field that is None stays None."""
        return RowInputs._make(None if column is None else column[rows] for column in self)


NO_INPUTS = RowInputs()


@dataclass(slots=True)
class Batch:
    """The contents of one request."""

    spec: QuerySpec
    # Consecutive parts of the N×C×H×W images, float32 or uint8. A backend copies each to its destination once.
    image_parts: Sequence[AnyArray]
    sample_indices: Sequence[int]  # One per image, or none.
    inputs: RowInputs
    request_id: str
    run_tag: str = ""


class ModelOutput(NamedTuple):
    predictions: Pixels  # NumPy: labels for `Access.LABEL`, and otherwise logits.
    gradients: AnyArray = None  # N×gradient_count×C×H×W, in the library and on the device of the images.


class ModelBackend(Protocol):
    @property
    def metadata(self) -> ModelMetadata: ...

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Start computing `batch`, and return the function that waits for its output. Any thread may call.

        With `blocking`, the caller is about to wait, so the work may be left to that function.
        """


# Called with a request's id, its sample indices and the cost of one image, before the request is sent.
type Journal = Callable[[str, Sequence[int], int], None]


@dataclass(frozen=True)
class TaggedBackend:
    """Puts `run_tag` on each request of `backend`, and records the request in `journal`."""

    backend: ModelBackend
    run_tag: str
    journal: Journal | None

    @property
    def metadata(self) -> ModelMetadata:
        return self.backend.metadata

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Tag `batch` in place unless it has a tag, journal it, and start it on the wrapped backend."""
        batch.run_tag = batch.run_tag or self.run_tag  # Of nested tags, the outermost applies.
        if self.journal:
            self.journal(batch.request_id, batch.sample_indices, batch.spec.cost)
        return self.backend.start_batch(batch, blocking)
