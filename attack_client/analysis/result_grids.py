"""Groups the rankings that differ only in eps, and selects those that a report leads with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import group_by, round_eps
from attack_client.analysis.ranking import Ranking, compute_rankings, rank_threat_cases
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import ThreatKey
from attack_client.analysis.threat_cases import compute_threat_cases
from attack_client.analysis.worst_case import WorstCase
from attack_client.engine.norms import NORMS

MAX_SUMMARY_EPSILONS = 3
_DEFAULT_EPS_QUANTILES = (0.25, 0.5, 0.75)
_MAX_DEFAULT_PIXEL_LEVEL = 16  # Larger L∞ budgets are conventionally decimals, such as 0.1.


@dataclass(frozen=True, eq=False)
class ResultGrid:
    """The rankings of one threat model and access level on one set of images."""

    threat: ThreatKey
    access_level: AccessLevel
    image_count: int
    eps_rankings: list[Ranking]  # By increasing eps.
    distance_ranking: Ranking | None
    has_default_epsilons: bool  # No eps was given, so they are from `select_default_epsilons`.

    @property
    def rankings(self) -> list[Ranking]:
        """The ranking at each eps, followed by the ranking by distance if there is one."""
        return [*self.eps_rankings, self.distance_ranking] if self.distance_ranking else self.eps_rankings

    @property
    def cases(self) -> list[WorstCase]:
        """Every model's worst case in each of `rankings`, so a model appears once for each ranking."""
        return [entry.case for ranking in self.rankings for entry in ranking.entries]

    @cached_property
    def summary_rankings(self) -> list[Ranking]:
        """At most MAX_SUMMARY_EPSILONS of `eps_rankings`, spread evenly from the first to the last."""
        count = len(self.eps_rankings)
        indices = np.linspace(0, count - 1, min(count, MAX_SUMMARY_EPSILONS)).round().astype(int)
        return [self.eps_rankings[index] for index in indices]

    @cached_property
    def main_ranking(self) -> Ranking:
        """The ranking that the headline describes: the last of `summary_rankings` that has a `best_model`.

        Without one, it is the middle of those with a ranked model, or else the middle of `rankings`.
        """
        rankings = [ranking for ranking in self.summary_rankings if ranking.ranked_entries] or self.rankings
        decided_rankings = [ranking for ranking in rankings if ranking.best_model]
        return decided_rankings[-1] if decided_rankings else rankings[(len(rankings) - 1) // 2]

    @cached_property
    def model_labels(self) -> list[str]:
        """The models' labels in the order of `main_ranking`, then those that only other rankings have."""
        main_cases = [entry.case for entry in self.main_ranking.entries]
        return list(dict.fromkeys(case.model_label for case in (*main_cases, *self.cases)))


@lru_cache(maxsize=1)
def build_result_grids(results: ResultSet) -> list[ResultGrid]:
    """Return every grid, by threat model. The first of each threat model is its main grid.

    A main grid has the highest access level, and then the most models and images. A threat model that has no eps gets
    round values from its distances.
    """
    runs_by_threat = results.group_attacks_by_threat()
    grids_by_threat = []
    for threat, rankings in group_by(compute_rankings(results), lambda ranking: ranking.threat).items():
        all_rankings = list(rankings)
        has_default_epsilons = not any(ranking.eps for ranking in rankings)
        if has_default_epsilons:
            for eps in select_default_epsilons(rankings[0]):
                all_rankings += rank_threat_cases(compute_threat_cases(threat, eps, runs_by_threat[threat]))
        groups = group_by(all_rankings, lambda ranking: (ranking.access_level, _get_image_key(ranking)))
        threat_grids = [_build_grid(group, has_default_epsilons) for group in groups.values()]
        grids_by_threat.append(sorted(threat_grids, key=_get_grid_order))
    grids_by_threat.sort(key=lambda grids: (grids[0].threat.target is not None, _get_grid_order(grids[0])))
    return [grid for grids in grids_by_threat for grid in grids]


def select_main_grids(results: ResultSet) -> list[ResultGrid]:
    """Return one grid for each threat model: that with the highest access level, then the most models and images."""
    return [grids[0] for grids in group_by(build_result_grids(results), lambda grid: grid.threat).values()]


def select_default_epsilons(distance_ranking: Ranking) -> list[float]:
    """Return round values near the quartiles of all models' adversarial distances; none if there are no distances."""
    distances = np.concatenate([entry.case.distances for entry in distance_ranking.entries])
    distances = distances[np.isfinite(distances) & (distances > 0)]
    if len(distances) == 0:
        return []
    quantiles = np.quantile(distances, _DEFAULT_EPS_QUANTILES)
    if NORMS[distance_ranking.threat.norm].is_discrete:
        quantiles = np.round(quantiles)
    levels = np.unique(np.round(255 * quantiles))
    is_pixel_scale = len(levels) > 1 and levels[0] >= 1 and levels[-1] <= _MAX_DEFAULT_PIXEL_LEVEL
    if distance_ranking.threat.norm == "linf" and is_pixel_scale:
        return [round_eps(level / 255) for level in levels]
    coarse_values, fine_values = ({float(f"{value:.{digits}g}") for value in quantiles} for digits in (1, 2))
    return sorted(coarse_values if len(coarse_values) >= len(fine_values) else fine_values)


def _get_image_key(ranking: Ranking) -> bytes:
    """Return a hashable key that is equal for rankings on the same images."""
    return ranking.entries[0].case.sample_indices.tobytes()


def _build_grid(rankings: Sequence[Ranking], has_default_epsilons: bool) -> ResultGrid:
    """Return the grid of `rankings`, which share a threat model, an access level and their images."""
    first = rankings[0]
    eps_rankings = [ranking for ranking in rankings if ranking.eps]
    distance_ranking = next((ranking for ranking in rankings if not ranking.eps), None)
    return ResultGrid(
        first.threat,
        first.access_level,
        first.image_count,
        eps_rankings,
        distance_ranking,
        has_default_epsilons and bool(eps_rankings),
    )


def _get_grid_order(grid: ResultGrid) -> tuple[int, bool, int, int]:
    """Return a sort key: highest access first, then grids with an eps, then the most models, then the most images."""
    return grid.access_level.position, not grid.eps_rankings, -len(grid.model_labels), -grid.image_count
