"""The first stage: a short PGD that also measures whether each image's gradients can be trusted."""

from typing import NamedTuple

import torch
from torch import Tensor

from attack_client.attacks.gradient.adaptive.progress import Progress
from attack_client.attacks.gradient.adaptive.smoothed_ascent import Schedule, run_smoothed_ascent
from attack_client.attacks.gradient.adaptive.stage_thresholds import UNRELIABLE_ERROR
from attack_client.attacks.gradient.apgd import create_loss_objective
from attack_client.engine.gradient_contract import GradientTask
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

PROBE_STEPS = 5
SMOOTHED_PROBE_SCHEDULE = Schedule(6, first_step_size=1.5, last_step_size=0.25)
_MAX_SMOOTHING_GAIN = 1.1  # The ratio of the two probes' gap fractions, above which plain gradients are unreliable.
_STEP_SIZE = 0.5  # In radii.
_STAGE_NAMES = {GradientMode.DEFAULT: "pgd", GradientMode.SMOOTHED: "pgd-bpda", GradientMode.UNDEFENDED: "pgd-base"}


class ProbeResult(NamedTuple):
    """One value an image."""

    fractions: Tensor  # The gap fraction that was reached.
    has_gradient: Tensor
    # How far the steps' loss changes were from their first-order predictions, relative to those, and at most 1. It is
    # 0 on a linear model, about 0.05 on adversarially trained ResNets, and about 0.6 on `trades_smallcnn`.
    prediction_errors: Tensor


def probe_gradients(progress: Progress, mode: GradientMode) -> ProbeResult:
    """Run a short PGD with the gradients of `mode`, and return how far it got and how well they predicted the loss.

    It costs `PROBE_STEPS` gradient queries and one score query for each image.
    """
    has_gradient = torch.zeros_like(progress.task.labels, dtype=torch.bool)
    predicted_total, error_total = torch.zeros_like(progress.fractions), torch.zeros_like(progress.fractions)
    with progress.enter_stage(_STAGE_NAMES[mode], ~has_gradient, mode) as stage:
        task = stage.task
        points, predicted_losses = task.sample_random_points(), torch.zeros_like(error_total)
        for step in range(PROBE_STEPS):
            logits, gradients = task.oracle.query_gradient(points, Loss.LOG_ODDS)
            losses = Loss.LOG_ODDS(logits, task.labels, task.targets)
            has_gradient |= gradients.flatten(1).any(dim=1)
            task.control.deactivate_rows(~has_gradient)
            if step:
                error_total += (losses - predicted_losses).abs()
            next_points = task.project(points + _STEP_SIZE * task.eps * task.norm.compute_steepest_direction(gradients))
            predicted_change = (gradients * (next_points - points)).sum(dim=(1, 2, 3))
            predicted_total += predicted_change.abs()
            points, predicted_losses = next_points, losses + predicted_change
        losses = Loss.LOG_ODDS(task.oracle.query_logits(points), task.labels, task.targets)
        error_total += (losses - predicted_losses).abs()
    prediction_errors = (error_total / predicted_total).nan_to_num(1).clip(max=1)
    return ProbeResult(stage.fractions, has_gradient, prediction_errors.where(has_gradient, 1))


def probe_inactive_units(progress: Progress, probe: ProbeResult) -> ProbeResult:
    """Return `probe` with at least `UNRELIABLE_ERROR` for each image on which a short smoothed ascent gets further.

    A ReLU that is inactive along PGD's path hides its pixels from the gradient, although that path looks linear.
    """
    is_reliable = progress.select_active(probe.prediction_errors < UNRELIABLE_ERROR)
    with progress.enter_stage("smoothed", is_reliable) as stage:
        run_smoothed_probe(stage.task)
    needs_smoothing = is_reliable & (stage.fractions > _MAX_SMOOTHING_GAIN * probe.fractions)
    return probe._replace(prediction_errors=probe.prediction_errors.masked_fill(needs_smoothing, UNRELIABLE_ERROR))


def run_smoothed_probe(task: GradientTask) -> None:
    """Run a smoothed ascent with `SMOOTHED_PROBE_SCHEDULE` from each clean image."""
    objective = create_loss_objective(task, Loss.LOG_ODDS, task.targets)
    run_smoothed_ascent(task, objective, task.images, SMOOTHED_PROBE_SCHEDULE)
