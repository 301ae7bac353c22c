"""`auto` without a radius: the search for each image's smallest adversarial distance."""

import torch
from torch import Tensor

from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.gradient.adaptive.ball_search import search_ball
from attack_client.attacks.gradient.adaptive.boundary_descent import descend_along_boundary
from attack_client.attacks.gradient.adaptive.effort_config import EffortConfig
from attack_client.attacks.gradient.adaptive.newton import approach_boundaries
from attack_client.attacks.gradient.adaptive.probe import run_smoothed_probe
from attack_client.attacks.gradient.fmn import fmn
from attack_client.attacks.score.auto_score import search_without_linear_model
from attack_client.engine.gradient_contract import GradientTask
from zoogate.gradient_modes import GradientMode

_MAX_RADIUS_COUNT = 8
_MAX_DESCENT_COUNT = 6  # After each new example.
_TOLERANCE = 0.02  # Relative, of the distance.
# A success that no descent improves multiplies how far below the nearest example the next radius lies.
_SHRINK_GROWTH = 2.5
_MASKING_PROBE_QUERIES = 4
# On a nearly linear model, the clean gradients predict the distance within this factor.
_MAX_ESTIMATE_RATIO = 1.5


def search_minimum_norm(task: GradientTask, config: EffortConfig) -> None:
    """Search for each image's nearest adversarial example, which the oracle records.

    Newton's method runs first. Where it has not converged, local descents alternate with searches in smaller balls.
    """
    is_converged = torch.zeros_like(task.labels, dtype=torch.bool)
    if task.targets is None and _has_exact_gradients(task):
        is_converged = _run_newton(task)
    with task.control.enter_stage("", ~is_converged | config.is_exhaustive) as stage_task:
        _shrink_radii(stage_task, config)


def _has_exact_gradients(task: GradientTask) -> bool:
    return not (task.has_approximate_gradients or task.gradient_modes)


def _has_no_example_within(task: GradientTask, radii: Tensor) -> Tensor:
    """Return the N×1×1×1 mask of the images whose nearest example is more than 0.1% beyond `radii`."""
    return task.oracle.get_nearest_distances() > radii * 1.001


def _run_newton(task: GradientTask) -> Tensor:
    """Run Newton's method, and return the N-element mask of the images on which it converged.

    There it ended on an example, the model looked linear, and two short searches just below that example failed.
    """
    estimate, distances = approach_boundaries(task), task.oracle.get_nearest_distances()
    is_on_boundary = (distances / estimate.final - 1).abs() < _TOLERANCE / 2
    is_linear = (distances / estimate.initial).log().abs() < torch.tensor(_MAX_ESTIMATE_RATIO).log()
    is_converged, radii = (is_on_boundary & is_linear).flatten(), distances * (1 - _TOLERANCE / 2)
    # Inactive units can hide a nearer example from Newton's method: see `probe_inactive_units`.
    with task.control.enter_stage("smoothed", is_converged, radii) as stage_task:
        run_smoothed_probe(stage_task)
    is_converged = is_converged & _has_no_example_within(task, radii).flatten()
    is_unmasked = torch.zeros_like(is_converged)
    with task.control.enter_stage("", is_converged, radii) as stage_task:
        all_rows = torch.ones_like(stage_task.labels, dtype=torch.bool)
        margins = stage_task.control.run_black_box_attack(
            "auto-score", all_rows, search_without_linear_model, _MASKING_PROBE_QUERIES
        )
        clean_margins = stage_task.clean_margins
        is_unmasked[is_converged] = margins - clean_margins < 0.5 * (task.kappa - clean_margins)
    return is_unmasked


def _shrink_radii(task: GradientTask, config: EffortConfig) -> None:
    """Descend from a first example, and then from each one that `search_ball` finds at a radius below the nearest.

    An image ends once a failed radius is within 2.5% of its nearest example, or after `_MAX_RADIUS_COUNT` radii.
    """
    _find_first_examples(task, config)
    _run_descents(task, task.oracle.get_nearest_distances().isfinite())
    diameter = task.norm.compute_diameter(task.images.shape[1:])
    failed_radii, ball_config = torch.zeros_like(task.eps), config.reduce_for_radius_search()
    shrink_fractions = torch.full_like(task.eps, _TOLERANCE)
    for _ in range(_MAX_RADIUS_COUNT):
        distances = task.oracle.get_nearest_distances().clip(max=diameter)
        is_open = failed_radii < distances * (1 - 1.25 * _TOLERANCE)
        if not is_open.any():
            return
        radii = (distances * (1 - shrink_fractions)).maximum((failed_radii + distances) / 2)
        with task.control.enter_stage("", is_open, radii) as stage_task:
            search_ball(stage_task, ball_config)
        has_failed = is_open & _has_no_example_within(task, radii)
        failed_radii = radii.where(has_failed, failed_radii)
        has_descended = _run_descents(task, is_open & ~has_failed)
        shrink_fractions = shrink_fractions.where(has_descended, _SHRINK_GROWTH * shrink_fractions)


def _find_first_examples(task: GradientTask, config: EffortConfig) -> None:
    """Run FMN, and then `auto-label` on the images that have no example."""
    all_rows = torch.ones_like(task.labels, dtype=torch.bool)
    mode = GradientMode.SMOOTHED if GradientMode.SMOOTHED in task.gradient_modes else GradientMode.DEFAULT
    with task.control.enter_stage("fmn", all_rows, mode=mode) as stage_task:
        fmn(stage_task)
    has_no_example = task.oracle.get_nearest_distances().isinf()
    task.control.run_black_box_attack("auto-label", has_no_example, auto_label, config.black_box_queries)


def _run_descents(task: GradientTask, mask: Tensor) -> Tensor:
    """Repeat `descend_along_boundary` on the images in `mask` while it gains `_TOLERANCE`, if gradients are exact.

    Return the N×1×1×1 mask of the images that gained that much.
    """
    first_distances = distances = task.oracle.get_nearest_distances()
    for _ in range(_MAX_DESCENT_COUNT if _has_exact_gradients(task) else 0):
        if not mask.any():
            break
        with task.control.enter_stage("descent", mask) as stage_task:
            descend_along_boundary(stage_task)
        previous_distances, distances = distances, task.oracle.get_nearest_distances()
        mask = distances < previous_distances * (1 - _TOLERANCE)
    return distances < first_distances * (1 - _TOLERANCE)
