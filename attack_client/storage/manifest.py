"""The typed model of run.json, and the hashes that are derived from a run's identity.

An alias is a stored key. Stored keys, and the key order of an identity, must not change: cell hashes depend on them.
"""

from enum import StrEnum
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_serializer,
    model_validator,
)

from attack_client.data.dataset import SampleOrder
from zoogate.access import Access
from zoogate.receipts import encode_canonical_json


class JobKind(StrEnum):
    ATTACK = "attack"
    CLEAN = "clean"
    CLEVER = "clever"
    CERTIFY = "certify"


def declare_stored_field(key: str, **options: Any) -> Any:
    """Return a pydantic `Field(**options)` that is read and written under `key`, in place of its Python name."""
    return Field(validation_alias=key, serialization_alias=key, **options)


class StoredModel(BaseModel):
    """An immutable record that is constructed with Python names and serialized with stored keys."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, defer_build=True)


class GatewayReference(StoredModel):
    """A server that has a ledger, and the environment variable that holds its token."""

    endpoint: str
    token_variable: str = declare_stored_field("key")


class Surrogate(NamedTuple):
    name: str
    fingerprint: str


_THREAT_KEYS = ("norm", "eps", "normalised", "target", "kappa", "pixels")
_MODEL_KEYS = ("model", "fingerprint", "surrogates")
_ATTACK_OPTION_KEYS = ("check_rounding", "settings", "draws", "queries", "queries_per_try", "fast", "seed")
_IDENTITY_KEYS = {
    JobKind.ATTACK: (*_MODEL_KEYS, "attack", *_THREAT_KEYS, *_ATTACK_OPTION_KEYS),
    JobKind.CLEAN: (*_MODEL_KEYS, *_THREAT_KEYS, "attack", "scores"),
    JobKind.CLEVER: (*_MODEL_KEYS, *_THREAT_KEYS, "attack", "settings", "seed"),
    JobKind.CERTIFY: (*_MODEL_KEYS, *_THREAT_KEYS, "attack", "settings"),
}
_VICTIM_KEYS = ("model", "fingerprint", "queries", "check_rounding")


class RunIdentity(StoredModel):
    """Everything that determines a row, apart from its image. A field that a job does not use has its default."""

    model: str
    fingerprint: str
    surrogates: tuple[Surrogate, ...] = ()
    attack: str  # For a measurement, the value of its JobKind.
    norm: str | None = None  # None for a clean pass.
    eps: float | None = None  # Never normalised. None in a minimum-norm run.
    normalised: bool = False
    target: str | None = None
    kappa: int | float = 0  # 0 and 0.0 hash differently, so the type is preserved.
    pixels: str = "float"
    mask: str = ""  # The label of the region that may change. It is stored only if it is set.
    check_rounding: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)
    draws: int = 1
    max_queries: int = declare_stored_field("queries", default=0)
    max_queries_per_radius: int | None = declare_stored_field(
        "queries_per_try", default=None
    )  # None unless the user set it.
    fast: bool = False
    seed: int = 0
    has_scores: bool = declare_stored_field("scores", default=False)  # Whether a clean pass caches logits or labels.
    # None stands for revision 1, whose hashes predate this field. Read `RunDirectory.read_revision()` instead.
    revision: int | None = None
    variant: str = ""  # The part of the threat model that no other field states. It is stored only if it is set.

    @property
    def surrogate_names(self) -> list[str]:
        return [surrogate.name for surrogate in self.surrogates]

    @property
    def steps(self) -> int | None:
        """The `steps` setting, or None if the attack has none."""
        return self.settings.get("steps")

    @property
    def effort(self) -> str | None:
        """The `effort` setting, or None if the attack has none."""
        return self.settings.get("effort")

    @property
    def certification_alpha(self) -> float:
        """The maximum probability that a certificate is wrong. Only a certification has this setting."""
        return float(self.settings["alpha"])

    @property
    def corruption_source(self) -> str:
        """The layout of the files that `corruptions` read, or "generated". It raises KeyError for other attacks."""
        return str(self.settings["source"])

    @property
    def corruption_digest(self) -> str | None:
        """A hash of the files that `corruptions` read. None for generated corruptions and for other attacks."""
        return self.settings.get("files")

    @property
    def corruption_kinds(self) -> list[str]:
        """The kinds of corruption that the run evaluates. Only `corruptions` has this setting."""
        return str(self.settings["kinds"]).split(",")

    def to_stored_values(self, kind: JobKind) -> dict[str, Any]:
        """Return the fields that a job of `kind` uses, by stored key, in the order in which they are hashed."""
        values = self.model_dump()
        values["surrogates"] = [list(surrogate) for surrogate in self.surrogates]
        keys = _IDENTITY_KEYS[kind] if self.revision is None else (*_IDENTITY_KEYS[kind], "revision")
        return {key: values[key] for key in keys} | {key: values[key] for key in ("variant", "mask") if values[key]}


def compute_cell_hash(kind: JobKind, identity: RunIdentity) -> str:
    """Return the 16 hexadecimal digits that identify a job's results, and name its directory in a study."""
    return _compute_short_hash([kind, identity.to_stored_values(kind)])


def compute_transfer_hash(identity: RunIdentity) -> str:
    """Return the hash of `identity` without the victim, its query cap and `check_rounding`.

    It is equal for all victims of one transfer attack, which therefore share its examples.
    """
    values = identity.to_stored_values(JobKind.ATTACK)
    return _compute_short_hash({key: value for key, value in values.items() if key not in _VICTIM_KEYS})


def _compute_short_hash(value: object) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `value` as canonical JSON."""
    return sha256(encode_canonical_json(value)).hexdigest()[:16]


class AttackTraits(StoredModel):
    """What the analysis needs to know about an attack, without loading it. A measurement has the defaults."""

    access: Access | None = None  # What the attack sees of the victim.
    is_transfer: bool = declare_stored_field("transfers", default=False)
    finds_smallest: bool = False
    default_max_queries: int = declare_stored_field("full_cap", default=0)
    weakened_settings: tuple[str, ...] | None = None  # None in manifests of version 0.1.0.
    revision: int | None = None  # None in manifests of version 0.1.0; see `RunDirectory.read_revision()`.
    is_external: bool = declare_stored_field("made_elsewhere", default=False)  # Another tool made the examples.


def is_radius_search(identity: RunIdentity, traits: AttackTraits) -> bool:
    """Return whether a fixed-epsilon attack is repeated at several radii to find the minimum norm."""
    return traits.access is not None and identity.eps is None and not traits.finds_smallest


class RunManifest(StoredModel):
    """The manifest of a run that has started."""

    tag: str  # Identifies the run's charges in the ledger.
    kind: JobKind
    cell: str
    identity: RunIdentity
    in_progress: bool = declare_stored_field("at_work")
    attempt_count: int = declare_stored_field("attempts", default=0)
    started: str
    version: str
    gateways: tuple[GatewayReference, ...] = ()
    public_key: str = ""  # Of the victim's gateway. Empty if the victim has no ledger.
    source: str = ""  # What the victim was loaded from. Empty if its gateway does not tell this key.
    unaudited_surrogates: tuple[int, ...] = ()  # The surrogates without a ledger, numbered from 1.
    shape: tuple[int, int, int]
    class_count: int = declare_stored_field("classes")
    class_names: dict[int, str] = Field(default_factory=dict, repr=False)  # Of the labels and the target, if known.
    is_stochastic: bool = declare_stored_field("random")
    defenses: tuple[str, ...]
    stand_ins: tuple[str, ...]  # The defenses' BPDA approximations.
    masking_operators: tuple[str, ...] = ()
    output_policy: str = ""  # Such as "top-5, 2 decimals". Empty if the scores are complete and exact.
    parameter_count: int = declare_stored_field("parameters")
    training: str
    data_name: str = declare_stored_field("data")
    order: SampleOrder = SampleOrder.STORED  # Version 0.1.0 has no such key.
    image_count: int = declare_stored_field("images")
    notes: tuple[str, ...]
    traits: AttackTraits  # Its keys are stored at the top level.
    labels: tuple[int, ...] | None = Field(repr=False)

    def list_identity_options(self) -> dict[str, Any]:
        """Return the identity as a flat dict, to tell the user how two runs differ.

        Its keys are "command" for the kind, the identity's stored keys, and "the setting NAME" for each setting.
        """
        options = {"command": self.kind} | self.identity.to_stored_values(self.kind)
        options.pop("settings", None)
        return options | {f"the setting {name}": value for name, value in self.identity.settings.items()}

    @property
    def is_labelled(self) -> bool:
        """Whether the data had labels. If not, each row's label is the model's own clean prediction."""
        return self.labels is not None

    @property
    def searches_radius(self) -> bool:
        """Whether a fixed-eps attack is repeated at several radii. False for one that minimizes the norm itself."""
        return is_radius_search(self.identity, self.traits)

    @model_validator(mode="before")
    @classmethod
    def _nest_traits(cls, values: Any) -> Any:
        """Return a stored manifest's `values` with a `traits` entry, whose keys the file has at its top level."""
        if isinstance(values, dict) and "traits" not in values:
            return values | {"traits": values}
        return values

    @field_serializer("identity")
    def _serialize_identity(self, identity: RunIdentity) -> dict[str, Any]:
        """Store only the keys of `identity` that this kind of job uses."""
        return identity.to_stored_values(self.kind)

    @model_serializer(mode="wrap")
    def _flatten_traits(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Store the keys of `traits` at the top level, and the long list `labels` last."""
        values: dict[str, Any] = serialize(self)
        traits, labels = values.pop("traits"), values.pop("labels")
        return {**values, **traits, "labels": labels}
