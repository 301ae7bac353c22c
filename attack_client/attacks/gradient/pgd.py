"""Projected gradient descent (PGD)."""

from attack_client.attacks.components.parameter_types import StepSize
from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count


def pgd(
    task: GradientTask,
    *,
    steps: Count = 20,
    step_size: StepSize = 0.25,
    restarts: Count = 1,
    loss: Loss = Loss.LOG_ODDS,
) -> None:
    """Projected steepest ascent from a uniformly random point of the ball (Madry et al. 2018).

    Each of the `restarts` runs maximizes `loss` in `steps` steps of `step_size` × eps, and costs one gradient query per
    step, and one forward query.
    """
    for _ in range(restarts):
        run_gradient_ascent(task, task.sample_random_points(), bind_loss(task, loss), steps, step_size)


ATTACK = Attack(
    pgd,
    Access.GRADIENT,
    norms=("linf", "l2"),
    queries=lambda settings: settings["restarts"] * (settings["steps"] + 1),
    surrogates=Surrogates.OPTIONAL,
    starts=lambda settings: settings["restarts"],
)
