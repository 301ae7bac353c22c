"""One forward pass with every tensor kept, and the blocks of steps that have a single input."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model_server.runtime.masking.operators import SHAPE_OPERATORS, WEIGHT_OPERATORS
from model_server.runtime.torch_graph.module import GraphModule
from model_server.runtime.torch_graph.step import Step

_IN_PLACE_OPERATORS = ("Add", "Relu")
_ROOT = ""  # The dominator of the graph's inputs.


@dataclass(frozen=True)
class Block:
    """Steps whose `output` depends on the images only through `input`, which has the same shape."""

    input: str
    output: str
    steps: Sequence[Step]
    values: dict[str, Any]  # Of the trace.

    @property
    def operators(self) -> list[str]:
        """The distinct ONNX operators of the steps, in order."""
        return list(dict.fromkeys(step.onnx_operator for step in self.steps))

    def compute_output(self, x: Tensor) -> Tensor:
        """Run the block's steps on the input `x`. Their constant operands come from the trace."""
        values = ChainMap({self.input: x}, self.values)
        _run_steps(self.steps, values)
        y: Tensor = values[self.output]
        return y.to(x.dtype)

    def compute_vjp(self, x: Tensor, cotangent: Tensor) -> Tensor:
        """Return the vector-Jacobian product at `x`, with 0 for each value that is undefined."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = self.compute_output(x)
            if not y.requires_grad:
                return torch.zeros_like(x)
            return torch.autograd.grad(y, x, cotangent, materialize_grads=True)[0].nan_to_num(0, 0, 0)


class Trace:
    """The `steps` of a module, and the `values` of all its tensors, by name, in one forward pass.

    A tensor's dominator is the last tensor through which every path from the inputs to it passes.
    """

    def __init__(self, module: GraphModule, inputs: Sequence[Tensor]) -> None:
        """Run `module` on `inputs`, keep every tensor in `values`, and build the tensors' dominator tree."""
        self.steps = module.steps
        self.values = module.bind_inputs(inputs)
        _run_steps(self.steps, self.values)
        self._image_shape = inputs[0].shape
        # For each tensor that depends on an input: its immediate dominator, its depth in the dominator tree, and the
        # most weight layers on a path to it.
        self._dominators = dict.fromkeys(module.input_names, _ROOT)
        self._depths = {_ROOT: 0} | dict.fromkeys(module.input_names, 1)
        self._layer_counts = dict.fromkeys(module.input_names, 0)
        self._producer_indices: dict[str, int] = {}
        for index, step in enumerate(self.steps):
            self._add_step(index, step)

    def is_variable(self, name: str) -> bool:
        """Return whether the tensor depends on the values of an input."""
        return name in self._dominators

    def follows_weights(self, name: str) -> bool:
        """Return whether a weight layer lies on some path from the images to the tensor `name`."""
        return self._layer_counts[name] > 0

    def iterate_blocks(self, output: str) -> Iterator[Block]:
        """Yield the blocks that end at the tensor `output`, smallest first; none unless it is a float activation.

        A block with weight layers is included only if it has the images' shape, and no weight layer precedes it.
        """
        if not self._is_float_variable(output):
            return
        shape, name = self.values[output].shape, self._dominators[output]
        while name != _ROOT:
            has_weights = self._layer_counts[name] != self._layer_counts[output]
            if has_weights and shape != self._image_shape:
                return
            is_allowed = not (has_weights and self.follows_weights(name))
            if is_allowed and self._is_float_variable(name) and self.values[name].shape == shape:
                yield Block(name, output, self._collect_steps(name, output), self.values)
            name = self._dominators[name]

    def _is_float_variable(self, name: str) -> bool:
        """Return whether `name` is a floating-point tensor of several values that depends on an input."""
        value = self.values[name]
        return self.is_variable(name) and isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 1

    def _add_step(self, index: int, step: Step) -> None:
        """Enter the outputs of `step` in the dominator tree, unless they do not depend on an input's values."""
        variables = list(filter(self.is_variable, step.inputs))
        if not variables or step.onnx_operator in SHAPE_OPERATORS:
            return
        dominator = variables[0]
        for name in variables[1:]:
            dominator = self._find_common_dominator(dominator, name)
        layer_count = max(self._layer_counts[name] for name in variables) + (step.onnx_operator in WEIGHT_OPERATORS)
        for name in step.outputs:
            self._dominators[name], self._depths[name] = dominator, self._depths[dominator] + 1
            self._layer_counts[name], self._producer_indices[name] = layer_count, index

    def _find_common_dominator(self, first: str, second: str) -> str:
        """Return the last tensor through which every path from the inputs to `first` and to `second` passes."""
        while first != second:
            if self._depths[first] < self._depths[second]:
                first, second = second, first
            first = self._dominators[first]
        return first

    def _collect_steps(self, input_name: str, output: str) -> list[Step]:
        """Return the steps that compute `output` from `input_name`, in order."""
        indices, pending_names = set(), [output]
        while pending_names:
            name = pending_names.pop()
            if name != input_name and self._producer_indices[name] not in indices:
                indices.add(self._producer_indices[name])
                pending_names += filter(self.is_variable, self.steps[self._producer_indices[name]].inputs)
        return [self.steps[index] for index in sorted(indices)]


def sample_normal(like: Tensor, seed: int = 0) -> Tensor:
    """Return standard normal values with the shape, type and device of `like`. They depend only on shape and `seed`."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


def _run_steps(steps: Sequence[Step], values: MutableMapping[str, Any]) -> None:
    """Run `steps` in order on the tensors in `values`, and store their outputs there by name.

    An in-place operator gets a copy of its input, so that no tensor is modified.
    """
    for step in steps:
        arguments = [values[name] for name in step.inputs]
        if step.operator in _IN_PLACE_OPERATORS:
            arguments[0] = arguments[0].clone()
        result = step.kernel(*arguments)
        is_single = len(step.outputs) == 1 and not isinstance(result, tuple)
        values.update(zip(step.outputs, [result] if is_single else result, strict=True))
