"""Runs the jobs of a study, in this process or through an executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from attack_client.jobs.base import Job
from attack_client.jobs.chance_check import check_clean_run
from attack_client.jobs.progress import Progress
from attack_client.jobs.runner import get_pending_mask, run_job
from attack_client.storage.manifest import JobKind
from attack_client.suite.expansion import JobSpec
from attack_client.suite.job_factory import JobFactory, WorkerConfig
from attack_client.suite.planner import PlannedCell, StudyPlan
from zoogate.errors import ZoogateError

# Returns a context manager that is entered around each job with pending images.
type ProgressCallback = Callable[[Job, Progress], AbstractContextManager[None]]


class Executor(Protocol):
    """Runs groups of cells in other processes."""

    def run_groups(self, config: WorkerConfig, groups: Sequence[list[JobSpec]]) -> Iterator[tuple[int, list[Progress]]]:
        """Call `run_group_in_worker` for each group, and yield its index and result in completion order."""


def run_study(
    plan: StudyPlan, executor: Executor | None, allow_chance: bool, progress_callback: ProgressCallback
) -> list[Job]:
    """Run the clean jobs, then the cells. Return the jobs that are unfinished because a query budget is exhausted.

    The study must be initialized. With `executor`, only the clean jobs run in this process. Unless `allow_chance`,
    raise InvalidInput before the cells if a model's clean accuracy is at chance level.
    """
    factory = plan.job_factory
    _run_group(factory, _select_unfinished(plan.clean_jobs, factory), progress_callback)
    if not allow_chance:
        for job in plan.clean_jobs:
            check_clean_run(job, factory.get_cell_directory(job))
    groups = _group_pending_cells(plan)
    if executor is not None and groups:
        spec_groups = [[cell.spec for cell in group] for group in groups]
        for index, progresses in executor.run_groups(factory.config, spec_groups):
            for cell, progress in zip(groups[index], progresses, strict=True):
                with progress_callback(cell.job, progress):
                    pass  # The job has finished, so the callback only reports its result.
    else:
        for group in groups:
            _run_group(factory, [cell.job for cell in group], progress_callback)
    return _select_unfinished(plan.jobs, factory)


def run_group_in_worker(factory: JobFactory, specs: list[JobSpec]) -> list[Progress]:
    """Create and run the jobs of `specs` in order, in a worker process, and return each job's progress.

    The main process has initialized their directories. Raise ZoogateError if a model's fingerprint has changed since.
    """
    jobs = [factory.create_job(spec) for spec in specs]
    if not all(factory.get_cell_directory(job).has_started() for job in jobs):
        raise ZoogateError(
            "a model's fingerprint changed while the study was running.",
            code="model_changed",
            hint="Run the same command again.",
        )
    return _run_group(factory, jobs, lambda job, progress: nullcontext())


def count_pending_images(job: Job, factory: JobFactory) -> int:
    """Return how many images of `job` have no final row in its cell's directory."""
    return int(get_pending_mask(job, factory.get_cell_directory(job)).sum())


def _select_unfinished(jobs: Sequence[Job], factory: JobFactory) -> list[Job]:
    """Return those of `jobs` that have an image without a final row."""
    return [job for job in jobs if count_pending_images(job, factory)]


def _group_pending_cells(plan: StudyPlan) -> list[list[PlannedCell]]:
    """Return the unfinished cells in groups: the victims of one transfer attack together, and any other cell alone.

    An attack is omitted if its model's clean job is unfinished.
    """
    factory = plan.job_factory
    blocked_models = {job.identity.model for job in _select_unfinished(plan.clean_jobs, factory)}
    groups: dict[str, list[PlannedCell]] = {}
    for cell in plan.cells:
        is_blocked = cell.job.kind == JobKind.ATTACK and cell.spec.model in blocked_models
        if not is_blocked and count_pending_images(cell.job, factory):
            groups.setdefault(cell.job.transfer_hash or cell.job.cell, []).append(cell)
    return list(groups.values())


def _run_group(factory: JobFactory, jobs: Sequence[Job], progress_callback: ProgressCallback) -> list[Progress]:
    """Run `jobs` sequentially, so that a transfer attack generates its examples once.

    Return each job's progress. The transfer cache of a finished radius search is deleted.
    """
    progresses = [Progress() for _ in jobs]
    for job, progress in zip(jobs, progresses, strict=True):
        directory = factory.get_cell_directory(job)
        with directory.lock_directory(), factory.open_transfer_cache(job), progress_callback(job, progress):
            run_job(job, directory, progress)
    is_finished = all(progress.finished_count == progress.image_count for progress in progresses)
    # The cache of a radius search is large: it has dozens of examples per image.
    if jobs and is_finished and jobs[0].transfer_hash and jobs[0].searches_radius:
        factory.directory.get_transfer_cache_path(jobs[0].transfer_hash).unlink(missing_ok=True)
    return progresses
