"""The grid search of Engstrom et al. 2019, "Exploring the Landscape of Spatial Robustness"."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np

from attack_client.engine.contract import Attack
from attack_client.engine.transform_contract import Transform, TransformSet, TransformTask
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.settings import Between

_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


def spatial(
    task: TransformTask,
    *,
    shift: str = "10%",
    angles: Annotated[int, Between(2, 361)] = 31,
    offsets: Annotated[int, Between(2, 25)] = 7,
) -> TransformSet:
    """The worst case of a grid of rotations up to --eps degrees (default 30) and translations up to `shift` pixels.

    The grid has `angles` rotations, and `offsets` translations along each axis.
    """
    max_shift = _parse_shift(shift, min(task.card.shape[1:]))
    shifts = np.unique(np.rint(np.linspace(-max_shift, max_shift, offsets)))
    rotations = np.linspace(-task.eps, task.eps, angles).round(10).clip(-task.eps, task.eps)
    grid = np.stack(np.meshgrid(rotations, shifts, shifts), -1).reshape(-1, 3)
    grid = grid[grid.any(axis=1)]  # The identity is the clean check.
    # Large transforms succeed most often, so they come first. A low-discrepancy term keeps neighbours apart.
    magnitudes = (grid / (task.eps, max_shift or 1, max_shift or 1)) ** 2 @ (2, 1, 1)
    order = np.argsort(np.arange(len(grid)) * _GOLDEN_RATIO_CONJUGATE % 1 - magnitudes, kind="stable")
    transforms = [
        Transform(f"angle={angle:.5g},x={x:.0f},y={y:.0f}", abs(angle), (angle, x, y))
        for angle, x, y in (grid[order] + 0.0).tolist()  # The sum turns -0.0 into 0.0.
    ]
    return TransformSet(
        transforms,
        apply_transforms=_warp_image,
        compute_reference=partial(_compute_reference, task.eps, max_shift),
        variant=f"translation ≤ {format_count(max_shift, 'pixel')}",
        settings={"shift": max_shift, "angles": angles, "offsets": offsets},
    )


def _parse_shift(shift: str, side: int) -> int:
    """Return `shift`, such as "3" or "10%" of `side`, in pixels. Raise InvalidInput unless that is below `side`."""
    match = re.fullmatch(r"(\d{1,6})|(\d{1,3}(?:\.\d+)?) ?%", shift)
    if match:
        pixel_count = int(match[1]) if match[1] else round(float(match[2]) / 100 * side)
        if pixel_count < side:
            return pixel_count
    raise InvalidInput(
        f"spatial: shift must be an integer from 0 to {side - 1}, or a percentage of {side} pixels; got {shift!r}.",
        code="invalid_setting",
        parameter="shift",
        value=shift,
        hint="For example, shift=3 or shift=10%.",
    )


def _warp_image(sample: int, image: Floats, transforms: Sequence[Transform]) -> Floats:
    """Return N×C×H×W: `image` under each of `transforms`, whose parameters are (degrees, x, y). `sample` is unused.

    It is rotated counterclockwise about the center, and then moved right by x and down by y. Bilinear, with black fill.
    """
    channel_count, height, width = image.shape
    degrees, x, y = np.array([transform.parameters for transform in transforms], np.float32).T[..., None, None]
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rows = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2 - y
    columns = np.arange(width, dtype=np.float32) - (width - 1) / 2 - x
    # The coordinates are those of `padded`, whose border is black.
    source_rows = (cosine * rows + (height + 1) / 2 + sine * columns).clip(0, height + 1)
    source_columns = (cosine * columns + (width + 1) / 2 - sine * rows).clip(0, width + 1)
    padded = np.zeros((channel_count, height + 3, width + 3), np.float32)
    padded[:, 1:-2, 1:-2] = image
    top, left = np.floor(source_rows), np.floor(source_columns)
    indices, pixels = top.astype(np.intp) * (width + 3) + left.astype(np.intp), padded.reshape(channel_count, -1)
    corners = [pixels.take(indices + offset, axis=1) for offset in (0, 1, width + 3, width + 4)]
    upper, lower = (start + (source_columns - left) * (end - start) for start, end in (corners[:2], corners[2:]))
    return np.ascontiguousarray((upper + (source_rows - top) * (lower - upper)).clip(0, 1).swapaxes(0, 1))


def _compute_reference(
    max_degrees: float, max_shift: int, sample: int, image: Floats, transform: Transform
) -> Floats | None:
    """Apply `transform` with SciPy in float64, for the verification. Return None if it exceeds a limit."""
    from scipy import ndimage

    degrees, x, y = transform.parameters
    if abs(degrees) > max_degrees or max(abs(x), abs(y)) > max_shift:
        return None
    angle, center = np.radians(degrees), (np.array(image.shape[1:]) - 1) / 2
    matrix = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    offset = center - matrix @ np.add(center, (y, x))
    warp_channel = partial(ndimage.affine_transform, matrix=matrix, offset=offset, order=1, mode="grid-constant")
    return np.stack([warp_channel(channel) for channel in image])


ATTACK = Attack(
    spatial,
    Access.LABEL,
    norms=("spatial",),
    queries=lambda settings: settings["angles"] * settings["offsets"] ** 2,
    threat_settings=("shift",),
)
