"""Each image's worst-case result over several attacks on one model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by, is_within_eps, merge_masks, resize_column
from attack_client.analysis.curves import Curve, compute_robustness_curve
from attack_client.analysis.run_results import RunResults, compute_min_distances
from attack_client.engine.result import StopReason
from zoogate.arrays import Bools, Columns


@dataclass(frozen=True)
class WorstCase:
    """Each image's worst result over the attacks on one model, at one threat model, access level and eps.

    Other modules call it a "case". `eps` is None for minimum-norm results. Each column has one element for each image.
    """

    model_label: str
    access_level: AccessLevel
    eps: float | None
    runs: list[RunResults]  # Those that apply at `eps`.
    sample_indices: Columns  # Increasing. Images whose label is the target class are left out.
    labels: Columns  # For unlabelled data, the clean predictions. -1 if unknown.
    distances: Columns  # The smallest that any attack found.
    misclassified_mask: Bools  # Without an attack.
    completed_mask: Bools  # Every run that includes the image has completed it.
    rejected_mask: Bools  # A query detector stopped some run.
    tested_mask: Bools  # Some run has a conclusive result.
    strongly_tested_mask: Bools  # So has a run that is not weak, with this access level or a higher one.
    strongly_tested_at_level_mask: Bools  # So has a run that is not weak, with exactly this access level.

    @property
    def image_count(self) -> int:
        return len(self.distances)

    @property
    def is_labelled(self) -> bool:
        return self.runs[0].manifest.is_labelled

    @property
    def unbroken_mask(self) -> Bools:
        """The correctly classified images without a known example within `eps`; for None, at any distance."""
        has_example = np.isfinite(self.distances) if self.eps is None else is_within_eps(self.distances, self.eps)
        return np.asarray(~self.misclassified_mask & ~has_example)

    @property
    def robust_mask(self) -> Bools:
        """The unbroken images that every run has completed, and at least one has tested conclusively."""
        return self.unbroken_mask & self.completed_mask & self.tested_mask

    @property
    def robust_count(self) -> int:
        return count_true(self.robust_mask)

    @property
    def robust_accuracy(self) -> float:
        """The robust fraction of all images. An unfinished image counts as not robust, so check `has_result` first."""
        return self.robust_count / self.image_count

    @property
    def inconclusive_mask(self) -> Bools:
        """The unbroken images on which every attack ended without a conclusive result."""
        return self.unbroken_mask & self.completed_mask & ~self.tested_mask

    @property
    def improvable_mask(self) -> Bools:
        """The images that a further attack could change: the unbroken ones or, without an eps, all correct ones."""
        return ~self.misclassified_mask if self.eps is None else self.unbroken_mask

    @property
    def unfinished_mask(self) -> Bools:
        """The images that some run has not completed, and whose result could still change."""
        return self.improvable_mask & ~self.completed_mask

    @property
    def has_result(self) -> bool:
        """Whether there are images, and none is in `unfinished_mask`. An inconclusive image is not unfinished here."""
        return self.image_count > 0 and not self.unfinished_mask.any()

    @property
    def depends_on_weak_attacks(self) -> bool:
        """Whether a completed image of `improvable_mask` was tested, but by no strong attack at this access level.

        An attack is strong unless `AttackWeaknesses.is_weak`. The robustness may then be overestimated.
        """
        weakly_tested_mask = self.tested_mask & ~self.strongly_tested_at_level_mask
        return bool((weakly_tested_mask & self.completed_mask & self.improvable_mask).any())

    @property
    def min_norm_mask(self) -> Bools:
        """The completed images that a minimum-norm run at this access level includes."""
        counts = [run.image_count for run in self.runs if run.eps is None and run.access_level == self.access_level]
        return np.asarray(self.completed_mask & (self.sample_indices < max(counts, default=0)))

    @property
    def min_norm_distances(self) -> Columns:
        """The distances, but 0 for a misclassified or inconclusive image. Infinite if the attacks failed."""
        return np.where(self._is_zero_distance, 0, self.distances)

    @property
    def _is_zero_distance(self) -> Bools:
        """The images whose distance counts as 0: misclassified ones, and untested ones without an example."""
        return np.asarray(self.misclassified_mask | (~self.tested_mask & np.isinf(self.distances)))

    def truncate_images(self, image_count: int | None) -> WorstCase:
        """Return the worst case of the first `image_count` images."""
        return self.select_images(slice(image_count))

    def select_images(self, selection: slice | Columns) -> WorstCase:
        """Return the worst case of the images in `selection`: a slice, a mask or indices."""
        columns = {name: value[selection] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **columns)  # type: ignore[arg-type]

    def compute_curve(self) -> Curve:
        """Return the accuracy against the distance, over the images of `min_norm_mask`.

        The curve has no images if a detector stopped any run.
        """
        included_mask = self.min_norm_mask
        if any(run.rejected_mask.any() for run in self.runs):
            included_mask = np.zeros(self.image_count, bool)
        distances = self.distances[included_mask & ~self._is_zero_distance]
        return compute_robustness_curve(distances, count_true(included_mask))


def compute_worst_case(
    runs: Sequence[RunResults], level: AccessLevel, eps: float | None, include_all_levels: bool = False
) -> WorstCase | None:
    """Merge the `runs` of one model and threat model. Return None unless a run at exactly `level` applies at `eps`.

    Only the runs that an attacker at `level` could run are merged, unless `include_all_levels` is set. An adversarial
    example counts whatever the eps of its run. A survival counts only at the eps of its run.
    """
    permitted_runs = [run for run in runs if include_all_levels or level.is_at_least(run.access_level)]
    applicable_runs = [run for run in permitted_runs if run.applies_at(eps)]
    image_count = max((run.image_count for run in applicable_runs if run.access_level == level), default=0)
    if image_count == 0:
        return None
    strong_runs = [
        run
        for run in runs
        if run.applies_at(eps) and run.access_level.position <= level.position and not run.weaknesses.is_weak
    ]
    strong_runs_at_level = [run for run in strong_runs if run.access_level == level]
    worst_case = WorstCase(
        model_label=runs[0].model_label,
        access_level=level,
        eps=eps,
        runs=applicable_runs,
        sample_indices=np.arange(image_count),
        labels=np.max([resize_column(run.rows.label, image_count, -1) for run in applicable_runs], axis=0),
        distances=compute_min_distances(permitted_runs, image_count),
        misclassified_mask=merge_masks((run.rows.completed & ~run.correct_mask for run in runs), image_count),
        completed_mask=~merge_masks((~run.rows.completed for run in applicable_runs), image_count),
        rejected_mask=merge_masks((run.rejected_mask for run in applicable_runs), image_count),
        tested_mask=merge_masks((run.conclusive_mask for run in applicable_runs), image_count),
        strongly_tested_mask=merge_masks((run.conclusive_mask for run in strong_runs), image_count),
        strongly_tested_at_level_mask=merge_masks((run.conclusive_mask for run in strong_runs_at_level), image_count),
    )
    label_is_target_masks = (run.rows.stop.match_values(StopReason.IS_TARGET) for run in applicable_runs)
    return worst_case.select_images(~merge_masks(label_is_target_masks, image_count))


def compute_min_norm_case(runs: Sequence[RunResults]) -> WorstCase | None:
    """Return the smallest distances in one model's `runs` at any access level, as a case without an eps.

    Return None if none of the runs is minimum-norm.
    """
    min_norm_runs = [run for run in runs if run.eps is None]
    if not min_norm_runs:
        return None
    return compute_worst_case(runs, _get_highest_level(min_norm_runs), None, include_all_levels=True)


def compute_fixed_eps_cases(runs: Sequence[RunResults]) -> list[WorstCase]:
    """Return one model's worst case over all access levels at each eps of `runs`, by increasing eps.

    An eps with unfinished images is omitted.
    """
    runs_by_eps = group_by((run for run in runs if run.eps), lambda run: run.eps or 0)
    cases = (
        compute_worst_case(runs, _get_highest_level(runs_by_eps[eps]), eps, include_all_levels=True)
        for eps in sorted(runs_by_eps)
    )
    return [case for case in cases if case and case.has_result]


def _get_highest_level(runs: Iterable[RunResults]) -> AccessLevel:
    """Return the level of the run with the most access."""
    return min((run.access_level for run in runs), key=lambda level: level.position)
