"""The ONNX operators with discrete results or operands, as stateless torch functions (opset 13 and later)."""

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from model_server.runtime.torch_graph.kernel import Kernel


def compute_remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """ONNX's Mod. The result has the sign of `a` with `fmod`, and otherwise that of `b`."""
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    **_: int,
) -> Tensor:
    """ONNX's QuantizeLinear: round(x / scale) + zero_point, saturated to the zero point's integer type."""
    if zero_point is None:
        zero_point = torch.from_numpy(np.zeros((), helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)))
    limits = torch.iinfo(zero_point.dtype)
    levels = (x / _broadcast_parameter(scale, x, axis, block_size)).round()
    levels = levels + _broadcast_parameter(zero_point, x, axis, block_size).to(levels.dtype)
    return levels.clamp(limits.min, limits.max).to(zero_point.dtype)


def dequantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, block_size: int = 0, **_: int
) -> Tensor:
    """ONNX's DequantizeLinear: (x − zero_point) × scale."""
    levels = x.to(scale.dtype)
    if zero_point is not None:
        levels = levels - _broadcast_parameter(zero_point, x, axis, block_size).to(scale.dtype)
    return levels * _broadcast_parameter(scale, x, axis, block_size)


def _broadcast_parameter(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Return a scale or zero point in a shape that broadcasts against `x`.

    It has one value, one for each index of `axis`, or with `block_size` one for each block of that many indices.
    """
    if block_size:
        return parameter.repeat_interleave(block_size, dim=axis).narrow(axis, 0, x.shape[axis])
    if parameter.numel() == 1:
        return parameter.reshape(())
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


DISCRETE_OPS: dict[str, Kernel] = {
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "DequantizeLinear": dequantize_linear,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mod": compute_remainder,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "QuantizeLinear": quantize_linear,
    "Round": torch.round,
    "Sign": torch.sign,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
