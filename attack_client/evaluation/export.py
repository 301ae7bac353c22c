"""`export_examples`: the Python form of `attack-client export`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from attack_client.evaluation.data import EvaluationData
from attack_client.evaluation.errors import name_keywords_in_errors
from attack_client.evaluation.models import LoadingOptions, Model, ModelOpener, is_module, name_models
from attack_client.evaluation.results import Result, get_result_path
from attack_client.export.models import ModelLocation, create_changed_model_error, find_model, open_recorded_model
from attack_client.export.pipeline import ExportResult, export_runs
from attack_client.export.selection import match_model_name, select_runs
from attack_client.jobs.base import ModelHandle
from attack_client.remote.gateway import Gateway
from attack_client.storage.directories import RunDirectory, open_output_directory
from attack_client.storage.manifest import RunManifest
from zoogate.access import Access
from zoogate.errors import InvalidInput


@name_keywords_in_errors
def export_examples(
    results: Result | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "png",
    model: Model | Sequence[Model] | Mapping[str, Model] = (),
    attacks: str | Sequence[str] = (),
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    output: str | int | None = None,
    model_options: Mapping[str, Any] | None = None,
    gateway: Gateway | None = None,
    data: str | os.PathLike[str] | None = None,
) -> ExportResult:
    """Write the adversarial examples of a run or a study with their true labels, as `attack-client export` does.

    Args:
        results: What `evaluate` or `evaluate_suite` returned, or the output directory of a run or a study.
        out: A new or empty directory.
        format: "png" for 8-bit images that are verified on the model, with a labels.csv; or "npz" for the exact
            float32 examples, which needs no model.
        model: The attacked model, in any form that `evaluate` takes. For a study, one or a list, or a dict by name;
            only their examples are exported. Default: each model's recorded gateway or source. A module has neither.
        attacks: The attacks whose examples are exported. Default: all.
        mean: The `mean` that `model` was evaluated with.
        std: Its `std`.
        size: Its `size`, if it is a source.
        output: Its `output`.
        model_options: Its `model_options`.
        gateway: The gateway that serves the models. Default: the recorded one, with the key in ZOOGATE_KEY.
        data: The path of the run's data. Only a run of version 0.1.0 needs it.

    Raises:
        InvalidInput: An argument is invalid, `out` is not empty, or the model is not the one that was attacked.
        BudgetSpent: The key's query budget ran out. The same call resumes.
    """
    directory = open_output_directory(get_result_path(results))
    models = name_models(model)
    if len(models) == 1:
        models = {match_model_name(directory, name): value for name, value in models.items()}
    options = LoadingOptions(mean, std, size, output, model_options)
    if not models:
        for name in options.list_explicit_names():
            message = f"{name} applies to `model`, which is not set."
            raise InvalidInput(message, code="option_not_applicable", parameter=name, hint="Pass `model` too.")

    def open_model(manifest: RunManifest, queries: RunDirectory) -> AbstractContextManager[ModelHandle]:
        """Return a context that yields the victim of `manifest`: from `model`, `gateway`, or the run's record.

        `queries` is the directory that records the export's verification queries.
        """
        if models:
            return _open_model(models[manifest.identity.model], options, gateway, manifest, queries)
        if gateway:
            return nullcontext(find_model([gateway], manifest))
        return open_recorded_model(ModelLocation(os.environ.get("ZOOGATE_ENDPOINT")), directory, manifest, queries)

    runs = select_runs(directory, list(models), [attacks] if isinstance(attacks, str) else attacks)
    return export_runs(runs, Path(out), format, open_model, None if data is None else Path(data))


@contextmanager
def _open_model(
    model: Model, options: LoadingOptions, gateway: Gateway | None, manifest: RunManifest, queries: RunDirectory
) -> Iterator[ModelHandle]:
    """Yield a handle of `model`, opened for the input shape of the run of `manifest`.

    Raise InvalidInput unless it has the run's fingerprint. A module is tried with channels first, and then last. A
    local server keeps its ledger in the directory `queries`.
    """
    channel_count, height, width = manifest.shape
    shapes = [manifest.shape, (height, width, channel_count)] if is_module(model) else [manifest.shape]
    errors = []
    for shape in shapes:
        with ExitStack() as stack:
            opener = ModelOpener(stack, queries, EvaluationData(np.zeros((1, *shape), np.float32)), gateway)
            try:
                handle = opener.open_model(manifest.identity.model, model, options, Access.SCORES)
            except InvalidInput as error:
                errors.append(error)
                continue
            if handle.metadata.fingerprint == manifest.identity.fingerprint:
                yield handle
                return
    raise errors[0] if len(errors) == len(shapes) else create_changed_model_error(manifest)
