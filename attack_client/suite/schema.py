"""The schema of a suite file. docs/suites.md documents each key."""

from itertools import cycle
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from attack_client.jobs.thresholds import create_eps_required_error, parse_accuracy
from zoogate.endpoints import DEFAULT_KEY_VARIABLE
from zoogate.errors import InvalidInput
from zoogate.output_policy import MAX_DECIMALS, MAX_TOP_K, OutputPolicy
from zoogate.settings import SettingValue

UNTARGETED_VALUES = ("none", "untargeted")


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _normalize_keyword(value: object) -> object:
    """Return a string stripped and in lower case, and any other `value` unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


def _convert_bool_to_string(value: object) -> object:
    """Return a boolean as text, so that it is not validated as 0 or 1. Return any other `value` unchanged."""
    return str(value) if isinstance(value, bool) else value


type OneOrMore[Item] = Annotated[list[Item], BeforeValidator(_wrap_in_list)]
Keyword = Annotated[str, BeforeValidator(_normalize_keyword)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Integer = Annotated[int, BeforeValidator(_convert_bool_to_string)]
PositiveInteger = Annotated[Integer, Field(ge=1)]


class SuiteTable(BaseModel):
    """A TOML table whose keys are case-insensitive, and may have hyphens in place of underscores."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_table(cls, value: Any) -> Any:
        """Normalize the keys. A string is shorthand for a table with only the first field.

        Raise ValueError if two keys normalize to the same one.
        """
        if isinstance(value, str) and cls is not Suite:
            return {next(iter(cls.model_fields)): value}
        if not isinstance(value, dict):
            return value
        table = {key.strip().lower().replace("-", "_"): item for key, item in value.items()}
        if len(table) < len(value):
            raise ValueError("a key is set twice, with different spellings")
        return table


class ModelEntry(SuiteTable):
    """One `[[models]]` table."""

    name: Name
    served_as: Name | None = None
    endpoint: Name | None = None
    key: Annotated[str, Field(pattern=f"^{DEFAULT_KEY_VARIABLE}[A-Z0-9_]*$")] = DEFAULT_KEY_VARIABLE
    source: Annotated[str, Field(min_length=1)] | None = None
    defenses: OneOrMore[str] = []
    expose: Annotated[Literal["label", "scores", "gradient"], BeforeValidator(_normalize_keyword)] = "gradient"
    top_k: Annotated[Integer, Field(ge=1, le=MAX_TOP_K)] | None = None
    decimals: Annotated[Integer, Field(ge=0, le=MAX_DECIMALS)] | None = None
    options: dict[str, bool | SettingValue | list[float]] = {}
    optional: bool = False
    attacked: bool = True
    family: Name | None = None

    @property
    def served_name(self) -> str:
        """The model's name on the gateway: `served_as` if it is set, and else `name`."""
        return self.served_as or self.name

    @property
    def output_policy(self) -> OutputPolicy:
        """The entry's `top_k` and `decimals`: set on a local server's model, and required of a served one."""
        return OutputPolicy(self.top_k, self.decimals)

    @property
    def base_names(self) -> list[str]:
        """The names of the suite's models in a source "zoo:A,B"; empty for any other source."""
        if not self.source or not self.source.startswith("zoo:"):
            return []
        return [name.strip() for name in self.source.removeprefix("zoo:").split(",")]


class ThreatEntry(SuiteTable):
    """One `[[threats]]` table. Each combination of its `eps`, `target` and `kappa` values is a threat model."""

    norm: Keyword
    name: Name | None = None
    eps: OneOrMore[float | str] = []
    search: bool = False
    normalised: bool = False
    target: OneOrMore[Keyword | int] = ["none"]
    kappa: OneOrMore[Annotated[float, Field(ge=0)]] = [0.0]
    pixels: Keyword = "float"
    mask: str | None = None  # An image file, relative to the suite.
    fail_under: OneOrMore[Annotated[float | str, BeforeValidator(_convert_bool_to_string)]] = []
    min_side: PositiveInteger = 1
    max_side: PositiveInteger | None = None

    def applies_to(self, shape: tuple[int, int, int]) -> bool:
        """Return whether the shorter side of the C×H×W input `shape` is from `min_side` to `max_side`, inclusive."""
        side = min(shape[1:])
        return self.min_side <= side <= (self.max_side or side)

    @property
    def reference_name(self) -> str:
        """The name by which an attack's `threats` selects this entry: `name` if it is set, and else `norm`."""
        return self.name or self.norm

    @property
    def target_modes(self) -> list[str | None]:
        """Each `target` value as text, or None if it is untargeted. Unlike in a manifest, a class name stays a name."""
        return [None if target in UNTARGETED_VALUES else str(target) for target in self.target]

    def list_min_accuracies(self) -> list[tuple[float | str, float]]:
        """Return each eps with its `fail_under` as a fraction. One value applies to every eps.

        Return an empty list without `fail_under`. Raise InvalidInput without `eps`, or if the counts differ.
        """
        accuracies = [parse_accuracy(value) for value in self.fail_under]
        if not accuracies:
            return []
        if not self.eps:
            raise create_eps_required_error("--fail-under", "Set `eps` on this threat.")
        if len(accuracies) not in (1, len(self.eps)):
            raise InvalidInput(
                f"--fail-under has {len(accuracies)} values, and --eps has {len(self.eps)}.",
                code="fail_under_count_mismatch",
                parameter="--fail-under",
                hint="Give one value for all, or one for each eps.",
            )
        return list(zip(self.eps, cycle(accuracies)))


class AttackEntry(SuiteTable):
    """One `[[attacks]]` table."""

    name: Keyword
    models: OneOrMore[Name] = []
    threats: OneOrMore[Name] = []
    surrogates: OneOrMore[OneOrMore[Name]] = []
    matrix: bool = False
    fallback: bool = False
    limit: PositiveInteger | None = None
    queries: PositiveInteger | None = None
    queries_per_try: PositiveInteger | None = None
    steps: OneOrMore[PositiveInteger] = []
    effort: OneOrMore[Keyword] = []
    settings: dict[str, OneOrMore[SettingValue]] = {}
    draws: PositiveInteger | None = None
    fast: bool | None = None


class Suite(SuiteTable):
    title: Annotated[str, Field(max_length=200)] = ""
    data: str | None = None
    limit: PositiveInteger | None = None
    seed: Annotated[Integer, Field(ge=0)] = 0
    effort: Keyword | None = None
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    keep_examples: bool = True
    models: OneOrMore[ModelEntry] = []
    threats: Annotated[OneOrMore[ThreatEntry], Field(min_length=1)]
    attacks: Annotated[OneOrMore[AttackEntry], Field(min_length=1)]
