"""The Adam optimizer (Kingma and Ba 2015), for NumPy arrays and torch tensors."""

from typing import Any, cast

from zoogate.arrays import Array

_BETA1, _BETA2 = 0.9, 0.999
_MEAN_RATE, _SQUARE_RATE = 0.1, 0.001  # 1 - beta, without the rounding error of the subtraction.


class Adam:
    """Adam's moment estimates. The caller applies the learning rate and the update."""

    def __init__(self) -> None:
        """Start with zero moments; they take the shape of the first gradient."""
        self._first_moment: Any = 0
        self._second_moment: Any = 0
        self._step_count: Any = 0

    def compute_update(self, gradient: Array, mask: Any = 1) -> Array:
        """Record `gradient`, and return the bias-corrected update, whose coordinates have a magnitude of about 1.

        Where `mask` is 0, the update is 0, and the moments and the step count of that coordinate do not change.
        """
        self._step_count = self._step_count + mask
        self._first_moment = self._first_moment + _MEAN_RATE * mask * (gradient - self._first_moment)
        self._second_moment = self._second_moment + _SQUARE_RATE * mask * (gradient * gradient - self._second_moment)
        first_moment = self._first_moment / (1 - _BETA1**self._step_count + 1e-12)
        second_moment = self._second_moment / (1 - _BETA2**self._step_count + 1e-12)
        return cast(Array, mask * first_moment / (second_moment**0.5 + 1e-9))
