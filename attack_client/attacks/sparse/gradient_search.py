"""`auto` under L0 and L1: descents towards each class, and a check that their gradients were not masked."""

from typing import NamedTuple

import torch
from torch import Tensor

from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.effort import Effort
from attack_client.attacks.gradient.adaptive.effort_config import EFFORT_CONFIGS, EffortConfig
from attack_client.attacks.gradient.apgd import ObjectiveFunction, create_loss_objective
from attack_client.attacks.gradient.candidate_classes import CandidateClasses
from attack_client.attacks.score.auto_score import auto_score
from attack_client.attacks.score.continuity import attack_labels_after_margin_jump
from attack_client.attacks.sparse.descent import DescentState, Schedule, descend_to_boundary
from attack_client.attacks.sparse.l1_apgd import run_l1_apgd
from attack_client.attacks.sparse.projection import solve_linear_model
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import L1_NORM, add_tolerance
from attack_client.engine.result import Diagnosis, StopReason
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss


class _Round(NamedTuple):
    class_count: int  # The classes with the nearest examples so far that take part.
    l0_schedule: Schedule
    l1_schedule: Schedule


# Tuned on `cnn_a_pgd_linf2` and `resnet20_natural`. Large steps suit robust models, and small ones natural models.
_FIRST_ROUND = _Round(9, Schedule(2, 2, 2, 0.6), Schedule(2, 1, 1, 0.5))
_SHORT_ROUND = _Round(5, Schedule(12, 4, 1, 0.7), Schedule(12, 2, 0.1, 0.5))
_COARSE_ROUND = _Round(2, Schedule(45, 20, 3, 0.9), Schedule(45, 3, 0.1, 0.3, noise_scale=1))
_FINE_ROUND = _Round(1, Schedule(110, 2.5, 0.5, 0.6, noise_scale=0.5), Schedule(90, 1.5, 0.01, 0.7, noise_scale=0.7))
# With a radius, it follows the others. The class with the highest margin in the ball need not have the nearest example.
_BALL_ROUND = _Round(9, Schedule(7, 4, 1, 0.7), Schedule(7, 2, 0.3, 0.3))
# Tuned on MNIST models. Where it shrinks the nearest example by this factor, all rounds repeat with smoothing.
_SMOOTHED_PROBE_ROUND, _SMOOTHING_GAIN = _Round(1, Schedule(8, 4, 1, 0.7), Schedule(16, 2, 0.1, 0.5)), 0.99
_ROUNDS = {
    Effort.QUICK: (_FIRST_ROUND, _SHORT_ROUND._replace(class_count=3), _COARSE_ROUND._replace(class_count=1)),
    Effort.STANDARD: (_FIRST_ROUND, _SHORT_ROUND, _COARSE_ROUND, _FINE_ROUND),
    Effort.THOROUGH: (_FIRST_ROUND, _COARSE_ROUND._replace(class_count=9), *[_FINE_ROUND._replace(class_count=3)] * 3),
}
_RESTART_STEPS, _RESTART_RATIO = 100, 1.6  # Restarts are for images with an example within this many radii.
# Tuned on `cnn_a_pgd_linf2` and `keras_cnn`, on the first 500 test images.
_APGD_CLASS_COUNT, _DESCENT_CLASS_COUNT, _RESTART_SCHEDULE = 3, 2, Schedule(100, 3, 0.05, 0.3, noise_scale=1)
_GAP_OVERSHOOT, _MIN_GAP = 1.001, 1e-5  # So that float32 rounding leaves a linear model's solution adversarial.
_TRIAL_QUERIES = (40, 250)
_TRIAL_FRACTIONS = (0.3, 1.02)  # Of the gradients' progress, which each trial must reach to be continued.
# Under L0, `auto-score` also gets the images on which gradients closed this fraction of the gap.
_NEAR_GAP_FRACTION = 0.85
_TRIAL_SHRINK = 0.95  # Without a radius, trials run this far inside the nearest example.
_MAX_BLACK_BOX_RADII = 6


class _Outcome(NamedTuple):
    sizes: Tensor  # N×1×1×1: of each image's nearest example, also outside a finite radius; infinite without one.
    margins: Tensor  # The highest within a finite radius, minus kappa.
    has_gradient: Tensor


def search_sparse_examples(task: GradientTask, effort: Effort) -> None:
    """Search for L0 or L1 examples, which the oracle records, by descents with each of the model's backward passes.

    Black-box attacks follow on the images where those found nothing, or where a short black-box trial did better.
    """
    outcomes = [_run_rounds(task, _ROUNDS[effort], mode) for mode in (GradientMode.DEFAULT, *task.gradient_modes)]
    task.control.record_diagnosis(~outcomes[0].has_gradient, Diagnosis.ZERO_GRADIENT)
    sizes, margins, has_gradient = map(torch.stack, zip(*outcomes, strict=True))
    outcome = _Outcome(sizes.amin(dim=0), margins.amax(dim=0), has_gradient.any(dim=0))
    if task.norm is L1_NORM and task.eps.isfinite().all():
        _run_restarts(task, (outcome.sizes <= _RESTART_RATIO * task.eps).flatten(), EFFORT_CONFIGS[effort])
    _search_without_gradients(task, EFFORT_CONFIGS[effort], outcome)


def _run_rounds(task: GradientTask, rounds: tuple[_Round, ...], mode: GradientMode) -> _Outcome:
    """Solve the linearized model for each class, and refine ever fewer of those solutions.

    Return each image's smallest adversarial size, its highest margin minus kappa, and whether it had a gradient.
    """
    candidates = CandidateClasses.from_task(task) if task.targets is None else None
    shape = (len(task.images), candidates.classes.shape[1] if candidates else 1)
    perturbations = task.images.new_zeros(*shape, *task.images.shape[1:])
    sizes = task.images.new_full(shape, torch.inf)
    margins = torch.full_like(sizes[:, 0], -torch.inf)
    is_usable = torch.zeros_like(sizes, dtype=torch.bool)

    for column in range(shape[1]):  # Class by class, so that a small --queries still tries the likeliest.
        rows = (task.control.get_active_mask() & (is_usable[:, 0] | (column == 0))).nonzero()[:, 0]
        with task.control.enter_stage("linear", rows, mode=mode) as stage_task:
            objective = _create_margin_objective(candidates, stage_task, rows, torch.full_like(rows, column))
            values, gradients = objective(stage_task.images)
            gradients, gaps = gradients.nan_to_num(0, 0, 0), (task.kappa - values).nan_to_num(0).clip(min=0)
            is_usable[rows, column] = gradients.flatten(1).any(dim=1)
            gaps = (gaps * _GAP_OVERSHOOT + _MIN_GAP).view(-1, 1, 1, 1)
            perturbations[rows, column] = solve_linear_model(task.norm, gradients, stage_task.images, gaps)
            if not column:
                stage_task.oracle.query_logits(stage_task.images + perturbations[rows, column])

    def run_round(search_round: _Round, mask: Tensor, *, stays_in_ball: bool, is_smoothed: bool) -> None:
        """Descend towards the leading classes of the open images in `mask`, and update their solutions."""
        is_open = mask & task.control.get_active_mask() & ~_is_minimal(task, task.oracle.get_nearest_distances())
        is_selected = _select_classes(task, perturbations, sizes, is_usable, search_round.class_count)
        rows, columns = (is_selected & is_open[:, None]).nonzero().T
        state = DescentState(perturbations[rows, columns], sizes[rows, columns].view(-1, 1, 1, 1))
        schedule = search_round.l0_schedule if task.norm.is_discrete else search_round.l1_schedule
        with task.control.enter_stage(
            "sparse-smoothed" if is_smoothed else "sparse-descent", rows, mode=mode
        ) as stage_task:
            objective = _create_margin_objective(candidates, stage_task, rows, columns)
            descend_to_boundary(stage_task, objective, state, schedule._replace(is_smoothed=is_smoothed), stays_in_ball)
        margins.scatter_reduce_(0, rows, state.margins.flatten(), "amax")
        perturbations[rows, columns], sizes[rows, columns] = state.perturbations, state.sizes.flatten()

    def run_all_rounds(mask: Tensor, *, is_smoothed: bool) -> None:
        """Run `rounds` on the images in `mask`, and with a radius `_BALL_ROUND`."""
        ball_rounds = (_BALL_ROUND,) if task.eps.isfinite().all() else ()
        for round_number, search_round in enumerate((*rounds, *ball_rounds), start=1):
            run_round(search_round, mask, stays_in_ball=round_number >= len(rounds), is_smoothed=is_smoothed)

    all_rows = torch.ones_like(task.labels, dtype=torch.bool)
    run_all_rounds(all_rows, is_smoothed=False)
    # A ReLU that is inactive along those descents hides its pixels from their gradients. Noise activates it.
    plain_sizes = sizes.amin(dim=1)
    run_round(_SMOOTHED_PROBE_ROUND, all_rows, stays_in_ball=False, is_smoothed=True)
    needs_smoothing = sizes.amin(dim=1) < _SMOOTHING_GAIN * plain_sizes
    task.control.record_diagnosis(needs_smoothing, Diagnosis.UNRELIABLE_GRADIENT)
    run_all_rounds(needs_smoothing, is_smoothed=True)
    return _Outcome(sizes.amin(dim=1).view(-1, 1, 1, 1), margins, is_usable.any(dim=1))


def _run_restarts(task: GradientTask, mask: Tensor, config: EffortConfig) -> None:
    """Attack the masked images from random points, since every descent so far started from the clean gradients.

    It runs APGD on the log-odds, APGD towards single classes, and noisy descents. Each breaks images that the others
    miss. The runs of one kind are side by side.
    """
    candidates = CandidateClasses.from_task(task) if task.targets is None else None

    def select_pairs(class_count: int, run_count: int) -> tuple[Tensor, Tensor]:
        """Return the row and the class column of each run: `run_count` for each active image and leading class."""
        column_count = min(class_count, candidates.classes.shape[1]) if candidates else 1
        is_selected = (mask & task.control.get_active_mask())[:, None].expand(-1, column_count)
        rows, columns = is_selected.nonzero().repeat(run_count, 1).T
        return rows, columns

    with task.control.enter_stage("apgd", select_pairs(1, config.restart_count)[0]) as stage_task:
        run_l1_apgd(stage_task, create_loss_objective(stage_task, Loss.LOG_ODDS, stage_task.targets), _RESTART_STEPS)
    rows, columns = select_pairs(_APGD_CLASS_COUNT, 2 * config.restart_count // 3)
    with task.control.enter_stage("apgd", rows) as stage_task:
        run_l1_apgd(stage_task, _create_margin_objective(candidates, stage_task, rows, columns), _RESTART_STEPS)
    rows, columns = select_pairs(_DESCENT_CLASS_COUNT, config.restart_count)
    with task.control.enter_stage("sparse-descent", rows) as stage_task:
        start = stage_task.sample_random_points() - stage_task.images
        state = DescentState(start, torch.full_like(stage_task.eps, torch.inf))
        objective = _create_margin_objective(candidates, stage_task, rows, columns)
        descend_to_boundary(stage_task, objective, state, _RESTART_SCHEDULE, stays_in_ball=True)


def _create_margin_objective(
    candidates: CandidateClasses | None, stage_task: GradientTask, rows: Tensor, columns: Tensor
) -> ObjectiveFunction:
    """Return the margin of each of the images `rows` towards its class in `columns`; without candidates, its target."""
    if candidates:
        return candidates.create_objective(stage_task, rows, columns)
    return create_loss_objective(stage_task, Loss.MARGIN, stage_task.targets)


def _select_classes(task: GradientTask, perturbations: Tensor, sizes: Tensor, is_usable: Tensor, count: int) -> Tensor:
    """Return the N×M mask of each image's `count` classes in `is_usable` with the smallest estimated sizes.

    An estimate is the lesser of the class's entry in `sizes` and twice the norm of its entry in `perturbations`.
    """
    estimates = sizes.minimum(2 * task.norm.compute_norm(perturbations).view_as(sizes)).where(is_usable, torch.inf)
    return is_usable & (estimates.argsort(dim=1, stable=True).argsort(dim=1) < count)


def _is_minimal(task: GradientTask, distances: Tensor) -> Tensor:
    """Return the N-element mask of `distances`, N×1×1×1, that are at most one pixel under L0.

    It is all false under L1, and on a stochastic model, where such an example may be a random error.
    """
    return (distances.flatten() <= 1) & (task.norm.is_discrete and not task.is_stochastic)


def _search_without_gradients(task: GradientTask, config: EffortConfig, outcome: _Outcome) -> None:
    """Give `auto-score` and `auto-label` the images on which gradients found nothing, or did no better than a trial."""
    control, has_eps = task.control, bool(task.eps.isfinite().all())
    has_failed = outcome.sizes.minimum(task.oracle.get_nearest_distances()).isinf().flatten()
    is_ahead = _run_trials(task, outcome, ~has_failed & ~_is_minimal(task, task.oracle.get_nearest_distances()))
    control.record_diagnosis(is_ahead, Diagnosis.BLACK_BOX_STRONGER)
    is_masked = is_ahead | has_failed
    control.mark_inconclusive(is_ahead | ~outcome.has_gradient, StopReason.MASKED)
    if has_eps:
        # A gradient predicts a pixel's effect only roughly, so exchanging pixels closes many small gaps.
        gaps = task.kappa - task.clean_margins
        is_near = (-outcome.margins <= (1 - _NEAR_GAP_FRACTION) * gaps) & task.norm.is_discrete
        needs_scores = is_masked | is_near | config.is_exhaustive
        control.run_black_box_attack("auto-score", needs_scores, auto_score, config.black_box_queries)
    needs_labels = has_failed | (is_masked & task.has_approximate_gradients) | config.is_exhaustive
    control.run_black_box_attack("auto-label", needs_labels, auto_label, config.black_box_queries)
    if not task.is_stochastic:  # There single answers cannot show a jump.
        is_tested = ~needs_labels & ~_is_minimal(task, task.oracle.get_nearest_distances())
        control.run_black_box_attack("auto-label", is_tested, attack_labels_after_margin_jump, config.black_box_queries)
    if not has_eps:
        _shrink_with_scores(task, is_masked | config.is_exhaustive, config.black_box_queries // 2)


def _run_trials(task: GradientTask, outcome: _Outcome, mask: Tensor) -> Tensor:
    """Return the mask of the active images in `mask` on which two short runs of `auto-score` beat the gradients.

    With eps, a run must raise the margin further than in `outcome`. Without it, it must find a nearer example.
    """
    distances = _get_bounded_distances(task)
    radii = _shrink_radii(task, distances, _TRIAL_SHRINK)
    gradient_margins = outcome.margins.clip(max=0).where(task.eps.isfinite().flatten(), 0) + task.kappa
    gradient_gains = gradient_margins - task.clean_margins
    has_succeeded = torch.zeros_like(mask)
    for query_count, fraction in zip(_TRIAL_QUERIES, _TRIAL_FRACTIONS, strict=True):
        margins = _run_auto_score(task, mask & ~has_succeeded, radii, query_count)
        has_succeeded |= margins > task.kappa
        mask = mask & (has_succeeded | (margins - task.clean_margins >= fraction * gradient_gains))
    return mask & task.control.get_active_mask()


def _shrink_with_scores(task: GradientTask, mask: Tensor, query_count: int) -> None:
    """Bisect the radius below the nearest example with `auto-score`, at `query_count` queries for each radius.

    An image without an example gets the largest radius, and ends if that fails.
    """
    failed_radii = torch.zeros_like(task.eps)
    for _ in range(_MAX_BLACK_BOX_RADII):
        distances = _get_bounded_distances(task)
        has_example = task.oracle.get_nearest_distances().isfinite()
        radii = _shrink_radii(task, failed_radii + distances, 0.5).where(has_example, distances)
        _run_auto_score(task, mask & (radii > failed_radii).flatten(), radii, query_count)
        failed_radii = radii.maximum(failed_radii).where(
            task.oracle.get_nearest_distances() > add_tolerance(radii), failed_radii
        )


def _get_bounded_distances(task: GradientTask) -> Tensor:
    """Return the distance of each nearest example, at most that of changing every value within the mask by 1."""
    changes = torch.ones_like(task.images[:1])
    max_distance = task.norm.compute_norm(changes if task.mask is None else changes * task.mask)
    return task.oracle.get_nearest_distances().minimum(max_distance)


def _shrink_radii(task: GradientTask, radii: Tensor, factor: float) -> Tensor:
    """Return `radii` times `factor`; under L0 rounded down, to at least 1."""
    return (radii * factor).floor().clip(min=1) if task.norm.is_discrete else radii * factor


def _run_auto_score(task: GradientTask, mask: Tensor, radii: Tensor, query_count: int) -> Tensor:
    """Return the highest margin that `auto-score` reaches on each masked image, within `task.eps` or else `radii`.

    It spends at most `query_count` queries on each. The other images get -inf.
    """
    margins = torch.full_like(task.eps.flatten(), -torch.inf)
    stage_radii = None if task.eps.isfinite().all() else radii
    with task.control.enter_stage("", mask, stage_radii) as stage_task:
        margins[mask] = stage_task.control.run_black_box_attack("auto-score", mask[mask], auto_score, query_count)
    return margins
