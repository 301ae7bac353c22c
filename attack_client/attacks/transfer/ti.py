"""The translation-invariant method (TI)."""

import torch
from torch import Tensor

from attack_client.attacks.components.parameter_types import Fraction, StepSize
from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.attacks.transfer.input_transforms import create_resize_and_pad_warp, create_warped_gradient
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.losses import Loss
from zoogate.settings import Count


def ti(
    task: GradientTask,
    *,
    steps: Count = 10,
    step_size: StepSize = 0.15,
    momentum: Fraction = 1.0,
    kernel: Fraction = 15 / 224,
    chance: Fraction = 0.7,
) -> None:
    """DIM with each gradient convolved with a Gaussian kernel (Dong et al. 2019).

    `kernel` is the kernel's width as a fraction of the image's side. `chance` is the probability of DIM's
    transformation, so 0 gives TI-MIM. Costs each surrogate one gradient query per step, and the victim one query. It
    takes `steps` steps of `step_size` × eps, and `momentum` is the decay of earlier gradients.
    """
    height, width = task.images.shape[2:]
    row_filter = _create_gaussian_filter(height, kernel).to(task.images.device)
    column_filter = _create_gaussian_filter(width, kernel).to(task.images.device)
    warp = create_resize_and_pad_warp(min_scale=0.85, probability=chance)
    compute_gradient = create_warped_gradient(task, warp, bind_loss(task, Loss.LOG_ODDS))

    def compute_smoothed_gradient(points: Tensor) -> Tensor:
        """Return the gradient at `points`, convolved with the Gaussian kernel."""
        return row_filter @ compute_gradient(points) @ column_filter

    run_gradient_ascent(task, task.images, compute_smoothed_gradient, steps, step_size, momentum)


def _create_gaussian_filter(size: int, kernel_fraction: float) -> Tensor:
    """Return the `size`×`size` convolution matrix of one axis. The kernel is truncated at 3 standard deviations."""
    kernel_radius = max(round(kernel_fraction * size / 2 - 0.5), 1)
    offsets = (torch.arange(size)[:, None] - torch.arange(size)) / kernel_radius
    return (-0.5 * (3 * offsets) ** 2).exp() * (offsets.abs() <= 1)


ATTACK = Attack(
    ti,
    Access.GRADIENT,
    norms=("linf", "l2"),
    queries=lambda settings: settings["steps"],
    surrogates=Surrogates.REQUIRED,
)
