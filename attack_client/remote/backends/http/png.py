"""Encodes images as 8-bit PNG files, which is lossless for images on the 8-bit grid."""

import struct
import zlib
from base64 import b64encode

import numpy as np

from attack_client.remote.backends.external_config import ExternalModelConfig, Shape
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput

_TENSOR_SETTINGS = ("mean", "std", "pixel_max", "layout")
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UP_FILTER = 2  # A row holds its differences from the row above.
_COLOR_TYPES = {1: 0, 3: 2}  # By the number of channels.


def parse_png_shape(config: ExternalModelConfig) -> Shape:
    """Return the (channels, height, width) of `config`, for a model that receives PNG files.

    Raise InvalidInput without a valid `size`, for 2 channels, or if `mean`, `std`, `pixel_max` or `layout` is changed.
    """
    for name in _TENSOR_SETTINGS:
        if getattr(config, name) != getattr(ExternalModelConfig, name):
            raise InvalidInput(
                f"{name} does not apply to a model that receives PNG files, and does its own preprocessing.",
                code="setting_not_applicable",
                parameter=name,
                hint="Remove it.",
            )
    if config.channels == 2:
        raise InvalidInput("channels must be 1 or 3; got 2.", code="invalid_setting", parameter="channels", value=2)
    return config.parse_shape()


def encode_png(image: Floats) -> bytes:
    """Return a C×H×W `image` in [0,1] as a grayscale or RGB file, with each value rounded to the nearest level.

    Pillow tries every filter on every row, which takes most of a request's time. Perturbed images have no repeats to
    match, so one fixed filter and Huffman coding compress them as well.
    """
    channels, height, width = image.shape
    levels = np.rint(image * 255).astype(np.uint8)
    levels[:, 1:] -= levels[:, :-1].copy()
    rows = np.full((height, 1 + width * channels), _UP_FILTER, np.uint8)
    for channel in range(channels):
        rows[:, 1 + channel :: channels] = levels[channel]
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOR_TYPES[channels], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + compressor.compress(rows.data) + compressor.flush(), b"IEND")
    return _SIGNATURE + b"".join(map(_frame_chunk, chunks))


def _frame_chunk(chunk: bytes) -> bytes:
    """Put the length of the data before `chunk`, which begins with its type, and its checksum after it."""
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)


def encode_base64_png(image: Floats) -> str:
    """Return a C×H×W `image` in [0,1] as the base64 text of an 8-bit PNG file."""
    return b64encode(encode_png(image)).decode()
