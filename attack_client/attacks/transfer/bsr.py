"""Block shuffle and rotation (BSR)."""

from functools import partial
from math import cos, radians, sin
from typing import Annotated

import numpy as np
from numpy.random import Generator

from attack_client.attacks.components.parameter_types import Fraction, StepSize
from attack_client.attacks.gradient.ascent import bind_loss, run_gradient_ascent
from attack_client.attacks.transfer.input_transforms import PADDING_COORDINATE, create_warped_gradient
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.arrays import Floats, Ints
from zoogate.losses import Loss
from zoogate.settings import Between, Count


def bsr(
    task: GradientTask,
    *,
    steps: Count = 10,
    step_size: StepSize = 0.15,
    momentum: Fraction = 1.0,
    copies: Count = 20,
    strips: Annotated[int, Between(1, 16)] = 3,
    degrees: Annotated[float, Between(0, 180)] = 24.0,
    narrowest: Count = 32,
) -> None:
    """MIM with each gradient summed over copies whose blocks are shuffled and rotated (Wang et al. 2024).

    Each axis is cut into `strips` parts, and the maximum rotation is `degrees`. If strips of `narrowest` pixels do not
    fit, both are reduced in proportion. Costs each surrogate `copies` gradient queries per step, and the victim one
    query. It takes `steps` steps of `step_size` × eps, and `momentum` is the decay of earlier gradients.
    """
    max_strip_count = max(min(task.images.shape[2:]) // narrowest, 1)
    strip_count = min(strips, max_strip_count)
    warp = partial(sample_block_warp, strip_count, degrees * strip_count / strips)
    compute_gradient = create_warped_gradient(task, warp, bind_loss(task, Loss.LOG_ODDS), copies)
    run_gradient_ascent(task, task.images, compute_gradient, steps, step_size, momentum)


def sample_block_warp(
    strip_count: int, max_degrees: float, rng: Generator, height: int, width: int
) -> tuple[Floats, Floats]:
    """Return the source row and column of each output pixel, both `height`×`width`, for one random BSR warp.

    It shuffles `strip_count` strips, rotates each by up to `max_degrees`, and shuffles the blocks within it.
    """
    is_transposed = rng.random() >= 0.5
    if is_transposed:
        height, width = width, height
    center_column = (width - 1) / 2
    row_parts, column_parts = [], []
    for strip in _sample_shuffled_strips(rng, height, strip_count):
        angle = radians(rng.uniform(-max_degrees, max_degrees))
        center_row = (strip[0] + strip[-1]) / 2
        y = (strip - center_row)[:, None]
        x = np.concatenate(_sample_shuffled_strips(rng, width, strip_count)) - center_column
        rotated_y = y * cos(angle) - x * sin(angle)
        rotated_x = y * sin(angle) + x * cos(angle)
        row_parts.append(np.where(abs(rotated_y) <= len(strip) / 2, rotated_y + center_row, PADDING_COORDINATE))
        column_parts.append(rotated_x + center_column)
    rows, columns = np.concatenate(row_parts), np.concatenate(column_parts)
    return (columns.T, rows.T) if is_transposed else (rows, columns)


def _sample_shuffled_strips(rng: Generator, size: int, strip_count: int) -> list[Ints]:
    """Cut the indices of an axis into strips of random widths, and return those that are not empty, shuffled."""
    cumulative_widths = rng.uniform(1, 2, strip_count).cumsum()
    cut_indices = np.rint(size * cumulative_widths[:-1] / cumulative_widths[-1]).astype(int)
    strips = np.split(np.arange(size), cut_indices)
    return [strips[index] for index in rng.permutation(strip_count) if len(strips[index])]


ATTACK = Attack(
    bsr,
    Access.GRADIENT,
    norms=("linf", "l2"),
    queries=lambda settings: settings["steps"] * settings["copies"],
    surrogates=Surrogates.REQUIRED,
)
