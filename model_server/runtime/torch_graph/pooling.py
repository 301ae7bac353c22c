"""ONNX's pooling operators, with dilations, asymmetric padding and `ceil_mode`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model_server.runtime.torch_graph.kernel import Kernel
from model_server.runtime.torch_graph.layers import (
    Sizes,
    compute_margins,
    dilate_window,
    global_average_pool,
    to_torch_padding,
)


@dataclass(frozen=True)
class Window:
    """The geometry of a pooling node, with a value for each spatial axis. `margins` is its padding."""

    shape: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    margins: list[int]  # Every axis's start, then every axis's end.
    ceil_mode: bool

    @property
    def spans(self) -> list[int]:
        """The window's extent along each axis, including the gaps of its dilation."""
        return dilate_window(self.shape, self.dilations)

    @property
    def torch_padding(self) -> list[int] | None:
        """The `padding` argument of torch's pooling functions, or None if they cannot express `margins`."""
        starts, ends = self.margins[: len(self.shape)], self.margins[len(self.shape) :]
        is_small = all(0 <= 2 * pad <= size for pad, size in zip(starts, self.shape, strict=True))
        return starts if starts == ends and is_small else None


def build_window(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """Return the window of a pooling node on `x`, from its attributes with ONNX's defaults."""
    strides, dilations = strides or [1] * len(kernel_shape), dilations or [1] * len(kernel_shape)
    margins = compute_margins(x, dilate_window(kernel_shape, dilations), strides, pads, auto_pad)
    return Window(kernel_shape, strides, dilations, margins, bool(ceil_mode))


def _compute_extra_padding(x: Tensor, window: Window) -> list[int]:
    """Return the padding to add after `window.margins`, so that each axis of `x` ends with its last window.

    It is in ONNX's order. The starts are 0, and a negative end crops.
    """
    rank, overhangs = len(window.shape), []
    for axis, (size, span, stride) in enumerate(zip(x.shape[2:], window.spans, window.strides, strict=True)):
        start, end = window.margins[axis::rank]
        slack = start + size + end - span
        last_offset = (-(-slack // stride) if window.ceil_mode else slack // stride) * stride
        if window.ceil_mode and last_offset >= start + size:  # No window starts in the end's padding.
            last_offset -= stride
        overhangs.append(last_offset - slack)
    return [0] * rank + overhangs


def _pad_to_windows(x: Tensor, window: Window, margin_value: float = 0, overhang_value: float = 0) -> Tensor:
    """Return `x` padded by the window's margins, and then padded or cropped to end with the last window.

    `margin_value` fills the margins, and `overhang_value` what the last window covers beyond them.
    """
    padded = functional.pad(x, to_torch_padding(window.margins), value=margin_value)
    return functional.pad(padded, to_torch_padding(_compute_extra_padding(x, window)), value=overhang_value)


def _reduce_windows(padded: Tensor, window: Window, reduce: Kernel) -> Tensor:
    """Return `reduce(values, dim=-1)` of each window of `padded`, a result of `_pad_to_windows`.

    The axes are reduced one after another, so `reduce` must be separable, as a mean or a norm is.
    """
    for axis, (span, stride, dilation) in enumerate(zip(window.spans, window.strides, window.dilations, strict=True)):
        padded = reduce(padded.unfold(axis + 2, span, stride)[..., ::dilation], dim=-1)
    return padded


def max_pool(x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Any:
    """ONNX's MaxPool, without the indices output. Padding that torch cannot express is added first."""
    window = build_window(x, **attributes)
    pool: Kernel = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[x.ndim - 3]
    padding = window.torch_padding
    if padding is not None:
        return pool(x, window.shape, window.strides, padding, window.dilations, window.ceil_mode)
    lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return pool(_pad_to_windows(x, window, lowest, lowest), window.shape, window.strides, 0, window.dilations)


def average_pool(x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Any:
    """ONNX's AveragePool. The padding counts in each mean only with `count_include_pad`."""
    window = build_window(x, **attributes)
    if max(window.dilations) > 1:
        average: Kernel = partial(_reduce_windows, window=window, reduce=torch.mean)
    else:
        if not any(window.margins) and list(window.shape) == list(x.shape[2:]):
            return global_average_pool(x)
        pool: Kernel = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]
        padding = window.torch_padding
        if padding is not None:
            return pool(x, window.shape, window.strides, padding, window.ceil_mode, bool(count_include_pad))
        average = partial(pool, kernel_size=window.shape, stride=window.strides)
    is_counted = _pad_to_windows(torch.ones_like(x[:1, :1]), window, margin_value=count_include_pad)
    return average(_pad_to_windows(x, window)) / average(is_counted)


def lp_pool(x: Tensor, *, p: int = 2, **attributes: Any) -> Tensor:
    """ONNX's LpPool: the `p`-norm of each window."""
    window = build_window(x, **attributes)
    # Unlike a root of a sum of powers, vector_norm has a finite gradient at a window of zeros.
    return _reduce_windows(_pad_to_windows(x, window), window, partial(torch.linalg.vector_norm, ord=p))


def global_lp_pool(x: Tensor, *, p: int = 2) -> Any:
    """ONNX's GlobalLpPool: the `p`-norm over every axis after the channels, each of which stays with size 1."""
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)


POOLING: dict[str, Kernel] = {
    "AveragePool": average_pool,
    "GlobalLpPool": global_lp_pool,
    "LpPool": lp_pool,
    "MaxPool": max_pool,
}
