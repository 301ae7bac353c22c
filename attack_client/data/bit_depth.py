"""Converts images with more than 8 bits per channel, whose file format does not declare the white level."""

import numpy as np
from PIL import Image, TiffImagePlugin

from zoogate.errors import InvalidInput

# Data with 10, 12 or 14 significant bits stays below this value in a 16-bit file.
FULL_RANGE_MIN_PEAK = 2**14


def has_wide_integers(image: Image.Image) -> bool:
    """Return whether `image`, which is not loaded yet, stores integers of more than 8 bits per channel."""
    if image.mode.startswith("I"):
        return True
    return image.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def compute_peak(image: Image.Image) -> int:
    """Return the largest stored value of an image with wide integers."""
    if image.mode.startswith("I"):
        return int(np.asarray(image).max())
    return int(np.asarray(image.convert("RGB")).max()) * 257  # Pillow keeps only the high byte of each channel.


def convert_wide_integers(image: Image.Image, dataset_peak: int, location: str) -> Image.Image:
    """Return `image` in 8 bits. `dataset_peak` is the largest value in the data's other such files, or 0.

    White is 65535, or 4095 in a 12-bit TIFF, or 255 in grayscale data with no larger value. Raise InvalidInput, naming
    `location`, if the values stay below `FULL_RANGE_MIN_PEAK` and the white level is therefore unknown.
    """
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits_per_sample = image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE)
        if bits_per_sample == (12,):
            return scale_to_uint8(image, 2**12 - 1)
    peak = max(dataset_peak, compute_peak(image))
    is_grayscale = image.mode.startswith("I")
    # The decoders of PPM and HEIF scale the file's declared maximum to 65535.
    if peak >= FULL_RANGE_MIN_PEAK or image.format in ("PPM", "HEIF"):
        return scale_to_uint8(image, 2**16 - 1) if is_grayscale else image
    if is_grayscale and peak <= 255:
        return scale_to_uint8(image, 255)
    raise InvalidInput(
        f"{location} has more than 8 bits per channel, but the data's largest value is about {peak:,} of 65,535, "
        "so the white level may be 1,023, 4,095, 16,383 or 65,535.",
        code="ambiguous_bit_depth",
        value=peak,
        hint="Scale the images to the full 8-bit or 16-bit range, or save them in an .npz file as floats in [0,1].",
    )


def scale_to_uint8(image: Image.Image, white_level: int) -> Image.Image:
    """Return `image` scaled so that `white_level` becomes 255. Pillow's own conversion clips instead of scaling.

    Raise ValueError if a value lies outside [0, `white_level`].
    """
    values = np.asarray(image, np.float32)
    if not 0 <= values.min() <= values.max() <= white_level:
        raise ValueError(f"its values range from {values.min():g} to {values.max():g}, outside [0,{white_level}]")
    return Image.fromarray(np.rint(values * (255 / white_level)).astype(np.uint8))
