"""From a serialized graph to a torch module that has been checked against ONNX Runtime."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from numpy.typing import NDArray

from model_server.runtime.allocator import is_out_of_memory
from model_server.runtime.backends.onnxruntime import CORES
from model_server.runtime.masking.operators import WEIGHT_OPERATORS
from model_server.runtime.torch_graph.kernel import NoGradientError
from model_server.runtime.torch_graph.module import GraphModule

# Fractions of the largest logit. Outside the server, convolutions on a GPU may use TF32.
_CPU_TOLERANCE = 1e-3
_GPU_TOLERANCE = 1e-2
_DISCONTINUOUS_TOLERANCE = 5e-2
_INTEGER_OPERATOR_MARKERS = ("DynamicQuantize", "QLinear", "QGemm", "Integer")
NOISE_SIZE = 0.05

Array = NDArray[Any]


@dataclass(frozen=True)
class SimplifiedGraph:
    """A graph with its constants and batch norms folded, sample inputs, and ONNX Runtime's logits for them."""

    model: onnx.ModelProto
    inputs: list[Array]
    logits: Array

    @property
    def opset(self) -> int:
        """The version of the default ONNX operator set."""
        return next(opset.version for opset in self.model.opset_import if opset.domain == "")


def convert_to_torch(graph: Path | bytes, device: str) -> GraphModule:
    """Return a frozen module on `device` from the graph's inputs, in order, to its logits.

    `graph` is an ONNX file or its bytes. Raise NoGradientError if torch cannot reproduce or differentiate it.
    """
    return build_module(simplify_graph(graph), device)


def build_module(graph: SimplifiedGraph, device: str) -> GraphModule:
    """Return `graph` as a module on `device`, checked against ONNX Runtime. Raise NoGradientError if it fails."""
    if _has_integer_layers(graph.model.graph):
        raise NoGradientError("The graph has quantised integer layers, which have no gradient.", code="integer_layers")
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.enable_grad():
        module = GraphModule(graph.model.graph, graph.opset, torch.device(device))
        _check_module(module, [torch.from_numpy(array).to(device) for array in graph.inputs], graph.logits)
    return module


def simplify_graph(graph: Path | bytes) -> SimplifiedGraph:
    """Fold the constants and batch norms of `graph` with ONNX Runtime, and run it on sample inputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = CORES
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # Standard operators only.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Weights stored as int8 fold to floats.
    # Weights are read back a tensor at a time: parsing them as one message would block every other thread.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with TemporaryDirectory() as directory:
        path = Path(directory, "simplified.onnx")
        options.optimized_model_filepath = str(path)
        session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        feed = _create_sample_inputs(session)
        logits = session.run(None, feed)[0]
        del session
        return SimplifiedGraph(onnx.load(path), list(feed.values()), logits)


def _has_integer_layers(graph: onnx.GraphProto) -> bool:
    """Return whether ONNX Runtime computes a layer in integers, as it does between two quantised activations."""
    dequantized_names: set[str] = set()
    layer_outputs: set[str] = set()  # Of the layers that read a dequantised tensor, and of their bias and activation.
    for node in graph.node:
        if any(marker in node.op_type for marker in _INTEGER_OPERATOR_MARKERS):
            return True
        if node.op_type == "QuantizeLinear" and node.input[0] in layer_outputs:
            return True
        if node.op_type == "DequantizeLinear":
            dequantized_names.update(node.output)
        is_layer = node.op_type in WEIGHT_OPERATORS and not dequantized_names.isdisjoint(node.input)
        extends_layer = node.op_type in ("Add", "Clip", "Relu") and not layer_outputs.isdisjoint(node.input)
        if is_layer or extends_layer:
            layer_outputs.update(node.output)
    return False


def _create_sample_inputs(session: ort.InferenceSession) -> dict[str, Array]:
    """Return seeded random images and noise by input name. A dynamic batch axis has the size 2."""
    rng = np.random.default_rng(0)
    feed = {}
    for index, entry in enumerate(session.get_inputs()):
        shape = [size if isinstance(size, int) else 2 for size in entry.shape]
        sample = rng.normal(0, NOISE_SIZE, shape) if index else rng.random(shape)
        feed[entry.name] = sample.astype(np.float32)
    return feed


def _check_module(module: GraphModule, inputs: list[torch.Tensor], expected: Array) -> None:
    """Raise NoGradientError unless `module` reproduces the `expected` logits of `inputs`, and can be differentiated.

    A module that masks gradients, and that automatic BPDA can differentiate, is allowed a larger error, which sets its
    `is_approximate`, and may lack a gradient of its own, which sets its `has_zero_gradient`.
    """
    images = inputs[0].requires_grad_()
    try:
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            logits = module(*inputs)
    except Exception as error:
        if isinstance(error, NoGradientError) or is_out_of_memory(error):
            raise
        raise NoGradientError(
            "An operator of the graph has inputs or attributes that torch does not support.",
            code="unsupported_operator",
        ) from error
    actual = logits.numpy(force=True)
    max_error = np.abs(actual - expected).max() - 1e-7 if actual.shape == expected.shape else np.inf
    max_logit = np.abs(expected).max()
    is_accurate = max_error <= (_CPU_TOLERANCE if images.is_cpu else _GPU_TOLERANCE) * max_logit
    if not is_accurate:
        # A discontinuity amplifies the rounding errors that separate two implementations.
        if not (max_error <= _DISCONTINUOUS_TOLERANCE * max_logit and _has_surrogate_gradient(module, inputs)):
            raise NoGradientError(
                "The graph's logits in torch differ from those in ONNX Runtime.", code="logits_mismatch"
            )
        module.is_approximate = True
    if not _has_gradient(logits, images):
        if not _has_surrogate_gradient(module, inputs):
            raise NoGradientError(
                "The graph has no differentiable path from the images to the logits.", code="not_differentiable"
            )
        module.has_zero_gradient = True


def _has_gradient(logits: torch.Tensor, images: torch.Tensor) -> bool:
    """Return whether a backward pass from `logits` reaches `images`."""
    try:
        torch.autograd.grad(logits, images, torch.ones_like(logits))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def _has_surrogate_gradient(module: GraphModule, inputs: list[torch.Tensor]) -> bool:
    """Return whether `module` masks gradients, and automatic BPDA makes it differentiable."""
    from model_server.runtime.masking.smoothing import build_surrogate  # It imports this package.

    if inputs[0].ndim != 4:
        return False
    surrogate = build_surrogate(module, [tensor.shape[1:] for tensor in inputs], batchable=len(inputs[0]) > 1)
    return bool(surrogate.descriptions) and _has_gradient(surrogate.module(*inputs), inputs[0])
