"""The radii at which an attack runs on one sample."""

from collections.abc import Iterator
from math import inf

from attack_client.engine.sample_state import SampleState

MAX_RADII = 15
_RELATIVE_PRECISION = 0.01


def iterate_radii(sample: SampleState) -> Iterator[float]:
    """Yield the radius of each run of the attack on `sample`. Finish a run before taking the next radius.

    There is one with --eps, and one of infinity for a minimum-norm attack. Otherwise the radius doubles until a run
    succeeds, and is then bisected to within 1%, in at most MAX_RADII runs.
    """
    threat = sample.config.threat
    max_radius = threat.compute_max_radius(sample.image.shape)
    if not sample.config.searches_radius:
        yield inf if threat.eps is None else min(threat.get_attack_radius(threat.eps), max_radius)
        return
    failed_radius, radius = 0.0, min(threat.norm.get_initial_radius(sample.image.shape), max_radius)
    for _ in range(MAX_RADII):
        if sample.threat.is_uint8 or threat.norm.is_discrete:
            radius = sample.threat.get_attack_radius(radius + 1e-6)
            if radius <= failed_radius:
                return
        yield radius
        if not sample.has_succeeded_within(radius):
            failed_radius = radius
        distance = sample.nearest.distance
        if failed_radius >= min(max_radius, distance * (1 - _RELATIVE_PRECISION)):
            return
        radius = min(2 * radius, max_radius) if distance == inf else (failed_radius + distance) / 2
