"""Recovers logits from a source's scores, because saturated probabilities have zero gradients."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from model_server.zoo.canonical.errors import create_multi_label_error, create_not_classifier_error
from model_server.zoo.canonical.graph_editor import VALUE_PRESERVING_OPERATORS, Array, GraphEditor
from model_server.zoo.import_options import ImportOptions
from zoogate.conventions import has_background_class
from zoogate.errors import InvalidInput

OUTPUT_NAME = "logits"

type Activation = Literal["none", "softmax", "log-softmax", "sigmoid"]

_ACTIVATIONS_BY_OPERATOR: dict[str, Activation] = {
    "Softmax": "softmax",
    "QLinearSoftmax": "softmax",
    "LogSoftmax": "log-softmax",
    "Sigmoid": "sigmoid",
    "QLinearSigmoid": "sigmoid",
}
_PASS_THROUGH_OPERATORS = VALUE_PRESERVING_OPERATORS | {"Cast", "Transpose", "QuantizeLinear", "DequantizeLinear"}
_LINEAR_LAYERS = ("Conv", "Gemm", "MatMul", "Einsum")
_FEATURE_OPERATOR_SUFFIXES = ("Pool", "ReduceMean", "LayerNormalization", "LpNormalization", "Relu")
# Without one of these after the last linear layer, scores are unbounded, and lie in [0, 1] only by coincidence.
_SATURATING_OPERATORS = frozenset({"Exp", "Tanh", "HardSigmoid", "Softsign", "Erf", "Atan", "Clip", "Min", "Abs"})
_FEATURE_COUNT_MULTIPLE = 64  # Backbones' widths are multiples of this, and class counts seldom are.
_MIN_PROBABILITY = 1e-37
_PROBABILITY_TOLERANCE = 1e-3


@dataclass(frozen=True)
class OutputAdapter:
    """How the source's scores become logits."""

    score_count: int  # The source's scores for one image.
    activation: Activation  # What the source applies to its logits.
    activation_output: str | None  # The output of the activation's node, or None to invert it with a logarithm.
    drops_background: bool

    @property
    def class_count(self) -> int:
        """The number of served classes: 2 for a single score, and else `score_count` less any background class."""
        if self.score_count == 1:
            return 2
        return self.score_count - 1 if self.drops_background else self.score_count

    @property
    def assumptions(self) -> list[str]:
        """Phrases that tell the operator how the logits were recovered."""
        phrases = []
        if self.activation_output:
            phrases.append(f"final {self.activation} removed")
        elif self.activation != "none":
            phrases.append("log taken of the final probabilities")
        if self.score_count == 1:
            phrases.append("the single output is the score of class 1 of 2")
        return phrases


def list_output_adapters(model: ModelProto, scores: Array, options: ImportOptions) -> list[OutputAdapter]:
    """Return the candidate adapters in order of preference. `scores` has the source's output for each probe image.

    Raise InvalidInput for a feature extractor, a multi-label model, or a --background that leaves one class.
    """
    editor = GraphEditor(model)
    output_name = model.graph.output[0].name
    score_count = scores.shape[1]
    drops_background = has_background_class(score_count, options.background)
    if drops_background and score_count < 3:
        raise InvalidInput(
            "--background would leave fewer than two classes.",
            code="option_not_applicable",
            parameter="--background",
            hint="Remove the option.",
        )

    adapters = []
    last_node, has_final_log = _find_last_computation(editor, output_name)
    activation = _ACTIVATIONS_BY_OPERATOR.get(last_node.op_type) if last_node else None
    if last_node and activation and (activation == "softmax" or not has_final_log):
        activation = "log-softmax" if has_final_log else activation
        adapters.append(OutputAdapter(score_count, activation, last_node.output[0], drops_background))
    trailing_operators = _find_trailing_operators(editor, output_name)
    inferred_activation = _infer_activation(scores, trailing_operators)
    if inferred_activation:
        adapters.append(OutputAdapter(score_count, inferred_activation, None, drops_background))

    if not adapters and not options.class_names:
        _reject_feature_extractor(trailing_operators, score_count)
    # Two sigmoids that sum to 1 are one binary decision.
    is_binary = score_count == 1 or (score_count == 2 and _sums_to_one(scores))
    if adapters and adapters[0].activation == "sigmoid" and not is_binary and not options.argmax:
        raise create_multi_label_error(f"it ends in a sigmoid for each of {score_count} classes")
    if not inferred_activation:
        adapters.append(OutputAdapter(score_count, "none", None, drops_background))
    return adapters


def remove_activation(model: ModelProto, adapter: OutputAdapter) -> None:
    """Make the input of the final activation the output of `model`, in place, if `adapter` has `activation_output`.

    In either case, the output's declared type is cleared.
    """
    editor = GraphEditor(model)
    output = model.graph.output[0]
    node = editor.get_producer(adapter.activation_output) if adapter.activation_output else None
    if node:
        is_quantized = node.op_type.startswith("QLinear")
        output.name = editor.add_node("DequantizeLinear", *node.input[:3]) if is_quantized else node.input[0]
    output.ClearField("type")


def append_output_nodes(model: ModelProto, adapter: OutputAdapter, fixed_batch_size: int | None) -> None:
    """Append the nodes that turn the output of `model`, after `remove_activation`, into the canonical logits.

    `fixed_batch_size` is None for a batchable graph. Otherwise the batch holds that many copies of one image, and only
    the first row is returned.
    """
    editor = GraphEditor(model)
    logits = editor.add_reshape(model.graph.output[0].name, (-1, adapter.score_count))
    if fixed_batch_size and fixed_batch_size > 1:
        logits = editor.add_gather(logits, [0], axis=0)
    if adapter.activation != "none" and not adapter.activation_output:
        probabilities = logits
        logits = _add_clamped_log(editor, probabilities)
        if adapter.activation == "sigmoid":
            complement = editor.add_node("Sub", editor.add_constant(1), probabilities)
            logits = editor.add_node("Sub", logits, _add_clamped_log(editor, complement))
    if adapter.score_count == 1:
        # The softmax of these two logits is the sigmoid of the score.
        logits = editor.add_node("Mul", logits, editor.add_constant([-0.5, 0.5]))
    if adapter.drops_background:
        logits = editor.add_gather(logits, np.arange(1, adapter.score_count), axis=1)
    editor.add_node("Identity", logits, output=OUTPUT_NAME)
    shape = (1 if fixed_batch_size else "N", adapter.class_count)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, shape))


def _add_clamped_log(editor: GraphEditor, name: str) -> str:
    """Add log(max(x, `_MIN_PROBABILITY`)) of the tensor `name`, and return its output's name."""
    return editor.add_node("Log", editor.add_node("Max", name, editor.add_constant(_MIN_PROBABILITY)))


def _reject_feature_extractor(trailing_operators: set[str], score_count: int) -> None:
    """Raise InvalidInput if the graph ends in pooled or normalized features of a typical backbone's width."""
    ends_in_features = any(operator.endswith(_FEATURE_OPERATOR_SUFFIXES) for operator in trailing_operators)
    if ends_in_features and score_count % _FEATURE_COUNT_MULTIPLE == 0:
        raise create_not_classifier_error(
            f"it ends in {score_count} pooled or normalized features, without a classification layer",
            "Add the model with its head. If these are class scores, pass --class-names.",
        )


def _find_last_computation(editor: GraphEditor, name: str) -> tuple[NodeProto | None, bool]:
    """Return the last node that computes the tensor `name`, and whether a Log follows that node.

    Pass-through nodes, one Log and its clamp are skipped. The node is None if only such nodes precede `name`.
    """
    node = editor.get_producer(name)
    has_log = False
    while node is not None:
        if node.op_type == "Log" and not has_log:
            has_log = True
        elif node.op_type not in _PASS_THROUGH_OPERATORS and not (has_log and _is_lower_clamp(editor, node)):
            break
        node = editor.get_producer(node.input[0])
    return node, has_log


def _is_lower_clamp(editor: GraphEditor, node: NodeProto) -> bool:
    """Return whether `node` could guard against log(0): it is a Clip, or an Add or a Max with a constant."""
    if node.op_type in ("Add", "Max"):
        return editor.get_constant(node.input[-1]) is not None
    return node.op_type == "Clip"


def _infer_activation(scores: Array, trailing_operators: set[str]) -> Activation | None:
    """Return "softmax" or "sigmoid" if `scores`, a row for each probe image, are such probabilities, or else None.

    The evidence is their range and row sums, and `trailing_operators`, from `_find_trailing_operators`.
    """
    if scores.min() < 0 or scores.max() > 1 + _PROBABILITY_TOLERANCE:
        return None
    activations = {_ACTIVATIONS_BY_OPERATOR[name] for name in trailing_operators & _ACTIVATIONS_BY_OPERATOR.keys()}
    if scores.shape[1] == 1:
        # A Tanh or a Clip is no evidence here: a single signed score is often in [0, 1] on every probe image.
        is_decomposed = "Exp" in trailing_operators and not trailing_operators.isdisjoint({"Reciprocal", "Div"})
        return "sigmoid" if activations or is_decomposed or "HardSigmoid" in trailing_operators else None
    if "softmax" in activations or _sums_to_one(scores):
        return "softmax"
    is_saturating = not activations and not trailing_operators.isdisjoint(_SATURATING_OPERATORS)
    return "sigmoid" if "sigmoid" in activations or is_saturating else None


def _sums_to_one(scores: Array) -> bool:
    """Return whether every row of `scores` sums to 1, within `_PROBABILITY_TOLERANCE`."""
    return np.allclose(scores.sum(axis=1), 1, atol=_PROBABILITY_TOLERANCE)


def _find_trailing_operators(editor: GraphEditor, output_name: str) -> set[str]:
    """Return the operator types on the paths from the last linear layers, exclusive, to the tensor `output_name`.

    A path that has a softmax or a sigmoid starts at the last one, inclusive.
    """
    pending_names = [output_name]
    visited_names = set()
    operators = set()
    while pending_names:
        name = pending_names.pop()
        node = editor.get_producer(name)
        if name in visited_names or node is None or any(part in node.op_type for part in (*_LINEAR_LAYERS, "Shape")):
            continue
        visited_names.add(name)
        operators.add(node.op_type)
        if node.op_type not in _ACTIVATIONS_BY_OPERATOR:
            pending_names += node.input
    return operators
