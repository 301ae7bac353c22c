"""A fast, conservative test of whether a graph can mask gradients, so that most models skip the analysis in torch."""

from collections.abc import Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from model_server.runtime.masking.operators import (
    DECOMPOSITION_OPERATORS,
    SHAPE_OPERATORS,
    UNSATURATED_OPERATORS,
    WEIGHT_OPERATORS,
)
from zoogate.arrays import Floats

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto, TensorProto

# The standard deviation across classes from which softmax gradients underflow in float32. Trained models have under 15.
_SATURATED_LOGIT_DEVIATION = 40
_SELECTION_OPERATORS = {"IsNaN", "Where"}  # Exported attention has them. A threshold also needs a comparison.
_MAX_ORDINARY_GAIN = 16
_MAX_GAIN_ELEMENTS = 4096  # A larger constant is a weight.
_PROBE_VALUES, _MIN_PROBE_ROWS, _MAX_PROBE_ROWS = 2**16, 2, 8
_PROBE_GRID_SIZE = 6


def create_probe_inputs(shapes: Sequence[Sequence[int]], batchable: bool) -> list[Floats]:
    """Return a batch for each of `shapes`: fixed, textured images in [0,1] first, then zeros for the noise inputs.

    A batch has 2 to 8 rows, fewer for larger images, or 1 unless `batchable`.
    """
    channels, height, width = shapes[0]
    row_count = min(_MAX_PROBE_ROWS, max(_MIN_PROBE_ROWS, _PROBE_VALUES // prod(shapes[0]))) if batchable else 1
    rng = np.random.default_rng(0)
    grid = rng.random((row_count, channels, _PROBE_GRID_SIZE, _PROBE_GRID_SIZE))
    row_indices = np.arange(height) * _PROBE_GRID_SIZE // height
    column_indices = np.arange(width) * _PROBE_GRID_SIZE // width
    patches = grid[:, :, row_indices[:, None], column_indices]
    images = 0.9 * patches + 0.1 * rng.random(patches.shape)
    return [images.astype(np.float32), *(np.zeros((row_count, *shape), np.float32) for shape in shapes[1:])]


def are_logits_saturated(logits: Floats) -> bool:
    """Return whether the median row of `logits` is spread so widely that softmax gradients underflow."""
    return bool(np.median(np.nan_to_num(logits, posinf=0, neginf=0).std(axis=1)) > _SATURATED_LOGIT_DEVIATION)


@cache
def has_masking_candidates(path: Path) -> bool:
    """Return whether a node that depends on the images could mask gradients, in the ONNX file at `path`.

    A node that joins a path without weight layers to one with them counts too. The result is cached by `path`.
    """
    import onnx

    graph = onnx.load(path).graph
    constants = _collect_constants(graph)
    follows_weights = {graph.input[0].name: False}  # For each tensor that depends on the images.
    for node in graph.node:
        flags = [follows_weights[name] for name in node.input if name in follows_weights]
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if node.op_type in SHAPE_OPERATORS or not (flags or has_subgraph):
            continue
        has_input_skip_connection = any(flags) and not all(flags)
        if has_input_skip_connection or _is_masking_candidate(node, constants):
            return True
        follows_weights.update(dict.fromkeys(node.output, any(flags) or node.op_type in WEIGHT_OPERATORS))
    return False


def _collect_constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the graph's constant tensors by name, without those that are large enough to be weights."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return {name: tensor for name, tensor in constants.items() if 0 < prod(tensor.dims) <= _MAX_GAIN_ELEMENTS}


def _is_masking_candidate(node: NodeProto, constants: dict[str, TensorProto]) -> bool:
    """Return whether `node` could mask gradients, given the graph's small `constants`.

    It could if it is an unusual operator, a Cast to neither float32 nor float64, a Clip other than ReLU6, or a Mul or
    Div whose constant gives a gain above `_MAX_ORDINARY_GAIN`.
    """
    from onnx import TensorProto, numpy_helper

    if node.op_type == "Cast":
        target_type = next(attribute.i for attribute in node.attribute if attribute.name == "to")
        return target_type not in (TensorProto.FLOAT, TensorProto.DOUBLE)
    if node.op_type not in ("Clip", "Div", "Mul"):
        return node.op_type not in UNSATURATED_OPERATORS | DECOMPOSITION_OPERATORS | _SELECTION_OPERATORS
    operands = [np.abs(numpy_helper.to_array(constants[name])) for name in node.input if name in constants]
    if node.op_type == "Clip":
        is_relu6 = [operand.max() for operand in operands] == [0, 6]
        return not is_relu6
    if node.op_type == "Mul":
        return any(operand.max() > _MAX_ORDINARY_GAIN for operand in operands)
    return any(operand.min() < 1 / _MAX_ORDINARY_GAIN for operand in operands)
