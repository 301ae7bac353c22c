"""The pipeline of a run: validate the options, open the models, create the job, execute it, and finalize it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from attack_client.api.finalization import (
    FinalResults,
    create_gateway_lost_error,
    finalize_run,
    summarize_directory,
)
from attack_client.connections import connect
from attack_client.data import Dataset, open_dataset
from attack_client.data.dataset import DEFAULT_SAMPLE_ORDER
from attack_client.data.ordering import order_samples
from attack_client.jobs.accuracy import AccuracyResult, measure_accuracy
from attack_client.jobs.base import ModelHandle
from attack_client.jobs.challenge import select_challenge_samples
from attack_client.jobs.options import RunOptions, validate_data_path
from attack_client.jobs.progress import Progress
from attack_client.jobs.registry import ATTACK_JOB_TYPE, JobType
from attack_client.jobs.runner import create_budget_error, initialize_directory, run_job, track_requests
from attack_client.remote.gateway import Gateway
from attack_client.remote.local_server import connect_to_local_server, get_source_name, make_zoo_names, run_local_server
from attack_client.storage.directories import RunDirectory
from attack_client.storage.parquet import build_records, mark_in_progress
from zoogate.access import Access
from zoogate.errors import BudgetSpent, Unavailable
from zoogate.formatting import format_count
from zoogate.model_options import ModelOptions

if TYPE_CHECKING:
    from attack_client.report.release_gate import ReleaseGate

# Receives a run's notes and its counters. The context that it returns is active while the job runs.
type RunObserver = Callable[[Sequence[str], Progress], AbstractContextManager[object]]


@dataclass(frozen=True)
class ModelSource:
    """Where the victim of a run is served."""

    model: str  # A served model's name or, with `is_local`, a source as `model-server add` takes it.
    endpoint: str | None = None
    token: str | None = field(default=None, repr=False)
    is_local: bool = False  # Whether to start a local server, to which the last two fields apply.
    model_options: ModelOptions = field(default_factory=ModelOptions)
    access: Access = Access.GRADIENT


@dataclass(frozen=True)
class RunResult:
    """How one execution of a run ended. The rows themselves are stored in `directory`."""

    directory: RunDirectory
    notes: Sequence[str]  # What was assumed about the data.
    budget_error: BudgetSpent | None  # Set if the budget ran out before every image finished.

    def read_records(self) -> list[dict[str, Any]]:
        """Return the rows of results.parquet, rebuilt from rows.jsonl: one dict for each image, by column name."""
        return list(build_records([self.directory]))

    def require_complete(self) -> None:
        """Raise BudgetSpent if the query budget ran out before every image finished."""
        if self.budget_error:
            raise self.budget_error


def run_attack(
    gateway: Gateway, attack: str, *, model: str, data: str | Path, out: str | Path, **options: Any
) -> list[dict[str, Any]]:
    """Start or resume `attack` on `model` and `data` in the directory `out`, and return the rows of results.parquet.

    It is `attack-client run` without the report. `options` are the fields of `attack_client.jobs.options.RunOptions`,
    and the settings `steps`, `kappa` and `effort`. If the budget runs out, the finished images are saved in `out`, and
    `BudgetSpent` is raised.
    """
    run_options = RunOptions.from_keywords(attack, data, options)
    ATTACK_JOB_TYPE.validate_options(run_options)
    validate_data_path(run_options.data)
    with track_requests(gateway, RunDirectory(Path(out))):
        models = open_models(gateway, [model, *run_options.surrogates])
    dataset = open_dataset(run_options.data, models[0].metadata.card)
    result = execute_run(ATTACK_JOB_TYPE, run_options, models, dataset, RunDirectory(Path(out)))
    summarize_directory(result.directory)
    result.require_complete()
    return result.read_records()


def run_and_report(
    job_type: JobType,
    options: RunOptions,
    source: ModelSource,
    directory: RunDirectory,
    observer: RunObserver,
    gate: ReleaseGate | None = None,
) -> tuple[RunResult, FinalResults]:
    """Validate the options, open the models, create the job, execute it, and write the summary and the report.

    `observer` receives the notes and the progress, and its context is active while the job runs. An exhausted budget, a
    ledger mismatch and a failed `gate` are returned in the results, and not raised.
    """
    job_type.validate_options(options)
    validate_data_path(options.data)
    if gate:
        gate.validate_run(options, directory)
    with _open_source(source, options.surrogates, directory) as models:
        data = open_dataset(options.data, models[0].metadata.card)
        result = execute_run(job_type, options, models, data, directory, observer, gate)
        return result, finalize_run(directory, [models[0].gateway], gate)


def measure_local_accuracy(source: ModelSource, data_path: Path, limit: int | None) -> AccuracyResult:
    """Return the clean accuracy of `source`, which must have `is_local`, on at most `limit` images of `data_path`.

    The local server and its ledger are temporary.
    """
    validate_data_path(data_path)
    with TemporaryDirectory() as path, _open_source(source, (), RunDirectory(Path(path))) as models:
        return measure_accuracy(models[0].gateway, models[0].name, data_path, limit)


def open_models(gateway: Gateway, names: Sequence[str], is_local: bool = False) -> list[ModelHandle]:
    """Return a handle for each of the models `names` of `gateway`, after fetching its metadata.

    `is_local` marks the gateway as a local server that this command started.
    """
    return [ModelHandle(name, gateway, gateway.model(name), is_local) for name in names]


@contextmanager
def _open_source(
    source: ModelSource, surrogates: Sequence[str], directory: RunDirectory
) -> Iterator[list[ModelHandle]]:
    """Yield the handles of the victim and then of `surrogates`, with `directory` locked and the connection open.

    With `source.is_local`, `surrogates` are sources too, and all are added to a local server that runs until the exit.
    """
    names = [source.model, *surrogates]
    with ExitStack() as stack:
        if source.is_local:
            stack.enter_context(directory.lock_directory())  # The server keeps its ledger there.
            server = stack.enter_context(run_local_server(directory.local_server_home))
            names = make_zoo_names([get_source_name(name) for name in names])
            victim_arguments = [*source.model_options.format_arguments(), f"--expose={source.access}"]
            server.add_model(names[0], source.model, victim_arguments)
            for name, surrogate_source in zip(names[1:], surrogates, strict=True):
                server.add_model(name, surrogate_source, ["--expose=gradient"])
            gateway = stack.enter_context(connect_to_local_server(server.endpoint, server.token))
        else:
            gateway = stack.enter_context(connect(source.endpoint, source.token))
            stack.enter_context(directory.lock_directory())
        stack.enter_context(track_requests(gateway, directory))
        victim, *surrogate_models = open_models(gateway, names, source.is_local)
        yield [replace(victim, source=source.model) if source.is_local else victim, *surrogate_models]


def execute_run(
    job_type: JobType,
    options: RunOptions,
    models: Sequence[ModelHandle],
    data: Dataset,
    directory: RunDirectory,
    observer: RunObserver | None = None,
    gate: ReleaseGate | None = None,
) -> RunResult:
    """Create a job on `data`, which is in its stored order, and start or resume it in `directory`.

    `models` are the victim and then the surrogates. `gate` only validates the job and gives a new run's sample order.
    It writes no summary or report. An exhausted budget is returned in the result; a lost gateway raises Unavailable.
    """
    order = directory.read_sample_order(gate.sample_order if gate else DEFAULT_SAMPLE_ORDER)
    data = select_challenge_samples(order_samples(data, order), models[0].gateway, models[0].metadata)
    job = job_type.create_job(options, models, data)
    progress = Progress()
    with directory.lock_directory(), track_requests(models[0].gateway, directory):
        initialize_directory(job, directory)
        if gate:
            gate.validate_jobs(directory, [job])
        notes = list(job.data.notes)
        stored_count = directory.read_manifest().image_count
        if stored_count > job.image_count:
            notes.append(f"{directory.path} already has {format_count(stored_count, 'image')}; the results cover all.")
        try:
            with mark_in_progress(directory), observer(notes, progress) if observer else nullcontext():
                is_complete = run_job(job, directory, progress)
        except Unavailable as error:
            raise create_gateway_lost_error(directory, error) from None
    return RunResult(directory, notes, None if is_complete else create_budget_error(models))
