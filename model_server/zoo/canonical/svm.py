"""Gives an SVMClassifier differentiable class scores whose argmax is its label.

The operator has no gradient, and its label is the winner of a one-vs-one vote. Neither its pairwise decision values
nor its calibrated probabilities have that label as their argmax. The score of a class here is its smallest decision
value against any other class, which is positive exactly where the class wins all its pairs.
"""

from itertools import combinations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

from model_server.zoo.canonical.graph_editor import (
    Array,
    GraphEditor,
    filter_in_place,
    get_attribute,
    require_default_opset,
)
from model_server.zoo.canonical.graph_passes import release_tensor_name

_SCORES_NAME = "svm_margins"
_LABEL_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.STRING)


def replace_svm_scores(model: ModelProto) -> list[str]:
    """Replace the score outputs if an SVMClassifier computes the label output. Return the assumptions made.

    The original node still computes that label, so `find_label_mapping` tests the new scores against it.
    """
    if not any(node.op_type == "SVMClassifier" for node in model.graph.node):
        return []
    release_tensor_name(model, _SCORES_NAME)
    editor = GraphEditor(model)
    for label_index, output in enumerate(model.graph.output):
        node = editor.find_computing_node(output.name)
        if node and node.op_type == "SVMClassifier" and output.type.tensor_type.elem_type in _LABEL_TYPES:
            editor.add_node("Identity", _add_class_scores(editor, node), output=_SCORES_NAME)
            filter_in_place(model.graph.output, [index == label_index for index in range(len(model.graph.output))])
            model.graph.output.append(ValueInfoProto(name=_SCORES_NAME))
            require_default_opset(model)
            return ["the SVM's scores are replaced by its margins"]
    return []


def _add_class_scores(editor: GraphEditor, node: NodeProto) -> str:
    """Add nodes that compute N×classes scores whose argmax is the label of the SVM `node`. Return their output."""
    class_count = len(get_attribute(node, "classlabels_strings") or get_attribute(node, "classlabels_ints"))
    features = editor.add_node("Cast", node.input[0], to=TensorProto.FLOAT)
    if not sum(get_attribute(node, "vectors_per_class", [])):  # The one-vs-rest form has a weight vector per class.
        weights = np.reshape(get_attribute(node, "coefficients"), (class_count, -1))
        return _add_affine_map(editor, features, weights, get_attribute(node, "rho")[0])

    pairs = list(combinations(range(class_count), 2))
    decisions = _add_decision_values(editor, node, features, pairs)
    signed_decisions = editor.add_node("Concat", decisions, editor.add_node("Neg", decisions), axis=1)
    # Column k of `signed_decisions` is positive in favor of the class `favored_classes[k]`.
    favored_classes = np.transpose(pairs).ravel()
    columns_by_class = np.argsort(favored_classes, kind="stable").reshape(class_count, -1)
    class_decisions = editor.add_gather(signed_decisions, columns_by_class, axis=1)
    margins = editor.add_reduction("ReduceMin", class_decisions, axis=2, keepdims=0)
    if class_count == 2:
        return margins

    # Where no class wins all its pairs, all margins are negative. A whole number is then added to make the margin of
    # the vote's winner positive. That offset is piecewise constant, so the gradients remain those of the margins.
    offsets = editor.add_node("Floor", editor.add_node("Sub", editor.add_constant(1), margins))
    offsets = editor.add_node("Max", offsets, editor.add_constant([[0]]))
    winner_offset = editor.add_node("Mul", offsets, _add_vote_winner_mask(editor, decisions, pairs, class_count))
    return editor.add_node("Add", margins, winner_offset)


def _add_decision_values(editor: GraphEditor, node: NodeProto, features: str, pairs: list[tuple[int, int]]) -> str:
    """Add nodes that compute the SVM's N×pairs decision values from the tensor `features`, and return their name.

    Each of `pairs` is two class indices, and its value is positive in favor of the first.
    """
    vector_counts = get_attribute(node, "vectors_per_class")
    vector_classes = np.repeat(range(len(vector_counts)), vector_counts)
    support_vectors = np.reshape(get_attribute(node, "support_vectors"), (len(vector_classes), -1))
    # As in libsvm, a vector's coefficients have one row for each class other than its own.
    coefficients = np.reshape(get_attribute(node, "coefficients"), (-1, len(vector_classes)))
    pair_coefficients = np.array(
        [
            np.select(
                [vector_classes == first, vector_classes == second], [coefficients[second - 1], coefficients[first]]
            )
            for first, second in pairs
        ]
    )
    intercepts = get_attribute(node, "rho")[: len(pairs)]
    if get_attribute(node, "kernel_type", b"LINEAR") == b"LINEAR":
        return _add_affine_map(editor, features, pair_coefficients @ support_vectors, intercepts)
    return _add_affine_map(editor, _add_kernel(editor, node, features, support_vectors), pair_coefficients, intercepts)


def _add_kernel(editor: GraphEditor, node: NodeProto, features: str, support_vectors: Array) -> str:
    """Add nodes for the SVM's kernel (RBF, polynomial or sigmoid) of `features`, and return their output's name.

    The output has a row for each image, and a column for each of `support_vectors`.
    """
    kernel_type = get_attribute(node, "kernel_type")
    gamma, coef0, degree = get_attribute(node, "kernel_params", (0, 0, 0))
    if kernel_type == b"RBF":  # exp(−gamma ‖x − v‖²), with ‖x − v‖² = ‖x‖² − 2 x·v + ‖v‖².
        vector_terms = -gamma * np.square(support_vectors).sum(axis=1)
        exponents = _add_affine_map(editor, features, 2 * gamma * support_vectors, vector_terms)
        squared_norms = editor.add_reduction("ReduceSumSquare", features, axis=1)
        feature_terms = editor.add_node("Mul", squared_norms, editor.add_constant(gamma))
        return editor.add_node("Exp", editor.add_node("Sub", exponents, feature_terms))
    products = _add_affine_map(editor, features, gamma * support_vectors, coef0)
    if kernel_type == b"POLY":
        return editor.add_node("Pow", products, editor.add_constant(degree))
    return editor.add_node("Tanh", products)


def _add_vote_winner_mask(editor: GraphEditor, decisions: str, pairs: list[tuple[int, int]], class_count: int) -> str:
    """Add nodes for the N×classes one-hot code of the class that wins the most `pairs`, and return its name.

    `decisions` names the output of `_add_decision_values`. A tie goes to the lowest class index.
    """
    first_classes, second_classes = np.eye(class_count)[np.transpose(pairs)]
    first_wins = editor.add_node("Greater", decisions, editor.add_constant(0))
    first_wins = editor.add_node("Cast", first_wins, to=TensorProto.FLOAT)
    votes = _add_affine_map(editor, first_wins, (first_classes - second_classes).T, second_classes.sum(axis=0))
    winner = editor.add_node("ArgMax", votes, axis=1)
    is_winner = editor.add_node("Equal", winner, editor.add_constant([range(class_count)], np.int64))
    return editor.add_node("Cast", is_winner, to=TensorProto.FLOAT)


def _add_affine_map(editor: GraphEditor, inputs: str, weights: Array, bias: Array | float) -> str:
    """Add a Gemm that computes `inputs @ weights.T + bias`, and return its output's name."""
    bias_vector = np.broadcast_to(bias, len(weights))
    return editor.add_node("Gemm", inputs, editor.add_constant(weights), editor.add_constant(bias_vector), transB=1)
