"""Adds a graph input before each convolution, through which `rse` adds its noise."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from model_server.runtime.backends.onnxruntime import open_session
from zoogate.errors import InvalidInput


def add_noise_inputs(graph: bytes, shape: tuple[int, int, int], batchable: bool) -> bytes:
    """Return the serialized `graph` with a new input that is added to the activations before each convolution.

    The new inputs follow `images`, in the order of the convolutions. `shape` is one image's C×H×W. Raise InvalidInput
    if no convolution applies to the batch.
    """
    model = onnx.load_from_string(graph)
    row_count = 3 if batchable else 1
    shapes = _measure_convolution_inputs(model, np.zeros((row_count, *shape), np.float32))
    nodes = []
    for node in model.graph.node:
        if (
            node.op_type == "Conv" and shapes[node.input[0]][0] == row_count
        ):  # Otherwise it does not convolve the images.
            noise = f"zoogate/noise_{len(model.graph.input)}"
            axes: list[int | str] = ["batch" if batchable else 1, *shapes[node.input[0]][1:]]
            model.graph.input.append(helper.make_tensor_value_info(noise, TensorProto.FLOAT, axes))
            nodes.append(helper.make_node("Add", [node.input[0], noise], [f"{noise}/added"]))
            node.input[0] = f"{noise}/added"
        nodes.append(node)
    if len(model.graph.input) == 1:
        raise InvalidInput(
            "--defense rse adds noise before each floating-point convolution, and this model has none.",
            code="no_convolution",
            parameter="--defense",
            value="rse",
            hint="Use --defense noise, which adds noise to the input.",
        )
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def _measure_convolution_inputs(model: onnx.ModelProto, images: np.ndarray) -> dict[str, tuple[int, ...]]:
    """Return the shape of each convolution's input, by tensor name, from a run of `model` on `images`.

    Shape inference would fail at a computed reshape.
    """
    names = list(dict.fromkeys(node.input[0] for node in model.graph.node if node.op_type == "Conv"))
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    _, *values = open_session(probe.SerializeToString()).run(None, {"images": images})
    return {name: value.shape for name, value in zip(names, values, strict=True)}
