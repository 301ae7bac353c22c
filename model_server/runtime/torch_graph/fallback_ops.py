"""The rarer operators, each converted on its own by onnx2pytorch."""

import threading
import warnings
from typing import Any

import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from model_server.runtime.torch_graph.kernel import NoGradientError, get_attributes

# Warning filters are shared by all threads.
_CONVERSION_LOCK = threading.Lock()
# onnx2pytorch's results for these differ from those of ONNX's node test cases.
_INCORRECT_OPERATORS = {"Bernoulli", "DynamicQuantizeLinear", "HammingWindow", "ImageDecoder"}


class FallbackOperator(torch.nn.Module):
    """One node, with its constants built in, since onnx2pytorch reads some of them while it converts."""

    def __init__(self, node: NodeProto, read_names: list[str], constants: dict[str, TensorProto], opset: int) -> None:
        """Convert `node` with onnx2pytorch. Raise NoGradientError if that fails, or is known to be incorrect.

        The names in `read_names` that are not among `constants` become the module's inputs.
        """
        from onnx2pytorch import ConvertModel  # The import takes a second, and few graphs need it.

        super().__init__()
        if _is_converted_incorrectly(node):
            raise NoGradientError(
                f"The graph's {node.op_type} operator has no correct implementation in torch.",
                code="unsupported_operator",
                value=node.op_type,
            )
        self.operator = node.op_type
        self.reads_values = not node.op_type.endswith("Like")  # Those take only a shape or a type.
        self.inputs = [name for name in read_names if name not in constants]
        graph = helper.make_graph(
            [node],
            node.op_type,
            [ValueInfoProto(name=name) for name in self.inputs],
            [ValueInfoProto(name=name) for name in node.output if name],
            [constants[name] for name in read_names if name in constants],
        )
        try:
            with _CONVERSION_LOCK, warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", message=".*guessing")
                self.converted = ConvertModel(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))
        except Exception as error:
            raise NoGradientError(
                f"The graph's {node.op_type} operator has no implementation in torch.",
                code="unsupported_operator",
                value=node.op_type,
            ) from error

    def forward(self, *inputs: torch.Tensor) -> Any:
        """Run the converted node. Raise NoGradientError if it drops the gradient of its inputs."""
        result = self.converted(*inputs)
        # With a residual connection, a branch that lost its gradient would make the total wrong without an error.
        if (
            self.reads_values
            and torch.is_grad_enabled()
            and any(map(_has_gradient, inputs))
            and _has_lost_gradient(result)
        ):
            raise NoGradientError(
                f"The graph's {self.operator} operator has no derivative in torch.",
                code="not_differentiable",
                value=self.operator,
            )
        return result


def _is_converted_incorrectly(node: NodeProto) -> bool:
    """Return whether onnx2pytorch is known to give wrong results for `node`."""
    if node.op_type == "DFT":
        attributes = get_attributes(node)
        return bool(attributes.get("inverse") and attributes.get("onesided"))
    return node.op_type in _INCORRECT_OPERATORS


def _has_gradient(value: Any) -> bool:
    """Return whether `value` is a tensor that autograd tracks."""
    return isinstance(value, torch.Tensor) and value.requires_grad


def _has_lost_gradient(value: Any) -> bool:
    """Return whether `value` is a floating-point tensor that autograd does not track."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not value.requires_grad
