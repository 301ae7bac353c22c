"""Resizes and crops an image to the model's input size, with the rounding of the model's source library."""

import math
from collections.abc import Collection

from PIL import Image

from attack_client.data.torch_resize import resize_like_torch
from zoogate.model_card import Framing, ModelCard

type ImageSize = tuple[int, int]  # Width and height, in Pillow's order.


def resize_and_crop(image: Image.Image, card: ModelCard) -> Image.Image:
    """Return `image` resized as `card.framing` specifies, then center-cropped or padded to `card.shape`."""
    _, height, width = card.shape
    resized = _resize_image(image, compute_resized_size(image.size, card), card.framing)
    left = _compute_crop_offset(resized.width, width, card.framing)
    top = _compute_crop_offset(resized.height, height, card.framing)
    border_color = card.framing.border_color
    if border_color:
        canvas = Image.new(resized.mode, (width, height), border_color if resized.mode == "RGB" else border_color[0])
        canvas.paste(resized, (-left, -top))
        return canvas
    return resized.crop((left, top, left + width, top + height))


def compute_resized_size(size: ImageSize, card: ModelCard) -> ImageSize:
    """Return the size of an image of `size` after the resize and before the crop."""
    width, height = size
    target_height, target_width = (math.floor(side / card.framing.crop_fraction) for side in card.shape[1:])
    if card.framing.squash:
        return target_width, target_height
    # For a square input timm uses torchvision, which truncates. For other inputs it rounds.
    if target_width == target_height and not card.framing.border_color:
        shorter_side = min(size)
        return target_width * width // shorter_side, target_height * height // shorter_side
    ratios = (width / target_width, height / target_height)
    ratio = max(ratios) if card.framing.border_color else min(ratios)
    return max(round(width / ratio), 1), max(round(height / ratio), 1)


def describe_preprocessing(sizes: Collection[ImageSize], card: ModelCard) -> list[str]:
    """Return a note on how images of `sizes` are resized and cropped or padded, or no note if they are unchanged."""
    _, height, width = card.shape
    is_padded = bool(card.framing.border_color)
    if len(sizes) > 1:
        return [f"images of several sizes resized and {'padded' if is_padded else 'cropped'} to {width}×{height}"]
    (size,) = sizes
    resized_size = compute_resized_size(size, card)
    steps = []
    if resized_size != size:
        steps.append(f"resized from {size[0]}×{size[1]} to {resized_size[0]}×{resized_size[1]}")
    if resized_size != (width, height):
        steps.append(f"{'padded to' if is_padded else 'cropped to the central'} {width}×{height}")
    return [f"images {' and '.join(steps)}"] if steps else []


def _resize_image(image: Image.Image, size: ImageSize, framing: Framing) -> Image.Image:
    """Return `image` at `size` (width, height), resampled as torch or as Pillow does, according to `framing`."""
    if framing.torch_resampling and image.mode in ("L", "RGB"):
        return resize_like_torch(image, size, framing.interpolation)
    return image.resize(size, Image.Resampling[framing.interpolation.upper()])


def _compute_crop_offset(side: int, crop_side: int, framing: Framing) -> int:
    """Return the offset of a center crop along one axis. It is negative if the image is padded."""
    if side < crop_side:
        return -((crop_side - side) // 2)
    return (side - crop_side) // 2 if framing.floor_crop else round((side - crop_side) / 2)
