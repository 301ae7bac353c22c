"""Compares a candidate's robust accuracy with a baseline's, image by image."""

import numpy as np

from attack_client.analysis.baseline_matching import CasePair, get_largest_run
from attack_client.analysis.columns import count_true
from attack_client.analysis.paired import compute_paired_difference
from attack_client.analysis.run_results import get_class_name
from attack_client.analysis.summary import summarize_threat_model
from attack_client.analysis.worst_case import WorstCase
from attack_client.storage.summary_file import AccuracyChange, Comparison, LossCause, LostImage, Verdict
from zoogate.arrays import Bools

_TOLERANCE = 1e-12


def compare_cases(pair: CasePair, max_drop: float) -> Comparison:
    """Return the changes in robust and clean accuracy, the images that are no longer robust, and the verdict.

    That is UNFINISHED if the candidate has unfinished images, REGRESSED if its robust accuracy fell by more than
    `max_drop` (0.01 is one point), and else PASSED. Significance is ignored, or a small sample would pass a regression.
    """
    baseline = pair.baseline.case.select_images(pair.baseline_indices)
    candidate = pair.candidate.select_images(pair.candidate_indices)
    robust_change = _compute_change(baseline.robust_mask, candidate.robust_mask)
    clean_change = None
    if not candidate.has_result:
        verdict = Verdict.UNFINISHED
    else:
        verdict = Verdict.REGRESSED if -robust_change.difference > max_drop + _TOLERANCE else Verdict.PASSED
        if baseline.is_labelled:
            clean_change = _compute_change(~baseline.misclassified_mask, ~candidate.misclassified_mask)
    return Comparison(
        model=candidate.model_label,
        baseline_model=baseline.model_label,
        access=candidate.access_level,
        baseline_access=baseline.access_level,
        threat_model=summarize_threat_model(candidate.runs[0].threat, baseline),
        image_count=baseline.image_count,
        verdict=verdict,
        robust=robust_change,
        clean=clean_change,
        lost_images=_describe_lost_images(candidate.select_images(baseline.robust_mask & ~candidate.robust_mask)),
    )


def _compute_change(baseline_mask: Bools, candidate_mask: Bools) -> AccuracyChange:
    """Return both accuracies and their paired test, from each side's mask of robust or correct images."""
    paired = compute_paired_difference(baseline_mask, candidate_mask)
    return AccuracyChange(
        baseline_accuracy=count_true(baseline_mask) / paired.image_count,
        accuracy=count_true(candidate_mask) / paired.image_count,
        difference=paired.difference,
        difference_interval=paired.interval,
        p_value=paired.p_value,
        lost_count=paired.lost_count,
        gained_count=paired.gained_count,
    )


def _describe_lost_images(lost: WorstCase) -> list[LostImage]:
    """Return a record of each image of `lost` in sample order: its file, its label, and why it is not robust.

    `lost` is the candidate's case, restricted to the images that are robust only in the baseline.
    """
    if lost.image_count == 0:
        return []
    causes = np.select(
        [lost.misclassified_mask, ~lost.unbroken_mask, lost.inconclusive_mask],
        [LossCause.MISCLASSIFIED, LossCause.BROKEN, LossCause.INCONCLUSIVE],
        LossCause.UNFINISHED,
    )
    index_by_sample = {sample: index for index, sample in enumerate(lost.sample_indices.tolist())}
    lost_images = []
    run = get_largest_run(lost)
    for row in run.directory.read_rows():
        index = index_by_sample.get(row.sample)
        if index is not None:
            cause = LossCause(causes[index])
            image = LostImage(
                sample=row.sample,
                source_index=row.source_index,
                file=row.file,
                label=row.label,
                class_name=get_class_name(row.label, run.manifest.class_names),
                cause=cause,
                distance=float(lost.distances[index]) if cause == LossCause.BROKEN else None,
            )
            lost_images.append(image)
    return lost_images
