"""Random noise on the input, against query-based attacks."""

from torch import Tensor

from model_server.defenses.contract import Defense, Draws, Model, Sigma


def apply_noise(model: Model, images: Tensor, draws: Draws, *, sigma: Sigma = 0.02) -> Tensor:
    """Add independent Gaussian noise to each query (Qin et al. 2021).

    Return the logits of `model` for the noisy images, which are not clipped. `sigma` is the noise's standard deviation,
    for pixels in [0,1].
    """
    return model(images + sigma * draws.normal(images, *images.shape[1:]))


DEFENSE = Defense(apply_noise, random=True)
