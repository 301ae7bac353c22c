"""Conversion between arrays and `Tensor` messages, and validation of images and class indices."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from google.protobuf.message import Message

from zoogate.arrays import Pixels
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.limits import MAX_TENSOR_BYTES
from zoogate.v1 import gateway_pb2 as pb

NO_LABEL = -1
REJECTED_LABEL = -2  # The label of an image that a detector rejected. Its logits are all -inf.

_DTYPES: dict[int, np.dtype[Any]] = {pb.Tensor.DTYPE_FLOAT32: np.dtype("<f4"), pb.Tensor.DTYPE_UINT8: np.dtype("u1")}
_MAX_RANK = 5
_LENGTH_DELIMITED = 2  # A protobuf wire type.
_FLOAT32_ONE_BITS = 0x3F800000


def describe_tensor(array: Pixels, tensor: pb.Tensor) -> np.dtype[Any]:
    """Set the dtype and the shape of `tensor` for `array`, and return the dtype in which its data must be sent."""
    tensor.dtype = pb.Tensor.DTYPE_UINT8 if array.dtype == np.uint8 else pb.Tensor.DTYPE_FLOAT32
    tensor.shape[:] = array.shape
    return _DTYPES[tensor.dtype]


def pack_tensor(array: Pixels, tensor: pb.Tensor, shared: memoryview | None = None) -> None:
    """Set the dtype, shape and data of `tensor` from `array`: as uint8 if it is uint8, and otherwise as float32.

    If the bytes fit in the `shared` memory, they are written there instead of to `tensor.data`. It works in place,
    because passing a Tensor to a message's constructor copies its bytes.
    """
    dtype = describe_tensor(array, tensor)
    if shared is not None and array.size * dtype.itemsize <= len(shared):
        np.ndarray(array.shape, dtype, shared)[...] = array
    else:
        tensor.data = array.astype(dtype, copy=False).tobytes()


def serialize_with_data(message: Message, field_numbers: Sequence[int], array: Pixels) -> bytes:
    """Return `message` serialized, with the bytes of `array` in the nested field at the path `field_numbers`.

    It copies `array` once, where setting the field and serializing copy it three times. The field is appended as a
    second occurrence of its parent messages, which every protobuf parser merges with the first.
    """
    prefix = b""
    for number in reversed(field_numbers):
        prefix = _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(prefix) + array.nbytes) + prefix
    return b"".join((message.SerializeToString(), prefix, np.ascontiguousarray(array).data))


def _encode_varint(value: int) -> bytes:
    """Return the non-negative `value` as a protobuf varint: 7 bits a byte, least significant first."""
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def unpack_tensor(tensor: pb.Tensor, field: str, shared: memoryview | None = None) -> Pixels:
    """Return the array of `tensor`: a read-only view of its bytes or, if it has none, a copy from `shared` memory.

    Raise InvalidInput, naming `field`, for an invalid shape, dtype or size.
    """
    array = view_tensor(tensor, field, shared)
    return array.copy() if array.flags.writeable else array  # The peer could modify shared memory after validation.


def view_tensor(tensor: pb.Tensor, field: str, shared: memoryview | None = None) -> Pixels:
    """Return a read-only view of the tensor's bytes or, if it has none, a writable view of the `shared` memory.

    Raise InvalidInput, naming `field`, for an invalid shape, dtype or size.
    """
    shape = tuple(tensor.shape)
    if not 1 <= len(shape) <= _MAX_RANK:
        hint = "Send a tensor with its dtype, shape and data."
        raise InvalidInput(f"{field} has {len(shape)} axes.", code="invalid_shape", parameter=field, hint=hint)
    if tensor.dtype not in _DTYPES:
        message = f"{field} has the dtype {tensor.dtype}."
        hint = "Send DTYPE_FLOAT32 or DTYPE_UINT8."
        raise InvalidInput(message, code="invalid_dtype", parameter=field, value=tensor.dtype, hint=hint)
    if min(shape) < 1:
        message = f"{field} is empty (shape {shape}); every axis needs a length of at least 1."
        raise InvalidInput(message, code="invalid_shape", parameter=field, value=shape)
    dtype = _DTYPES[tensor.dtype]
    data = tensor.data  # Each access to the field copies it.
    byte_count = prod(shape) * dtype.itemsize
    check_tensor_size(byte_count, field)
    if shared is not None and not data and byte_count <= len(shared):
        return np.ndarray(shape, dtype, shared)
    if len(data) != byte_count:
        message = f"{field} has {len(data):,} bytes, but {dtype.name} of shape {shape} needs {byte_count:,}."
        raise InvalidInput(message, code="tensor_size_mismatch", parameter=field, value=len(data))
    return np.frombuffer(data, dtype).reshape(shape)


def check_tensor_size(byte_count: int, field: str) -> None:
    """Raise InvalidInput, naming `field`, if `byte_count` exceeds `MAX_TENSOR_BYTES`."""
    if byte_count > MAX_TENSOR_BYTES:
        message = f"{field} would take {byte_count:,} bytes, over the limit of {MAX_TENSOR_BYTES // 2**20} MiB."
        raise InvalidInput(
            message, code="tensor_too_large", parameter=field, value=byte_count, hint="Split the request."
        )


def check_image_shape(images: Pixels, shape: tuple[int, int, int]) -> None:
    """Raise InvalidInput unless `images` is a batch of images of `shape`, which is (channels, height, width)."""
    if images.shape[1:] == shape:
        return
    channels, height, width = shape
    if images.shape == shape:
        hint = "Add a batch axis."
    elif images.shape[1:] == (height, width, channels):
        hint = "Put the channels first."
    else:
        hint = f"Resize the images to {height}×{width}, with {format_count(channels, 'channel')}."
    message = f"images has shape {images.shape}, but the model takes (N, {channels}, {height}, {width})."
    raise InvalidInput(message, code="image_shape_mismatch", parameter="images", value=images.shape, hint=hint)


def check_pixels(images: Pixels) -> None:
    """Raise InvalidInput if `images`, a non-empty N×C×H×W batch, has a NaN or a float outside [0,1]."""
    if images.dtype == np.uint8:
        return
    # One pass: as unsigned integers, negative floats and NaNs are greater than 1.0. Only -0.0 needs the second test.
    if images.dtype == np.float32 and images.view(np.uint32).max() <= _FLOAT32_ONE_BITS:
        return
    if images.min() >= 0 and images.max() <= 1:
        return
    index = int(np.argmin(((images >= 0) & (images <= 1)).all(axis=(1, 2, 3))))
    min_value, max_value = images[index].min(), images[index].max()
    if not np.isfinite([min_value, max_value]).all():
        message = f"image {index} has a NaN or infinite pixel; pixels must be in [0,1]."
        raise InvalidInput(message, code="pixels_not_finite", parameter="images")
    raise InvalidInput(
        f"image {index} has pixels from {min_value:.8g} to {max_value:.8g}, outside [0,1].",
        code="pixels_out_of_range",
        parameter="images",
        value=(float(min_value), float(max_value)),
        hint="Send uint8, or floats in [0,1] that are not normalised: "
        "the model applies the --mean and --std of `model-server add`.",
    )


def check_class_indices(values: Pixels, image_count: int, class_count: int, field: str) -> None:
    """Raise InvalidInput unless `values`, labels or targets, has one valid class index per image."""
    if values.shape != (image_count,):
        message = f"{field} has shape {values.shape}; expected one for each of {format_count(image_count, 'image')}."
        raise InvalidInput(message, code="label_count_mismatch", parameter=field, value=values.shape)
    if values.dtype.kind not in "iu":
        message = f"{field} has the dtype {values.dtype}; expected integer class indices."
        raise InvalidInput(message, code="invalid_dtype", parameter=field, value=str(values.dtype))
    invalid_values = values[(values < 0) | (values >= class_count)]
    if invalid_values.size:
        message = f"{field} contains {invalid_values[0]}, but the model's classes are 0 to {class_count - 1}."
        raise InvalidInput(message, code="class_out_of_range", parameter=field, value=int(invalid_values[0]))


def compute_labels(logits: Pixels) -> Pixels:
    """Return each row's argmax. A row of -inf gives REJECTED_LABEL, and any other non-finite maximum NO_LABEL."""
    max_logits = logits.max(axis=1)
    missing_labels = np.where(max_logits == -np.inf, REJECTED_LABEL, NO_LABEL)
    return np.where(np.isfinite(max_logits), logits.argmax(axis=1), missing_labels)
