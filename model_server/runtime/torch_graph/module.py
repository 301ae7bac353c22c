"""The torch module that runs a graph's nodes in order."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper
from torch import Tensor

from model_server.runtime.torch_graph.cudnn_conv import fuse_convolutions
from model_server.runtime.torch_graph.discrete_ops import DISCRETE_OPS
from model_server.runtime.torch_graph.fallback_ops import FallbackOperator
from model_server.runtime.torch_graph.fusion import FUSED, fuse_nodes
from model_server.runtime.torch_graph.kernel import Kernel, NoGradientError, get_attributes, move_to_device
from model_server.runtime.torch_graph.layers import LAYERS
from model_server.runtime.torch_graph.normalization import NORMALIZATIONS
from model_server.runtime.torch_graph.placement import HOST_ARGUMENT_OPERATORS, find_host_arguments
from model_server.runtime.torch_graph.pooling import POOLING
from model_server.runtime.torch_graph.reduced_precision import call_with_dtype, find_reducible_steps, is_float_array
from model_server.runtime.torch_graph.resize import resize
from model_server.runtime.torch_graph.shape_ops import SHAPE_OPS
from model_server.runtime.torch_graph.step import FALLBACK, Step

KERNELS: dict[str, Kernel] = LAYERS | NORMALIZATIONS | POOLING | SHAPE_OPS | DISCRETE_OPS | FUSED | {"Resize": resize}
MIN_OPSET = 13  # That the kernels follow.
# The operators whose kernels are also correct for earlier opsets.
_MIN_OPSETS = dict.fromkeys(POOLING, 7) | {"Resize": 11}
# Their result is new memory that their own backward pass does not need, so its only reader may overwrite it.
OVERWRITABLE = {"Conv", "Gemm", "MatMul", "BatchNormalization", "Add"}
_INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


class GraphModule(torch.nn.Module):
    """An ONNX graph as a list of steps on named tensors. Calls are stateless, so any number of threads may share it."""

    def __init__(self, graph: GraphProto, opset: int, device: torch.device) -> None:
        """Plan a step for each node of `graph`, and load its constants, frozen, onto `device` or the host.

        Raise NoGradientError for an operator that has no implementation in torch.
        """
        super().__init__()
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.device = device
        self.is_approximate = False  # If set, its logits differ from ONNX Runtime's by more than rounding errors.
        self.has_zero_gradient = False  # If set, logits with no differentiable path from the images get a zero one.
        self.input_names = [entry.name for entry in graph.input if entry.name not in initializers]
        self.output_name = graph.output[0].name
        host_arguments = find_host_arguments(graph)
        self._set_steps(_plan_steps(graph, initializers, host_arguments, opset, device))
        self._filter_names = {node.input[1] for node in graph.node if node.op_type == "Conv"}
        used_names = {self.output_name, *(name for step in self.steps for name in step.inputs)}
        # cuDNN's float32 kernels, which do not use tensor cores, are for the default layout.
        self._constants: dict[str, Tensor] = {
            name: _create_parameter(tensor, device, channels_last=name in self._filter_names and device.type == "cpu")
            for name, tensor in initializers.items()
            if name in used_names and name not in host_arguments
        }
        self._host_constants = {
            name: _create_parameter(initializers[name], torch.device("cpu"), channels_last=False)
            for name in host_arguments & initializers.keys()
        }
        self.constants = torch.nn.ParameterList(self._constants.values())
        self.fallbacks = torch.nn.ModuleList(
            step.kernel for step in self.steps if isinstance(step.kernel, FallbackOperator)
        )
        self.requires_grad_(False).eval()

    @property
    def weights(self) -> list[Tensor]:
        """The floating-point constants that are on the device, without scalars, in the order of `run_with_weights`."""
        return list(filter(is_float_array, self._constants.values()))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the logits for the graph's `inputs`, in order: the images, then any noise."""
        return self._run_steps(self._constants, inputs)

    def run_with_weights(self, weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Return the logits of `inputs`, with `weights` in place of `self.weights`, so that a trace can take them."""
        names = [name for name, value in self._constants.items() if is_float_array(value)]
        return self._run_steps(self._constants | dict(zip(names, weights, strict=True)), inputs)

    def convert_for_tensor_cores(self, dtype: torch.dtype, fused: bool = False) -> GraphModule:
        """Return a module for tensor cores: channels-last, with inner layers in `dtype` on weights that are cast once.

        With `fused`, convolutions on CUDA include the sum and the ReLU that follow them.
        """
        steps = fuse_convolutions(self.steps, self.output_name) if fused else self.steps
        dtypes = [dtype if is_reducible else torch.float32 for is_reducible in find_reducible_steps(steps)]
        float32_names = {
            name for step, step_dtype in zip(steps, dtypes, strict=True) if step_dtype != dtype for name in step.inputs
        }
        module = copy(self)
        module._constants = {
            name: value.to(dtype) if is_float_array(value) and name not in float32_names else value
            for name, value in self._constants.items()
        }
        for name in self._filter_names & module._constants.keys():
            if module._constants[name].ndim == 4:
                module._constants[name] = module._constants[name].to(memory_format=torch.channels_last)
        module._set_steps(
            [
                replace(step, kernel=partial(call_with_dtype, step.kernel, step_dtype))
                for step, step_dtype in zip(steps, dtypes, strict=True)
            ]
        )
        return module

    def replace_steps(self, steps: list[Step]) -> GraphModule:
        """Return a module that runs `steps` on the same constants."""
        module = copy(self)
        module._set_steps(steps)
        return module

    def bind_inputs(self, inputs: Sequence[Tensor], constants: dict[str, Tensor] | None = None) -> dict[str, Any]:
        """Return the `inputs` and the constants by tensor name, with None under "" for an omitted operator input.

        `constants` replaces the module's own, except for those that kernels read on the host.
        """
        values: dict[str, Any] = {"": None, **self._host_constants, **(constants or self._constants)}
        values.update(zip(self.input_names, inputs, strict=True))
        return values

    def _set_steps(self, steps: list[Step]) -> None:
        """Store `steps`, and work out after which step each tensor can be released."""
        self.steps = steps
        self._released_names = _find_last_uses(steps, self.output_name)

    def _run_steps(self, constants: dict[str, Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Run every step and return the logits. Each tensor is released after its last reader."""
        values = self.bind_inputs(inputs, constants)
        for step, released_names in zip(self.steps, self._released_names, strict=True):
            result = step.kernel(*[values[name] for name in step.inputs])
            if len(step.outputs) == 1 and not isinstance(result, tuple):
                values[step.outputs[0]] = result
            else:
                values.update(zip(step.outputs, result, strict=True))
            for name in released_names:
                del values[name]
        logits: Tensor = values[self.output_name]
        if self.has_zero_gradient and inputs[0].requires_grad:
            logits = logits + 0 * inputs[0].flatten(1)[:, :1]
        return logits.to(inputs[0].dtype)  # Under autocast, the last layer gives fewer bits.


def _create_parameter(tensor: TensorProto, device: torch.device, *, channels_last: bool) -> torch.nn.Parameter:
    """Return the initializer `tensor` as a frozen parameter, on `device` if it is a floating-point array.

    Sizes and scalars stay on the host, where reading them does not wait for the device.
    """
    value = torch.from_numpy(numpy_helper.to_array(tensor).copy())
    if is_float_array(value):
        value = value.to(device)
    if channels_last and value.ndim == 4:
        value = value.to(memory_format=torch.channels_last)
    return torch.nn.Parameter(value, False)


def _get_read_names(node: NodeProto) -> list[str]:
    """Return the tensors that `node` takes from its graph, its subgraphs included."""
    names = list(node.input)
    for body in (field.g for field in node.attribute if field.HasField("g")):
        local_names = {entry.name for entry in body.input} | {tensor.name for tensor in body.initializer}
        local_names |= {name for inner in body.node for name in inner.output}
        names += [name for inner in body.node for name in _get_read_names(inner) if name not in local_names]
    return [name for name in names if name]


def _plan_steps(
    graph: GraphProto, constants: dict[str, TensorProto], host_arguments: set[str], opset: int, device: torch.device
) -> list[Step]:
    """Return a step for each node after fusion: a native kernel, in place where that is safe, or a fallback.

    `constants` are the initializers by name, and `host_arguments` the result of `find_host_arguments`. Raise
    NoGradientError for an operator that has neither a kernel nor a fallback.
    """
    reader_counts = Counter([graph.output[0].name, *(name for node in graph.node for name in _get_read_names(node))])
    overwritable: set[str] = set()
    # Sizes, scalars, and what is computed from them alone. Reading them must not wait for the device.
    host_names = {name for name, tensor in constants.items() if not tensor.dims or tensor.data_type in _INDEX_TYPES}
    host_names |= host_arguments
    steps = []
    nodes = fuse_nodes(graph.node, reader_counts) if opset >= MIN_OPSET else graph.node
    for node in nodes:
        if node.domain:
            raise NoGradientError(
                f"The graph's {node.domain}.{node.op_type} operator has no implementation in torch.",
                code="unsupported_operator",
                value=node.op_type,
            )
        outputs = tuple(name for name in node.output if name)
        is_on_host = node.op_type == "Shape" or host_names.issuperset(_get_read_names(node))
        if is_on_host:
            host_names.update(outputs)
        has_kernel = node.op_type in KERNELS and opset >= _MIN_OPSETS.get(node.op_type, MIN_OPSET)
        if has_kernel and node.op_type not in ("Split", "TopK"):  # The other kernels compute only the first output.
            has_kernel = not any(reader_counts[name] for name in node.output[1:])
            outputs = outputs[:1] if has_kernel else outputs
        if not has_kernel:
            fallback = FallbackOperator(node, list(dict.fromkeys(_get_read_names(node))), constants, opset)
            if device.type != "cpu" and not is_on_host:
                fallback.to(device).register_forward_pre_hook(partial(_move_inputs, device))
            steps.append(Step(FALLBACK, fallback, tuple(fallback.inputs), outputs))
            continue
        attributes = get_attributes(node) | ({"num_outputs": len(node.output)} if node.op_type == "Split" else {})
        kernel: Kernel = partial(KERNELS[node.op_type], **attributes)
        if node.input[0] in overwritable and node.op_type in ("Relu", "Add"):
            kernel = torch.relu_ if node.op_type == "Relu" else _add_in_place
        if device.type != "cpu" and node.op_type not in HOST_ARGUMENT_OPERATORS:
            kernel = partial(_call_on_one_device, kernel, device)
        steps.append(Step(node.op_type, kernel, tuple(node.input), outputs, attributes))
        if node.op_type in OVERWRITABLE and reader_counts[outputs[0]] == 1:
            overwritable.add(outputs[0])
    return steps


def _move_inputs(device: torch.device, module: torch.nn.Module, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """A forward pre-hook that moves a fallback operator's host `inputs` to `device`."""
    return tuple(move_to_device(value, device) for value in inputs)


def _add_in_place(a: Tensor, b: Tensor) -> Tensor:
    """Return a + b, written into `a` if it has the result's shape, type and device."""
    can_overwrite = b.shape == a.shape[max(a.ndim - b.ndim, 0) :] and a.dtype == b.dtype and a.device == b.device
    return a.add_(b) if can_overwrite else a + b


def _call_on_one_device(kernel: Kernel, device: torch.device, *inputs: Tensor | None) -> Any:
    """Call `kernel`, with its `inputs` on `device` unless all of them are on the host.

    Arithmetic on sizes stays on the host, and moves to `device` where it meets a tensor that is there.
    """
    if any(value is not None and not value.is_cpu for value in inputs):
        inputs = tuple(move_to_device(value, device) for value in inputs)
    return kernel(*inputs)


def _find_last_uses(steps: list[Step], output: str) -> list[list[str]]:
    """Return, for each step, the names of its inputs that no later step reads, except for the graph's `output`."""
    last_indices = {name: index for index, step in enumerate(steps) for name in step.inputs}
    released_names: list[list[str]] = [[] for _ in steps]
    for name, index in last_indices.items():
        if name not in ("", output):
            released_names[index].append(name)
    return released_names
