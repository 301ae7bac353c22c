"""Bit-depth reduction of the input."""

from typing import Annotated

from torch import Tensor

from model_server.defenses.contract import Backward, Defense, Draws, Model, bpda
from zoogate.settings import Between


def apply_bit_depth(
    model: Model,
    images: Tensor,
    draws: Draws,
    *,
    bits: Annotated[int, Between(1, 8)] = 4,
    backward: Backward = Backward.STAND_IN,
) -> Tensor:
    """Round each channel to the nearest of 2^bits levels (Xu et al. 2018).

    Return the logits of `model` for the rounded images. `backward` selects the gradient of the rounding: the identity
    (BPDA), or the exact one, which is zero.
    """
    max_level = 2**bits - 1
    return model(bpda((images.clamp(0, 1) * max_level).round() / max_level, images, backward))


DEFENSE = Defense(apply_bit_depth, stand_in="identity")
