"""Expands a suite into the cross product of its attacks, threat models, settings, surrogates and models."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path

from attack_client.attacks import ATTACKS
from attack_client.data.masks import read_mask
from attack_client.engine.norms import NORMS
from attack_client.jobs.options import RunOptions, UnsupportedCombinationError
from attack_client.jobs.registry import MEASUREMENT_NAMES, get_job_type
from attack_client.storage.manifest import JobKind
from attack_client.storage.study_manifest import StudyEpsilon
from attack_client.suite.effort import EFFORT, apply_effort
from attack_client.suite.loader import SuiteFile, replace_option_names
from attack_client.suite.overrides import SuiteOverrides
from attack_client.suite.schema import UNTARGETED_VALUES, AttackEntry, Suite, ThreatEntry
from zoogate.errors import InvalidInput, ZoogateError, suggest_choices
from zoogate.settings import SettingValue

MAX_COMBINATIONS = 50_000


@dataclass(frozen=True)
class JobSpec:
    """One combination of a suite. It is picklable, so a worker process can create the job from it."""

    model: str
    options: RunOptions  # `surrogates` has the suite's model names.
    allow_self_surrogate: bool  # The model may be its own surrogate, on the diagonal of a transfer matrix.
    attack_index: int  # In the suite's `attacks`.
    threat_index: int  # In the suite's `threats`.


@dataclass(frozen=True)
class SuiteExpansion:
    epsilons: list[StudyEpsilon]
    job_specs: list[JobSpec] = field(default_factory=list)
    skip_reasons: list[str] = field(default_factory=list)  # Of the combinations that are not supported.


def expand_suite(file: SuiteFile, suite: Suite, data_path: Path, overrides: SuiteOverrides) -> SuiteExpansion:
    """Return a job specification for each supported combination of `suite`, and a skip reason for the others.

    The result also has the suite's eps values. The filters of `overrides` are not applied. A mistake in the suite
    raises InvalidInput with its line in `file`.
    """
    expansion = SuiteExpansion(list(_list_epsilons(file, suite)))
    _require_unique_model_names(file, suite)
    combination_count = 0
    for attack_index, attack in enumerate(suite.attacks):
        with file.locate_errors("attacks", attack_index):
            _validate_references(attack, suite)
            victims, surrogate_sets = _select_models(attack, suite)
            base_options = _create_base_options(attack, suite, data_path, overrides)
            settings = apply_effort(attack.name, _collect_settings(attack, file.directory), suite, overrides)
            variants = list(_generate_options(base_options, attack, suite.threats, settings, file.directory))
            combination_count += len(variants) * max(len(victims) * len(surrogate_sets), 1)
            _check_combination_count(combination_count)
            for (threat_index, variant), surrogates in product(variants, surrogate_sets):
                options = replace(variant, surrogates=tuple(surrogates))
                try:
                    _validate_combination(options)
                except UnsupportedCombinationError as error:
                    expansion.skip_reasons.append(format_skip_reason(error))
                    continue
                expansion.job_specs.extend(
                    JobSpec(victim, options, attack.matrix, attack_index, threat_index) for victim in victims
                )
    return expansion


def format_skip_reason(error: ZoogateError) -> str:
    """Return the message of `error` without its period, and with options written as suite keys. The hint is omitted."""
    return replace_option_names(error.message).removesuffix(".")


def _list_epsilons(file: SuiteFile, suite: Suite) -> Iterator[StudyEpsilon]:
    """Validate the suite's threat models, and yield a parsed entry for each pair of `eps` and `target` in them."""
    for index, threat in enumerate(suite.threats):
        with file.locate_errors("threats", index):
            _require_known_names([threat.norm], list(NORMS), "norm")
            _require_known_names([threat.pixels], ["float", "uint8"], "pixel type")
            if threat.normalised and threat.norm != "l2":
                raise InvalidInput(
                    f"`normalised` requires the norm l2; got {threat.norm}.",
                    code="normalised_requires_l2",
                    parameter="normalised",
                    hint="Remove it.",
                )
        if threat.mask is not None:
            with file.locate_errors("threats", index, "mask"):
                read_mask(file.directory / threat.mask)
        with file.locate_errors("threats", index, "fail_under"):
            threat.list_min_accuracies()
        with file.locate_errors("threats", index, "eps"):
            for eps, target in product(threat.eps, threat.target):
                yield StudyEpsilon(
                    norm=threat.norm,
                    normalised=threat.normalised,
                    targeted=target not in UNTARGETED_VALUES,
                    eps=NORMS[threat.norm].parse_eps(eps),
                )


def _require_unique_model_names(file: SuiteFile, suite: Suite) -> None:
    """Raise InvalidInput, with the line in `file`, if two models of the suite have one name."""
    names = set()
    for index, model in enumerate(suite.models):
        if model.name in names:
            with file.locate_errors("models", index):
                raise InvalidInput(
                    f"two models are named {model.name!r}.",
                    code="duplicate_model",
                    value=model.name,
                    hint="Rename one, and set `served_as` to its name on the server.",
                )
        names.add(model.name)


def _validate_references(attack: AttackEntry, suite: Suite) -> None:
    """Require the attack, and the models and threats that its entry names, to exist."""
    if attack.name not in MEASUREMENT_NAMES:
        _require_known_names([attack.name], [*ATTACKS.list_names(), *MEASUREMENT_NAMES], "attack")
    surrogate_names = [name for ensemble in attack.surrogates for name in ensemble]
    _require_known_names([*attack.models, *surrogate_names], [model.name for model in suite.models], "model")
    _require_known_names(attack.threats, [threat.reference_name for threat in suite.threats], "threat")


def _require_known_names(names: Iterable[str], known_names: Sequence[str], noun: str) -> None:
    """Raise InvalidInput for the first of `names` that is not in `known_names`. `noun` says what they name."""
    for name in names:
        if name not in known_names:
            raise InvalidInput(
                f"unknown {noun} {name!r}.",
                code=f"unknown_{noun.replace(' ', '_')}",
                value=name,
                hint=suggest_choices(name, known_names),
            )


def _select_models(attack: AttackEntry, suite: Suite) -> tuple[list[str], list[list[str]]]:
    """Return the names of the victims of `attack`, and its surrogate ensembles, each a list of names.

    The default victims are all models with `attacked`. Without `surrogates`, `matrix` makes each such model an
    ensemble, and any other attack has one empty ensemble.
    """
    attacked_names = [model.name for model in suite.models if model.attacked]
    default_surrogate_sets = [[name] for name in attacked_names] if attack.matrix else [[]]
    return attack.models or attacked_names, attack.surrogates or default_surrogate_sets


def _create_base_options(attack: AttackEntry, suite: Suite, data_path: Path, overrides: SuiteOverrides) -> RunOptions:
    """Return the options that all cells of `attack` share. --limit replaces the suite's limit and caps the attack's."""
    if attack.limit and overrides.limit:
        limit: int | None = min(attack.limit, overrides.limit)
    else:
        limit = attack.limit or overrides.limit or suite.limit
    return RunOptions(
        attack.name,
        data_path,
        limit,
        queries=attack.queries,
        queries_per_try=attack.queries_per_try,
        seed=suite.seed,
        draws=attack.draws,
        fast=attack.fast,
        device=overrides.device,
    )


def _collect_settings(attack: AttackEntry, suite_directory: Path) -> dict[str, list[SettingValue]]:
    """Return the list of values of each setting of `attack`, including its keys `steps` and `effort`.

    Names are normalized, and the `files` of `corruptions` are resolved against `suite_directory`.
    """
    settings = {name.lower().replace("-", "_"): values for name, values in attack.settings.items()}
    if attack.name == "corruptions" and "files" in settings:
        settings["files"] = [
            path and str(suite_directory.absolute() / Path(str(path)).expanduser()) for path in settings["files"]
        ]
    if attack.steps:
        settings["steps"] = list(attack.steps)
    if attack.effort:
        settings[EFFORT] = list(attack.effort)
    return settings


def _generate_options(
    base_options: RunOptions,
    attack: AttackEntry,
    threats: Sequence[ThreatEntry],
    settings: dict[str, list[SettingValue]],
    suite_directory: Path,
) -> Iterator[tuple[int, RunOptions]]:
    """Yield the index in `threats` and the options, for each combination of eps, target, kappa and setting values.

    It uses the threats that `attack` selects. A measurement or a `search` threat has no eps. Raise InvalidInput above
    `MAX_COMBINATIONS`.
    """
    is_measurement = attack.name in MEASUREMENT_NAMES
    option_count = 0
    for threat_index, threat in enumerate(threats):
        if attack.threats and threat.reference_name not in attack.threats:
            continue
        epsilons: Sequence[float | str | None] = threat.eps
        if is_measurement or threat.search or not threat.eps:
            epsilons = [None]
        kappas = [0.0] if is_measurement else threat.kappa
        axes: list[Sequence[object]] = [epsilons, threat.target, kappas, *settings.values()]
        option_count += prod(map(len, axes))
        _check_combination_count(option_count)
        for eps, target, kappa, values in product(epsilons, threat.target, kappas, product(*settings.values())):
            cell_settings = dict(zip(settings, values, strict=True))
            if kappa:
                cell_settings["kappa"] = kappa
            options = replace(
                base_options,
                norm=threat.norm,
                eps=eps,
                normalised=threat.normalised,
                target=None if target in UNTARGETED_VALUES else target,
                pixels=threat.pixels,
                mask=None if threat.mask is None else (suite_directory / threat.mask).absolute(),
                settings=cell_settings,
            )
            yield threat_index, options


def _check_combination_count(count: int) -> None:
    """Raise InvalidInput if `count` exceeds `MAX_COMBINATIONS`."""
    if count > MAX_COMBINATIONS:
        raise InvalidInput(
            f"the suite has more than {MAX_COMBINATIONS:,} combinations.",
            code="too_many_combinations",
            hint="Split it into several suites.",
        )


def _validate_combination(options: RunOptions) -> None:
    """Raise UnsupportedCombinationError if the combination must be skipped, or InvalidInput if it is a mistake."""
    if options.attack in MEASUREMENT_NAMES and (options.surrogates or options.queries or options.draws):
        raise InvalidInput(
            f"{options.attack} does not accept the keys `surrogates`, `queries` and `draws`.",
            code="option_not_applicable",
            hint="Put its own parameters in `settings`.",
        )
    if options.attack in MEASUREMENT_NAMES and options.mask is not None:
        raise UnsupportedCombinationError(f"{options.attack} takes no --mask.", code="unsupported_combination")
    if options.attack == JobKind.CERTIFY and (options.norm != "l2" or options.target is not None):
        raise UnsupportedCombinationError("certify supports only untargeted l2.", code="unsupported_combination")
    get_job_type(options.attack).validate_options(options)
