"""The sizes of threat models that allow a finite set of transforms, in place of a ball of perturbations."""

from typing import Any, ClassVar, Never

from attack_client.data.corruptions import MAX_SEVERITY
from attack_client.engine.norms.base import Norm
from zoogate.errors import InvalidInput


class TransformNorm(Norm):
    """A size that is a parameter of the transform. Pixels do not determine it, so it has no geometry."""

    default_eps: ClassVar[float]
    max_eps: ClassVar[float]
    eps_hint: ClassVar[str]

    def compute_norm(self, *arguments: Any, **keywords: Any) -> Never:
        """Raise NotImplementedError: a set of transforms has no distance between images."""
        raise NotImplementedError(f"{self.name} has no distance between images")

    compute_verified_norm = project_onto_ball = compute_norm

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        return float("inf")  # No size reaches every image.

    def parse_eps(self, raw_value: float | str) -> float:
        """Return the value of --eps, which lies between 1 and `max_eps`; a smaller one is meant for another norm."""
        eps = super().parse_eps(raw_value)
        if not 1 <= eps <= self.max_eps:
            message = f"--eps must be from 1 to {self.max_eps:g} for {self.name}; got {raw_value}."
            raise InvalidInput(message, code="eps_out_of_range", parameter="--eps", value=raw_value, hint=self.eps_hint)
        return eps


class Spatial(TransformNorm):
    name = "spatial"
    display_name = "rotation"
    default_eps, max_eps = 30, 180
    eps_hint = "It is the largest rotation, in degrees. `--set shift=N` gives the largest translation, in pixels."

    def __reduce__(self) -> str:
        return "SPATIAL_NORM"

    def format_distance(self, distance: float) -> str:
        return f"{distance:.4g}°"


class Corruptions(TransformNorm):
    name = "corruptions"
    display_name = "corruption severity"
    default_eps = max_eps = MAX_SEVERITY
    eps_hint = "It is the highest severity."

    def __reduce__(self) -> str:
        return "CORRUPTIONS_NORM"

    def parse_eps(self, raw_value: float | str) -> float:
        """Return the value of --eps, which is an integer severity."""
        eps = super().parse_eps(raw_value)
        if eps % 1:
            message = f"--eps must be an integer for {self.name}; got {raw_value}."
            raise InvalidInput(
                message, code="eps_not_an_integer", parameter="--eps", value=raw_value, hint=self.eps_hint
            )
        return eps


SPATIAL_NORM, CORRUPTIONS_NORM = Spatial(), Corruptions()
