"""The pipeline of a study: open a suite, execute a job for each cell, and finalize the directory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from attack_client.api.finalization import FinalResults, create_gateway_lost_error, finalize_run, write_directory_report
from attack_client.jobs.runner import create_budget_error
from attack_client.storage.directories import StudyDirectory
from attack_client.storage.parquet import mark_in_progress
from zoogate.errors import BudgetSpent, Unavailable

if TYPE_CHECKING:
    from attack_client.report.release_gate import ReleaseGate
    from attack_client.suite.overrides import SuiteOverrides
    from attack_client.suite.planner import StudyPlan
    from attack_client.suite.runner import Executor, ProgressCallback
    from attack_client.suite.study_estimate import StudyEstimate
    from attack_client.suite.validation import ValidatedSuite


@dataclass(frozen=True)
class StudyResult:
    """How one execution of a study ended."""

    final_results: FinalResults
    budget_error: BudgetSpent | None  # Set if an exhausted query budget left cells unfinished.


@contextmanager
def open_suite(
    path_or_name: str, overrides: SuiteOverrides, *, gate: ReleaseGate | None = None
) -> Iterator[ValidatedSuite]:
    """Yield the suite, validated and expanded with `overrides`, without contacting a server. `gate` validates it too.

    For `data = "sample:photographs"`, its `data_path` is a temporary copy, which is deleted on exit.
    """
    from attack_client.suite.loader import read_suite
    from attack_client.suite.validation import validate_suite

    with TemporaryDirectory() as temporary_directory:
        suite = validate_suite(read_suite(path_or_name), overrides, Path(temporary_directory))
        if gate:
            gate.validate_suite(suite)
        yield suite


def dry_run_study(suite: ValidatedSuite, output_path: Path | None, gate: ReleaseGate) -> StudyEstimate:
    """Return the most queries that the study can still cost, by job and by gateway, without running it.

    Images that are finished in `output_path` cost nothing. It raises if `gate` would reject the study before it starts.
    It writes only temporary files, and its only queries are an external model's probes.
    """
    from attack_client.suite.planner import plan_study
    from attack_client.suite.study_estimate import estimate_study

    with TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory)
        output_path = output_path or temporary_path / "study"
        gate.validate_output_path(output_path)
        with plan_study(suite, output_path, temporary_path / "gateway", gate.sample_order) as plan:
            gate.add_suite_thresholds(plan).validate_plan(plan, temporary_path / "cells")
            return estimate_study(plan)


def execute_study(
    suite: ValidatedSuite,
    directory: StudyDirectory,
    on_start: Callable[[StudyPlan, list[str]], ProgressCallback],
    *,
    worker_count: int = 1,
    ray_address: str | None = None,
    allow_chance: bool = False,
    gate: ReleaseGate | None = None,
    writes_report: bool = True,
) -> StudyResult:
    """Run or resume the study in `directory`, reconcile its queries, and write its results and report.

    `on_start` receives the plan and the notes before the first query, and returns the progress callback. An exhausted
    budget, a ledger mismatch and a failed `gate` are returned in the result. If a gateway is lost, the report so far is
    written and Unavailable is raised.
    """
    from attack_client.report.release_gate import ReleaseGate
    from attack_client.suite.planner import plan_study
    from attack_client.suite.runner import run_study
    from attack_client.suite.study_setup import initialize_study

    gate = gate or ReleaseGate()
    gate.validate_output_path(directory.path)
    with (
        _open_executor(worker_count, ray_address) as executor,
        directory.lock_directory(),
        plan_study(suite, directory.path, directory.local_server_home, gate.sample_order) as plan,
    ):
        gate = gate.add_suite_thresholds(plan)
        notes = [*plan.list_notes(), *initialize_study(plan)]
        gate.validate_jobs(directory, plan.jobs)
        progress_callback = on_start(plan, notes)
        try:
            with mark_in_progress(directory):
                unfinished_jobs = run_study(plan, executor, allow_chance, progress_callback)
        except Unavailable as error:
            write_directory_report([directory], directory.report_path)
            raise create_gateway_lost_error(directory, error) from None
        final_results = finalize_run(directory, plan.job_factory.gateways, gate, writes_report=writes_report)
        unfinished_models = [model for job in unfinished_jobs for model in job.models]
        return StudyResult(final_results, create_budget_error(unfinished_models) if unfinished_models else None)


def _open_executor(worker_count: int, ray_address: str | None) -> AbstractContextManager[Executor | None]:
    """Return a context that yields a Ray or a process executor, or None to run the jobs in this process."""
    from attack_client.suite.executors.process import ProcessExecutor
    from attack_client.suite.executors.ray import connect_to_ray

    if ray_address:
        return connect_to_ray(ray_address)
    return nullcontext(ProcessExecutor(worker_count) if worker_count > 1 else None)
