"""Computes an upper bound on the queries that the remaining work of a study can cost."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from attack_client.data import Dataset
from attack_client.engine.verification import get_verification_draw_count
from attack_client.jobs.base import Job
from attack_client.remote.gateway import Gateway
from attack_client.storage.manifest import JobKind
from attack_client.suite.planner import StudyPlan
from attack_client.suite.runner import count_pending_images


class JobCost(NamedTuple):
    job: Job
    pending_image_count: int
    max_queries: Counter[Gateway]  # By connection, and so by API key.


def estimate_costs(plan: StudyPlan) -> Iterator[JobCost]:
    """Yield, for each of `plan.jobs`, its pending image count and the most queries that those cost on each gateway.

    A surrogate's cost is counted once for the victims that share its examples.
    """
    shared_example_counts: dict[tuple[str | None, Dataset], int] = {}
    for job in plan.jobs:
        pending_count = count_pending_images(job, plan.job_factory)
        victim, *surrogates = job.models
        victim_cost, *surrogate_costs = job.max_costs
        if job.kind == JobKind.ATTACK and job.identity.pixels == "float":
            # The clean job has already counted the clean prediction.
            victim_cost -= get_verification_draw_count(victim.metadata.random)
        reused_count = 0
        if pending_count == job.image_count and _always_shares_examples(job):
            key = (job.transfer_hash, job.data)
            reused_count = shared_example_counts.get(key, 0)
            shared_example_counts[key] = max(pending_count, reused_count)
        max_queries = Counter({victim.gateway: pending_count * victim_cost})
        for surrogate, surrogate_cost in zip(surrogates, surrogate_costs, strict=True):
            max_queries[surrogate.gateway] += max(pending_count - reused_count, 0) * surrogate_cost
        yield JobCost(job, pending_count, max_queries)


def _always_shares_examples(job: Job) -> bool:
    """Return whether `job` is a transfer attack whose radius, labels and targets do not depend on the victim."""
    has_fixed_classes = job.data.labels is not None and job.identity.target != "least-likely"
    return job.transfer_hash is not None and has_fixed_classes and not job.searches_radius
