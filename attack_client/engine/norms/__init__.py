"""The registry of norms. A new threat model is a subclass of `Norm` in a module here, and an entry in `NORMS`."""

from typing import Any

from attack_client.engine.norms.base import Norm
from attack_client.engine.norms.l0 import L0_NORM
from attack_client.engine.norms.lp import L1_NORM, L2_NORM, LINF_NORM, is_whole_pixel_level
from attack_client.engine.norms.patch import PATCH_NORM
from attack_client.engine.norms.transforms import CORRUPTIONS_NORM, SPATIAL_NORM, TransformNorm
from zoogate.arrays import Array

__all__ = [
    "CORRUPTIONS_NORM",
    "L0_NORM",
    "L1_NORM",
    "L2_NORM",
    "LINF_NORM",
    "NORMS",
    "PATCH_NORM",
    "Norm",
    "TransformNorm",
    "add_tolerance",
    "format_distance",
    "format_norm",
    "is_whole_pixel_level",
    "project_to_feasible_set",
]

NORMS: dict[str, Norm] = {
    norm.name: norm for norm in (LINF_NORM, L2_NORM, L1_NORM, L0_NORM, PATCH_NORM, SPATIAL_NORM, CORRUPTIONS_NORM)
}


def format_norm(norm: str) -> str:
    """Return the display name of the norm named `norm`, such as L∞."""
    return NORMS[norm].display_name


def format_distance(distance: float, norm: str) -> str:
    """Return `distance` as reports show it under the norm named `norm`, such as "8/255"."""
    return NORMS[norm].format_distance(distance)


def add_tolerance(radius: Any) -> Any:
    """Widen `radius` for comparisons with float32 distances. The verification has no tolerance."""
    return radius * (1 + 1e-5) + 1e-7


def project_to_feasible_set(norm: Norm, point: Array, image: Array, radius: Any) -> Array:
    """Project `point` into the ball around `image`, and into [0,1]."""
    inside: Array = (image + norm.project_onto_ball(point - image, radius)).clip(0, 1)
    return inside
