"""Finds the size at which data is stored, for a model that declares no input shape."""

from collections.abc import Collection
from contextlib import AbstractContextManager

from PIL import Image

from attack_client.data.image_files import get_displayed_size
from zoogate.errors import InvalidInput

type ImageShape = tuple[int, int, int]  # Channels, height, width.


def infer_array_shape(shape: tuple[int, ...], location: str) -> ImageShape:
    """Return C×H×W for one image of `shape`, which is H×W, H×W×C or C×H×W.

    It is H×W×C only if the last axis is 1 or 3 and the first is neither. Raise InvalidInput for any other rank.
    """
    if len(shape) == 2:
        return 1, shape[0], shape[1]
    if len(shape) != 3:
        raise InvalidInput(
            f"{location} has rows of shape {shape}, which are not images.",
            code="invalid_image_shape",
            value=shape,
            hint="Use N×C×H×W, N×H×W×C or N×H×W.",
        )
    if shape[2] in (1, 3) and shape[0] not in (1, 3):
        return shape[2], shape[0], shape[1]
    return shape[0], shape[1], shape[2]


def read_file_shape(opener: AbstractContextManager[Image.Image]) -> ImageShape:
    """Return C×H×W of an image file, after its EXIF orientation is applied."""
    with opener as image:
        width, height = get_displayed_size(image)
        return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width


def select_common_shape(shapes: Collection[ImageShape], location: str) -> ImageShape:
    """Return the one size of `shapes`, with their largest channel count. Raise InvalidInput if the sizes differ."""
    sizes = sorted({shape[1:] for shape in shapes})
    if len(sizes) > 1:
        raise InvalidInput(
            f"{location} has the sizes {sizes[0]} and {sizes[-1]}, and the model declares no input size.",
            code="mixed_image_sizes",
            hint="Set `size`, or resize and crop the images first.",
        )
    return max(shapes)
