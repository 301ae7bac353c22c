"""The stages of `auto` in one ball, in the order of their measured successes per query."""

import torch
from torch import Tensor

from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.gradient.adaptive.effort_config import EffortConfig
from attack_client.attacks.gradient.adaptive.gradient_stages import GradientStages, count_max_gradient_queries
from attack_client.attacks.gradient.adaptive.probe import (
    PROBE_STEPS,
    SMOOTHED_PROBE_SCHEDULE,
    ProbeResult,
    probe_gradients,
    probe_inactive_units,
)
from attack_client.attacks.gradient.adaptive.progress import Progress
from attack_client.attacks.score.auto_score import search_without_linear_model
from attack_client.attacks.score.continuity import MAX_OPEN_FRACTION, attack_labels_after_margin_jump
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import L2_NORM
from attack_client.engine.result import Diagnosis, StopReason
from zoogate.gradient_modes import GradientMode

_MODE_DIAGNOSES = {
    GradientMode.SMOOTHED: Diagnosis.BPDA_STRONGER,
    GradientMode.UNDEFENDED: Diagnosis.UNDEFENDED_STRONGER,
}
# Gradients are masked if a short black-box trial nearly matches their progress, and then a longer one exceeds it.
_MASKING_THRESHOLDS = (0.9, 1.02)


def search_ball(task: GradientTask, config: EffortConfig) -> None:
    """Search each image's ball of radius eps for an adversarial example. The oracle records any that is found.

    An image is attacked with its best gradient mode, then with the others, and without gradients if they are masked.
    """
    progress = Progress(task)
    modes = (GradientMode.DEFAULT, *task.gradient_modes)
    probes = [probe_gradients(progress, mode) for mode in modes]
    # Under L∞, the probe's random start already activates inactive units.
    if task.norm is L2_NORM and not task.has_approximate_gradients:
        probes[0] = probe_inactive_units(progress, probes[0])
    best_mode_indices = _select_best_modes(probes)
    task.control.record_diagnosis(~probes[0].has_gradient, Diagnosis.ZERO_GRADIENT)
    stages = [GradientStages(progress, config, mode, probe) for mode, probe in zip(modes, probes, strict=True)]
    for index, mode in enumerate(modes):
        if mode in _MODE_DIAGNOSES:
            task.control.record_diagnosis(best_mode_indices == index, _MODE_DIAGNOSES[mode])
        stages[index].run_all_stages(best_mode_indices == index)
    for index, probe in enumerate(probes):
        stages[index].run_as_alternative_mode((best_mode_indices != index) & probe.has_gradient)
    if GradientMode.SMOOTHED in modes:
        stages[modes.index(GradientMode.SMOOTHED)].run_without_feedback()
    has_gradient = torch.stack([probe.has_gradient for probe in probes]).any(dim=0)
    _search_without_gradients(progress, config, has_gradient)


def count_max_ball_queries(config: EffortConfig) -> int:
    """Return an upper bound of what `search_ball` spends on one image, at one draw a gradient."""
    gradient_queries = len(GradientMode) * (PROBE_STEPS + 1 + config.long_steps) + count_max_gradient_queries(config)
    gradient_queries += SMOOTHED_PROBE_SCHEDULE.steps
    return gradient_queries + 2 * sum(config.trial_queries) + 2 * config.black_box_queries


def _select_best_modes(probes: list[ProbeResult]) -> Tensor:
    """Return, for each image, the index of the probe that raised its margin most.

    A probe with a zero gradient loses to any other.
    """
    scores = [probe.fractions.clip(min=-1e30).where(probe.has_gradient, -torch.inf) for probe in probes]
    return torch.stack(scores).argmax(dim=0)


def _search_without_gradients(progress: Progress, config: EffortConfig, has_gradient: Tensor) -> None:
    """Run short black-box trials, and full black-box attacks on the images whose gradients appear masked.

    Gradients count as masked where a trial outperforms them, or where the N-element mask `has_gradient` is False.
    """
    task, control = progress.task, progress.task.control
    is_black_box_ahead = has_gradient
    for query_count, threshold in zip(config.trial_queries, _MASKING_THRESHOLDS, strict=True):
        margins = control.run_black_box_attack(
            "auto-score", is_black_box_ahead, search_without_linear_model, query_count
        )
        trial_fractions = progress.compute_fractions(margins) - _measure_noise_floor(
            progress, is_black_box_ahead, query_count
        )
        is_black_box_ahead = progress.select_active(
            is_black_box_ahead & (trial_fractions >= threshold * progress.fractions)
        )
        if GradientMode.SMOOTHED in task.gradient_modes:
            # On flat scores the trial turns to a label attack, whose margins are those of points outside the ball.
            # They are no evidence against BPDA, which differentiates the logits before the saturation.
            is_black_box_ahead &= margins < task.kappa
    control.record_diagnosis(is_black_box_ahead, Diagnosis.BLACK_BOX_STRONGER)
    is_masked = is_black_box_ahead | ~has_gradient
    control.mark_inconclusive(is_masked, StopReason.MASKED)
    margins = control.run_black_box_attack(
        "auto-score", is_masked, search_without_linear_model, config.black_box_queries
    )
    # Scores that do not rise, or that a defense may have reshaped, leave only the labels.
    needs_labels = is_masked & ((margins <= task.clean_margins) | task.has_approximate_gradients)
    needs_labels |= config.is_exhaustive
    control.run_black_box_attack("auto-label", needs_labels, auto_label, config.black_box_queries)
    # BPDA differentiates the logits before a hard vote, and on a stochastic model single answers cannot show a jump.
    if GradientMode.SMOOTHED not in task.gradient_modes and not task.is_stochastic:
        is_far = ~is_masked & ~needs_labels & (progress.fractions < 1 - MAX_OPEN_FRACTION)
        control.run_black_box_attack("auto-label", is_far, attack_labels_after_margin_jump, config.black_box_queries)
    control.retry_rejected_samples("auto-score", ~is_masked, search_without_linear_model, config.black_box_queries)


def _measure_noise_floor(progress: Progress, mask: Tensor, query_count: int) -> Tensor:
    """Return each image's highest gap fraction (see `Progress`) over `query_count` queries of its clean image.

    It is 0 outside `mask` and, without a query, on a deterministic model.
    """
    if not progress.task.is_stochastic:
        return torch.zeros_like(progress.fractions)
    control_run = Progress(progress.task)
    with control_run.enter_stage("", progress.select_active(mask)) as stage:
        for _ in range(query_count):
            stage.task.oracle.query_logits(stage.task.images)
    return control_run.fractions
