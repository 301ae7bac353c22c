"""The stages of `auto` that follow the probe, for one backward pass."""

from dataclasses import replace

from torch import Tensor

from attack_client.attacks.gradient.adaptive.class_runs import ClassRuns, attack_target, count_max_class_queries
from attack_client.attacks.gradient.adaptive.effort_config import EffortConfig
from attack_client.attacks.gradient.adaptive.probe import ProbeResult
from attack_client.attacks.gradient.adaptive.progress import Progress
from attack_client.attacks.gradient.adaptive.smoothed_ascent import Schedule, run_smoothed_ascent
from attack_client.attacks.gradient.adaptive.stage_thresholds import UNRELIABLE_ERROR, StageThresholds
from attack_client.attacks.gradient.adaptive.window_search import run_window_search
from attack_client.attacks.gradient.apgd import create_loss_objective
from attack_client.engine.result import Diagnosis
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

# All were tuned on `trades_smallcnn` and `wong_kolter_linf01`, on the first 1,000 MNIST test images.
# An image enters a stage if the open part of its gap is at most this many times its prediction error.
_CLASS_FACTOR, _LONG_FACTOR, _RESTART_FACTOR, _CONTINUATION_FACTOR = 1.2, 1.1, 0.45, 0.05
_SHORT_SCHEDULE = Schedule(40, first_step_size=1.5)
_CONTINUATION_SCHEDULE = Schedule(20, noise_scale=0.15, first_step_size=0.15, last_step_size=0.01)
_FINE_SCHEDULE = Schedule(80, noise_scale=0.3, first_step_size=0.3, last_step_size=0.002)
_FINE_OPEN_FRACTION = 0.004  # The most of its gap that an image may have open, for last runs that end in tiny steps.
_RESTART_NOISE_SCALES = (1.5, 0.5, 1.0, 2.0)
_WINDOW_STEPS = 150
_BLIND_ERROR, _BLIND_FRACTION = 0.7, 0.15
# A further run is made while the open part of the gap is at most this many times what the last run changed.
_GAIN_FACTOR = 4


class GradientStages:
    """Runs the stages of one backward pass. `StageThresholds` decides which images enter each."""

    def __init__(self, progress: Progress, config: EffortConfig, mode: GradientMode, probe: ProbeResult) -> None:
        """Derive the stages' thresholds from the prediction errors of `probe`. `mode` is the backward pass to use."""
        self._progress, self._config, self._mode, self._probe = progress, config, mode, probe
        is_approximate = progress.task.has_approximate_gradients or mode != GradientMode.DEFAULT
        self._thresholds = StageThresholds(config, probe.prediction_errors, is_approximate)
        # Where plain gradients got further than smoothed ones, more noise and random search do not pay.
        self._needs_smoothing = self._thresholds.is_unreliable

    def run_all_stages(self, mask: Tensor) -> None:
        """Run every gradient stage on the images in `mask` that are unbroken and have a gradient.

        Each stage takes only the images that are near enough to success.
        """
        progress, is_unreliable = self._progress, self._thresholds.is_unreliable
        mask = progress.select_active(mask & self._probe.has_gradient)
        is_mispredicted = self._probe.prediction_errors >= UNRELIABLE_ERROR
        progress.task.control.record_diagnosis(mask & is_mispredicted, Diagnosis.UNRELIABLE_GRADIENT)
        self._run_ascent("smoothed", mask & is_unreliable, _SHORT_SCHEDULE)
        is_screened = mask & (~is_unreliable | self._compute_entry_mask(_CLASS_FACTOR))
        if progress.task.targets is None:
            self._attack_candidate_classes(is_screened)
        else:
            attack_target(progress, self._config, self._mode, is_screened)
        mask = mask & (is_unreliable | self._config.smooths_reliable_gradients)
        self._run_long_ascents(mask & self._thresholds.is_nonlinear & self._compute_entry_mask(_LONG_FACTOR))
        self._refine_best_points(mask & self._compute_entry_mask(_RESTART_FACTOR))
        is_at_boundary = mask & (1 - progress.fractions <= _FINE_OPEN_FRACTION)
        self._run_continuation(is_at_boundary, _FINE_SCHEDULE, self._config.restart_count)

    def run_as_alternative_mode(self, mask: Tensor) -> None:
        """Run one long smoothed ascent on the images in `mask` that another backward pass left nearly broken.

        BPDA runs on all of `mask`: masked scores may not show its progress, or may favour a misleading gradient.
        """
        is_near = self._progress.fractions >= 1 - _RESTART_FACTOR * UNRELIABLE_ERROR * self._config.threshold_scale
        is_selected = mask if self._mode == GradientMode.SMOOTHED else mask & is_near
        self._run_ascent("smoothed-other-gradient", is_selected, Schedule(self._config.long_steps))

    def run_without_feedback(self) -> None:
        """Run a smoothed ascent towards every candidate class of the images whose scores do not follow the gradients.

        Those have a high prediction error and little progress. It does nothing in a targeted attack.
        """
        progress = self._progress
        is_blind = (self._probe.prediction_errors >= _BLIND_ERROR) & (progress.fractions < _BLIND_FRACTION)
        if progress.task.targets is None:
            ClassRuns(progress, self._config, self._mode, self._thresholds).run_every_class(
                is_blind & self._probe.has_gradient
            )

    def _attack_candidate_classes(self, mask: Tensor) -> None:
        """Run the per-class stages of an untargeted attack on the images in `mask`, and update `_needs_smoothing`."""
        progress, runs = self._progress, ClassRuns(self._progress, self._config, self._mode, self._thresholds)
        runs.run_smoothed_stages(mask & self._thresholds.is_unreliable)
        smoothed_fractions = progress.fractions
        runs.run_apgd_stages(mask)
        if not self._config.is_exhaustive:
            self._needs_smoothing = self._needs_smoothing & (progress.fractions <= smoothed_fractions)
        if self._config.refinement_count:
            is_near = self._thresholds.is_nonlinear & self._compute_entry_mask(_CONTINUATION_FACTOR)
            self._run_continuation(mask & ~self._needs_smoothing & is_near)
        runs.run_apgd_restarts(mask)

    def _compute_entry_mask(self, error_factor: float) -> Tensor:
        """Return the mask of the images with at most `compute_max_open_fractions(error_factor)` of their gap left."""
        return 1 - self._progress.fractions <= self._thresholds.compute_max_open_fractions(error_factor)

    def _run_long_ascents(self, mask: Tensor) -> None:
        """Run one long smoothed ascent on the images in `mask`, and restart it while the results still differ.

        A gain sets `_needs_smoothing`, and a restart records the diagnosis RESTARTS_DISAGREE.
        """
        progress, schedule = self._progress, Schedule(self._config.long_steps)
        previous_fractions = progress.fractions
        long_fractions = self._run_ascent("smoothed-long", mask, schedule)
        self._needs_smoothing = self._needs_smoothing | (long_fractions > previous_fractions)
        mask, lowest_fractions = mask & self._needs_smoothing, previous_fractions.minimum(long_fractions)
        for restart in range(self._config.restart_count):
            spreads = progress.fractions - lowest_fractions
            mask = mask & self._compute_entry_mask(_RESTART_FACTOR) & (1 - progress.fractions <= _GAIN_FACTOR * spreads)
            mask = progress.select_active(mask)
            progress.task.control.record_diagnosis(mask, Diagnosis.RESTARTS_DISAGREE)
            restart_schedule = replace(
                schedule, noise_scale=_RESTART_NOISE_SCALES[restart % len(_RESTART_NOISE_SCALES)]
            )
            fractions = self._run_ascent("smoothed-restart", mask, restart_schedule, is_random_start=True)
            lowest_fractions = lowest_fractions.minimum(fractions)

    def _run_ascent(self, name: str, mask: Tensor, schedule: Schedule, is_random_start: bool = False) -> Tensor:
        """Run the stage `name`, a smoothed ascent, on the images in `mask`.

        Return the fraction of each image's gap (kappa minus the clean margin) that this run alone closed.

        It is -inf for an image that did not run. The start is the clean image, or random with `is_random_start`.
        """
        with self._progress.enter_stage(name, self._progress.select_active(mask), self._mode) as stage:
            task = stage.task
            start = task.sample_random_points() if is_random_start else task.images
            run_smoothed_ascent(task, create_loss_objective(task, Loss.LOG_ODDS, task.targets), start, schedule)
        return stage.fractions

    def _refine_best_points(self, mask: Tensor) -> None:
        """Take small gradient steps and then a random search from each best point, while the margin rises."""
        progress = self._progress
        for _ in range(self._config.refinement_count):
            previous_fractions = progress.fractions
            self._run_continuation(mask)
            if not progress.task.is_stochastic:  # There a single query cannot tell whether a change helped.
                is_searched = progress.select_active(mask & self._thresholds.is_unreliable & self._needs_smoothing)
                with progress.enter_stage("window-search", is_searched) as stage:
                    run_window_search(stage.task, progress.best_points[stage.rows], _WINDOW_STEPS)
            gains = progress.fractions - previous_fractions
            mask = progress.select_active(mask & (1 - progress.fractions <= _GAIN_FACTOR * gains))
            progress.task.control.record_diagnosis(mask, Diagnosis.NOT_CONVERGED)

    def _run_continuation(self, mask: Tensor, schedule: Schedule = _CONTINUATION_SCHEDULE, run_count: int = 1) -> None:
        """Ascend from each masked image's best point, in `run_count` runs side by side."""
        progress = self._progress
        rows = progress.select_active(mask).nonzero()[:, 0].repeat(run_count)
        with progress.enter_stage("continuation", rows, self._mode) as stage:
            objective = create_loss_objective(stage.task, Loss.MARGIN, stage.task.targets)
            run_smoothed_ascent(stage.task, objective, progress.best_points[stage.rows], schedule)


def count_max_gradient_queries(config: EffortConfig) -> int:
    """Return an upper bound of what `run_all_stages` spends on one image."""
    refinement_queries = config.refinement_count * (_CONTINUATION_SCHEDULE.steps + _WINDOW_STEPS + 1)
    refinement_queries += _CONTINUATION_SCHEDULE.steps + config.restart_count * _FINE_SCHEDULE.steps
    ascent_queries = _SHORT_SCHEDULE.steps + (1 + config.restart_count) * config.long_steps
    return ascent_queries + count_max_class_queries(config) + refinement_queries
