"""The basic iterative method (BIM)."""

from attack_client.attacks.components.parameter_types import StepSize
from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count


def bim(task: GradientTask, *, steps: Count = 20, step_size: StepSize = 0.25, loss: Loss = Loss.LOG_ODDS) -> None:
    """Projected steepest ascent from the clean image (Kurakin et al. 2017).

    It maximizes `loss` in `steps` steps of `step_size` × eps. Costs one gradient query per step, and one forward query.
    """
    run_gradient_ascent(task, task.images, bind_loss(task, loss), steps, step_size)


ATTACK = Attack(
    bim,
    Access.GRADIENT,
    norms=("linf", "l2"),
    queries=lambda settings: settings["steps"] + 1,
    surrogates=Surrogates.OPTIONAL,
)
