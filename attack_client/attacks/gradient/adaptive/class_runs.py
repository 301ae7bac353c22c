"""Runs towards single classes. A few gradients show which of an image's candidate classes deserve a long run."""

import torch
from torch import Tensor

from attack_client.attacks.gradient.adaptive.effort_config import EffortConfig
from attack_client.attacks.gradient.adaptive.progress import Progress
from attack_client.attacks.gradient.adaptive.smoothed_ascent import Schedule, run_smoothed_ascent
from attack_client.attacks.gradient.adaptive.stage_thresholds import StageThresholds
from attack_client.attacks.gradient.apgd import create_loss_objective, run_apgd
from attack_client.attacks.gradient.candidate_classes import (
    MAX_CANDIDATE_CLASSES,
    CandidateClasses,
    compute_inner_products,
)
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

# For each screening step: the gap fraction that a class's linearized margin must reach, and then the step size.
_SCREENING_STEPS = ((0.4, 2), (0.6, 1), (0.7, 0.7), (0.75, 0.5), (0.8, 0.3), (0.8, 0.2))
# The gap fraction of a linearized margin that earns a long run, and that of a real margin that earns restarts.
_LONG_RUN_THRESHOLD, _RESTART_THRESHOLD = 0.88, 0.95
_LONG_RUN_FACTOR, _RESTART_FACTOR = 0.45, 0.1  # In prediction errors: see `StageThresholds`.
_SHORT_STEPS, _RESTART_STEPS = 20, 30
_SMOOTHED_SCREENING = Schedule(10, first_step_size=2, last_step_size=0.3)
_SMOOTHED_THRESHOLD = 0.7  # The gap fraction after that screening which earns a long run.
_SECOND_TARGETED_RUN_THRESHOLD = 0.5


def count_max_class_queries(config: EffortConfig) -> int:
    """Return an upper bound of what `ClassRuns` or `attack_target` spends on one image."""
    restart_queries = 2 * config.restart_count * (_RESTART_STEPS + 1)
    return MAX_CANDIDATE_CLASSES * (_SMOOTHED_SCREENING.steps + 2 * config.long_steps + 1 + restart_queries)


def attack_target(progress: Progress, config: EffortConfig, mode: GradientMode, mask: Tensor) -> None:
    """Run APGD towards the masked images' targets, and again while they come near, alternating between two losses."""
    thresholds = (0, _SECOND_TARGETED_RUN_THRESHOLD, *[_RESTART_THRESHOLD] * config.restart_count)
    for run_index, threshold in enumerate(thresholds):
        name = "apgd" if run_index < 2 else "apgd-restart"
        with progress.enter_stage(
            name, progress.select_active(mask & (progress.fractions >= threshold)), mode
        ) as stage:
            loss = Loss.MARGIN if run_index % 2 else Loss.LOG_ODDS
            run_apgd(stage.task, create_loss_objective(stage.task, loss, stage.task.targets), config.long_steps)


class ClassRuns:
    """Runs that raise a logit difference, with a row for each selected pair of an image and a candidate class.

    Selections are N×M masks. A pair's gap is kappa minus its clean difference; the nearest pairs have closed most of
    it.
    """

    def __init__(
        self, progress: Progress, config: EffortConfig, mode: GradientMode, thresholds: StageThresholds
    ) -> None:
        """Select the candidate classes of the task of `progress`, and start each at its clean logit difference."""
        self._progress, self._config, self._mode, self._thresholds = progress, config, mode, thresholds
        self._candidates = CandidateClasses.from_task(progress.task)
        self._differences = self._candidates.clean_differences.clone()  # The best logit difference of each pair.

    def run_smoothed_stages(self, mask: Tensor) -> None:
        """Screen every class of the masked images by smoothed ascent, and give the nearest ones a long run."""
        selected = self._progress.select_active(mask)[:, None].expand_as(self._differences)
        self._run_smoothed_ascent("smoothed-screening", selected, _SMOOTHED_SCREENING)
        selected = self._select_pairs(self._differences, _SMOOTHED_THRESHOLD, mask)
        self._run_smoothed_ascent("smoothed-class", selected, Schedule(self._config.long_steps))

    def run_every_class(self, mask: Tensor) -> None:
        """Give every class of the masked images a smoothed run, for scores that cannot show which is nearest."""
        selected = self._progress.select_active(mask)[:, None].expand_as(self._differences)
        self._run_smoothed_ascent(
            "smoothed-class", selected, Schedule(_RESTART_STEPS, first_step_size=1.5, noise_scale=0.3)
        )

    def run_apgd_stages(self, mask: Tensor) -> None:
        """Give a long APGD run to the nearest classes. With reliable gradients, a short run selects them."""
        is_reliable = self._progress.select_active(mask & ~self._thresholds.is_unreliable)
        selected = self._select_pairs(self._screen_linearly(is_reliable), _LONG_RUN_THRESHOLD, mask)
        self._run_apgd("apgd", selected, _SHORT_STEPS)
        selected = self._select_pairs(self._differences, _LONG_RUN_THRESHOLD, mask & self._thresholds.is_nonlinear)
        self._run_apgd("apgd", selected & self._compute_entry_mask(_LONG_RUN_FACTOR), self._config.long_steps)

    def run_apgd_restarts(self, mask: Tensor) -> None:
        """Restart APGD, under two losses, towards the classes of the masked images that are nearly reached."""
        restart_count = self._config.restart_count
        self._run_apgd("apgd-restart", self._select_restart_pairs(mask), _RESTART_STEPS, restart_count)
        # A difference can flatten just below zero, as in an ensemble, where lowering every other class still helps.
        selected = self._select_restart_pairs(mask & self._thresholds.is_nonlinear)
        rows, columns = selected.nonzero().repeat(restart_count, 1).T
        with self._progress.enter_stage("apgd-targeted", rows, self._mode) as stage:
            targets = self._candidates.classes[rows, columns]
            run_apgd(stage.task, create_loss_objective(stage.task, Loss.LOG_ODDS, targets), _RESTART_STEPS)

    def _select_restart_pairs(self, mask: Tensor) -> Tensor:
        """Return the N×M mask of the masked images' classes that are near enough to an error to be restarted."""
        selected = self._select_pairs(self._differences, _RESTART_THRESHOLD, mask)
        return selected & self._compute_entry_mask(_RESTART_FACTOR)

    def _compute_entry_mask(self, error_factor: float) -> Tensor:
        """Return the N×M mask of pairs with at most `compute_max_open_fractions(error_factor)` of their gap left."""
        max_open_fractions = self._thresholds.compute_max_open_fractions(error_factor)
        return self._reaches_fraction(self._differences, 1 - max_open_fractions[:, None])

    def _select_pairs(self, differences: Tensor, min_fraction: float, mask: Tensor) -> Tensor:
        """Return the N×M mask of the active masked images' pairs whose `differences` close `min_fraction` of the gap.

        The effort's `threshold_scale` scales the part of the gap that may remain.
        """
        threshold = 1 - (1 - min_fraction) * self._config.threshold_scale
        return self._reaches_fraction(differences, threshold) & self._progress.select_active(mask)[:, None]

    def _reaches_fraction(self, differences: Tensor, fraction: float | Tensor) -> Tensor:
        """Return where the N×M logit `differences` close at least `fraction` of their clean gap to kappa."""
        clean = self._candidates.clean_differences
        return differences - clean >= fraction * (self._progress.task.kappa - clean)

    def _record_differences(self, rows: Tensor, columns: Tensor, differences: Tensor) -> None:
        """Keep `differences[i]` as the best logit difference of the pair (`rows[i]`, `columns[i]`) if it is higher."""
        self._differences.view(-1).scatter_reduce_(0, rows * self._differences.shape[1] + columns, differences, "amax")

    def _run_apgd(self, name: str, selected: Tensor, steps: int, start_count: int = 1) -> None:
        """Run APGD from `start_count` starts on each `selected` pair, as stage `name`, and record the results."""
        rows, columns = selected.nonzero().repeat(start_count, 1).T
        with self._progress.enter_stage(name, rows, self._mode) as stage:
            objective = self._candidates.create_objective(stage.task, rows, columns)
            self._record_differences(rows, columns, run_apgd(stage.task, objective, steps))

    def _run_smoothed_ascent(self, name: str, selected: Tensor, schedule: Schedule) -> None:
        """Run smoothed ascent from the image on each `selected` pair, as stage `name`, and record the results."""
        rows, columns = selected.nonzero().T
        with self._progress.enter_stage(name, rows, self._mode) as stage:
            objective = self._candidates.create_objective(stage.task, rows, columns)
            differences = run_smoothed_ascent(stage.task, objective, stage.task.images, schedule)
            self._record_differences(rows, columns, differences)

    def _screen_linearly(self, mask: Tensor) -> Tensor:
        """Return N×M linearized differences: each pair's value at the best point of the ball, were the model linear.

        After each gradient step, pairs with a low value are dropped, apart from each image's best. Those, and the
        images outside `mask`, get -inf.
        """
        linearized = torch.full_like(self._differences, -torch.inf)
        rows, columns = mask[:, None].expand_as(linearized).nonzero().T
        points = None
        for min_fraction, step_size in _SCREENING_STEPS:
            with self._progress.enter_stage("screening", rows, self._mode) as stage:
                task = stage.task
                points = task.sample_random_points() if points is None else points
                differences, gradients = self._candidates.create_objective(task, rows, columns)(points)
                differences = differences.nan_to_num(-torch.inf)
                self._record_differences(rows, columns, differences)
                full_step = task.eps * task.norm.compute_steepest_direction(gradients)
                gains = compute_inner_products(gradients, task.project(task.images + full_step) - points)
                linearized.fill_(-torch.inf)
                linearized[rows, columns] = differences + gains.flatten()
                is_best = torch.zeros_like(linearized, dtype=torch.bool).scatter_(1, linearized.argmax(1, True), True)
                is_retained = self._reaches_fraction(linearized, min_fraction) | is_best
                retained = (is_retained[rows, columns] & gradients.flatten(1).any(dim=1)).nonzero()[:, 0]
                rows, columns, points = (
                    rows[retained],
                    columns[retained],
                    task.project(points + step_size * full_step)[retained],
                )
        return linearized
