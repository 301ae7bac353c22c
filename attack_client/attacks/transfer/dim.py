"""The diverse inputs method (DIM)."""

from typing import Annotated

from attack_client.attacks.components.parameter_types import Fraction, StepSize
from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.attacks.transfer.input_transforms import create_resize_and_pad_warp, create_warped_gradient
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Between, Count


def dim(
    task: GradientTask,
    *,
    steps: Count = 10,
    step_size: StepSize = 0.15,
    momentum: Fraction = 1.0,
    chance: Fraction = 0.7,
    smallest: Annotated[float, Between(0.1, 1)] = 0.85,
) -> None:
    """MIM with each gradient taken through a random resizing and padding (Xie et al. 2019).

    `chance` is the probability of the transformation, and `smallest` its minimum scale. Costs each surrogate one
    gradient query per step, and the victim one query. It takes `steps` steps of `step_size` × eps, and `momentum` is
    the decay of earlier gradients.
    """
    warp = create_resize_and_pad_warp(min_scale=smallest, probability=chance)
    compute_gradient = create_warped_gradient(task, warp, bind_loss(task, Loss.LOG_ODDS))
    run_gradient_ascent(task, task.images, compute_gradient, steps, step_size, momentum)


ATTACK = Attack(
    dim,
    Access.GRADIENT,
    norms=("linf", "l2"),
    queries=lambda settings: settings["steps"],
    surrogates=Surrogates.REQUIRED,
)
