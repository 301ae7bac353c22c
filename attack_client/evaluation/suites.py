"""`evaluate_suite`: a whole study."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from attack_client.api.studies import execute_study, open_suite
from attack_client.cli.bench import start_study_progress
from attack_client.evaluation.data import EvaluationData
from attack_client.evaluation.errors import convert_run_errors, name_keywords_in_errors, require_gate_passed
from attack_client.evaluation.models import LoadingOptions, Model, ModelOpener, is_module, is_source, name_models
from attack_client.evaluation.results import Result, ResultDirectory, get_result_path
from attack_client.remote.gateway import Gateway
from attack_client.remote.global_generators import preserve_global_generators
from attack_client.report.release_gate import create_release_gate
from attack_client.storage.directories import StudyDirectory
from attack_client.suite.overrides import ConnectionOptions, SuiteOverrides
from zoogate.errors import InvalidInput


@name_keywords_in_errors
@preserve_global_generators()
def evaluate_suite(
    suite: str | os.PathLike[str],
    models: Model | Sequence[Model] | Mapping[str, Model] = (),
    images: Any = None,
    labels: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    attacks: str | Sequence[str] = (),
    effort: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    output: str | int | None = None,
    model_options: Mapping[str, Any] | None = None,
    gateway: Gateway | None = None,
    local: bool = False,
    weights: str | os.PathLike[str] | None = None,
    workers: int = 1,
    device: str = "auto",
    batch: int | None = None,
    fail_under: float | str | None = None,
    baseline: Result | str | os.PathLike[str] | None = None,
    max_drop: float | str | None = None,
    allow_weak_attack: bool = False,
    allow_chance: bool = False,
    verbose: bool = True,
) -> Result:
    """Run the attacks and threat models of a suite, as `attack-client bench` does, and return the study's results.

    Args:
        suite: The path of a TOML file, or the name of a built-in suite, such as "quick".
        models: A model in any form that `evaluate` takes, a list of them, or a dict of them by name. If the suite
            defines models, these names select among them, and each value takes the place of its entry.
            Default: the suite's own models.
        images: The data, in any form that `evaluate` takes. Default: the suite's `data`.
        labels: A class index for each image, unless `images` includes them.
        out: The output directory. The same call resumes there, and an edited suite computes only its new cells.
            Default: a temporary directory.
        limit: The number of images. Default: the suite's `limit`.
        attacks: The attacks of the suite to run. Default: all.
        effort: "quick", "standard" or "thorough", in place of the suite's `effort`.
        mean: For each of `models`, the mean that is subtracted from the pixels: one value, or one per channel.
        std: The standard deviation by which they are then divided.
        size: Their input size, as a side or (height, width). Default for a module: that of the images.
        output: The key, field or index of their class scores, if they have several outputs.
        model_options: For sources in `models`, further options of `model-server add`.
        gateway: The gateway on which a string in `models` names a model. Default: `connect()`, unless it is a source.
        local: Whether to serve the suite's own models from their sources, on a local server.
        weights: With `local`, the directory of the suite's model files. Default: the suite's directory.
        workers: The number of processes that run cells. More than 1 needs the suite's own models, and data in files.
        device: "auto", "cpu" or "cuda:N", for the steps of gradient attacks.
        batch: The most images in one forward pass of a module.
        fail_under: The lowest robust accuracy that passes the release gate, such as 0.45 or "45%".
        baseline: An earlier result on the same images, or its output directory, to compare with image by image.
        max_drop: The largest drop from `baseline` that passes the release gate. Default: "2%".
        allow_weak_attack: Whether the release gate accepts a single-step attack, or one below its defaults.
        allow_chance: Whether to continue if a model's clean accuracy is at chance level.
        verbose: Whether to print the progress, notes and warnings to stderr.

    Raises:
        InvalidInput: An argument or the suite is invalid, or a module raised the exception in `__cause__`.
        CheckFailed: The release gate failed. The error's `result` is the result that would have been returned.
        BudgetSpent: A served model's query budget ran out. With `out`, the finished images are saved.
    """
    models_by_name = name_models(models)
    loading_options = LoadingOptions(mean, std, size, output, model_options)
    if images is None and labels is not None:
        message, hint = "labels is set, but images is not.", "Pass both, or neither to use the suite's data."
        raise InvalidInput(message, code="option_not_applicable", parameter="labels", hint=hint)
    data = None if images is None else EvaluationData(images, labels, limit)
    _validate_arguments(models_by_name, data, loading_options, local, workers)
    gate = create_release_gate(
        fail_under, None if baseline is None else get_result_path(baseline), max_drop, allow_weak_attack
    )
    overrides = SuiteOverrides(
        data=data.path if data else None,
        create_dataset=data.create_dataset if data and data.is_in_memory else None,
        limit=limit,
        effort=effort,
        models=list(models_by_name),
        attacks=[attacks] if isinstance(attacks, str) else attacks,
        connection=ConnectionOptions(local, weights_directory=None if weights is None else Path(weights)),
        device=str(device),
    )
    result_directory = ResultDirectory(out)
    directory = StudyDirectory(result_directory.path)
    with convert_run_errors(any(map(is_module, models_by_name.values()))), ExitStack() as stack:
        validated_suite = stack.enter_context(open_suite(os.fspath(suite), overrides, gate=gate))
        stack.enter_context(directory.lock_directory())
        data = data or EvaluationData(validated_suite.data_path)
        opener = ModelOpener(stack, directory, data, gateway, validated_suite.suite.seed, batch)
        handles = {name: opener.open_model(name, model, loading_options) for name, model in models_by_name.items()}
        connection = replace(overrides.connection, open_models=handles)
        study_result = execute_study(
            replace(validated_suite, overrides=replace(validated_suite.overrides, connection=connection)),
            directory,
            start_study_progress if verbose else lambda plan, notes: lambda job, progress: nullcontext(),
            worker_count=workers,
            allow_chance=allow_chance,
            gate=gate,
            writes_report=out is not None,
        )
    study_result.final_results.require_reconciled()
    if study_result.budget_error:
        raise study_result.budget_error
    result = Result(result_directory, study_result.final_results)
    if verbose:
        result.print_warnings()
    require_gate_passed(result)
    return result


def _validate_arguments(
    models: Mapping[str, Model], data: EvaluationData | None, options: LoadingOptions, local: bool, workers: int
) -> None:
    """Raise InvalidInput for an invalid `workers`, or for arguments of `evaluate_suite` that conflict.

    The conflicts are several workers with `models` or data in memory, `local` with a source in `models`, and `options`
    without `models`.
    """
    if not isinstance(workers, int) or workers < 1:
        message = f"workers must be an integer of at least 1; got {workers!r}."
        raise InvalidInput(message, code="count_out_of_range", parameter="workers", value=workers)
    if workers > 1 and (models or (data and data.is_in_memory)):
        raise InvalidInput(
            f"workers is {workers}, but other processes cannot use `models` or images in memory.",
            code="conflicting_options",
            parameter="workers",
            value=workers,
            hint="Omit `workers`, or name the models and the data in the suite.",
        )
    if local and any(map(is_source, models.values())):
        raise InvalidInput(
            "local is for the suite's own sources, and `models` has a source too.",
            code="conflicting_options",
            parameter="local",
            hint="Omit `local`, or move that source into the suite.",
        )
    if not models:
        for name in options.list_explicit_names():
            message = f"{name} applies to `models`, which is empty."
            hint = "Set `options` on the model in the suite."
            raise InvalidInput(message, code="option_not_applicable", parameter=name, hint=hint)
