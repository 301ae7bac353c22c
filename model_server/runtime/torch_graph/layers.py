"""The ONNX operators that compute a network's layers, as stateless torch functions (opset 13 and later)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model_server.runtime.torch_graph.kernel import Kernel, NoGradientError

Sizes = Sequence[int] | None


def compute_margins(x: Tensor, window: Sequence[int], strides: Sequence[int], pads: Sizes, auto_pad: str) -> list[int]:
    """Return the padding of the spatial axes of `x` in ONNX's order: every axis's start, then every axis's end.

    It is `pads`, or zeros, unless `auto_pad` is SAME_UPPER or SAME_LOWER. `window` includes the dilation.
    """
    if not auto_pad.startswith("SAME"):
        return list(pads or [0] * 2 * len(window))
    axes = zip(x.shape[2:], window, strides, strict=True)
    totals = [max((-(-size // stride) - 1) * stride + span - size, 0) for size, span, stride in axes]
    smaller_halves, larger_halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller_halves + larger_halves if auto_pad == "SAME_UPPER" else larger_halves + smaller_halves


def to_torch_padding(margins: Sequence[int]) -> list[int]:
    """Return `margins` in torch's order: the last axis first, with each axis's start and end adjacent."""
    rank = len(margins) // 2
    return [margin for axis in reversed(range(rank)) for margin in (margins[axis], margins[axis + rank])]


def dilate_window(window: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """Return the extent of a kernel of the shape `window` along each axis: (size − 1) × dilation + 1."""
    return [(span - 1) * dilation + 1 for span, dilation in zip(window, dilations, strict=True)]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sizes = None,
) -> Tensor:
    """ONNX's Conv, for 1 to 3 spatial axes and any padding."""
    rank = weight.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    margins = compute_margins(x, dilate_window(weight.shape[2:], dilations), strides, pads, auto_pad)
    if x.is_cpu and x.requires_grad and is_wide_stem(weight, strides, dilations, group):
        blocks = unshuffle_image(x, weight.shape[2:], strides[0], margins)
        return torch.conv2d(blocks, unshuffle_filter(weight, strides[0]), bias)
    x, padding = pad_symmetrically(x, margins)
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[rank - 1]
    return convolve(x, weight, bias, strides, padding, dilations, group)


def pad_symmetrically(x: Tensor, margins: list[int]) -> tuple[Tensor, list[int]]:
    """Return `x`, padded if `margins` are asymmetric, and the symmetric padding that the convolution must add."""
    rank = len(margins) // 2
    if margins[:rank] == margins[rank:]:
        return x, margins[:rank]
    return functional.pad(x, to_torch_padding(margins)), [0] * rank


def is_wide_stem(weight: Tensor, strides: Sequence[int], dilations: Sequence[int], group: int) -> bool:
    """Return whether a plain 2-D convolution has at most 3 input channels, a height over 3 and equal strides over 1.

    On a CPU, its backward pass into three channels leaves most vector lanes idle. After a space-to-depth rearrangement,
    it takes under half the time.
    """
    is_plain = weight.ndim == 4 and group == 1 and max(dilations) == 1
    return is_plain and weight.shape[1] <= 3 < weight.shape[2] and strides[0] == strides[1] > 1


def unshuffle_image(x: Tensor, window: Sequence[int], stride: int, margins: list[int]) -> Tensor:
    """Return `x` padded by `margins`, with each `stride`×`stride` block moved into the channels.

    Convolving it with `unshuffle_filter(weight, stride)` at stride 1 equals the strided convolution of `x`. `window` is
    the height and width of that `weight`.
    """
    ends = [
        end + -span % stride - (start + size + end - span) % stride
        for start, end, size, span in zip(margins, margins[2:], x.shape[2:], window, strict=False)
    ]
    return functional.pixel_unshuffle(functional.pad(x, to_torch_padding([*margins[:2], *ends])), stride)


def unshuffle_filter(weight: Tensor, stride: int) -> Tensor:
    """Rearrange `weight` so that it convolves the result of `unshuffle_image`."""
    padded = functional.pad(weight, to_torch_padding([0, 0, *(-span % stride for span in weight.shape[2:])]))
    return functional.pixel_unshuffle(padded, stride).contiguous(memory_format=torch.channels_last)


def global_average_pool(x: Tensor) -> Tensor:
    """ONNX's GlobalAveragePool: the mean over every axis after the channels, each of which stays with size 1."""
    # torch's own pooling keeps the gradient channels-last, which a mean does not.
    return functional.adaptive_avg_pool2d(x, 1) if x.ndim == 4 else x.mean(list(range(2, x.ndim)), keepdim=True)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """ONNX's Gemm: alpha × a @ b + beta × c, with `a` and `b` optionally transposed."""
    a, b = a.mT if transA else a, b.mT if transB else b
    if c is None:
        return alpha * (a @ b)
    return torch.addmm(c, a, b, alpha=alpha, beta=beta) if a.ndim == b.ndim == 2 else alpha * (a @ b) + beta * c


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
    **_: Any,
) -> Tensor:
    """ONNX's BatchNormalization with the stored statistics. Raise NoGradientError in training mode."""
    if training_mode:
        raise NoGradientError(
            "The graph's BatchNormalization operator has training_mode=1.",
            code="training_mode",
            hint="Export the model in evaluation mode.",
        )
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    """ONNX's InstanceNormalization: normalize each channel of each image, then apply `scale` and `bias`."""
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """ONNX's LayerNormalization over the axes from `axis` on. `scale` and `bias` may broadcast."""
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    scaled = functional.layer_norm(x, shape, eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """ONNX's Clip. An omitted bound does not apply."""
    if low is None and high is None:
        return x
    if not x.is_floating_point() or any(bound is not None and bound.requires_grad for bound in (low, high)):
        return x.clamp(low, high)
    bounds = (-torch.inf if low is None else low.item(), torch.inf if high is None else high.item())
    # relu6 is faster, but has no gradient on a bound, where the pixels of a clipped image often lie.
    return functional.relu6(x) if bounds == (0, 6) else x.clamp(*bounds)


def is_torch_hard_sigmoid(alpha: float = 0.2, beta: float = 0.5) -> bool:
    """Return whether a HardSigmoid with these attributes equals torch's, whose alpha is 1/6."""
    return abs(alpha - 1 / 6) < 1e-7 and beta == 0.5


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """ONNX's HardSigmoid: `alpha` × x + `beta`, clamped to [0,1]."""
    if is_torch_hard_sigmoid(alpha, beta):
        return functional.hardsigmoid(x)
    return (alpha * x + beta).clamp(0, 1)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """ONNX's Div, which truncates the quotient of integers towards zero."""
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    """ONNX's CumSum. With `exclusive`, each sum leaves out its own element."""
    dim = int(axis)
    if reverse:
        return cumulative_sum(x.flip(dim), axis, exclusive=exclusive).flip(dim)
    if exclusive:
        x = torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), x.narrow(dim, 0, x.shape[dim] - 1)], dim)
    return x.cumsum(dim, dtype=x.dtype)


def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, **_: Any) -> tuple[Tensor, Tensor]:
    """ONNX's TopK: return the `k` largest or smallest values along `axis`, and their indices."""
    # ONNX breaks ties by the lower index, which torch.topk does not guarantee.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, int(k)), indices.narrow(axis, 0, int(k))


def _log_sum_exp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    """Return torch's logsumexp of `x` over `dim`, computed in at least float32."""
    # torch's float16 sum overflows.
    return x.to(torch.promote_types(x.dtype, torch.float32)).logsumexp(dim, keepdim).to(x.dtype)


def _build_reduction(reduce: Kernel) -> Kernel:
    """Return the kernel of an ONNX Reduce operator, from torch's `reduce`. Its axes are an input or an attribute."""

    def compute_reduction(
        x: Tensor,
        axes_input: Tensor | None = None,
        *,
        axes: Sizes = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        """Reduce `x` over the given axes; without any, over all axes, or over none if `noop_with_empty_axes`."""
        axes = axes if axes_input is None else axes_input.reshape(-1).tolist()
        if not axes and noop_with_empty_axes:
            return reduce(x.unsqueeze(0), dim=[0], keepdim=False)  # ReduceL1, for one, still takes absolute values.
        if reduce is torch.mean and x.ndim == 4 and sorted(axis % 4 for axis in axes or ()) == [2, 3]:
            return global_average_pool(x) if keepdims else global_average_pool(x).flatten(1)
        return reduce(x, dim=list(axes or range(x.ndim)), keepdim=bool(keepdims))

    return compute_reduction


REDUCTIONS: dict[str, Kernel] = {
    "ReduceL1": _build_reduction(lambda x, **options: x.abs().sum(**options)),
    "ReduceL2": _build_reduction(torch.linalg.vector_norm),
    "ReduceLogSum": _build_reduction(lambda x, **options: x.sum(**options).log()),
    "ReduceLogSumExp": _build_reduction(_log_sum_exp),
    "ReduceMax": _build_reduction(torch.amax),
    "ReduceMean": _build_reduction(torch.mean),
    "ReduceMin": _build_reduction(torch.amin),
    "ReduceSum": _build_reduction(torch.sum),
    "ReduceSumSquare": _build_reduction(lambda x, **options: x.square().sum(**options)),
}

LAYERS: dict[str, Kernel] = {
    **REDUCTIONS,
    "Add": torch.add,
    "BatchNormalization": batch_norm,
    "Clip": clip,
    "Conv": conv,
    "Cos": torch.cos,
    "CumSum": cumulative_sum,
    "Div": divide,
    "Expm1": torch.expm1,
    "Gelu": functional.gelu,
    "Gemm": gemm,
    "GlobalAveragePool": global_average_pool,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": functional.hardswish,
    "InstanceNormalization": instance_norm,
    "LayerNormalization": layer_norm,
    "Log1p": torch.log1p,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "TopK": top_k,
}
