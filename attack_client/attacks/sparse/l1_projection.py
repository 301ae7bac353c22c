"""The projection onto the intersection of an L1 ball with [0,1] (Croce and Hein 2021), for NumPy and torch alike."""

from typing import Any, cast

from attack_client.engine.norms import L1_NORM, LINF_NORM
from zoogate.arrays import Array, get_array_namespace

_BISECTION_STEPS = 12


def project_onto_l1_box(perturbation: Array, image: Array, radius: Any) -> Array:
    """Return the nearest perturbation that has an L1 norm of at most `radius`, and keeps `image` in [0,1].

    It is a soft threshold, capped at each value's distance to its bound. The threshold is bisected, and the two last
    solutions are interpolated so that the norm is `radius`.
    """
    xp = get_array_namespace(perturbation)
    signs, magnitudes = xp.sign(perturbation), abs(perturbation)
    limits = abs((image + signs).clip(0, 1) - image)

    def apply_threshold(threshold: Any) -> Any:
        """Return the magnitudes minus `threshold`, clipped between 0 and each value's distance to its bound."""
        return xp.minimum((magnitudes - threshold).clip(min=0), limits)

    upper_threshold = LINF_NORM.compute_norm(magnitudes)
    lower_threshold = 0 * upper_threshold
    for _ in range(_BISECTION_STEPS):
        threshold = (lower_threshold + upper_threshold) / 2
        is_outside = apply_threshold(threshold).sum(axis=(-3, -2, -1), keepdims=True) > radius
        lower_threshold = xp.where(is_outside, threshold, lower_threshold)
        upper_threshold = xp.where(is_outside, upper_threshold, threshold)
    inside = apply_threshold(upper_threshold)
    excess = apply_threshold(lower_threshold) - inside
    fraction = (radius - L1_NORM.compute_norm(inside)) / L1_NORM.compute_norm(excess).clip(min=1e-20)
    return cast(Array, signs * (inside + fraction.clip(0, 1) * excess))
