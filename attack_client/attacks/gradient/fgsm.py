"""The fast gradient sign method (FGSM)."""

from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.losses import Loss


def fgsm(task: GradientTask, *, loss: Loss = Loss.LOG_ODDS) -> None:
    """One steepest-ascent step of length eps (Goodfellow et al. 2015).

    Costs one gradient query and one forward query. `loss` is the function to maximize.
    """
    run_gradient_ascent(task, task.images, bind_loss(task, loss), steps=1, step_size=1)


ATTACK = Attack(fgsm, Access.GRADIENT, norms=("linf", "l2"), queries=lambda _: 2, surrogates=Surrogates.OPTIONAL)
