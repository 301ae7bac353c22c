"""Rounding to real 8-bit images, for NumPy and torch alike."""

from typing import Any, cast

from attack_client.engine.norms import Norm, add_tolerance
from zoogate.arrays import Array, get_array_namespace

_BISECTION_STEPS = 12


def to_uint8(points: Array) -> Array:
    """Round `points` in [0,1] to uint8 levels from 0 to 255."""
    xp = get_array_namespace(points)
    return cast(Array, xp.asarray((points * 255).round(), dtype=xp.uint8))


def quantize_uint8(points: Array) -> Array:
    """Round `points` in [0,1] to the nearest multiple of 1/255, as float32."""
    xp = get_array_namespace(points)
    levels = xp.asarray((points * 255).round(), dtype=xp.float32)
    # On CUDA, torch divides by a Python number as a product with its reciprocal, which can differ in the last bit.
    return cast(Array, levels / xp.full((), 255, dtype=xp.float32, device=points.device))


def quantize_within_ball(points: Array, images: Array, norm: Norm, radius: Any) -> Array:
    """Return `points` rounded to multiples of 1/255: to the nearest, or towards the image if that leaves the ball.

    `images` is one image or one per point, and `radius` is a float or N×1×1×1 in float64.
    """
    nearest = quantize_uint8(points)
    if norm.is_discrete:  # An image's value may differ from its level in the last bit, which would count as a change.
        return cast(Array, get_array_namespace(points).where(nearest == quantize_uint8(images), images, nearest))
    was_inside = norm.compute_norm(points - images) <= add_tolerance(radius)
    has_left_ball = (was_inside & ~_is_within_radius(((nearest - images) * 255).round(), norm, radius)).reshape(-1)
    if has_left_ball.any():
        origins = images[has_left_ball] if images.ndim == points.ndim else images
        radii = radius if isinstance(radius, float) else radius[has_left_ball]
        levels = _round_inwards((points[has_left_ball] - origins) * 255, norm, radii)
        nearest[has_left_ball] = quantize_uint8(origins + levels / 255)
    return nearest


def _is_within_radius(levels: Any, norm: Norm, radius: Any) -> Any:
    """Return N×1×1×1: whether each perturbation, given in 8-bit `levels`, has a norm of at most `radius`."""
    xp = get_array_namespace(levels)
    return norm.compute_norm(xp.asarray(levels, dtype=xp.float64)) / 255 <= radius


def _round_inwards(levels: Any, norm: Norm, radius: Any) -> Any:
    """Round perturbations, given in 8-bit `levels`, to integers that stay within `radius`.

    Bisect, for each point, the fraction from which a level is rounded away from the image.
    """
    xp = get_array_namespace(levels)
    positions = xp.arange(len(levels[0].reshape(-1)), dtype=xp.float64, device=levels.device)
    magnitudes = abs(levels) + 0.01 * (positions * 0.618034 % 1).reshape(levels.shape[1:])  # A dither breaks ties.
    inside = xp.full((len(levels), 1, 1, 1), -0.01, dtype=xp.float64, device=levels.device)
    outside = xp.full_like(inside, 0.5)
    for _ in range(_BISECTION_STEPS):
        middle = (inside + outside) / 2
        fits = _is_within_radius(xp.floor(magnitudes + middle), norm, radius)
        inside, outside = xp.where(fits, middle, inside), xp.where(fits, outside, middle)
    return xp.sign(levels) * xp.floor(magnitudes + inside).clip(min=0)
