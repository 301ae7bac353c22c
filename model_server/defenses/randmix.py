"""Randomised discretisation, in its soft form."""

from typing import Annotated

from torch import Tensor

from model_server.defenses.contract import Defense, Draws, Model, Passes, Sigma, sample_logits
from zoogate.settings import Between

_SHARPNESS = 40  # The paper's 10, and its noise of 32/255, are for pixels in [-1,1].


def apply_randmix(
    model: Model,
    images: Tensor,
    draws: Draws,
    *,
    sigma: Sigma = 16 / 255,
    colours: Annotated[int, Between(2, 64)] = 5,
    passes: Passes = 10,
) -> Tensor:
    """Quantise noisy copies to a palette sampled from the image, and average the logits (Zhang and Liang 2019).

    `sigma` is the standard deviation of the noise on the pixels and on the palette, `colours` the size of the palette,
    and `passes` the number of copies.
    """

    def quantize_to_palette(copies: Tensor) -> Tensor:
        """Replace each noisy pixel by a softmax mixture of `colours` noisy pixels of its image."""
        pixels = copies.flatten(2)
        channel_count, pixel_count = pixels.shape[1:]
        palette_indices = (
            (draws.uniform(copies, 1, colours).double() * pixel_count).long().expand(-1, channel_count, -1)
        )
        palette = pixels.gather(2, palette_indices) + sigma * draws.normal(copies, channel_count, colours)
        noisy_pixels = pixels + sigma * draws.normal(copies, channel_count, pixel_count)
        distances = (noisy_pixels[:, :, None] - palette[..., None]).square().sum(dim=1)
        return (palette @ (-_SHARPNESS * distances).softmax(dim=1)).view(copies.shape)

    return sample_logits(lambda copies: model(quantize_to_palette(copies)), images, passes).mean(dim=1)


DEFENSE = Defense(apply_randmix, random=True)
