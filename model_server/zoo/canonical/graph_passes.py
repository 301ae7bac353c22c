"""Passes that preserve a graph's function: opset and precision upgrades, dead code elimination, metadata removal.

They edit the protobuf directly. A round trip through onnx_ir changes the bytes, and so every model's fingerprint.
"""

from contextlib import suppress
from copy import deepcopy
from graphlib import TopologicalSorter

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper, version_converter

from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.canonical.graph_editor import (
    MIN_STORED_OPSET,
    GraphEditor,
    filter_in_place,
    get_input_names,
    get_opset,
    iterate_graphs,
    iterate_nodes,
)

_MIN_RUNNABLE_OPSET = 7  # ONNX Runtime has no kernels for earlier ones.
_MIN_IR_VERSION = 7
_MAX_IR_VERSION = 10  # Later versions only add element types, and ONNX Runtime rejects the newest.
_HALF_PRECISION_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
OTHER_FLOAT_TYPES = (*_HALF_PRECISION_TYPES, TensorProto.DOUBLE)


def repair_graph(model: ModelProto) -> ModelProto:
    """Return `model` with the minimal changes that let ONNX Runtime load it, and no initializer among its inputs.

    It modifies `model`, and may return another object. Raise InvalidInput if an old opset cannot be upgraded.
    """
    for opset in model.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    _sort_topologically(model.graph)
    model.ir_version = min(max(model.ir_version, _MIN_IR_VERSION), _MAX_IR_VERSION)
    if get_opset(model) < _MIN_RUNNABLE_OPSET:
        hint = f"Export the model with opset {MIN_STORED_OPSET} or later."
        with convert_errors(f"Opset {get_opset(model)} could not be upgraded", code="unsupported_opset", hint=hint):
            model = _upgrade_legacy_opset(model)
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    filter_in_place(model.graph.input, [value.name not in initializer_names for value in model.graph.input])
    return model


def upgrade_graph(model: ModelProto) -> ModelProto:
    """Return `model` in float32, without its exporter's metadata, and upgraded to `MIN_STORED_OPSET` if it is older.

    It keeps its opset if the converter fails. It may modify `model`, and may return another object.
    """
    if get_opset(model) < MIN_STORED_OPSET:
        # The converter lacks some operators. ONNX Runtime runs those graphs in their original opset.
        with suppress(RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
            model = version_converter.convert_version(model, MIN_STORED_OPSET)
    _convert_to_float32(model)
    _remove_metadata(model)
    return model


def is_low_precision(model: ModelProto) -> bool:
    """Return whether `model` has 16-bit float inputs or initializers, or quantization nodes.

    Their rounding amplifies the differences between engines.
    """
    element_types = {tensor.data_type for tensor in model.graph.initializer}
    element_types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    if not element_types.isdisjoint(_HALF_PRECISION_TYPES):
        return True
    return any("Quantize" in node.op_type for node in iterate_nodes(model.graph))


def release_tensor_name(model: ModelProto, name: str) -> None:
    """Rename any tensor called `name`, so that a new tensor can have that name."""
    new_name = GraphEditor(model).create_unique_name(name)
    for graph in iterate_graphs(model.graph):
        for values in (graph.input, graph.output, graph.initializer):
            for value in values:
                if value.name == name:
                    value.name = new_name
        for node in graph.node:
            for names in (node.input, node.output):
                if name in names:
                    names[:] = [new_name if old_name == name else old_name for old_name in names]


def prune_graph(model: ModelProto) -> None:
    """Remove the nodes, initializers and opset imports on which no output depends."""
    graph = model.graph
    live_names = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if not live_names.isdisjoint(node.output):
            live_names |= get_input_names(node) - {""}
    filter_in_place(graph.node, [not live_names.isdisjoint(node.output) for node in graph.node])
    filter_in_place(graph.initializer, [tensor.name in live_names for tensor in graph.initializer])
    domains = {"", *(node.domain for node in iterate_nodes(graph))}
    filter_in_place(model.opset_import, [opset.domain in domains for opset in model.opset_import])


def _upgrade_legacy_opset(model: ModelProto) -> ModelProto:
    """Return `model` converted to `MIN_STORED_OPSET`.

    The converter has no schema for experimental elementwise operators, so they pass through it as Identity.
    """
    experimental_nodes = {}
    for node in model.graph.node:
        if node.op_type in ("ImageScaler", "Affine"):
            experimental_nodes[node.output[0]] = deepcopy(node)
            node.op_type = "Identity"
            node.ClearField("attribute")
    model = version_converter.convert_version(model, MIN_STORED_OPSET)
    for node in model.graph.node:
        original = experimental_nodes.get(node.output[0])
        if original:
            node.op_type = original.op_type
            node.attribute.extend(original.attribute)
    return model


def _sort_topologically(graph: GraphProto) -> None:
    """Reorder the nodes so that each follows its inputs' producers. A sorted graph is left unchanged.

    Some converters append nodes out of order, which ONNX Runtime accepts and the other passes do not.
    """
    producer_indices = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    dependencies = {
        index: sorted(producer_indices[name] for name in get_input_names(node) if name in producer_indices)
        for index, node in enumerate(graph.node)
    }
    if all(max(predecessors, default=-1) <= index for index, predecessors in dependencies.items()):
        return
    sorted_graph = GraphProto(node=[graph.node[index] for index in TopologicalSorter(dependencies).static_order()])
    del graph.node[:]
    graph.node.extend(sorted_graph.node)


def _convert_to_float32(model: ModelProto) -> None:
    """Change every float16, bfloat16 and float64 tensor, cast, input and output of `model` to float32."""
    for graph in iterate_graphs(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        attribute_tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
        for tensor in (*graph.initializer, *attribute_tensors):
            if tensor.data_type in OTHER_FLOAT_TYPES:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i in OTHER_FLOAT_TYPES:
                attribute.i = TensorProto.FLOAT
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in OTHER_FLOAT_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def _remove_metadata(model: ModelProto) -> None:
    """Clear what the exporter recorded but the function does not depend on, so that it cannot change the digest.

    The producer and the graph get fixed names.
    """
    for name in ("producer_version", "domain", "model_version", "doc_string", "metadata_props", "training_info"):
        model.ClearField(name)
    model.producer_name = "zoogate"
    model.graph.name = "classifier"
    for graph in iterate_graphs(model.graph):
        graph.ClearField("value_info")  # Its shapes contain the original batch size.
        for message in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
            message.ClearField("doc_string")
            message.ClearField("metadata_props")
