"""Learns from rejections alone how far apart queries must be."""

from math import exp, log

# Spacings are root-mean-square changes of a pixel value.
_INITIAL_SPACING, _MIN_SPACING, _MAX_SPACING = 1 / 64, 1e-5, 0.5
_TARGET_REJECTION_RATE = 0.1
_MAX_LOG_STEP, _MIN_LOG_STEP = log(2), log(1.05)
_STEPS_BEFORE_DOUBLING = 3


class SpacingEstimator:
    """A bisection, on a logarithmic scale, for the spacing at which a tenth of the queries are rejected.

    Rejections are random, and a detector's memory changes, so it never ends: its step halves at each reversal down to
    `_MIN_LOG_STEP`, and doubles again after several steps in one direction.
    """

    def __init__(self) -> None:
        """Start at the initial spacing, with the largest step."""
        self.spacing = _INITIAL_SPACING
        self._log_step = _MAX_LOG_STEP
        self._direction = self._streak_length = 0

    def record_rejection_rate(self, rejection_rate: float) -> None:
        """Raise `spacing` by one step if `rejection_rate`, measured at it, is above 0.1, and lower it if it is below.

        The step halves when the direction reverses, and doubles after several moves in one direction.
        """
        if rejection_rate == _TARGET_REJECTION_RATE:
            return
        direction = 1 if rejection_rate > _TARGET_REJECTION_RATE else -1
        self._streak_length = self._streak_length + 1 if direction == self._direction else 1
        if direction == -self._direction:
            self._log_step = max(self._log_step / 2, _MIN_LOG_STEP)
        elif self._streak_length > _STEPS_BEFORE_DOUBLING:
            self._log_step = min(self._log_step * 2, _MAX_LOG_STEP)
        self._direction = direction
        self.spacing = min(max(self.spacing * exp(direction * self._log_step), _MIN_SPACING), _MAX_SPACING)
