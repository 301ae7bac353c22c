"""Keeps a population of probes on the decision boundary, without queries of its own."""

from math import exp

_MAX_STREAK_GAIN = 64


class RadiusController:
    """A feedback controller that adjusts `radius` so that about half of the probes are adversarial.

    For a planar boundary, 1 / radius² grows by a constant with each probe, which gives its expected decrease.
    """

    def __init__(self, radius: float, max_radius: float, population_size: int) -> None:
        """Start at `radius`, which may grow to `max_radius`. Each update follows `population_size` probes."""
        self.radius, self._max_radius, self._population_size = radius, max_radius, population_size
        self._decrease_gain = 1.0  # The integral term: the observed decrease as a multiple of the expected one.
        self._streak_gain, self._previous_mean_sign = 1, 0.0

    def update_radius(
        self, mean_sign: float, spread: float, step_size: float, gain: float = 0.8, integral_gain: float = 0.2
    ) -> None:
        """Update `radius` after a population whose `mean_sign` is 1 if all probes were adversarial, and -1 if none.

        `spread` is the probes' length relative to the perturbation's, and `step_size` is that of the direction. `gain`
        is the fraction of the estimated error that is corrected at once; `integral_gain` adapts the expected decrease.
        """
        # While whole populations stay on one side of the boundary, the correction doubles.
        is_streak = abs(mean_sign) == 1 and mean_sign == self._previous_mean_sign
        self._streak_gain = min(2 * self._streak_gain, _MAX_STREAK_GAIN) if is_streak else 1
        self._previous_mean_sign = mean_sign
        log_radius_error = 1.5 * mean_sign * (1 + mean_sign**2) * spread * step_size * self._streak_gain
        expected_decrease = self._population_size * step_size**2 / 2.4
        decrease_gain = self._decrease_gain + integral_gain * log_radius_error / expected_decrease
        self._decrease_gain = _clamp_value(decrease_gain, 0, 3)
        correction = _clamp_value(gain * log_radius_error, -0.7, 0.7)
        self.radius *= exp(-correction - self._decrease_gain * expected_decrease * (1 - mean_sign**4))
        self.radius = _clamp_value(self.radius, 1e-9, self._max_radius)


def _clamp_value(value: float, minimum: float, maximum: float) -> float:
    return min(max(value, minimum), maximum)
