"""The transfer matrices of Su et al. (2018), and the inference of a model's architecture family from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import NamedTuple

import numpy as np

from attack_client.analysis.columns import group_by, resize_column
from attack_client.analysis.run_results import RunResults
from zoogate.arrays import Bools, Columns


@dataclass(frozen=True)
class TransferMatrix:
    """The runs of one attack at one eps or kappa. Rows are surrogates and columns are victims."""

    runs: dict[tuple[str, str], RunResults]
    surrogates: list[str]
    victims: list[str]

    @property
    def first_run(self) -> RunResults:
        return next(iter(self.runs.values()))

    def compute_rates(self, top_k: int = 1, subset_mask: Bools | None = None) -> Columns:
        """Return the surrogates × victims array of `compute_success_rate`; NaN for a missing or unfinished run."""
        rates = np.full((len(self.surrogates), len(self.victims)), nan)
        for (surrogate, victim), run in self.runs.items():
            if run.is_complete:
                index = self.surrogates.index(surrogate), self.victims.index(victim)
                rates[index] = compute_success_rate(run, subset_mask, top_k)
        return rates


class FamilyEstimate(NamedTuple):
    model_label: str
    best_surrogate: str  # The one whose adversarial examples transfer to the model best.
    margin: float  # Over the best surrogate of another family.


def compute_success_rate(run: RunResults, subset_mask: Bools | None = None, top_k: int = 1) -> float:
    """Return the broken fraction of the attacked images, within `subset_mask` if given; NaN if there are none.

    With `top_k` above 1, return the fraction whose target is among the victim's `top_k` classes; NaN if the run
    recorded no target ranks.
    """
    attacked_mask = run.attacked_mask
    if subset_mask is not None:
        attacked_mask = attacked_mask & resize_column(subset_mask, run.image_count, False)
    if not attacked_mask.any():
        return nan
    if top_k == 1:
        return float(run.broken_mask[attacked_mask].mean())
    ranks = run.rows.target_rank
    if not ranks.any():
        return nan
    return float(((ranks > 0) & (ranks <= top_k))[attacked_mask].mean())


def build_transfer_matrices(runs: Sequence[RunResults]) -> list[TransferMatrix]:
    """Return a matrix for each transfer attack, threat model and eps with at least two surrogates and two victims.

    Runs that search over several radii are ignored.
    """
    transfer_runs = (run for run in runs if run.is_transfer and not run.manifest.searches_radius)
    matrices = []
    for matrix_runs in group_by(transfer_runs, lambda run: (run.attack_label, run.threat, run.eps)).values():
        runs_by_pair = {(run.surrogate_label or "", run.model_label): run for run in matrix_runs}
        surrogates = list(dict.fromkeys(surrogate for surrogate, _ in runs_by_pair))
        victims = list(dict.fromkeys(victim for _, victim in runs_by_pair))
        if len(surrogates) > 1 and len(victims) > 1:
            matrices.append(TransferMatrix(runs_by_pair, surrogates, victims))
    return matrices


def estimate_families(matrices: Sequence[TransferMatrix], families: Mapping[str, str]) -> Iterator[FamilyEstimate]:
    """Yield, for each victim, the surrogate that transfers to it best, whose family is the victim's likely family.

    `families` maps model labels to declared families. A victim needs surrogates of two families. One that is in
    `families` is included, as a check of the method, only if another surrogate has its family.
    """
    for model_label, excess_rates in _collect_excess_rates(matrices, families).items():
        scores = {surrogate: float(np.mean(rates)) for surrogate, rates in excess_rates.items()}
        best_surrogate = max(scores, key=scores.__getitem__)
        other_scores = [score for surrogate, score in scores.items() if families[surrogate] != families[best_surrogate]]
        surrogate_families = {families[surrogate] for surrogate in scores}
        if other_scores and (model_label not in families or families[model_label] in surrogate_families):
            yield FamilyEstimate(model_label, best_surrogate, scores[best_surrogate] - max(other_scores))


def _collect_excess_rates(
    matrices: Sequence[TransferMatrix], families: Mapping[str, str]
) -> dict[str, dict[str, list[float]]]:
    """Return, by victim and surrogate, each matrix's success rate minus the surrogate's mean on the other victims.

    The subtraction corrects for surrogates that transfer well to every model. Surrogates that are not in `families`,
    and a surrogate's attack on itself, are skipped.
    """
    excess_rates: dict[str, dict[str, list[float]]] = {}
    for matrix in matrices:
        for surrogate, row in zip(matrix.surrogates, matrix.compute_rates(), strict=True):
            rates = {
                victim: rate
                for victim, rate in zip(matrix.victims, row, strict=True)
                if victim != surrogate and not isnan(rate)
            }
            if surrogate not in families or len(rates) < 2:
                continue
            for victim, rate in rates.items():
                mean_of_others = (sum(rates.values()) - rate) / (len(rates) - 1)
                excess_rates.setdefault(victim, {}).setdefault(surrogate, []).append(rate - mean_of_others)
    return excess_rates
