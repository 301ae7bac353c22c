"""The description of a job, which every kind of job produces and `jobs.runner` executes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from attack_client.data import Dataset
from attack_client.remote.gateway import Gateway
from attack_client.remote.model import RemoteModel
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.storage.manifest import (
    AttackTraits,
    JobKind,
    RunIdentity,
    compute_cell_hash,
    compute_transfer_hash,
    is_radius_search,
)

if TYPE_CHECKING:
    from attack_client.jobs.recorder import Recorder


@dataclass(frozen=True)
class ModelHandle:
    """An open model, under the name that results give it."""

    name: str
    gateway: Gateway
    model: RemoteModel
    is_local: bool = False  # Its gateway is a child process of this command.
    source: str = ""  # What this command loaded it from, such as a file or "timm:NAME".

    @property
    def metadata(self) -> ModelMetadata:
        return self.model.description


@dataclass(frozen=True)
class Job:
    """Resumable work on one victim, with one row for each of the first `image_count` images of `data`."""

    kind: JobKind
    identity: RunIdentity
    models: Sequence[ModelHandle]  # The victim, then the surrogates.
    data: Dataset
    data_name: str
    image_count: int
    max_costs: Sequence[int]  # For each of `models`, the most queries that one image can cost.
    # Records a result for each of the given samples. It returns early only if the budget runs out.
    run_samples: Callable[[Sequence[int], Recorder], None]
    traits: AttackTraits = field(default_factory=AttackTraits)
    keeps_examples: bool = False  # Whether the run has an examples.npy.
    checks_chance: bool = False  # Whether the run stops if the model's clean accuracy is at chance level.

    @cached_property
    def cell(self) -> str:
        """The hash of everything that determines the job's results."""
        return compute_cell_hash(self.kind, self.identity)

    @cached_property
    def transfer_hash(self) -> str | None:
        """The name of the transfer cache that this job shares with other victims; None unless it is a transfer."""
        return compute_transfer_hash(self.identity) if self.traits.is_transfer else None

    @property
    def searches_radius(self) -> bool:
        """Whether a fixed-eps attack is repeated at several radii. False for one that minimizes the norm itself."""
        return is_radius_search(self.identity, self.traits)


def format_current_time() -> str:
    """Return the time in UTC as ISO 8601, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")
