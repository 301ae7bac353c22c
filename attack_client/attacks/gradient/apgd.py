"""Auto-PGD (APGD)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from attack_client.attacks.sparse.l1_apgd import run_l1_apgd
from attack_client.engine.contract import Attack
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import L1_NORM
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count

ObjectiveFunction = Callable[[Tensor], tuple[Tensor, Tensor]]  # Maps points to their objective values and gradients.

_MOMENTUM = 0.25  # The paper's 1 - α.
_MIN_INCREASE_FRACTION = 0.75  # The paper's rho: the step size is halved unless more steps than this raised the value.


class ApgdLoss(StrEnum):
    CROSS_ENTROPY = "cross-entropy"
    DLR = "dlr"
    TARGETED_DLR = "targeted-dlr"


def apgd(
    task: GradientTask,
    *,
    steps: Count = 100,
    restarts: Count = 1,
    loss: ApgdLoss = ApgdLoss.CROSS_ENTROPY,
    rivals: Count = 9,
) -> None:
    """PGD with momentum, which halves each image's step size when its loss stalls (Croce and Hein 2020).

    In an untargeted attack, `targeted-dlr` runs once towards each of the `rivals` most likely wrong classes, and any
    misclassification is a success. Each run costs `steps` + 1 gradient queries. For L1 it is the variant of Croce and
    Hein (2021), with sparse steps in balls of 3, 2 and 1 eps. `loss` is the function to maximize, and `restarts` the
    number of times that the runs are made.
    """
    oracle_loss = Loss.LOG_ODDS if loss == ApgdLoss.CROSS_ENTROPY else Loss.DLR
    targets_by_run: Sequence[Tensor | None] = [task.targets]
    if loss == ApgdLoss.TARGETED_DLR and task.targets is None:
        targets_by_run = task.get_candidate_classes(rivals).unbind(dim=1)
    run_ascent = run_l1_apgd if task.norm is L1_NORM else run_apgd
    for _ in range(restarts):
        for targets in targets_by_run:
            run_ascent(task, create_loss_objective(task, oracle_loss, targets), steps)


def create_loss_objective(task: GradientTask, loss: Loss, targets: Tensor | None) -> ObjectiveFunction:
    """Return a function that queries the oracle at points, and returns their N values of `loss` and its gradients.

    `targets` has each row's target class. Pass None only for an untargeted task.
    """

    def query_objective(points: Tensor) -> tuple[Tensor, Tensor]:
        """Query `points`, and return each row's value of `loss` and its gradient."""
        logits, gradient = task.oracle.query_gradient(points, loss, targets)
        return loss(logits, task.labels, targets), gradient

    return query_objective


def run_apgd(task: GradientTask, objective: ObjectiveFunction, steps: int) -> Tensor:
    """Maximize `objective` from a random point on the ball's surface. Return the highest value of each row.

    It costs `steps` + 1 calls of `objective`.
    """

    def evaluate_objective(points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the N×1×1×1 values of `objective` at `points`, with -inf for NaN, and its gradients."""
        value, gradient = objective(points)
        return value.nan_to_num(-torch.inf).view(-1, 1, 1, 1), gradient

    perturbation = task.sample_random_points() - task.images
    perturbation = perturbation * task.eps / task.norm.compute_norm(perturbation).clip(min=1e-12)
    points = previous_points = task.project(task.images + perturbation)
    value, gradient = evaluate_objective(points)
    best_points, best_value, best_gradient = points, value, gradient
    step_size = 2 * task.eps
    momentum = 0.0  # The first step has none.
    is_halved = torch.ones_like(value, dtype=torch.bool)

    for interval in _iterate_checkpoint_intervals(steps):
        increase_count = torch.zeros_like(value)
        checkpoint_value = best_value
        for _ in range(interval):
            pgd_points = task.project(points + step_size * task.norm.compute_steepest_direction(gradient))
            next_points = task.project(pgd_points + momentum * (2 * points - previous_points - pgd_points))
            previous_points, previous_value = points, value
            points, momentum = next_points, _MOMENTUM
            value, gradient = evaluate_objective(points)
            increase_count += value > previous_value
            is_better = value > best_value
            best_points = points.where(is_better, best_points)
            best_gradient = gradient.where(is_better, best_gradient)
            best_value = value.where(is_better, best_value)

        is_oscillating = increase_count <= _MIN_INCREASE_FRACTION * interval  # The paper's condition 1.
        is_stalled = ~is_halved & (best_value <= checkpoint_value)  # Condition 2.
        is_halved = is_oscillating | is_stalled
        step_size = step_size / (1 + is_halved)
        points = best_points.where(is_halved, points)
        gradient = best_gradient.where(is_halved, gradient)
    return best_value.flatten()


def _iterate_checkpoint_intervals(steps: int) -> Iterator[int]:
    """Yield the step counts between checkpoints: 22% of `steps`, then 3% fewer each time, down to 6%."""
    interval = max(int(0.22 * steps), 1)
    decrement = max(int(0.03 * steps), 1)
    min_interval = max(int(0.06 * steps), 1)
    remaining_steps = steps
    while remaining_steps > 0:
        yield min(interval, remaining_steps)
        remaining_steps -= interval
        interval = max(interval - decrement, min_interval)


def _count_queries(settings: Mapping[str, Any]) -> int:
    """Return the most gradient queries that `apgd` spends on one image with `settings`."""
    run_count = settings["rivals"] if settings["loss"] == ApgdLoss.TARGETED_DLR else 1
    return int(settings["restarts"] * run_count * (settings["steps"] + 1))


ATTACK = Attack(apgd, Access.GRADIENT, norms=("linf", "l2", "l1"), queries=_count_queries)
