"""The settings of an attack or a defense, which are the keyword-only parameters of its function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from math import inf
from typing import Annotated, Any, get_args, get_origin

from zoogate.errors import InvalidInput, suggest_choices

SettingValue = int | float | str


@dataclass(frozen=True)
class Between:
    """Inclusive bounds for a setting: `quality: Annotated[int, Between(1, 100)] = 75`."""

    low: float
    high: float = inf

    def __str__(self) -> str:
        return f"at least {self.low:g}" if self.high == inf else f"from {self.low:g} to {self.high:g}"


Count = Annotated[int, Between(1)]


@dataclass(frozen=True)
class Setting:
    """One keyword-only parameter of an attack or a defense, with its default, its type and its bounds."""

    name: str
    default: SettingValue
    value_type: type
    bounds: Between | None

    @property
    def allowed_values(self) -> str:
        """The values that the setting accepts, as a phrase such as "an integer from 1 to 100"."""
        if issubclass(self.value_type, Enum):
            return f"one of {', '.join(member.value for member in self.value_type)}"
        type_name = {int: "an integer", float: "a number"}.get(self.value_type, "text")
        return f"{type_name} {self.bounds}" if self.bounds else type_name

    def parse_value(self, raw_value: SettingValue, owner: str) -> Any:
        """Return `raw_value` as `value_type`; a float may be written as a fraction such as 8/255.

        Raise InvalidInput, naming the attack or defense `owner`, if it is malformed or outside `bounds`.
        """
        if self.value_type is str and isinstance(raw_value, list | tuple | set):
            message = f"{owner}: {self.name} must be one string; got {raw_value!r}."
            hint = "If the setting takes several values, separate them with commas."
            raise InvalidInput(message, code="invalid_setting", parameter=self.name, value=raw_value, hint=hint)
        text = str(raw_value).strip()
        with suppress(ValueError):
            value = parse_number(text) if self.value_type is float else self.value_type(text)
            if self.bounds is None or self.bounds.low <= value <= self.bounds.high:
                return value
        message = f"{owner}: {self.name} must be {self.allowed_values}; got {raw_value!r}."
        raise InvalidInput(message, code="invalid_setting", parameter=self.name, value=raw_value)


def parse_number(text: str) -> float:
    """Parse a finite decimal, or a fraction such as 8/255. Raise ValueError for anything else."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(Fraction(float(numerator)) / Fraction(float(denominator) if slash else 1))
    except (ZeroDivisionError, OverflowError) as error:
        raise ValueError(text) from error


def parse_eps(raw_value: float | str, norm: str) -> float:
    """Return --eps, a decimal or a fraction such as 8/255, as a float.

    Raise InvalidInput unless it is above 0 and, if `norm` is "linf", at most 1.
    """

    def create_error(requirement: str, code: str, hint: str) -> InvalidInput:
        """Return the error "--eps must be `requirement`" for `raw_value`."""
        message = f"--eps must be {requirement}; got {raw_value}."
        return InvalidInput(message, code=code, parameter="--eps", value=raw_value, hint=hint)

    try:
        eps = parse_number(str(raw_value))
    except ValueError:
        raise create_error("a number", "eps_not_a_number", "Write a decimal, or a fraction such as 8/255.") from None
    if eps <= 0:
        raise create_error("above 0", "eps_out_of_range", "For the clean accuracy, use `attack-client accuracy`.")
    if norm == "linf" and eps > 1:
        hint = f"Pixels lie in [0,1]. Did you mean {eps:g}/255?"
        raise create_error("at most 1 for norm linf", "eps_out_of_range", hint)
    return eps


def get_declared_settings(function: Callable[..., object]) -> dict[str, Setting]:
    """Return a `Setting` for each keyword-only parameter. Without an annotation, the type is that of the default."""
    settings = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        value_type = parameter.annotation
        bounds = None
        if get_origin(value_type) is Annotated:
            value_type, *metadata = get_args(value_type)
            bounds = next((item for item in metadata if isinstance(item, Between)), None)
        elif value_type is parameter.empty:
            value_type = type(parameter.default)
        settings[name] = Setting(name, parameter.default, value_type, bounds)
    return settings


def resolve_settings(
    function: Callable[..., object], raw_values: Mapping[str, SettingValue], owner: str
) -> dict[str, Any]:
    """Return every setting of `function`: parsed from `raw_values` if it is there, and otherwise the default.

    Raise InvalidInput, naming `owner`, for an unknown name or an invalid value.
    """
    settings = get_declared_settings(function)
    values = {name: setting.default for name, setting in settings.items()}
    for name, raw_value in raw_values.items():
        if name not in settings:
            hint = suggest_choices(name, settings)
            raise InvalidInput(f"{owner} has no setting {name!r}.", code="unknown_setting", parameter=name, hint=hint)
        values[name] = settings[name].parse_value(raw_value, owner)
    return values


def parse_setting_pairs(pairs: Iterable[str], owner: str) -> dict[str, SettingValue]:
    """Return the unconverted VALUE of each NAME=VALUE string by NAME, in which hyphens become underscores.

    Raise InvalidInput, naming the attack or defense `owner`, for a missing "=" or a repeated name.
    """
    raw_values: dict[str, SettingValue] = {}
    for pair in pairs:
        name, separator, raw_value = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not separator or name in raw_values:
            message = f"{owner}: write each setting once, as NAME=VALUE; got {pair!r}."
            raise InvalidInput(message, code="invalid_setting_pair", parameter=name, value=pair)
        raw_values[name] = raw_value
    return raw_values


def format_setting_value(value: SettingValue) -> str:
    """Return `value` as text. A float is rounded to six significant digits."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_setting_pairs(values: Mapping[str, SettingValue]) -> str:
    """Return `values` as NAME=VALUE pairs separated by commas."""
    return ",".join(f"{name}={format_setting_value(value)}" for name, value in values.items())
