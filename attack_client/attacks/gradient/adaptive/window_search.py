"""Random search from a given point, on a whole batch. It needs no gradient."""

import numpy as np
import torch
from torch import Tensor

from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import LINF_NORM
from zoogate.losses import Loss

_FIRST_SIDE, _LAST_SIDE = 0.2, 0.07  # Fractions of the image's shorter side.
_L2_WINDOW_NORM = 0.15  # In radii.


def run_window_search(task: GradientTask, start: Tensor, steps: int) -> None:
    """Push one random square window up or down in each channel, and keep the change if the margin rises.

    Costs `steps` + 1 score queries.
    """
    channels, height, width = task.images.shape[1:]
    samples = np.empty((len(start), steps, 2 + channels), np.float32)
    for row, rng in zip(samples, task.rngs, strict=True):
        rng.random(dtype=np.float32, out=row)
    uniforms = torch.from_numpy(samples).to(start.device)
    signs = (2 * (uniforms[..., 2:] < 0.5) - 1)[..., None, None]

    def query_margins(points: Tensor) -> Tensor:
        """Query the logits of `points`, and return their N×1×1×1 margins, with -inf for NaN."""
        margins = Loss.MARGIN(task.oracle.query_logits(points), task.labels, task.targets)
        return margins.nan_to_num(-torch.inf).view(-1, 1, 1, 1)

    best_points, best_margins = start, query_margins(start)
    for step in range(steps):
        side = max(round(min(height, width) * (_FIRST_SIDE + (_LAST_SIDE - _FIRST_SIDE) * step / steps)), 1)
        in_rows = _compute_interval_mask(uniforms[:, step, 0], side, height)
        in_columns = _compute_interval_mask(uniforms[:, step, 1], side, width)
        window = in_rows[:, None, :, None] & in_columns[:, None, None, :]
        amplitude = 2 if task.norm is LINF_NORM else _L2_WINDOW_NORM / (side * channels**0.5)
        points = task.project((best_points + amplitude * task.eps * signs[:, step] * window).clip_(0, 1))
        margins = query_margins(points)
        best_points = points.where(margins > best_margins, best_points)
        best_margins = margins.maximum(best_margins)


def _compute_interval_mask(uniforms: Tensor, length: int, size: int) -> Tensor:
    """Return N×`size`: an interval of `length` in each row, at the position that its uniform number selects."""
    offsets = torch.arange(size, device=uniforms.device) - (uniforms[:, None] * (size - length + 1)).floor()
    return (offsets >= 0) & (offsets < length)
