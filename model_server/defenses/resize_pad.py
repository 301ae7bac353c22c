"""Random resizing and padding of the input."""

from typing import Annotated

import torch
from torch import Tensor

from model_server.defenses.contract import Defense, Draws, Model
from zoogate.settings import Between


def apply_resize_pad(
    model: Model, images: Tensor, draws: Draws, *, smallest: Annotated[float, Between(0.25, 0.99)] = 0.875
) -> Tensor:
    """Shrink each image by a random factor, and pad it back with black at a random offset (Xie et al. 2018).

    Return the logits of `model` for the padded images. The factor is uniform between `smallest` and 1.
    """
    size_fraction, row_offset, column_offset = draws.uniform(images, 3).double().unbind(dim=1)
    scale = smallest + (1 - smallest) * size_fraction
    resized_rows = _resize_and_pad_axis(images, 2, scale, row_offset)
    return model(_resize_and_pad_axis(resized_rows, 3, scale, column_offset))


def _resize_and_pad_axis(images: Tensor, axis: int, scale: Tensor, offset_fraction: Tensor) -> Tensor:
    """Shrink `axis` (2 or 3) of each image by its `scale`, by nearest neighbour, and zero-pad it to its old length.

    `offset_fraction`, in [0,1), is the part of the padding that comes first. Both have one value for each image.
    """
    length = images.shape[axis]
    resized_length = (scale * length).long().clamp(min=1)[:, None]
    offset = (offset_fraction[:, None] * (length - resized_length + 1)).long()
    positions = torch.arange(length, device=images.device) - offset
    source_indices = ((2 * positions + 1) * length // (2 * resized_length)).clamp(0, length - 1)
    is_inside = (positions >= 0) & (positions < resized_length)
    shape = (len(images), 1, length, 1) if axis == 2 else (len(images), 1, 1, length)
    return images.gather(axis, source_indices.view(shape).expand_as(images)) * is_inside.view(shape)


DEFENSE = Defense(apply_resize_pad, random=True)
