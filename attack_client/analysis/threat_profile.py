"""One model's results under several threat models, and each image's worst case over their union."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.analysis.worst_case import WorstCase, compute_worst_case
from zoogate.arrays import Bools


@dataclass(frozen=True, eq=False)
class ThreatProfile:
    """One model's worst case over all attacks ("case") under each of several untargeted threat models."""

    model_label: str
    cases: dict[ThreatKey, WorstCase]  # At each threat model's largest eps, and all on the same images.
    omitted_norms: list[str]  # Those that a suite names without a target, and that have no case.

    @property
    def image_count(self) -> int:
        """The number of images that all threat models share."""
        return next(iter(self.cases.values())).image_count

    @property
    def norm_count(self) -> int:
        """The number of distinct norms among the threat models."""
        return len({threat.norm for threat in self.cases})

    @property
    def has_result(self) -> bool:
        """Whether there are images, and no threat model has an unfinished one that could change its accuracy."""
        return all(case.has_result for case in self.cases.values())

    @property
    def depends_on_weak_attacks(self) -> bool:
        """Whether, under any threat model, an image survived only weak attacks at that case's access level.

        A weak attack is below its default settings, takes a single step, or is sensitive to the model's noise.
        """
        return any(case.depends_on_weak_attacks for case in self.cases.values())

    @property
    def union_robust_count(self) -> int:
        """The number of images that are robust under every threat model."""
        return count_true(self._robust_masks.all(axis=0))

    def count_sole_failures(self, threat: ThreatKey) -> int:
        """Return how many images are not robust under `threat`, but are under every other threat model."""
        has_one_failure = (~self._robust_masks).sum(axis=0) == 1
        return count_true(has_one_failure & ~self.cases[threat].robust_mask)

    @cached_property
    def _robust_masks(self) -> Bools:
        """The robust mask of each threat model, stacked as threat models × images."""
        return np.stack([case.robust_mask for case in self.cases.values()])


@lru_cache(maxsize=1)
def list_threat_profiles(results: ResultSet) -> list[ThreatProfile]:
    """Return a profile for each model and dataset with untargeted results at an eps in at least two norms.

    Runs with a kappa or a mask are ignored. Each threat model is taken at its largest eps, on the images that all
    share.
    """
    runs = (
        run for run in results.attack_runs if run.threat.target is None and not run.threat.kappa and not run.threat.mask
    )
    suite_norms = [entry.norm for study in results.studies for entry in study.epsilons if not entry.targeted]
    profiles = []
    for (model_label, _), model_runs in group_by(runs, lambda run: (run.model_label, run.dataset_label)).items():
        runs_by_threat = group_by(model_runs, lambda run: run.threat)
        all_cases = {threat: _compute_largest_case(results, runs) for threat, runs in runs_by_threat.items()}
        cases = {threat: case for threat, case in all_cases.items() if case}
        norms = {threat.norm for threat in cases}
        if len(norms) > 1:
            image_count = min(case.image_count for case in cases.values())
            common_cases = {threat: case.truncate_images(image_count) for threat, case in cases.items()}
            omitted_norms = [norm for norm in dict.fromkeys(suite_norms) if norm not in norms]
            profiles.append(ThreatProfile(model_label, common_cases, omitted_norms))
    return profiles


def _compute_largest_case(results: ResultSet, runs: list[RunResults]) -> WorstCase | None:
    """Merge `runs`, which share a threat model, over all access levels at their largest eps. None without an eps."""
    eps = max(results.list_epsilons(runs[0].threat, runs), default=None)
    if eps is None:
        return None
    level = min((run.access_level for run in runs if run.applies_at(eps)), key=lambda level: level.position)
    return compute_worst_case(runs, level, eps, include_all_levels=True)
