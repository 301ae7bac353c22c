"""Applies the overrides to a suite, and runs every check that needs no model."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from shutil import copy

from attack_client.jobs.options import validate_data_path, validate_device_name
from attack_client.remote.local_server import get_source_name
from attack_client.storage.study_manifest import StudyEpsilon
from attack_client.suite.effort import validate_effort
from attack_client.suite.expansion import JobSpec, expand_suite
from attack_client.suite.loader import SuiteFile
from attack_client.suite.overrides import SuiteOverrides
from attack_client.suite.schema import ModelEntry, Suite
from zoogate.errors import InvalidInput, suggest_choices

_SAMPLE_DATA = "sample:photographs"
_SAMPLE_FILES = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")


@dataclass(frozen=True)
class ValidatedSuite:
    """A suite with its overrides applied, expanded into job specifications."""

    file: SuiteFile
    suite: Suite
    overrides: SuiteOverrides  # Here `models` is always a filter.
    defines_models: bool  # False if the models come from --model.
    data_path: Path
    job_specs: list[JobSpec]  # Only those that the filters select.
    epsilons: list[StudyEpsilon]
    skip_reasons: list[str]


def validate_suite(file: SuiteFile, overrides: SuiteOverrides, temporary_directory: Path) -> ValidatedSuite:
    """Return the suite in `file` with `overrides` applied, expanded into job specifications, or raise InvalidInput.

    For `data = "sample:photographs"`, the images are copied into `temporary_directory`.
    """
    validate_device_name(overrides.device)
    suite = file.parse_suite()
    defines_models = bool(suite.models)
    if defines_models:
        _reject_model_options(file, overrides)
    else:
        suite = suite.model_copy(update={"models": _create_model_entries(file, overrides)})
        overrides = replace(overrides, models=())
    _validate_filters(file, suite, overrides)
    validate_effort(file, suite, overrides)
    data_path = _resolve_data_path(file, suite, overrides, temporary_directory)
    expansion = expand_suite(file, suite, data_path, overrides)
    job_specs = [spec for spec in expansion.job_specs if overrides.is_selected(spec.model, spec.options.attack)]
    return ValidatedSuite(
        file, suite, overrides, defines_models, data_path, job_specs, expansion.epsilons, expansion.skip_reasons
    )


def _reject_model_options(file: SuiteFile, overrides: SuiteOverrides) -> None:
    """Raise InvalidInput if options of `model-server add` are set, for a suite that defines its own models."""
    option_names = [f"--{name.replace('_', '-')}" for name in overrides.model_options.get_explicit_values()]
    if option_names:
        raise InvalidInput(
            f"{file.name} defines its own models, so {', '.join(option_names)} cannot be applied.",
            code="model_options_not_applicable",
            parameter=option_names[0],
            hint="Set `options` on the model in the suite.",
        )


def _create_model_entries(file: SuiteFile, overrides: SuiteOverrides) -> list[ModelEntry]:
    """Return an entry for each --model, for a suite that defines no models. Raise InvalidInput if there is none.

    With --local, each is a source and gets the options of `model-server add`. Otherwise it is a served name.
    """
    if not overrides.models:
        raise InvalidInput(
            f"{file.name} defines no models.",
            code="model_required",
            parameter="--model",
            hint="Pass --model, or add `models` to the suite.",
        )
    if not overrides.connection.local:
        return [ModelEntry(name=name) for name in overrides.models]
    options = {
        name: str(value.absolute()) if isinstance(value, Path) else value
        for name, value in overrides.model_options.get_explicit_values().items()
        if name != "defense"
    }
    defenses = overrides.model_options.defense or []
    return [
        ModelEntry(name=get_source_name(source), source=source, defenses=defenses, options=options)
        for source in overrides.models
    ]


def _validate_filters(file: SuiteFile, suite: Suite, overrides: SuiteOverrides) -> None:
    """Raise InvalidInput if --model or --attack names something that the suite does not have."""
    filters = (
        ("model", overrides.models, {model.name for model in suite.models}),
        ("attack", [name.lower() for name in overrides.attacks], {attack.name for attack in suite.attacks}),
    )
    for noun, requested_names, known_names in filters:
        for name in requested_names:
            if name not in known_names:
                raise InvalidInput(
                    f"--{noun} {name!r} is not in {file.name}.",
                    code=f"unknown_{noun}",
                    parameter=f"--{noun}",
                    value=name,
                    hint=suggest_choices(name, known_names),
                )


def _resolve_data_path(file: SuiteFile, suite: Suite, overrides: SuiteOverrides, temporary_directory: Path) -> Path:
    """Return the data's path: from --data, or else the suite's `data`.

    Raise InvalidInput if it is missing. The sample photographs are first copied into `temporary_directory`.
    """
    if overrides.data:
        if overrides.create_dataset is None:
            validate_data_path(overrides.data)
        return overrides.data
    if not suite.data:
        raise InvalidInput(
            f"{file.name} defines no data.",
            code="data_required",
            parameter="--data",
            hint="Pass --data, or add `data` to the suite.",
        )
    if suite.data == _SAMPLE_DATA:
        return _copy_sample_data(temporary_directory / "photographs")
    data_path = file.directory / suite.data
    with file.locate_errors("data"):
        validate_data_path(data_path)
    return data_path


def _copy_sample_data(directory: Path) -> Path:
    """Copy scikit-image's sample images into the new `directory`, and return it.

    Raise InvalidInput if scikit-image is not installed.
    """
    package = find_spec("skimage")
    if package is None or package.origin is None:
        raise InvalidInput(
            f"the data {_SAMPLE_DATA!r} is read from the package scikit-image, which is not installed.",
            code="missing_dependency",
            value="scikit-image",
            hint="Install scikit-image, or pass --data.",
        )
    directory.mkdir()
    for name in _SAMPLE_FILES:
        copy(Path(package.origin).with_name("data") / name, directory)
    return directory
