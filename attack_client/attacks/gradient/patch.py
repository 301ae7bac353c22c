"""The patch attack for gradient access."""

from typing import NamedTuple

import torch
from torch import Tensor

from attack_client.attacks.effort import Effort
from attack_client.attacks.gradient.adaptive.progress import Progress
from attack_client.attacks.gradient.candidate_classes import MAX_CANDIDATE_CLASSES
from attack_client.attacks.gradient.patch_pool import POOL_SIZE, SMOOTHING_DRAWS, AscentSchedule, PatchPool
from attack_client.attacks.score.patch_score import patch_score
from attack_client.engine.contract import Attack
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.result import Diagnosis, StopReason
from zoogate.access import Access
from zoogate.gradient_modes import GradientMode


class _EffortConfig(NamedTuple):
    # For each round, the gap fraction that an image must have reached to enter it.
    round_thresholds: tuple[float, ...]
    black_box_queries: int


_EFFORT_CONFIGS = {
    Effort.QUICK: _EffortConfig((0, 0.5), 500),
    Effort.STANDARD: _EffortConfig((0, 0, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9), 2000),
    Effort.THOROUGH: _EffortConfig((0,) * 12 + (0.5,) * 18, 5000),
}
_PROPOSAL_COUNT, _SMOOTHED_PROPOSAL_COUNT, _MUTATION_COUNT = 8, 3, 4
_FIRST_RUN, _SCREENING = AscentSchedule(10, 0.6, 0.1), AscentSchedule(5, 0.7, 0.2)
_MUTATION_RUN, _REFINEMENT = AscentSchedule(8, 0.6, 0.1), AscentSchedule(15, 0.25, 0.02)
_NEAR_GAP_FRACTION = 0.7  # From it, an image's best patches are refined, and `patch-score` follows.
# Gradients are masked if this many queries of `patch-score` get this many times as far.
_TRIAL_QUERIES, _MASKING_THRESHOLD = 30, 1.02
_MAX_SIDE_COUNT = 12  # Of a search for the smallest side.


def patch(task: GradientTask, *, effort: Effort = Effort.STANDARD) -> None:
    """Place squares where the gradients promise most, optimize their pixels, and move the best ones.

    The first square is the optimum of a linear model. `patch-score` gets the images that are nearly broken, or whose
    gradients are masked. `effort` sets the rounds of that search, and the queries of `patch-score`.
    """
    if task.eps.isfinite().all():
        _search_with_side(task, _EFFORT_CONFIGS[effort])
    else:
        _search_smallest_side(task, _EFFORT_CONFIGS[effort])


def _search_smallest_side(task: GradientTask, config: _EffortConfig) -> None:
    """Double each image's side until it has an example, and then bisect."""
    shape = task.images.shape[1:]
    max_side = task.norm.compute_diameter(shape)
    failed_sides, sides = torch.zeros_like(task.eps), torch.full_like(task.eps, task.norm.get_initial_radius(shape))
    for _ in range(_MAX_SIDE_COUNT):
        is_open = (sides > failed_sides).flatten() & task.control.get_active_mask()
        if not is_open.any():
            return
        with task.control.enter_stage("", is_open, sides) as stage_task:
            _search_with_side(stage_task, config)
        distances = task.oracle.get_nearest_distances()
        failed_sides = sides.where(distances > sides, failed_sides)
        sides = (2 * sides).clip(max=max_side).where(distances.isinf(), ((failed_sides + distances) / 2).floor())


def _search_with_side(task: GradientTask, config: _EffortConfig) -> None:
    """Attack with each backward pass that the model offers, and then by scores: the masked and near images."""
    progress = Progress(task)
    modes = (GradientMode.DEFAULT, *task.gradient_modes)
    has_gradient = torch.stack([_search_with_gradients(progress, config, mode) for mode in modes]).any(dim=0)
    margins = task.control.run_black_box_attack("patch-score", has_gradient, patch_score, _TRIAL_QUERIES)
    is_black_box_ahead = progress.select_active(
        progress.compute_fractions(margins) > _MASKING_THRESHOLD * progress.fractions
    )
    is_masked = is_black_box_ahead | ~has_gradient
    task.control.record_diagnosis(is_black_box_ahead, Diagnosis.BLACK_BOX_STRONGER)
    task.control.record_diagnosis(progress.select_active(~has_gradient), Diagnosis.ZERO_GRADIENT)
    task.control.mark_inconclusive(is_masked, StopReason.MASKED)
    # A random search also tries locations and colors that no gradient suggests.
    is_near = progress.fractions >= _NEAR_GAP_FRACTION
    task.control.run_black_box_attack("patch-score", is_masked | is_near, patch_score, config.black_box_queries)


def _search_with_gradients(progress: Progress, config: _EffortConfig, mode: GradientMode) -> Tensor:
    """Search from the clean gradients of the backward pass `mode`, and from smoothed ones where those get further.

    Return the N-element mask of the images with a non-zero gradient at the clean image.
    """
    pool = PatchPool(progress, mode)
    pool.optimize_patches("patch", pool.has_gradient, pool.propose_patches(pool.has_gradient, 1), _FIRST_RUN)
    _run_rounds(progress, pool, pool.has_gradient, config, mode)
    # A ReLU that is inactive at the clean image hides its pixels from the priorities. Noise activates it.
    plain_fractions, smoothed_pool = progress.fractions, PatchPool(progress, mode, is_smoothed=True)
    mask = progress.select_active(smoothed_pool.has_gradient)
    smoothed_pool.optimize_patches(
        "patch-smoothed", mask, smoothed_pool.propose_patches(mask, _SMOOTHED_PROPOSAL_COUNT), _SCREENING
    )
    _run_rounds(progress, smoothed_pool, progress.fractions > plain_fractions, config, mode)
    return pool.has_gradient


def _run_rounds(
    progress: Progress, pool: PatchPool, image_mask: Tensor, config: _EffortConfig, mode: GradientMode
) -> None:
    """Optimize rounds of new and mutated patches of `pool`, for the images in `image_mask` that come near an error."""
    for threshold in config.round_thresholds:
        # BPDA can lead to an error while the scores show no progress.
        mask = progress.select_active(
            image_mask & ((progress.fractions >= threshold) | (mode == GradientMode.SMOOTHED))
        )
        if not mask.any():
            break
        pool.optimize_patches("patch-screening", mask, pool.propose_patches(mask, _PROPOSAL_COUNT), _SCREENING)
        pool.optimize_patches("patch-mutation", mask, pool.mutate_patches(mask, _MUTATION_COUNT), _MUTATION_RUN)
    is_near = image_mask & (progress.fractions >= _NEAR_GAP_FRACTION)
    pool.optimize_patches("patch-refinement", is_near, pool.best, _REFINEMENT)


def _count_max_queries(effort: Effort) -> int:
    """Return an upper bound of what `patch` spends on one image, at one draw a gradient."""
    config = _EFFORT_CONFIGS[effort]
    round_queries = _PROPOSAL_COUNT * _SCREENING.steps + _MUTATION_COUNT * _MUTATION_RUN.steps
    pool_queries = len(config.round_thresholds) * round_queries + POOL_SIZE * _REFINEMENT.steps
    mode_queries = (1 + SMOOTHING_DRAWS) * MAX_CANDIDATE_CLASSES + 2 * pool_queries
    mode_queries += _FIRST_RUN.steps + _SMOOTHED_PROPOSAL_COUNT * _SCREENING.steps
    return _MAX_SIDE_COUNT * (len(GradientMode) * mode_queries + _TRIAL_QUERIES + config.black_box_queries)


ATTACK = Attack(
    patch,
    Access.GRADIENT,
    ("patch",),
    lambda settings: _count_max_queries(settings["effort"]),
    finds_smallest=True,
    images_per_sample=200,
    revision=3,
)
