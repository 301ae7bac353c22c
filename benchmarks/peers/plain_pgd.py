"""L∞ PGD in plain torch. As a program, prints its CPU seconds per gradient on the `pooling` network."""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.networks import IMAGE_SIZES, build_network

EPS = 1e-5  # Too small to change a prediction, so that every image takes every step.
STEPS = 20  # The default of `pgd`.


def update_points(points: Tensor, gradient: Tensor, images: Tensor) -> Tensor:
    """Take one sign step, and project onto the ball around `images` and onto [0,1]."""
    perturbation = (points + EPS / 4 * gradient.sign() - images).clamp(-EPS, EPS)
    return (images + perturbation).clamp(0, 1)


def run_pgd(
    model: Callable[[Tensor], Tensor],
    images: Tensor,
    labels: Tensor,
    update: Callable[[Tensor, Tensor, Tensor], Tensor] = update_points,
) -> Tensor:
    """Return the points after `STEPS` steps of cross-entropy ascent from a random start."""
    points = (images + torch.empty_like(images).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(STEPS):
        loss = nn.functional.cross_entropy(model(points.requires_grad_()), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, points)
        points = update(points.detach(), gradient, images)
    return points


def measure_cpu_seconds(batch_size: int) -> float:
    """Return the CPU seconds per image and step of `run_pgd` on one thread, at `batch_size`."""
    torch.set_num_threads(1)  # Idle OpenMP threads spin, which would count against this side.
    model = build_network("pooling")
    images = torch.rand(batch_size, 3, IMAGE_SIZES["pooling"], IMAGE_SIZES["pooling"])
    labels = model(images).argmax(dim=1)
    run_pgd(model, images, labels)
    gradient_count = 0
    start_time = time.process_time()
    while time.process_time() - start_time < 1:
        run_pgd(model, images, labels)
        gradient_count += STEPS * batch_size
    return (time.process_time() - start_time) / gradient_count


if __name__ == "__main__":
    print(measure_cpu_seconds(int(sys.argv[1])))
