"""The type and the helpers that the torch implementations of ONNX operators share."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from onnx import NodeProto, helper

from zoogate.errors import ZoogateError

# Takes a node's inputs (None for an omitted one), and its attributes by keyword. Returns one or more tensors.
Kernel = Callable[..., Any]

_MAX_CACHED_ELEMENTS = 2**16
_device_constants: dict[Hashable, torch.Tensor] = {}


class NoGradientError(ZoogateError):
    """The graph serves labels and scores, but cannot be differentiated."""


def get_attributes(node: NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` by name, as Python values with decoded strings."""
    values = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def move_to_device(value: Any, device: torch.device) -> Any:
    """Return a copy of `value` on the GPU `device` if it is a host tensor, and otherwise `value` itself.

    A CUDA graph cannot capture a copy from the host, so small tensors are cached by value. Do not modify the result.
    """
    if not isinstance(value, torch.Tensor) or not value.is_cpu or device.type == "cpu":
        return value
    if value.numel() > _MAX_CACHED_ELEMENTS:
        return value.to(device)
    key = device, value.dtype, value.shape, value.numpy().tobytes()
    if key not in _device_constants:
        _device_constants[key] = value.to(device)
    return _device_constants[key]
