"""The 8-bit images to try in place of an adversarial example, each inside the example's threat model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attack_client.engine.norms import LINF_NORM
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance
from attack_client.storage.image_codec import is_quantized
from zoogate.arrays import Floats, Pixels, to_unit_range

# An example lies just past the decision boundary, so a longer perturbation compensates for the rounding error.
_NEAREST_SCALES = (1, 1.02, 1.05, 1.1, 1.25, 1.5, 2, 4)
# Stochastic rounding preserves, on average, the values below half a level that rounding to nearest removes.
_STOCHASTIC_SCALES = (1, 1.1, 1.25, 1.5, 2, 2, 4, 4)
MAX_CANDIDATES = len(_NEAREST_SCALES) + len(_STOCHASTIC_SCALES)
_BISECTION_STEPS = 14
_TIE_BREAKING_DITHER = 0.01  # Values of equal magnitude must not all cross a rounding threshold together.
_OFF_GRID_MARGIN = 1e-4  # In levels. It covers the float32 rounding of a level.


class RoundedExample(NamedTuple):
    pixels: Pixels  # uint8 C×H×W.
    distance: float  # From the clean image.


def generate_candidates(example: Floats, image: Floats, threat: ThreatModel) -> Iterator[RoundedExample]:
    """Yield at most `MAX_CANDIDATES` distinct 8-bit versions of `example` that `threat` allows around `image`.

    `image` is the clean image, and both are C×H×W in [0,1]. Plain rounding comes first, then longer perturbations, then
    stochastic rounding with a fixed seed. No candidate is checked on a model.
    """
    ball = _Ball(image, threat)
    perturbation = (example.astype(np.float64) - image) * 255
    rng = np.random.default_rng(0)
    seen_contents = {image.tobytes()}

    def generate_roundings() -> Iterator[RoundedExample | None]:
        """Yield roundings of ever larger multiples of the perturbation: to nearest, and then stochastic.

        None means that no fraction of that multiple is inside the ball.
        """
        offsets = 0.5 + _TIE_BREAKING_DITHER * (rng.random(image.shape) - 0.5)
        for scale in _NEAREST_SCALES:
            candidate = ball.round_perturbation(scale * perturbation, offsets)
            yield candidate or ball.shrink_perturbation(scale * perturbation, offsets)
            if candidate is None:  # A larger scale would be shrunk to the same point.
                break
        for scale in _STOCHASTIC_SCALES:
            offsets = rng.random(image.shape)
            candidate = ball.round_perturbation(scale * perturbation, offsets)
            yield candidate or ball.shrink_perturbation(scale * perturbation, offsets)

    for candidate in filter(None, generate_roundings()):
        content = to_unit_range(candidate.pixels).tobytes()
        if content not in seen_contents:
            seen_contents.add(content)
            yield candidate


class _Ball:
    """The 8-bit images that `threat` allows around `image`. Around an 8-bit image, distances count exact levels."""

    def __init__(self, image: Floats, threat: ThreatModel) -> None:
        """Compute the 8-bit levels that each value of `image` may take: within eps for L∞, and otherwise all."""
        self._image = image
        self._threat = replace(threat, is_uint8=is_quantized(image))
        levels = image.astype(np.float64) * 255
        self._levels = np.rint(levels) if self._threat.is_uint8 else levels
        radius = 255.0
        if threat.norm is LINF_NORM and threat.eps is not None:
            radius = threat.eps * 255 + (1e-9 if self._threat.is_uint8 else -_OFF_GRID_MARGIN)
        self._min_levels = np.ceil(self._levels - radius).clip(0, 255)
        self._max_levels = np.floor(self._levels + radius).clip(0, 255)

    def round_perturbation(self, perturbation: Floats, offsets: Floats) -> RoundedExample | None:
        """Return the 8-bit image floor(clean image + `perturbation` + `offsets`), or None if it is outside the ball.

        Both arguments are in 8-bit levels, and `offsets` is in [0,1). Each pixel is clipped to its allowed levels.
        """
        levels = np.floor(self._levels + perturbation + offsets)
        pixels = levels.clip(self._min_levels, self._max_levels).astype(np.uint8)
        distance = compute_allowed_distance(to_unit_range(pixels), self._image, self._threat)
        return None if distance is None else RoundedExample(pixels, distance)

    def shrink_perturbation(self, perturbation: Floats, offsets: Floats) -> RoundedExample | None:
        """Return the rounding of the largest fraction of `perturbation` that is inside the ball, or None if none is."""
        inside, outside = 0.0, 1.0
        best_candidate = None
        for _ in range(_BISECTION_STEPS):
            fraction = (inside + outside) / 2
            candidate = self.round_perturbation(fraction * perturbation, offsets)
            if candidate is None:
                outside = fraction
            else:
                inside, best_candidate = fraction, candidate
        return best_candidate
