"""Reads and edits an ONNX graph in place."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

Array = NDArray[Any]

# Operators whose output has the values of their first input, in the same order.
VALUE_PRESERVING_OPERATORS = frozenset({"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
MIN_STORED_OPSET = 13


class GraphEditor:
    """Looks up the graph's original tensors by name, and inserts nodes under unused names."""

    def __init__(self, model: ModelProto) -> None:
        """Index the producers, initializers and names of `model`, which is edited in place. New nodes go at the end."""
        self.graph = model.graph
        self.insert_index = len(self.graph.node)
        self._opset = get_opset(model)
        self._producers = {name: node for node in self.graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in self.graph.initializer}
        self._used_names = {name for node in iterate_nodes(self.graph) for name in (*node.input, *node.output)}
        self._used_names |= self._initializers.keys()
        self._name_counter = count()

    def get_producer(self, name: str) -> NodeProto | None:
        """Return the node that computes the tensor `name`; None for an input, an initializer or an added tensor."""
        return self._producers.get(name)

    def get_consumers(self, name: str) -> list[NodeProto]:
        """Return the nodes of the main graph that have the tensor `name` as an input."""
        return [node for node in self.graph.node if name in node.input]

    def get_constant(self, name: str) -> Array | None:
        """Return the value of the tensor `name` if it is an initializer or a Constant node's output, or else None."""
        if name in self._initializers:
            return numpy_helper.to_array(self._initializers[name])
        node = self.get_producer(name)
        if node is None or node.op_type != "Constant":
            return None
        value = helper.get_attribute_value(node.attribute[0])
        return numpy_helper.to_array(value) if node.attribute[0].name == "value" else np.array(value)

    def find_computing_node(self, name: str) -> NodeProto | None:
        """Return the node that produces the tensor `name`, going back past casts and `VALUE_PRESERVING_OPERATORS`.

        Return None if that leads to an input or an initializer.
        """
        node = self.get_producer(name)
        while node is not None and node.op_type in VALUE_PRESERVING_OPERATORS | {"Cast"}:
            node = self.get_producer(node.input[0])
        return node

    def create_unique_name(self, stem: str) -> str:
        """Return and reserve a tensor name of the form zoogate/STEM_N that the graph does not use."""
        while True:
            name = f"zoogate/{stem}_{next(self._name_counter)}"
            if name not in self._used_names:
                self._used_names.add(name)
                return name

    def add_constant(self, value: Any, dtype: type = np.float32) -> str:
        """Add `value` as an initializer of `dtype`, and return its name."""
        name = self.create_unique_name("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Insert an `operator` node on the tensors `inputs` at `insert_index`, and advance that index.

        Return the name of its only output: `output`, or else a new unique name.
        """
        output = output or self.create_unique_name(operator)
        self.graph.node.insert(self.insert_index, helper.make_node(operator, inputs, [output], **attributes))
        self.insert_index += 1
        return output

    def add_reshape(self, name: str, shape: tuple[int, ...]) -> str:
        """Insert a Reshape of the tensor `name` to `shape`, and return the name of its output."""
        return self.add_node("Reshape", name, self.add_constant(shape, np.int64))

    def add_gather(self, name: str, indices: Any, axis: int) -> str:
        """Insert a Gather of constant `indices` along `axis` of the tensor `name`, and return its output's name."""
        return self.add_node("Gather", name, self.add_constant(indices, np.int64), axis=axis)

    def add_reduction(self, operator: str, name: str, axis: int, **attributes: Any) -> str:
        """Insert the Reduce `operator` along `axis` of the tensor `name`, and return the name of its output.

        `axes` became an input in opset 13 for ReduceSum, and in opset 18 for the other reductions.
        """
        if self._opset >= (13 if operator == "ReduceSum" else 18):
            return self.add_node(operator, name, self.add_constant([axis], np.int64), **attributes)
        return self.add_node(operator, name, axes=[axis], **attributes)


def get_opset(model: ModelProto) -> int:
    """Return the version of the default operator set, or the one that `require_default_opset` would import."""
    return next((opset.version for opset in model.opset_import if opset.domain == ""), MIN_STORED_OPSET)


def require_default_opset(model: ModelProto) -> None:
    """Import the default operator set, which a graph of only ai.onnx.ml operators may lack."""
    if all(opset.domain for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", MIN_STORED_OPSET))


def iterate_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph` and, recursively, the subgraphs of its control-flow nodes."""
    yield graph
    for node in graph.node:
        for subgraph in get_subgraphs(node):
            yield from iterate_graphs(subgraph)


def iterate_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the nodes of `graph` and of its subgraphs."""
    for subgraph in iterate_graphs(graph):
        yield from subgraph.node


def get_subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the graphs in the attributes of `node`, such as an If's branches or a Loop's body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def get_input_names(node: NodeProto) -> set[str]:
    """Return the names of the tensors that `node` or its subgraphs read."""
    names = set(node.input)
    for subgraph in get_subgraphs(node):
        for inner_node in iterate_nodes(subgraph):
            names.update(inner_node.input)
    return names


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of the attribute `name` of `node`, or `default` if it has none.

    A string is returned as bytes.
    """
    for attribute in node.attribute:
        if attribute.name == name:
            return helper.get_attribute_value(attribute)
    return default


def filter_in_place(repeated_field: Any, keep_mask: list[bool]) -> None:
    """Delete the elements of a repeated protobuf field where `keep_mask` is False, without copying the rest."""
    for index in reversed(range(len(keep_mask))):
        if not keep_mask[index]:
            del repeated_field[index]
