"""Ranks models by paired tests. The models of one ranking have the same images, access level and threat model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.intervals import SIGNIFICANCE_LEVEL, adjust_p_values, compute_median
from attack_client.analysis.paired import PairedDifference, compute_paired_difference
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import ThreatKey
from attack_client.analysis.threat_cases import ThreatCases, compute_threat_cases, list_threat_cases
from attack_client.analysis.worst_case import WorstCase


class PairedTest(NamedTuple):
    """A model compared with one of a higher score, which is the baseline of `difference`."""

    difference: PairedDifference
    p_value: float  # Adjusted for all pairs of the ranking, by Holm's method.

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL


class RankedModel(NamedTuple):
    rank: int | None  # 1 plus the number of significantly better models. None if some images are unfinished.
    case: WorstCase
    test_against_first: PairedTest | None = None  # None for the first model, and for one without a rank.


@dataclass(frozen=True)
class Ranking:
    """Models ordered by their score: the robust accuracy at `eps` or, if that is None, the median distance."""

    threat: ThreatKey
    eps: float | None  # None ranks by the distances, and any other value by the robust images.
    access_level: AccessLevel
    entries: list[RankedModel]  # By decreasing score. Models without a rank come last.

    @property
    def image_count(self) -> int:
        return self.entries[0].case.image_count

    @property
    def ranked_entries(self) -> list[RankedModel]:
        """The entries of the models without unfinished images, by decreasing score. Only these have a rank."""
        return [entry for entry in self.entries if entry.rank]

    def get_case(self, model_label: str) -> WorstCase:
        return next(entry.case for entry in self.entries if entry.case.model_label == model_label)

    @property
    def best_model(self) -> WorstCase | None:
        """The model that is significantly better than each other ranked model. None without one, or without others."""
        tests = [entry.test_against_first for entry in self.entries if entry.test_against_first]
        is_clear = all(test.is_significant and test.difference.difference < 0 for test in tests)
        return self.entries[0].case if tests and is_clear else None


@lru_cache(maxsize=1)
def compute_rankings(results: ResultSet) -> list[Ranking]:
    """Return the rankings at each eps of each threat model, and by distance if it has a minimum-norm run.

    Threat models with a positive kappa are ranked only if there are no others, since a margin hinders the attack.
    """
    cases_by_threat = group_by(list_threat_cases(results), lambda threat_cases: threat_cases.threat)
    runs_by_threat = results.group_attacks_by_threat()
    rankings: list[Ranking] = []
    for threat in [threat for threat in cases_by_threat if not threat.kappa] or cases_by_threat:
        fixed_eps_cases = [threat_cases for threat_cases in cases_by_threat[threat] if threat_cases.eps]
        for threat_cases in (*fixed_eps_cases, compute_threat_cases(threat, None, runs_by_threat[threat])):
            rankings += rank_threat_cases(threat_cases)
    return rankings


def rank_threat_cases(threat_cases: ThreatCases) -> Iterator[Ranking]:
    """Yield a ranking for each access level and each distinct set of images among the cases, largest set first.

    A ranking has every model whose images include that set, restricted to it.
    """
    threat, eps, cases = threat_cases
    for level, level_cases in group_by(cases, lambda case: case.access_level).items():
        image_sets = {case.sample_indices.tobytes(): case.sample_indices for case in level_cases if case.image_count}
        for sample_indices in sorted(image_sets.values(), key=len, reverse=True):
            selections = (case.select_images(np.isin(case.sample_indices, sample_indices)) for case in level_cases)
            paired_cases = [case for case in selections if case.image_count == len(sample_indices)]
            yield Ranking(threat, eps, level, _rank_models(paired_cases))


def compute_ranking_score(case: WorstCase) -> float:
    """Return the robust accuracy or, without an eps, the median of `min_norm_distances`. Higher is more robust."""
    return case.robust_accuracy if case.eps else compute_median(case.min_norm_distances)


def is_significant_gap(first: WorstCase, second: WorstCase, eps: float) -> bool:
    """Return whether two minimum-norm cases on the same images differ significantly in accuracy at `eps`.

    `eps` is selected from their curves, so McNemar's test is Bonferroni-adjusted for all of their steps.
    """
    first_distances, second_distances = first.min_norm_distances, second.min_norm_distances
    step_count = len(np.union1d(first_distances, second_distances))
    difference = compute_paired_difference(first_distances > eps, second_distances > eps)
    return difference.p_value * step_count < SIGNIFICANCE_LEVEL


def _rank_models(cases: Sequence[WorstCase]) -> list[RankedModel]:
    """Return `cases` by decreasing score, each with the rank 1 + the number of significantly better models.

    The paired tests are Holm-adjusted. Cases with unfinished images come last, with the rank None.
    """
    complete_cases = sorted((case for case in cases if case.has_result), key=compute_ranking_score, reverse=True)
    pairs = list(combinations(range(len(complete_cases)), 2))
    differences = [_compare_models(complete_cases[first], complete_cases[second]) for first, second in pairs]
    p_values = adjust_p_values([difference.p_value for difference in differences])
    tests = dict(zip(pairs, map(PairedTest, differences, p_values, strict=True), strict=True))

    ranks = [1] * len(complete_cases)
    for (first, second), test in tests.items():
        if test.is_significant:
            ranks[second if test.difference.difference < 0 else first] += 1
    entries = [RankedModel(ranks[index], case, tests.get((0, index))) for index, case in enumerate(complete_cases)]
    return entries + [RankedModel(None, case) for case in cases if not case.has_result]


def _compare_models(baseline: WorstCase, candidate: WorstCase) -> PairedDifference:
    """Count the images on which `candidate` is worse (lost) and better (gained) than `baseline`.

    Better means robust where the other is not or, without an eps, a larger distance. McNemar's test is then the sign
    test.
    """
    if baseline.eps:
        return compute_paired_difference(baseline.robust_mask, candidate.robust_mask)
    baseline_distances, candidate_distances = baseline.min_norm_distances, candidate.min_norm_distances
    return PairedDifference(
        image_count=baseline.image_count,
        lost_count=count_true(candidate_distances < baseline_distances),
        gained_count=count_true(candidate_distances > baseline_distances),
    )
