"""Conversion between NumPy arrays and Open Inference Protocol tensors."""

from collections.abc import MutableSequence, Sequence
from math import prod

import numpy as np

from zoogate.arrays import Pixels
from zoogate.errors import InvalidInput
from zoogate.v1 import open_inference_pb2 as oip

SERVICE = "inference.GRPCInferenceService"
METHODS = oip.DESCRIPTOR.services_by_name["Inference"].methods
DATATYPES = {
    f"{name}{8 * size}": np.dtype(f"<{kind}{size}")
    for name, kind, sizes in (("FP", "f", (2, 4, 8)), ("INT", "i", (1, 2, 4, 8)), ("UINT", "u", (1, 2, 4, 8)))
    for size in sizes
}
_DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_MAX_RANK = 5


def read_tensor(tensor: oip.Tensor, raw_contents: Sequence[bytes]) -> Pixels:
    """Return the array of `tensor`, from the first item of `raw_contents` or else from `tensor.contents`.

    Raise InvalidInput if its datatype or shape is invalid, or does not match its values.
    """
    name = tensor.name[:40]  # The text in messages is truncated, because the peer chooses its length.
    shape = tuple(tensor.shape)
    if tensor.datatype not in DATATYPES:
        datatype = tensor.datatype[:20]
        message = f"{name!r} has the datatype {datatype!r}, which is not numeric."
        raise InvalidInput(message, code="invalid_dtype", parameter=name, value=datatype)
    if len(shape) > _MAX_RANK or min(shape, default=1) < 1:
        hint = f"Send up to {_MAX_RANK} axes, of length 1 or more."
        raise InvalidInput(f"{name!r} has the shape {shape[:6]}.", code="invalid_shape", parameter=name, hint=hint)
    dtype = DATATYPES[tensor.datatype]
    if raw_contents:
        value_count = len(raw_contents[0]) / dtype.itemsize
        values = np.frombuffer(raw_contents[0], dtype, int(value_count))
    else:
        contents = np.array(next((values for _, values in tensor.contents.ListFields()), []))
        value_count = len(contents)
        with np.errstate(all="ignore"):
            values = contents.astype(dtype)
        if dtype.kind != "f" and (values != contents).any():
            message = f"{name!r} has a value that {tensor.datatype} cannot represent."
            raise InvalidInput(message, code="invalid_dtype", parameter=name)
    if value_count != prod(shape):
        message = f"{name!r} has {value_count:,g} values, but the shape {shape} needs {prod(shape):,}."
        raise InvalidInput(message, code="tensor_size_mismatch", parameter=name)
    return values.reshape(shape)


def write_tensor(array: Pixels, tensor: oip.Tensor, raw_contents: MutableSequence[bytes]) -> None:
    """Set the datatype and shape of `tensor`, and append the bytes of `array` to `raw_contents`."""
    tensor.datatype = _DATATYPE_NAMES[array.dtype]
    tensor.shape.extend(array.shape)
    raw_contents.append(array.tobytes())
