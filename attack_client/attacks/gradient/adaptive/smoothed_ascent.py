"""Projected ascent on gradients that are taken at noisy copies of the iterate."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.attacks.gradient.apgd import ObjectiveFunction
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import L2_NORM, LINF_NORM

# These and the defaults of `Schedule` were tuned on `trades_smallcnn`, on the first 1,000 MNIST test images.
_MOMENTUM = 0.6
_BLUR_SIDES = (1, 3, 5)  # Successive steps use white noise, and noise that is averaged over such squares.
_L2_NOISE_NORM = 4  # In radii. Noise that is projected into an L2 ball is too faint to smooth anything.


@dataclass(frozen=True)
class Schedule:
    """Step sizes are in radii. They and the noise fall on a cosine, the noise to zero."""

    steps: int
    noise_scale: float = 1.0
    first_step_size: float = 1.0
    last_step_size: float = 0.15


def run_smoothed_ascent(task: GradientTask, objective: ObjectiveFunction, start: Tensor, schedule: Schedule) -> Tensor:
    """Maximize `objective` from `start` with gradients at noisy points, and return each row's last value.

    It costs `schedule.steps` gradient queries. Noise activates units that are flat at the iterate, so the mean gradient
    is informative on plateaus and at thresholds.
    """
    noise_fields = _sample_noise_fields(task)
    points, velocity, last_step = start, torch.zeros_like(start), max(schedule.steps - 1, 1)
    for step in range(schedule.steps):
        # Shifted copies of one field are nearly independent, and need no more random numbers from the host.
        shift = (7 * step + step // 11, 11 * step + step // 7)
        noise = noise_fields[step % len(noise_fields)].roll(shift, dims=(2, 3))
        probes = points.add(noise, alpha=compute_cosine_decay(schedule.noise_scale, 0, step, last_step))
        values, gradients = objective(task.project(probes) if task.norm is LINF_NORM else probes.clip_(0, 1))
        gradient_norms = task.norm.dual.compute_norm(gradients).clip(min=1e-30)
        velocity = velocity.mul_(_MOMENTUM).addcdiv_(gradients, gradient_norms)
        step_size = compute_cosine_decay(schedule.first_step_size, schedule.last_step_size, step, last_step)
        points = task.project(points.addcmul(task.norm.compute_steepest_direction(velocity), task.eps, value=step_size))
    return values.nan_to_num(-torch.inf)


def _sample_noise_fields(task: GradientTask) -> list[Tensor]:
    """Return one N×C×H×W field for each of `_BLUR_SIDES`, at a noise scale of 1."""
    channels, height, width = task.images.shape[1:]
    border = max(_BLUR_SIDES) - 1
    samples = np.empty((len(task.images), channels, height + border, width + border), np.float32)
    for row, rng in zip(samples, task.rngs, strict=True):
        rng.standard_normal(dtype=np.float32, out=row)
    white_noise = torch.from_numpy(samples).to(task.images.device)
    if not len(white_noise):
        return [task.images]
    fields = [side * avg_pool2d(white_noise, side, stride=1)[..., :height, :width] for side in _BLUR_SIDES]
    if task.norm is LINF_NORM:
        return [task.eps * field for field in fields]
    return [_L2_NOISE_NORM * task.eps * L2_NORM.compute_steepest_direction(field) for field in fields]
