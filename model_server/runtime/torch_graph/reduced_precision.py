"""Chooses the steps of a network that run in float16 or bfloat16."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from model_server.runtime.torch_graph.cudnn_conv import FUSED_CONV
from model_server.runtime.torch_graph.kernel import Kernel
from model_server.runtime.torch_graph.step import FALLBACK, Step

_PRODUCTS = {"Conv", "Gemm", "MatMul", "FusedAttention", FUSED_CONV}
_FLOAT32_OPERATORS = {FALLBACK, "Resize"}  # Resize's `scales` and `roi` must not be rounded.


def find_reducible_steps(steps: Sequence[Step]) -> list[bool]:
    """Return, for each step, whether it may run in 16 bits: from the first convolution or product, before the last.

    So the input's normalisation and the layer that gives the logits stay in float32, as do arithmetic on sizes, Resize
    and fallback operators.
    """
    before_product: set[str] = set()
    for step in reversed(steps):
        if step.operator in _PRODUCTS or not before_product.isdisjoint(step.outputs):
            before_product.update(step.inputs)
    after_product: set[str] = set()
    mask = []
    for step in steps:
        follows_product = step.operator in _PRODUCTS or not after_product.isdisjoint(step.inputs)
        if follows_product and step.operator != "Shape":
            after_product.update(step.outputs)
        precedes_product = not before_product.isdisjoint(step.outputs)
        mask.append(follows_product and precedes_product and step.operator not in _FLOAT32_OPERATORS)
    return mask


def call_with_dtype(kernel: Kernel, dtype: torch.dtype, *inputs: Any) -> Any:
    """Call `kernel` with its floating-point `inputs` cast to `dtype`. Scalars keep their type."""
    return kernel(*(value.to(dtype) if is_float_array(value) else value for value in inputs))


def is_float_array(value: Any) -> bool:
    """Return whether `value` is a floating-point tensor with at least one axis."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 0
