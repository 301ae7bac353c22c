"""The maximum query cost of a study, for each job and each gateway, which `bench --plan` prints."""

from collections import Counter
from dataclasses import dataclass

from attack_client.jobs.base import Job
from attack_client.remote.gateway import Gateway
from attack_client.suite.cost_estimate import estimate_costs
from attack_client.suite.planner import StudyPlan


@dataclass(frozen=True)
class JobEstimate:
    job: Job
    pending_image_count: int
    max_queries: int


@dataclass(frozen=True)
class GatewayEstimate:
    """The maximum cost on one connection. The key and its budget are None for a local server or an external model."""

    endpoint: str
    is_local: bool
    max_queries: int
    key_name: str | None
    remaining_budget: int | None


@dataclass(frozen=True)
class StudyEstimate:
    notes: list[str]
    jobs: list[JobEstimate]  # The clean jobs, then the cells.
    clean_job_count: int
    gateways: list[GatewayEstimate]
    probe_query_count: int  # What opening the external models has sent.


def estimate_study(plan: StudyPlan) -> StudyEstimate:
    """Return the most queries that the pending images of `plan` can cost, for each job and for each gateway."""
    job_estimates = []
    totals = Counter[Gateway]()
    for job, pending_image_count, max_queries in estimate_costs(plan):
        job_estimates.append(JobEstimate(job, pending_image_count, max_queries.total()))
        totals.update(max_queries)
    local_gateways = {model.gateway for job in plan.jobs for model in job.models if model.is_local}
    gateway_estimates = [
        _create_gateway_estimate(gateway, gateway in local_gateways, max_queries)
        for gateway, max_queries in totals.items()
    ]
    probe_query_count = sum(gateway.usage().spent for gateway in totals if not gateway.has_ledger)
    return StudyEstimate(plan.list_notes(), job_estimates, len(plan.clean_jobs), gateway_estimates, probe_query_count)


def _create_gateway_estimate(gateway: Gateway, is_local: bool, max_queries: int) -> GatewayEstimate:
    """Return the estimate for one connection, with its key and remaining budget if it is a remote gateway."""
    if is_local or not gateway.has_ledger:
        return GatewayEstimate(gateway.endpoint, is_local, max_queries, None, None)
    receipt = gateway.receipt
    return GatewayEstimate(gateway.endpoint, is_local, max_queries, receipt.key, receipt.remaining)
