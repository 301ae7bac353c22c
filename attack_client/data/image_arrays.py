"""Converts the rows of an image array, in any common layout, to the model's input."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from attack_client.data.npy import LazyArray
from attack_client.data.preprocessing import describe_preprocessing, resize_and_crop
from zoogate.arrays import Floats, Pixels, to_unit_range
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

# A wrong scale is visible in the first images. The others are validated when they are read.
BYTES_CHECKED_ON_OPEN = 32 * 2**20
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, which Pillow uses for image files.


@dataclass(frozen=True)
class ImageArray:
    """A stored array of images, with the card of the model that they are converted for."""

    array: LazyArray
    is_channels_last: bool
    card: ModelCard
    location: str  # The file and array name, for error messages.

    def __len__(self) -> int:
        return self.array.shape[0]

    def read_image(self, sample: int) -> Floats:
        """Return the image at index `sample` as a new float32 array in [0,1] with the model's input shape.

        Raise InvalidInput if its stored pixels are out of range.
        """
        stored_pixels = self._read_stored_pixels(sample)
        check_pixel_range(stored_pixels, f"{self.location}, image {sample}")
        return convert_pixels(stored_pixels, self.card)

    def describe_conversions(self) -> list[str]:
        """Return a note for each conversion that `read_image` applies."""
        return describe_pixel_conversions({self._read_stored_pixels(0).shape}, self.card)

    def _read_stored_pixels(self, sample: int) -> Pixels:
        """Return one image with its stored dtype and size, as C×H×W."""
        pixels: Pixels = self.array[sample : sample + 1][0]
        return move_channels_first(pixels) if self.is_channels_last else pixels


def move_channels_first(pixels: Pixels) -> Pixels:
    """Return a C×H×W view of an H×W×C or H×W image."""
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def convert_pixels(stored_pixels: Pixels, card: ModelCard) -> Floats:
    """Return a C×H×W image, of integers in 0..255 or floats in [0,1], as new float32 in [0,1] of `card.shape`.

    It is resized and cropped only if its size differs, and converted to or from grayscale. Its range is not checked.
    """
    channels = stored_pixels.astype(np.uint8 if stored_pixels.dtype.kind in "iu" else np.float32, order="C")
    if channels.shape[1:] != card.shape[1:]:
        resized_channels = [resize_and_crop(Image.fromarray(channel), card) for channel in channels]
        channels = np.stack([np.asarray(channel) for channel in resized_channels])
    image = to_unit_range(channels)
    if len(image) > card.shape[0]:
        image = np.tensordot(_LUMINANCE_WEIGHTS, image, 1)
    # Bicubic resizing of floats overshoots.
    return np.clip(np.broadcast_to(image, card.shape), 0, 1, out=np.empty(card.shape, np.float32))


def describe_pixel_conversions(shapes: Collection[tuple[int, ...]], card: ModelCard) -> list[str]:
    """Return a note for each conversion that `convert_pixels` applies to C×H×W images of `shapes`."""
    sizes = {(width, height) for _, height, width in shapes}
    notes = describe_preprocessing(sizes, card) if sizes - {card.shape[:0:-1]} else []
    if any(shape[0] < card.shape[0] for shape in shapes):
        notes.append("grayscale images repeated in each channel")
    if any(shape[0] > card.shape[0] for shape in shapes):
        notes.append("colour images converted to grayscale")
    return notes


def open_image_array(array: LazyArray, card: ModelCard, location: str) -> ImageArray:
    """Return `array`, in any common layout, as an `ImageArray` that converts its rows for the model of `card`.

    Raise InvalidInput, naming `location`, for an ambiguous layout, an invalid dtype, or first images that are out of
    range or have only the integers 0 and 1.
    """
    check_pixel_dtype(array.dtype, location)
    is_channels_last = detect_channels_last(array.shape, card, location)
    bytes_per_image = math.prod(array.shape[1:]) * array.dtype.itemsize
    checked_count = max(1, BYTES_CHECKED_ON_OPEN // bytes_per_image)
    if array.dtype != np.uint8:
        check_pixel_range(array[:checked_count], location)
    if array.dtype.kind in "iu" and np.ptp(array[:1]) == 1 and array[:checked_count].max() == 1:
        raise create_pixel_scale_error(location)
    return ImageArray(array, is_channels_last, card, location)


def check_pixel_dtype(dtype: np.dtype[Any], location: str) -> None:
    """Raise InvalidInput unless `dtype` is boolean, integer or floating-point."""
    if dtype.kind not in "biuf":
        raise InvalidInput(
            f"{location} has dtype {dtype}, which is not a pixel type.",
            code="invalid_image_dtype",
            value=str(dtype),
            hint="Use uint8, or floats in [0,1].",
        )


def create_pixel_scale_error(location: str) -> InvalidInput:
    """Return the error for integer images whose only values are 0 and 1."""
    return InvalidInput(
        f"{location} contains only the integers 0 and 1, which are both black in the range 0 to 255.",
        code="ambiguous_pixel_scale",
        hint="Convert binary images to bool or floats, or multiply them by 255.",
    )


def detect_channels_last(shape: tuple[int, ...], card: ModelCard, location: str) -> bool:
    """Return whether `shape` is N×H×W×C or N×H×W, as opposed to N×C×H×W, judging by the input shape of `card`.

    Raise InvalidInput, naming `location`, if it is ambiguous or fits none.
    """
    channel_count, height, width = card.shape
    convertible_counts = {1, 3} if channel_count in (1, 3) else {channel_count}
    if shape[1:] == card.shape:
        return False
    if shape[1:] == (height, width, channel_count):
        return True
    # H×W×3 is far more often one colour image than a batch of grayscale images that are three pixels wide.
    if len(shape) == 3 and 1 in convertible_counts and shape != card.shape and shape[2] not in (1, 3, 4):
        return True
    if len(shape) == 3 and shape[1:] == (height, width) and channel_count == 1:
        return True
    if len(shape) == 4 and (shape[1] in convertible_counts) != (shape[3] in convertible_counts):
        return shape[3] in convertible_counts
    raise InvalidInput(
        f"{location} has shape {'×'.join(map(str, shape))}, which is not an unambiguous image batch for this model.",
        code="invalid_image_shape",
        value=shape,
        hint=f"Reshape it to N×{channel_count}×{height}×{width} or N×{height}×{width}×{channel_count}, "
        "even for one image.",
    )


def check_pixel_range(pixels: Pixels, location: str) -> None:
    """Raise InvalidInput, naming `location`, unless `pixels` are integers in [0,255] or floats in [0,1]."""
    minimum, maximum = float(pixels.min()), float(pixels.max())
    white_level = 255 if pixels.dtype.kind in "iu" else 1
    if 0 <= minimum <= maximum <= white_level:
        return
    if math.isnan(minimum):
        raise InvalidInput(f"{location} contains NaN.", code="nan_pixels", hint="Replace or remove those images.")
    if white_level == 255:
        hint = "Scale them to floats in [0,1]."
    elif minimum > -0.01 and maximum < 1.01:
        hint = "Clip them to [0,1]."
    elif minimum >= 0 and 16 < maximum <= 255:
        hint = "Divide them by 255, or convert them to uint8."
    else:
        hint = (
            "If they are normalized, use the values from before normalization, and pass the normalization as "
            "--mean and --std to `model-server add`, or as `mean=` and `std=` to `evaluate`."
        )
    raise InvalidInput(
        f"{location} has pixel values from {minimum:.8g} to {maximum:.8g}, outside [0,{white_level}].",
        code="pixels_out_of_range",
        hint=hint,
    )
