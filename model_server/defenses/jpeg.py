"""JPEG compression of the input."""

from io import BytesIO
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from model_server.defenses.contract import Backward, Defense, Draws, Model, bpda
from zoogate.arrays import Pixels
from zoogate.settings import Between


def apply_jpeg(
    model: Model,
    images: Tensor,
    draws: Draws,
    *,
    quality: Annotated[int, Between(1, 100)] = 75,
    backward: Backward = Backward.STAND_IN,
) -> Tensor:
    """Encode and decode each image with Pillow's JPEG codec (Dziugaite et al. 2016).

    Return the logits of `model` for the decoded images. A lower `quality` compresses more. `backward` selects the
    gradient of the codec: the identity (BPDA), or the exact one, which is zero.
    """
    pixels = (images.detach().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy(force=True)
    decoded = np.stack([_encode_and_decode(image, quality) for image in pixels])
    compressed = torch.from_numpy(decoded).to(images.device).permute(0, 3, 1, 2).contiguous() / 255
    return model(bpda(compressed, images, backward))


def _encode_and_decode(image: Pixels, quality: int) -> Pixels:
    """Return an H×W×C uint8 `image` after a JPEG round trip at `quality`."""
    buffer = BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(buffer, "JPEG", quality=quality)
    with Image.open(buffer, formats=["JPEG"]) as decoded:
        return np.asarray(decoded).reshape(image.shape)


DEFENSE = Defense(apply_jpeg, stand_in="identity")
