"""How far from success an image may be, and still enter a stage of `auto`."""

from torch import Tensor

from attack_client.attacks.gradient.adaptive.effort_config import EffortConfig

UNRELIABLE_ERROR = 0.3  # The prediction error from which gradients count as unreliable.
_MIN_OPEN_FRACTION = 0.02
_NEARLY_LINEAR_ERROR = 0.06  # Below it, short runs converge, and neither long runs nor noise add to them.


class StageThresholds:
    """Selects images by their prediction error: how far the probe's loss changes were from first-order predictions.

    The higher it is, the more a further run may gain, and so the farther from success an image may be.
    """

    def __init__(self, config: EffortConfig, prediction_errors: Tensor, is_approximate: bool) -> None:
        """Classify each image's gradients as unreliable or nonlinear by its entry of `prediction_errors`.

        With approximate gradients, or an exhaustive `config`, every image counts as unreliable.
        """
        self._errors = prediction_errors.clip(min=UNRELIABLE_ERROR if is_approximate or config.is_exhaustive else 0)
        self._scale = config.threshold_scale
        self.is_unreliable = self._errors >= UNRELIABLE_ERROR
        self.is_nonlinear = self._errors >= _NEARLY_LINEAR_ERROR

    def compute_max_open_fractions(self, error_factor: float) -> Tensor:
        """Return, for each image, the largest remaining fraction of its gap (see `Progress`) that admits it to a stage.

        It is 0.02 plus `error_factor` × its prediction error, all times the effort's `threshold_scale`.
        """
        return self._scale * (_MIN_OPEN_FRACTION + error_factor * self._errors)
