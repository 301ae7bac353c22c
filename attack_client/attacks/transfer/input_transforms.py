"""Random geometric transformations of the input, and the gradient through them."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import grid_sample

from attack_client.attacks.gradient.ascent import GradientFunction
from attack_client.engine.gradient_contract import GradientTask
from zoogate.arrays import Floats

# Samples a transformation for a height and a width. Returns the source row and the source column of each output pixel.
Warp = Callable[[Generator, int, int], tuple[Floats, Floats]]

PADDING_COORDINATE = -2.0  # A source coordinate outside the image, which reads as black.


def create_warped_gradient(
    task: GradientTask, warp: Warp, compute_gradient: GradientFunction, copies: int = 1
) -> GradientFunction:
    """Return the function that sums `compute_gradient`, back-propagated through `copies` random warps of each point."""
    height, width = task.images.shape[2:]

    def sample_grid(rng: Generator) -> Floats:
        """Return one warp as `grid_sample` takes it: H×W×2, with x and y in [-1,1]."""
        rows, columns = warp(rng, height, width)
        return np.stack(np.broadcast_arrays((2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1), axis=2)

    def compute_warped_gradient(points: Tensor) -> Tensor:
        """Return the gradient at `points`, summed over `copies` random warps and mapped back through each."""
        total_gradient = torch.zeros_like(points)
        points = points.detach().requires_grad_()
        for _ in range(copies):
            grids = np.array([sample_grid(rng) for rng in task.rngs], np.float32)
            warped = grid_sample(points, torch.from_numpy(grids).to(points.device), align_corners=False)
            total_gradient += torch.autograd.grad(warped, points, compute_gradient(warped.detach()))[0]
        return total_gradient

    return compute_warped_gradient


def create_resize_and_pad_warp(min_scale: float, probability: float) -> Warp:
    """Return DIM's transformation: with `probability`, downscale by a factor in [`min_scale`, 1] and pad randomly."""

    def sample_warp(rng: Generator, height: int, width: int) -> tuple[Floats, Floats]:
        """Return the source rows, H×1, and the source columns, 1×W, of one random resizing and padding."""
        scale = rng.uniform(min_scale, 1) if rng.random() < probability else 1
        rows = _sample_padded_axis(rng, height, scale)
        columns = _sample_padded_axis(rng, width, scale)
        return rows[:, None], columns[None]

    return sample_warp


def _sample_padded_axis(rng: Generator, size: int, scale: float) -> Floats:
    """Return the source coordinates along an axis that is resized by `scale`, and placed at a random offset.

    There is one for each of the `size` output pixels; those in the padding are `PADDING_COORDINATE`.
    """
    resized_size = max(int(scale * size), 1)
    indices = np.arange(size) - rng.integers(size - resized_size + 1)
    coordinates = ((indices + 0.5) * size / resized_size - 0.5).clip(0, size - 1)
    return np.where((indices >= 0) & (indices < resized_size), coordinates, PADDING_COORDINATE)
