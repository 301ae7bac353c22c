"""The typed model of study.json. An alias is a stored key, which must not change."""

from typing import Any, Self

from attack_client.data.dataset import SampleOrder
from attack_client.storage.manifest import (
    GatewayReference,
    JobKind,
    RunIdentity,
    StoredModel,
    Surrogate,
    compute_cell_hash,
    declare_stored_field,
)
from zoogate.access import Access


class StudyModel(StoredModel):
    """A model of the study. `data_hash` covers its preprocessed images and labels; a surrogate has none."""

    fingerprint: str
    access: Access
    family: str | None
    data_hash: str | None


class StudyEpsilon(StoredModel):
    """A perturbation budget that the suite names, at which the report ranks the models."""

    norm: str
    normalised: bool
    targeted: bool
    eps: float


class StudyCell(StoredModel):
    """An entry of the study's index. The full description is in cells/`cell`/run.json."""

    cell: str
    model: str
    attack: str
    norm: str | None
    eps: float | None
    target: str | None
    surrogates: tuple[Surrogate, ...]
    settings: dict[str, Any] | None  # None for a clean pass.
    seed: int | None  # None for a kind of job that has no seed.

    @classmethod
    def from_identity(cls, kind: JobKind, identity: RunIdentity) -> Self:
        """Return the index entry of a job, with its cell hash. A field that `kind` does not use is None."""
        values = identity.to_stored_values(kind) | {"cell": compute_cell_hash(kind, identity)}
        return cls.model_validate({name: values.get(name) for name in cls.model_fields})

    @property
    def is_clean(self) -> bool:
        """Whether the cell measures the clean accuracy, and runs no attack."""
        return self.attack == JobKind.CLEAN

    @property
    def model_names(self) -> list[str]:
        """The victim and the surrogates."""
        return [self.model, *(surrogate.name for surrogate in self.surrogates)]


class StudyManifest(StoredModel):
    """The manifest of a study that has started."""

    tag: str
    title: str
    started: str
    in_progress: bool = declare_stored_field("at_work")
    versions: dict[str, str]
    seed: int
    data_name: str = declare_stored_field("data")
    order: SampleOrder = SampleOrder.STORED  # Version 0.1.0 has no such key.
    models: dict[str, StudyModel]
    # The reason for each optional model that could not be loaded.
    unavailable_models: dict[str, str] = declare_stored_field("absent")
    # The reasons why some combinations of attack, threat model and model have no cell.
    skip_reasons: list[str] = declare_stored_field("passed_over")
    epsilons: list[StudyEpsilon] = declare_stored_field("budgets")
    gateways: list[GatewayReference]
    cells: list[StudyCell]
    suite_text: str = declare_stored_field("suite")
