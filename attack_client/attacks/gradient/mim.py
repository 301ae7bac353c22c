"""The momentum iterative method (MIM)."""

from attack_client.attacks.components.parameter_types import Fraction, StepSize
from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count


def mim(
    task: GradientTask,
    *,
    steps: Count = 20,
    step_size: StepSize = 0.25,
    momentum: Fraction = 1.0,
    loss: Loss = Loss.LOG_ODDS,
) -> None:
    """Projected steepest ascent along the accumulated normalized gradients (Dong et al. 2018).

    `step_size` is a multiple of eps, and `momentum` is the paper's decay factor. Costs one gradient query per step, and
    one forward query. It maximizes `loss` in `steps` steps.
    """
    run_gradient_ascent(task, task.images, bind_loss(task, loss), steps, step_size, momentum)


ATTACK = Attack(
    mim,
    Access.GRADIENT,
    norms=("linf", "l2"),
    queries=lambda settings: settings["steps"] + 1,
    surrogates=Surrogates.OPTIONAL,
)
