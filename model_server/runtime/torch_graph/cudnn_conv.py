"""A convolution with its bias, a residual sum and a ReLU, as one cuDNN kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model_server.runtime.torch_graph.layers import Sizes, compute_margins, conv, dilate_window, pad_symmetrically
from model_server.runtime.torch_graph.step import Step, count_readers

FUSED_CONV = "FusedConv"


def fuse_convolutions(steps: Sequence[Step], output: str) -> list[Step]:
    """Return `steps` with each chain of Conv, optional Add and Relu replaced by one FusedConv step.

    A chain is kept if an intermediate result has another reader, or is the graph's `output`.
    """
    reader_counts = count_readers(steps, output)
    fused_steps: dict[str, Step] = {}  # By first output, in order.

    def get_producer(name: str, operator: str) -> Step | None:
        """Return the step that computes `name`, if it is an `operator` and `name` has no other reader.

        Otherwise return None.
        """
        step = fused_steps.get(name)
        return step if step and step.operator == operator and reader_counts[name] == 1 else None

    for step in steps:
        if step.operator == "Relu":
            addition = get_producer(step.inputs[0], "Add")
            terms = addition.inputs if addition else step.inputs
            convolution = next(filter(None, (get_producer(name, "Conv") for name in terms)), None)
            if convolution:
                for absorbed in filter(None, (addition, convolution)):
                    del fused_steps[absorbed.outputs[0]]
                addends = [name for name in terms if name != convolution.outputs[0]]
                inputs = (*(*convolution.inputs, "")[:3], *addends)
                step = Step(FUSED_CONV, partial(conv_add_relu, **convolution.attributes), inputs, step.outputs)
        fused_steps[step.outputs[0]] = step
    return list(fused_steps.values())


def conv_add_relu(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None = None, **attributes: Any
) -> Any:
    """Return relu(conv(x, weight, bias) + addend). Shapes that cuDNN does not fuse well take separate kernels."""
    is_aligned = x.ndim == 4 and attributes.get("group", 1) == 1 and not (weight.shape[0] % 8 or weight.shape[1] % 8)
    if x.is_cuda and is_aligned and not weight.requires_grad and not (bias is not None and bias.requires_grad):
        strides, dilations = attributes.get("strides") or [1, 1], attributes.get("dilations") or [1, 1]
        window = dilate_window(weight.shape[2:], dilations)
        margins = compute_margins(x, window, strides, attributes.get("pads"), attributes.get("auto_pad", "NOTSET"))
        padded, padding = pad_symmetrically(x, margins)
        axes = zip(padded.shape[2:], padding, window, strides, strict=True)
        shape = (len(x), len(weight), *((size + 2 * pad - span) // stride + 1 for size, pad, span, stride in axes))
        if addend is None or addend.shape == shape:
            return _FusedConv.apply(padded, addend, weight, bias, strides, padding, dilations)
    result = conv(x, weight, bias, **attributes)
    return (result if addend is None else result + addend).relu_()


class _FusedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, *geometry: Sizes
    ) -> Any:
        """Return relu(conv(x) + addend) from one cuDNN kernel. `geometry` is the strides, padding and dilations."""
        x = x.contiguous(memory_format=torch.channels_last)
        if addend is None:
            y = torch.ops.aten.cudnn_convolution_relu(x, weight, bias, *geometry, 1)
        else:
            addend = addend.contiguous(memory_format=torch.channels_last)
            y = torch.ops.aten.cudnn_convolution_add_relu(x, weight, addend, 1, bias, *geometry, 1)
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        """Return the gradients of `x` and `addend`. The weights get none."""
        x, weight, y = ctx.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, y, 0)
        x_gradient = torch.ops.aten.convolution_backward(
            gradient, x, weight, None, *ctx.geometry, False, [0, 0], 1, [ctx.needs_input_grad[0], False, False]
        )[0]
        return x_gradient, gradient if ctx.needs_input_grad[1] else None, None, None, None, None, None
