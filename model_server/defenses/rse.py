"""Random self-ensemble: noise inside the network."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from model_server.defenses.contract import Defense, Draws, Model, Noise, Passes, Sigma, sample_logits


def apply_rse(
    model: Model, images: Tensor, draws: Draws, *, input_sigma: Sigma = 0.2, sigma: Sigma = 0.1, passes: Passes = 50
) -> Tensor:
    """Add Gaussian noise before each convolution, and average the logits of many passes (Liu et al. 2018).

    It only averages `passes` forward passes: `model` must add the noise that `get_noise` declares. Its standard
    deviation is `input_sigma` before the first convolution, and `sigma` before the others.
    """
    return sample_logits(model, images, passes).mean(dim=1)  # The runtime adds the noise that `get_noise` declares.


def get_noise(settings: Mapping[str, Any]) -> Noise:
    """Return the standard deviations that the runtime adds before the convolutions."""
    return Noise(settings["input_sigma"], settings["sigma"])


DEFENSE = Defense(apply_rse, random=True, convolution_noise=get_noise)
