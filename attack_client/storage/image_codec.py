"""Lossless compression of a float32 image, given a reference image: the clean one, for an adversarial example.

The first byte selects the encoding, and the rest is compressed with Zstandard. Both encodings are stored formats.

- `_LEVELS`, for two 8-bit images: the difference of each level, modulo 256.
- `_PREDICTED`: a float64 step, an int8 multiple of it for each value, and the distance in ULPs from the value that
  they predict. That distance is zero for most values of an L∞ or a sparse example.
"""

import struct

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from attack_client.engine.quantization import to_uint8
from zoogate.arrays import Floats, to_unit_range

_LEVELS = b"L"
_PREDICTED = b"P"
_STEP = struct.Struct("<d")
_MAX_MULTIPLE = 120  # It has many divisors, so the fractions of epsilon that attacks step by are multiples.
_BYTES_PER_PREDICTED_VALUE = 5


def is_quantized(image: Floats) -> bool:
    """Return whether every value of the float32 `image` is, bit for bit, an 8-bit level divided by 255."""
    return to_unit_range(to_uint8(image)).tobytes() == image.tobytes()


def encode_image(image: Floats, reference: Floats) -> bytes:
    """Return a float32 `image` losslessly compressed, as its difference from `reference`, which has its shape."""
    if is_quantized(image) and is_quantized(reference):
        return _LEVELS + _compress((to_uint8(image) - to_uint8(reference)).tobytes())
    perturbation = image.astype(np.float64) - reference
    step = _estimate_radius(perturbation) / _MAX_MULTIPLE
    nearest_multiples = np.rint(perturbation / (step or 1))
    # A value that an attack clipped is predicted exactly by a full step, as its neighbours are.
    is_clipped = (perturbation != 0) & ((image == 0) | (image == 1))
    multiples = np.where(is_clipped, np.sign(perturbation) * _MAX_MULTIPLE, nearest_multiples).astype(np.int8)
    residuals = np.ascontiguousarray(image, "<f4").view("<i4") - _predict_bits(reference, step, multiples)
    zigzag_residuals = ((residuals << 1) ^ (residuals >> 31)).astype("<i4")
    byte_planes = zigzag_residuals.reshape(-1, 1).view(np.uint8).T
    # Each part has its own distribution, so it gets its own frame and entropy code.
    return _PREDICTED + _STEP.pack(step) + b"".join(_compress(part.tobytes()) for part in (multiples, *byte_planes))


def decode_image(content: bytes, reference: Floats) -> Floats:
    """Return the image that `encode_image` encoded with this `reference`. Raise ValueError for invalid `content`."""
    if content.startswith(_LEVELS):
        differences = _decompress(content[1:], reference.size).reshape(reference.shape)
        return to_unit_range(to_uint8(reference) + differences)
    if not content.startswith(_PREDICTED) or len(content) <= 1 + _STEP.size:
        raise ValueError("the encoding is unknown")
    (step,) = _STEP.unpack_from(content, 1)
    planes = _decompress(content[1 + _STEP.size :], _BYTES_PER_PREDICTED_VALUE * reference.size)
    planes = planes.reshape(_BYTES_PER_PREDICTED_VALUE, reference.size)
    multiples = planes[0].view(np.int8).reshape(reference.shape)
    zigzag_residuals = np.ascontiguousarray(planes[1:].T).view("<u4").reshape(reference.shape)
    residuals = (zigzag_residuals >> 1).astype(np.int32) ^ -(zigzag_residuals & 1).astype(np.int32)
    bits: NDArray[np.int32] = _predict_bits(reference, step, multiples) + residuals
    return bits.view(np.float32)


def _estimate_radius(perturbation: Floats) -> float:
    """Return the L∞ norm of `perturbation`, as the mean of the magnitudes within 0.01% of the largest.

    The mean cancels their rounding errors.
    """
    magnitudes = np.abs(perturbation)
    return float(np.float32(magnitudes[magnitudes >= magnitudes.max() * (1 - 1e-4)].mean()))


def _predict_bits(reference: Floats, step: float, multiples: NDArray[np.int8]) -> NDArray[np.int32]:
    """Return `reference + multiples * step`, clipped to [0,1], as the int32 bit patterns of float32 values.

    IEEE 754 makes them the same on every machine.
    """
    prediction = (reference + multiples.astype(np.float64) * step).clip(0, 1)
    return np.ascontiguousarray(prediction, np.float32).view(np.int32)


def _compress(content: bytes) -> bytes:
    return bytes(pa.compress(content, "zstd", asbytes=True))


def _decompress(content: bytes, byte_count: int) -> NDArray[np.uint8]:
    """Return the `byte_count` bytes in the Zstandard `content`. Raise ValueError if it is malformed."""
    try:
        return np.frombuffer(pa.decompress(content, byte_count, "zstd", asbytes=True), np.uint8)
    except OSError as error:
        raise ValueError(str(error)) from error
