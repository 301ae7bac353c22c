"""Projected steepest ascent: the loop of FGSM, BIM, PGD, MIM, DIM, TI and BSR."""

from collections.abc import Callable

from torch import Tensor

from attack_client.engine.gradient_contract import FeasibleSet, GradientTask
from attack_client.engine.norms import L1_NORM
from zoogate.losses import Loss

GradientFunction = Callable[[Tensor], Tensor]  # Maps points to the gradients of the loss to maximize.


def run_gradient_ascent(
    task: GradientTask,
    points: Tensor,
    compute_gradient: GradientFunction,
    steps: int,
    step_size: float,
    momentum: float = 0,
) -> None:
    """Take `steps` projected steepest-ascent steps from `points`, and submit the last iterate to the victim.

    `compute_gradient` gives each gradient, `step_size` is a multiple of eps, and `momentum` is the decay of earlier
    gradients.
    """
    task.oracle.submit_examples(compute_last_iterate(task, points, compute_gradient, steps, step_size, momentum))


def compute_last_iterate(
    feasible_set: FeasibleSet,
    points: Tensor,
    compute_gradient: GradientFunction,
    steps: int,
    step_size: float,
    momentum: float = 0,
) -> Tensor:
    """Return `points` after `steps` projected steps of length `step_size` × eps.

    With `momentum`, each step follows the decayed sum of the L1-normalized gradients (Dong et al. 2018).
    """
    step_length = step_size * feasible_set.eps
    velocity = points.new_zeros(())
    for _ in range(steps):
        gradient = compute_gradient(points)
        if momentum:
            velocity = momentum * velocity + gradient / L1_NORM.compute_norm(gradient).clip(min=1e-30)
        else:
            velocity = gradient
        direction = feasible_set.norm.compute_steepest_direction(velocity)
        points = feasible_set.project(points.addcmul(direction, step_length))
    return points


def bind_loss(task: GradientTask, loss: Loss) -> GradientFunction:
    """Return the function that queries the oracle for the gradient of `loss`."""

    def query_gradient(points: Tensor) -> Tensor:
        _, gradient = task.oracle.query_gradient(points, loss)
        return gradient

    return query_gradient
