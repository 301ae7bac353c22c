"""The kinds of job that a command or a suite can name. A new measurement is one module and one entry here."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from attack_client.data import Dataset
from attack_client.jobs.attack import create_attack_job
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.certification import create_certification_job, validate_certification_options
from attack_client.jobs.clever import create_clever_job, validate_clever_options
from attack_client.jobs.external_examples import create_external_examples_job, validate_external_examples_options
from attack_client.jobs.options import RunOptions, validate_options
from attack_client.storage.manifest import JobKind
from zoogate.access import Access


class JobType(NamedTuple):
    """The two functions that validate the options of one kind of job, and create such a job."""

    kind: JobKind
    validate_options: Callable[[RunOptions], object]  # Needs no model, so it can run before a server starts.
    create_job: Callable[[RunOptions, Sequence[ModelHandle], Dataset], Job]  # Spends no query.


ATTACK_JOB_TYPE = JobType(JobKind.ATTACK, validate_options, create_attack_job)
_MEASUREMENT_JOB_TYPES = {
    "clever": JobType(JobKind.CLEVER, validate_clever_options, create_clever_job),
    "certify": JobType(JobKind.CERTIFY, validate_certification_options, create_certification_job),
}
MEASUREMENT_NAMES = tuple(_MEASUREMENT_JOB_TYPES)


def get_job_type(name: str) -> JobType:
    """Return the type of the measurement "clever" or "certify". Any other `name` gives `ATTACK_JOB_TYPE`."""
    return _MEASUREMENT_JOB_TYPES.get(name, ATTACK_JOB_TYPE)


def create_external_examples_job_type(path: Path, access: Access) -> JobType:
    """Return the type of job that verifies the examples in `path`, which another tool made with `access`."""
    create_job = partial(create_external_examples_job, path, access)
    return JobType(JobKind.ATTACK, validate_external_examples_options, create_job)
