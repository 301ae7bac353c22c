"""A canonical ONNX graph as a differentiable torch module."""

from model_server.runtime.torch_graph.conversion import convert_to_torch
from model_server.runtime.torch_graph.kernel import NoGradientError

__all__ = ["NoGradientError", "convert_to_torch"]
