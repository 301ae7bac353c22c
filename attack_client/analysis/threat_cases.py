"""The worst case of every model and access level, for each threat model and eps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.analysis.worst_case import WorstCase, compute_worst_case


class ThreatCases(NamedTuple):
    threat: ThreatKey
    eps: float | None  # None for the distances of the minimum-norm runs.
    cases: list[WorstCase]  # By decreasing access. Each covers all of its images.


@lru_cache(maxsize=1)
def list_threat_cases(results: ResultSet) -> list[ThreatCases]:
    """Return the cases at each eps of each threat model. A threat model without an eps has one entry, for None."""
    threat_cases = []
    for threat, runs in results.group_attacks_by_threat().items():
        epsilons: Sequence[float | None] = results.list_epsilons(threat, runs) or [None]
        threat_cases += [compute_threat_cases(threat, eps, runs) for eps in epsilons]
    return threat_cases


def compute_threat_cases(threat: ThreatKey, eps: float | None, runs: Sequence[RunResults]) -> ThreatCases:
    """Return the worst case at `eps` of each model and access level that has a run which applies at `eps`.

    All `runs` must have `threat`. For `eps` None, only minimum-norm runs apply.
    """
    runs_by_model = group_by(runs, lambda run: run.model_label)
    cases = (
        compute_worst_case(model_runs, level, eps) for level in AccessLevel for model_runs in runs_by_model.values()
    )
    return ThreatCases(threat, eps, [case for case in cases if case])
