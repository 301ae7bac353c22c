"""The options of a run, and all validation of them that needs no model."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple

from attack_client.attacks import ATTACKS
from attack_client.data import Dataset
from attack_client.data.masks import fit_mask, read_mask
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.environment import read_max_workers
from attack_client.engine.mask import Mask
from attack_client.engine.norms import NORMS, Norm, TransformNorm
from attack_client.engine.threat_model import ThreatModel
from zoogate.access import Access
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.limits import MAX_DRAWS
from zoogate.model_card import ModelCard
from zoogate.settings import (
    Between,
    Setting,
    SettingValue,
    get_declared_settings,
    resolve_settings,
)

MAX_SURROGATES = 16
_PIXEL_TYPES = ("float", "uint8")
_KAPPA_SETTING = Setting("kappa", 0.0, float, Between(0))
_SETTING_SHORTHANDS = ("steps", "kappa", "effort")
_INTEGER_MINIMUMS = {"limit": 1, "queries": 1, "queries_per_try": 1, "seed": 0, "draws": 1, "batch": 1}


class UnsupportedCombinationError(InvalidInput):
    """An attack, a threat model and models that are each valid cannot be combined. A suite skips such a cell."""


@dataclass(frozen=True)
class RunOptions:
    """The options of `attack-client run`. The field names are the keywords of `run_attack`."""

    attack: str
    data: Path
    limit: int | None = None
    norm: str | None = None
    eps: float | str | None = None
    normalised: bool = False
    queries: int | None = None
    queries_per_try: int | None = None
    target: str | int | None = None
    surrogates: Sequence[str] = ()
    seed: int = 0
    settings: Mapping[str, SettingValue] = field(default_factory=dict)  # The attack's settings, and `kappa`.
    pixels: str = "float"
    check_rounding: bool = False
    draws: int | None = None
    fast: bool | None = None
    device: str = "auto"
    batch: int | None = None
    allow_chance: bool = False
    mask: Any = None  # A path, a PIL image, an array or a tensor.

    @staticmethod
    def from_keywords(attack: str, data: object, keywords: Mapping[str, Any]) -> RunOptions:
        """Return the options for `attack`, the path `data` and the `keywords` of a Python call.

        `steps`, `kappa` and `effort` move into `settings`. NumPy and torch scalars, `norm=2` and a single surrogate's
        name are converted. Raise InvalidInput only for an unknown keyword, or if `data` is not a path.
        """
        if not isinstance(data, str | os.PathLike):
            raise InvalidInput(
                f"data must be a path; got {type(data).__name__}.",
                code="data_not_a_path",
                parameter="data",
                hint="Save arrays with numpy.savez(path, images=..., labels=...).",
            )
        valid_names = {option.name for option in fields(RunOptions)}.union(_SETTING_SHORTHANDS)
        values = {}
        for name, value in keywords.items():
            if name not in valid_names:
                raise InvalidInput(
                    f"there is no option {name!r}; an attack's settings go in `settings`.",
                    code="unknown_option",
                    parameter=name,
                    hint=suggest_choices(name, valid_names),
                )
            values[name] = value.item() if getattr(value, "ndim", None) == 0 else value
        if isinstance(values.get("norm"), int | float):  # Such as 2 or numpy.inf, as other libraries take it.
            values["norm"] = f"l{values['norm']:g}"
        if isinstance(values.get("surrogates"), str):
            values["surrogates"] = [values["surrogates"]]
        settings = dict(values.pop("settings", {}))
        for name in _SETTING_SHORTHANDS:
            value = values.pop(name, None)
            if value is not None:
                settings[name] = value
        return RunOptions(attack, Path(data), settings=settings, **values)

    @property
    def data_name(self) -> str:
        """The file or directory name of the data, as results show it."""
        return self.data.resolve().name

    def get_image_count(self, data: Dataset) -> int:
        """Return the number of images to evaluate: all of `data`, or `limit` if that is fewer."""
        return min(self.limit or len(data), len(data))

    def fit_threat_model(self, threat: ThreatModel, card: ModelCard) -> ThreatModel:
        """Return `threat` with the mask at the model's size and, with `normalised`, its epsilon times √(C·H·W)."""
        if self.mask is not None:
            threat = replace(threat, mask=Mask(fit_mask(read_mask(self.mask), card)))
        if self.normalised and threat.eps:
            return replace(threat, eps=threat.eps * sqrt(prod(card.shape)))
        return threat


class ResolvedAttack(NamedTuple):
    attack: Attack
    settings: dict[str, Any]  # Every setting, with the defaults filled in.
    threat: ThreatModel  # Its epsilon is not yet scaled, and it has no mask yet.


def validate_options(options: RunOptions) -> ResolvedAttack:
    """Return the attack, its complete settings and the threat model that `options` name, without opening a model.

    Raise UnsupportedCombinationError if the attack does not support the threat model or the surrogates, and
    InvalidInput for any other invalid option.
    """
    attack = ATTACKS[options.attack]
    settings = dict(options.settings)
    kappa = _KAPPA_SETTING.parse_value(settings.pop("kappa", 0), options.attack)
    norm = parse_norm(options.norm or attack.norms[0])
    _require_supported_combination(options, attack, norm.name, kappa)
    _validate_counts(options)
    _reject_inapplicable_options(options, attack)
    threat = replace(parse_threat_model(options, norm), kappa=kappa)
    validate_device_name(str(options.device))
    read_max_workers()
    return ResolvedAttack(attack, resolve_settings(attack.search, settings, options.attack), threat)


def parse_norm(name: str) -> Norm:
    """Return the norm called `name`, in any letter case, or raise InvalidInput."""
    if not isinstance(name, str) or name.lower() not in NORMS:
        hint = suggest_choices(str(name), NORMS)
        raise InvalidInput(
            f"there is no --norm {name!r}.", code="unknown_norm", parameter="--norm", value=name, hint=hint
        )
    return NORMS[name.lower()]


def parse_pixel_norm(name: str, command: str) -> Norm:
    """Return the norm `name`. Raise InvalidInput if it is unknown, or is a transform norm such as "spatial".

    `command` only names the caller in the message.
    """
    norm = parse_norm(name)
    if isinstance(norm, TransformNorm):
        message = f"{command} does not support the norm {norm.name}, which is no distance between images."
        hint = f"Use `attack-client run {norm.name}`."
        raise UnsupportedCombinationError(message, code="unsupported_combination", parameter="--norm", hint=hint)
    return norm


def get_default_eps(norm_name: str) -> float | None:
    """Return the eps of a run without --eps, which only a transform norm such as "spatial" has.

    Return None for any other name: such a run searches for the minimum norm.
    """
    norm = NORMS.get(norm_name)
    return float(norm.default_eps) if isinstance(norm, TransformNorm) else None


def parse_threat_model(options: RunOptions, norm: Norm) -> ThreatModel:
    """Return the threat model of `norm` with the eps and the pixel format of `options`, or raise InvalidInput.

    It has no kappa. `RunOptions.fit_threat_model` adds the mask and scales a normalised eps.
    """
    if options.normalised and norm.name != "l2":
        raise InvalidInput(
            f"--normalised divides an L2 distance by √(C·H·W), and the norm is {norm.name}.",
            code="normalised_requires_l2",
            parameter="--normalised",
            hint="Add --norm l2.",
        )
    if options.pixels not in _PIXEL_TYPES:
        raise InvalidInput(
            f"there is no --pixels {options.pixels!r}.",
            code="unknown_pixel_type",
            parameter="--pixels",
            value=options.pixels,
            hint=suggest_choices(options.pixels, _PIXEL_TYPES),
        )
    if options.mask is not None:
        read_mask(options.mask)
    eps = get_default_eps(norm.name) if options.eps is None else norm.parse_eps(options.eps)
    is_uint8 = options.pixels == "uint8"
    if is_uint8 and options.check_rounding:
        raise _create_inapplicable_error("--check-rounding", "--pixels uint8, whose examples are already rounded")
    if is_uint8 and not options.normalised and eps is not None and eps < 1 / 255:
        raise InvalidInput(
            f"--eps must be at least 1/255 with --pixels uint8; got {options.eps}.",
            code="eps_below_pixel_step",
            parameter="--eps",
            value=options.eps,
            hint="Raise --eps, or use --pixels float.",
        )
    return ThreatModel(norm, eps, is_uint8=is_uint8)


def validate_device_name(name: str) -> None:
    """Raise InvalidInput unless `name` is "auto", "cpu", or a "cuda" or "cuda:N" that this machine has."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InvalidInput(
            f"there is no --device {name!r}.",
            code="unknown_device",
            parameter="--device",
            value=name,
            hint="Use auto, cpu, cuda, or cuda:N for GPU number N.",
        )
    if name.startswith("cuda"):
        from attack_client.engine.devices import resolve_device  # Imports torch, which black-box attacks do without.

        resolve_device(name)


def validate_data_path(path: Path) -> None:
    """Raise InvalidInput if `path` does not exist."""
    if not path.exists():
        raise InvalidInput(
            f"--data {path} does not exist.",
            code="data_not_found",
            parameter="--data",
            value=str(path),
            hint="Give a data file or a directory of images.",
        )


def format_matching_attacks(predicate: Callable[[Attack], bool]) -> str:
    """Return the names of the available attacks that satisfy `predicate`, separated by commas."""
    return ", ".join(name for name, attack in ATTACKS.load_available().items() if predicate(attack))


def _require_supported_combination(options: RunOptions, attack: Attack, norm: str, kappa: float) -> None:
    """Raise UnsupportedCombinationError if `attack` cannot use the norm, mask, target, surrogates or `kappa`.

    The hint names the attacks that can, of the same access level if possible.
    """

    def find_conflict(candidate: Attack) -> tuple[str, object, str] | None:
        """Return the option that `candidate` does not support, its value and the reason; None if it supports all."""
        if norm not in candidate.norms:
            return "--norm", norm, f"does not support the norm {norm}, only {', '.join(candidate.norms)}"
        if options.mask is not None and isinstance(NORMS[norm], TransformNorm):
            return "--mask", None, "transforms the whole image, so it takes no --mask"
        if options.target is not None and not candidate.targeted:
            return "--target", options.target, "takes no --target"
        if options.surrogates and candidate.surrogates == Surrogates.NEVER:
            return "--surrogate", list(options.surrogates), "takes no --surrogate"
        if options.surrogates and norm in candidate.norms_without_surrogates:
            return "--surrogate", list(options.surrogates), f"takes no --surrogate under the norm {norm}"
        if not options.surrogates and candidate.surrogates == Surrogates.REQUIRED:
            return "--surrogate", None, "needs a --surrogate"
        if kappa and candidate.access == Access.LABEL:
            return "--kappa", kappa, "sees no scores, so it takes no --kappa"
        return None

    conflict = find_conflict(attack)
    if conflict is None:
        return
    parameter, value, reason = conflict
    alternatives = format_matching_attacks(lambda other: other.access == attack.access and not find_conflict(other))
    alternatives = alternatives or format_matching_attacks(lambda other: not find_conflict(other))
    hint = f"Attacks to use: {alternatives}." if alternatives else "No attack supports these options."
    if parameter == "--surrogate" and options.surrogates:
        hint += f" For {options.attack}, omit --surrogate."
    raise UnsupportedCombinationError(
        f"{options.attack} {reason}.",
        code="unsupported_combination",
        parameter=parameter,
        value=value,
        hint=hint,
    )


def _validate_counts(options: RunOptions) -> None:
    """Raise InvalidInput for an integer option out of its range, and for repeated or too many surrogates."""
    for name, minimum in _INTEGER_MINIMUMS.items():
        value = getattr(options, name)
        if value is None:
            continue
        if not isinstance(value, int) or value < minimum:
            requirement = f"an integer of at least {minimum}"
        elif name == "draws" and value > MAX_DRAWS:
            requirement = f"at most {MAX_DRAWS:,}"
        else:
            continue
        parameter = f"--{name.replace('_', '-')}"
        message = f"{parameter} must be {requirement}; got {value!r}."
        raise InvalidInput(message, code="count_out_of_range", parameter=parameter, value=value)
    surrogates = list(options.surrogates)
    if len(set(surrogates)) < len(surrogates) or len(surrogates) > MAX_SURROGATES:
        message = f"--surrogate takes at most {MAX_SURROGATES} models, each once; got {', '.join(surrogates)}."
        raise InvalidInput(message, code="invalid_surrogates", parameter="--surrogate", value=surrogates)


def _reject_inapplicable_options(options: RunOptions, attack: Attack) -> None:
    """Raise InvalidInput for an option that `attack` would ignore, such as --steps for a black-box attack."""
    name = options.attack
    is_gradient_attack = attack.access == Access.GRADIENT
    if not is_gradient_attack and not options.surrogates and (options.draws or options.fast):
        parameter = "--draws" if options.draws else "--fast"
        raise _create_inapplicable_error(parameter, f"{name}, which uses no gradients")
    if not is_gradient_attack and "steps" in options.settings:
        raise _create_inapplicable_error("--steps", f"{name}, a black-box attack", "Limit it with --queries.")
    if options.queries_per_try and (is_gradient_attack or attack.finds_smallest or get_default_eps(name)):
        hint = "It is for score attacks that work at a fixed epsilon."
        raise _create_inapplicable_error("--queries-per-try", name, hint)
    if options.queries and name == "corruptions":
        hint = "Lower --eps, or select kinds with `--set kinds=fog,snow`."
        raise _create_inapplicable_error("--queries", f"{name}, which queries every kind and severity", hint)
    if "effort" in options.settings and not _has_effort_setting(attack):
        alternative = "--steps" if "steps" in get_declared_settings(attack.search) else "--queries"
        hint = f"Use one of {format_matching_attacks(_has_effort_setting)}, or limit {name} with {alternative}."
        raise _create_inapplicable_error("--effort", name, hint)


def _has_effort_setting(attack: Attack) -> bool:
    """Return whether `attack` has an `effort` setting."""
    return "effort" in get_declared_settings(attack.search)


def _create_inapplicable_error(parameter: str, subject: str, hint: str = "Omit it.") -> InvalidInput:
    """Return the error "`parameter` does not apply to `subject`"."""
    message = f"{parameter} does not apply to {subject}."
    return InvalidInput(message, code="option_not_applicable", parameter=parameter, hint=hint)
