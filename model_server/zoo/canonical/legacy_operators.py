"""Rewrites operators from Core ML and scikit-learn exports as standard ones, which have gradients."""

from collections.abc import Callable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from model_server.zoo.canonical.graph_editor import GraphEditor, get_attribute, require_default_opset

_POST_TRANSFORMS = {b"NONE": "Identity", b"SOFTMAX": "Softmax", b"SOFTMAX_ZERO": "Softmax", b"LOGISTIC": "Sigmoid"}

# Inserts the equivalent of a node, and returns the tensors that replace its outputs. An empty list keeps the node.
type Rewrite = Callable[[GraphEditor, NodeProto], list[str]]


def rewrite_legacy_operators(model: ModelProto) -> None:
    """Replace, in place, each node of `model` that has a rewrite in `_REWRITES` by standard operators."""
    for index in reversed(range(len(model.graph.node))):
        node = model.graph.node[index]
        if node.op_type not in _REWRITES or node.domain not in ("", "ai.onnx.ml"):
            continue
        editor = GraphEditor(model)
        editor.insert_index = index
        results = _REWRITES[node.op_type](editor, node)
        for result, output in zip(results, node.output, strict=False):
            editor.add_node("Identity", result, output=output)
        if results:
            del model.graph.node[editor.insert_index]
            require_default_opset(model)


def _rewrite_image_scaler(editor: GraphEditor, node: NodeProto) -> list[str]:
    """Insert nodes for x × scale + bias, with a bias for each channel, and return the result's name in a list."""
    pixels = node.input[0]
    scale = get_attribute(node, "scale", 1.0)
    bias = get_attribute(node, "bias", [0.0])
    if scale != 1:  # The pixel range is inferred from the first operation, so a factor of 1 is omitted.
        pixels = editor.add_node("Mul", pixels, editor.add_constant(scale))
    if any(bias):
        pixels = editor.add_node("Add", pixels, editor.add_constant(np.reshape(bias, (-1, 1, 1))))
    return [pixels]


def _rewrite_affine(editor: GraphEditor, node: NodeProto) -> list[str]:
    """Insert nodes for x × alpha + beta, and return the result's name in a list."""
    scaled = editor.add_node("Mul", node.input[0], editor.add_constant(get_attribute(node, "alpha", 1.0)))
    return [editor.add_node("Add", scaled, editor.add_constant(get_attribute(node, "beta", 0.0)))]


def _rewrite_scaler(editor: GraphEditor, node: NodeProto) -> list[str]:
    """Insert nodes for (x − offset) × scale, in float32, and return the result's name in a list."""
    features = editor.add_node("Cast", node.input[0], to=TensorProto.FLOAT)
    offset = get_attribute(node, "offset", [0.0])
    if any(offset):
        features = editor.add_node("Sub", features, editor.add_constant(offset))
    return [editor.add_node("Mul", features, editor.add_constant(get_attribute(node, "scale", [1.0])))]


def _rewrite_normalizer(editor: GraphEditor, node: NodeProto) -> list[str]:
    """Insert nodes that divide each row by its L1 or L2 norm, and return the result's name in a list.

    Return [] for the MAX norm, which keeps `node`. The L1 norm of a softmax is 1, so that input is returned as it is.
    """
    norm = get_attribute(node, "norm", b"MAX")
    if norm == b"MAX":
        return []
    producer = editor.get_producer(node.input[0])
    if norm == b"L1" and producer and get_attribute(producer, "post_transform") == b"SOFTMAX":
        return [node.input[0]]
    values = editor.add_node("Cast", node.input[0], to=TensorProto.FLOAT)
    terms = editor.add_node("Abs", values) if norm == b"L1" else editor.add_node("Mul", values, values)
    total = editor.add_reduction("ReduceSum", terms, axis=1)
    # A row of zeros stays zero.
    total = editor.add_node("Max", total, editor.add_constant([[np.finfo(np.float32).tiny]]))
    return [editor.add_node("Div", values, total if norm == b"L1" else editor.add_node("Sqrt", total))]


def _rewrite_linear_classifier(editor: GraphEditor, node: NodeProto) -> list[str]:
    """Insert a Gemm and its post-transform, and return the names of the label and of the scores.

    Return [], which keeps `node`, if it has an unknown transform or no class labels.
    """
    transform = _POST_TRANSFORMS.get(get_attribute(node, "post_transform", b"NONE"))
    class_names = get_attribute(node, "classlabels_strings")
    class_labels = class_names or get_attribute(node, "classlabels_ints")
    if transform is None or not class_labels:
        return []
    intercepts = np.array(get_attribute(node, "intercepts") or [0.0] * len(class_labels))
    coefficients = np.reshape(get_attribute(node, "coefficients"), (len(intercepts), -1))
    if len(intercepts) == 1:  # The second class is predicted where the single score is positive.
        coefficients = np.concatenate([-coefficients, coefficients])
        intercepts = np.append(-intercepts, intercepts)
    features = editor.add_node("Cast", node.input[0], to=TensorProto.FLOAT)
    logits = editor.add_node(
        "Gemm", features, editor.add_constant(coefficients), editor.add_constant(intercepts), transB=1
    )
    class_table = editor.add_constant(class_labels, object if class_names else np.int64)
    label = editor.add_node("Gather", class_table, editor.add_node("ArgMax", logits, axis=1, keepdims=0))
    return [label, editor.add_node(transform, logits)]


_REWRITES: dict[str, Rewrite] = {
    "ImageScaler": _rewrite_image_scaler,
    "Affine": _rewrite_affine,
    "Scaler": _rewrite_scaler,
    "Normalizer": _rewrite_normalizer,
    "LinearClassifier": _rewrite_linear_classifier,
}
