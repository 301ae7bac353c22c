from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attack_client.engine.norms import NORMS
from attack_client.engine.threat_model import ThreatModel
from attack_client.export.rounding import MAX_CANDIDATES, generate_candidates

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


@given(st.sampled_from(list(ORDERS)), st.integers(1, 100), st.booleans(), st.integers(0, 2**32))
def test_candidates_are_distinct_and_inside_the_ball(norm, half_levels, is_quantized, seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(0, 256, (3, 4, 4))
    image = (levels / 255 if is_quantized else rng.random(levels.shape)).astype(np.float32)
    eps = float(Fraction(half_levels, 510))
    direction = rng.normal(size=image.shape)
    example = (image + 0.999 * eps * direction / np.linalg.norm(direction.ravel(), ORDERS[norm])).clip(0, 1)
    candidates = list(generate_candidates(example.astype(np.float32), image, ThreatModel(NORMS[norm], eps)))
    assert len({candidate.pixels.tobytes() for candidate in candidates}) == len(candidates) <= MAX_CANDIDATES
    assert candidates or half_levels < 4 or (not is_quantized and norm != "linf")
    for pixels, distance in candidates:
        difference = (pixels - levels) / 255 if is_quantized else (pixels / np.float32(255)).astype(float) - image
        actual_distance = np.linalg.norm(difference.ravel(), ORDERS[norm])
        assert 0 < actual_distance <= eps + 1e-12
        assert np.isclose(distance, actual_distance)
