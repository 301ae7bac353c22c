"""Rewrites the nodes in which an exporter hard-coded the batch size. The equivalence check validates the result."""

from copy import deepcopy
from dataclasses import dataclass
from math import prod

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.canonical.graph_editor import Array, GraphEditor, get_attribute, get_input_names
from zoogate.input_layout import Layout

type Shape = tuple[int, ...]

_RESHAPE_OPERATORS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_BROADCAST_OPERATORS = ("Add", "Sub", "Mul", "Div", "Where", "MatMul")


@dataclass(frozen=True)
class _BatchAxis:
    """The axis of a tensor that contains the batch. Attention layers transpose it, and merge it with other axes."""

    index: int = 0
    repeat_count: int = 1  # How often the axis iterates over the batch: above 1 if it was merged behind another axis.


def make_batch_dynamic(model: ModelProto, layout: Layout, feed: Array) -> None:
    """Edit `model` so that each tensor that depends on the images scales with their number. `feed` is a valid input."""
    editor = GraphEditor(model)
    rewriter = _BatchRewriter(editor, _measure_activation_shapes(model, feed), layout)
    editor.insert_index = 0
    while editor.insert_index < len(model.graph.node):
        rewriter.visit_node(model.graph.node[editor.insert_index])
        editor.insert_index += 1


def _measure_activation_shapes(model: ModelProto, feed: Array) -> dict[str, Shape]:
    """Return the shape of each tensor that depends on the pixels, by name, from a run of `model` on `feed`.

    Shape inference would stop at quantized operators.
    """
    input_name = model.graph.input[0].name
    tensor_names = [input_name]
    dependent_names = {input_name}
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size") or dependent_names.isdisjoint(get_input_names(node)):
            continue
        output_names = [name for name in node.output if name]
        dependent_names.update(output_names)
        returns_sequence = "Sequence" in node.op_type and node.op_type != "SequenceAt"
        if not returns_sequence:
            tensor_names += output_names
    probe = deepcopy(model)
    editor = GraphEditor(probe)
    del probe.graph.output[:]
    probe.graph.output.extend(ValueInfoProto(name=editor.add_node("Shape", name)) for name in tensor_names)
    shapes = open_session(probe.SerializeToString()).run(None, {input_name: feed})
    return {name: tuple(shape.tolist()) for name, shape in zip(tensor_names, shapes, strict=True)}


class _BatchRewriter:
    """Tracks the batch axis through the nodes, which must be visited in topological order.

    In its methods, `activation` names a node's first input that depends on the pixels, and `output_shape` is the
    measured shape of its first output. Added tensors are returned by name.
    """

    def __init__(self, editor: GraphEditor, shapes: dict[str, Shape], layout: Layout) -> None:
        """Start with axis 0 as the batch axis of each tensor in `shapes`, which were measured with `layout`."""
        self._editor = editor
        self._shapes = shapes
        self._batch_size = layout.batch_size
        self._batch_axes = dict.fromkeys(shapes, _BatchAxis())
        # These tensors have no batch axis in the source, and get a leading one.
        self._unbatched_names = set() if layout.has_batch_axis else {editor.graph.input[0].name}

    def visit_node(self, node: NodeProto) -> None:
        """Record the batch axis of the outputs of `node`, and rewrite it if it hard-codes the batch size."""
        activation = next((name for name in node.input if name in self._shapes), None)
        if activation is None or node.output[0] not in self._shapes:
            return
        output_shape = self._shapes[node.output[0]]
        if node.op_type in _RESHAPE_OPERATORS:
            self._rewrite_reshape(node, activation, output_shape)
        elif activation in self._unbatched_names:
            self._unbatched_names.update(node.output)
            _increment_axis_attributes(node)
        else:
            batch_axis = self._infer_output_batch_axis(node, activation, output_shape)
            self._batch_axes.update(dict.fromkeys(node.output, batch_axis))
            if batch_axis == _BatchAxis():
                self._expand_constants(node, activation, output_shape)

    def _rewrite_reshape(self, node: NodeProto, activation: str, output_shape: Shape) -> None:
        """Replace `node` with a Reshape that has -1 at the batch axis."""
        output_name = node.output[0]
        stays_unbatched = activation in self._unbatched_names and output_shape[:1] != (1,)
        if self._batch_size == 1 and (len(output_shape) <= 1 or stays_unbatched):
            self._unbatched_names.add(output_name)
            target_shape = (-1, *output_shape)
        else:
            batch_axis = self._infer_reshaped_batch_axis(node, activation, output_shape)
            self._batch_axes[output_name] = batch_axis
            target_shape = (*output_shape[: batch_axis.index], -1, *output_shape[batch_axis.index + 1 :])
        inputs = [activation, self._editor.add_constant(target_shape, np.int64)]
        node.CopyFrom(helper.make_node("Reshape", inputs, [output_name], name=node.name))

    def _infer_reshaped_batch_axis(self, node: NodeProto, activation: str, output_shape: Shape) -> _BatchAxis:
        """Return where a reshaping `node` puts the batch axis of `activation` in `output_shape`."""
        batch_axis = self._batch_axes[activation]
        inserted_axes = self._editor.get_constant(node.input[-1]) if node.op_type == "Unsqueeze" else None
        if inserted_axes is not None and activation not in self._unbatched_names:
            rank = len(output_shape)
            original_axes = [axis for axis in range(rank) if axis not in inserted_axes % rank]
            return _BatchAxis(original_axes[batch_axis.index], batch_axis.repeat_count)
        outer_size = prod(self._shapes[activation][: batch_axis.index])
        return _locate_batch_axis(output_shape, outer_size * batch_axis.repeat_count)

    def _infer_output_batch_axis(self, node: NodeProto, activation: str, output_shape: Shape) -> _BatchAxis:
        """Return the batch axis after a `node` that is no reshape. Transposes, broadcasts and gathers move it."""
        batch_axis = self._batch_axes[activation]
        input_rank = len(self._shapes[activation])
        index = batch_axis.index
        gathers_earlier_axis = node.op_type == "Gather" and get_attribute(node, "axis", 0) % input_rank < index
        if node.op_type == "Transpose":
            index = get_attribute(node, "perm", list(reversed(range(input_rank)))).index(index)
        elif node.op_type in _BROADCAST_OPERATORS or gathers_earlier_axis:
            index = max(index + len(output_shape) - input_rank, 0)
        return _BatchAxis(index, batch_axis.repeat_count)

    def _expand_constants(self, node: NodeProto, activation: str, output_shape: Shape) -> None:
        """Make the constant inputs of `node` that have a row for each image follow the actual batch size.

        Class tokens, attention masks and Resize's sizes are stored for the fixed batch size.
        """
        if node.op_type == "Resize" and len(node.input) == 4:
            node.input[3] = self._add_shape_tensor(self._add_leading_size(activation), output_shape[1:])
            return
        is_concatenation = node.op_type == "Concat" and get_attribute(node, "axis") % len(output_shape) != 0
        for index, name in enumerate(node.input):
            if name not in self._shapes and (is_concatenation or self._spans_batch(node, name, output_shape)):
                node.input[index] = self._tile_over_batch(name, activation, output_shape)

    def _spans_batch(self, node: NodeProto, name: str, output_shape: Shape) -> bool:
        """Return whether the input `name` of an elementwise `node` is a constant with rows for the whole batch."""
        if node.op_type not in _BROADCAST_OPERATORS or node.op_type == "MatMul":
            return False
        value = self._editor.get_constant(name)
        return value is not None and value.ndim == len(output_shape) and len(value) == output_shape[0] > 1

    def _tile_over_batch(self, constant_name: str, activation: str, output_shape: Shape) -> str:
        """Add nodes that repeat the constant's rows for the first image once per image. Return their output."""
        editor = self._editor
        rows_per_image = output_shape[0] // self._batch_size
        first_image_rows = editor.add_gather(constant_name, range(rows_per_image), axis=0)
        row_count = self._add_leading_size(activation)
        image_count = editor.add_node("Div", row_count, editor.add_constant(rows_per_image, np.int64))
        repeats = self._add_shape_tensor(image_count, (1,) * (len(output_shape) - 1))
        return editor.add_node("Tile", first_image_rows, repeats)

    def _add_leading_size(self, name: str) -> str:
        """Add nodes that compute the size of axis 0 of the tensor `name`, as one element. Return their output."""
        return self._editor.add_gather(self._editor.add_node("Shape", name), [0], axis=0)

    def _add_shape_tensor(self, leading_size: str, trailing_sizes: Shape) -> str:
        """Add nodes that join the tensor `leading_size` and `trailing_sizes` into a shape. Return their output."""
        trailing_constant = self._editor.add_constant(trailing_sizes, np.int64)
        return self._editor.add_node("Concat", leading_size, trailing_constant, axis=0)


def _locate_batch_axis(shape: Shape, repeat_count: int) -> _BatchAxis:
    """Return the axis of `shape` that contains the batch, in a tensor whose elements were reshaped.

    `repeat_count` is the product of the sizes that precede the batch in row-major order; 1 if the batch is outermost.
    """
    # The last axis holds features, so a batch directly before it belongs to the preceding axis.
    axes = range(max(len(shape) - 1, 1))
    index = next((axis for axis in axes if prod(shape[:axis]) == repeat_count), None)
    if index is None:
        index = max(axis for axis in axes if prod(shape[:axis]) <= repeat_count)
    return _BatchAxis(index, repeat_count // prod(shape[:index]))


def _increment_axis_attributes(node: NodeProto) -> None:
    """Shift the `axis` and `perm` attributes of `node` for an input that has gained a leading batch axis."""
    for attribute in node.attribute:
        if attribute.name == "perm":
            attribute.ints[:] = [0, *(axis + 1 for axis in attribute.ints)]
        elif attribute.name == "axis" and attribute.i >= 0:
            attribute.i += 1
