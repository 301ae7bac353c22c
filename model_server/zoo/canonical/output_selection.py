"""Selects the output of a source that holds the class scores, or rejects a source that has none."""

import re

from onnx import ModelProto, ValueInfoProto

from model_server.zoo.canonical.errors import create_not_classifier_error
from model_server.zoo.canonical.graph_editor import Array, GraphEditor, iterate_nodes
from model_server.zoo.import_options import ImportOptions
from zoogate.errors import InvalidInput, suggest_choices

_SCORES_NAME = re.compile("logit|prob|score|softmax|predict|class", re.IGNORECASE)
_AUXILIARY_NAME = re.compile("aux|embed|feature|hidden|pooler", re.IGNORECASE)
_BOXES_NAME = re.compile("box|detection", re.IGNORECASE)
_DETECTOR_OPERATORS = frozenset({"NonMaxSuppression", "RoiAlign", "MaxRoiPool"})
# The index of the input that holds the scale of a quantized operator's output. The zero point follows it.
_SCALE_INDICES = {"QuantizeLinear": 1, "QLinearSoftmax": 3, "QLinearSigmoid": 3, "QLinearMatMul": 6, "QLinearAdd": 6}


def unwrap_score_outputs(model: ModelProto) -> list[str]:
    """Replace outputs that are a ZipMap, quantized, or a lone ArgMax with float scores. Return the assumptions made.

    Raise InvalidInput for an object detector.
    """
    detector_operators = _DETECTOR_OPERATORS & {node.op_type for node in iterate_nodes(model.graph)}
    if detector_operators:
        raise create_not_classifier_error(f"it uses {min(detector_operators)}, as an object detector does")
    editor = GraphEditor(model)
    assumptions = []
    for output in model.graph.output:
        node = editor.find_computing_node(output.name)
        if node is None:
            continue
        if node.op_type == "ZipMap":
            output.CopyFrom(ValueInfoProto(name=node.input[0]))
        elif node.op_type == "ArgMax" and len(model.graph.output) == 1:
            output.CopyFrom(ValueInfoProto(name=node.input[0]))
            assumptions.append("final argmax removed")
        elif node.op_type in _SCALE_INDICES:
            scale_index = _SCALE_INDICES[node.op_type]
            scores = editor.add_node("DequantizeLinear", node.output[0], *node.input[scale_index : scale_index + 2])
            output.CopyFrom(ValueInfoProto(name=scores))
    return assumptions


def select_scores_output(outputs: dict[str, Array], batch_size: int, options: ImportOptions) -> str:
    """Return the name of the output with the class scores. `outputs` is the result for `batch_size` images.

    Raise InvalidInput if --output is unknown, if no output holds class scores, or if the choice is ambiguous.
    """
    if options.output is None:
        _reject_box_outputs(outputs)
    elif options.output in outputs:
        outputs = {options.output: outputs[options.output]}
    else:
        raise InvalidInput(
            f"The model has no output {options.output!r}.",
            code="unknown_output",
            parameter="--output",
            value=options.output,
            hint=suggest_choices(options.output, outputs),
        )
    vector_names = [name for name, value in outputs.items() if _is_score_vector(value, batch_size)]
    if not vector_names:
        shapes = ", ".join(f"{value.dtype} {list(value.shape)}" for value in list(outputs.values())[:4]) or "nothing"
        raise create_not_classifier_error(
            f"it returns {shapes}, which is a map, a sequence or a label, not class scores"
        )
    if options.output:
        return options.output

    candidates = [name for name in vector_names if not _AUXILIARY_NAME.search(name)]
    if not candidates:
        raise create_not_classifier_error(
            f"the name of its output {vector_names[0]!r} indicates features",
            f"If it holds class scores, pass --output {vector_names[0]}.",
        )
    candidates = [name for name in candidates if _SCORES_NAME.search(name)] or candidates
    if len({outputs[name].size for name in candidates}) > 1:
        raise InvalidInput(
            f"Several outputs could hold the class scores: {', '.join(candidates)}.",
            code="ambiguous_output",
            parameter="--output",
            hint="Select one with --output.",
        )
    return next((name for name in candidates if "logit" in name.lower()), candidates[0])


def _reject_box_outputs(outputs: dict[str, Array]) -> None:
    """Raise InvalidInput if an output has the name or the shape of an object detector's boxes."""
    for name, value in outputs.items():
        has_box_shape = value.ndim == 3 and value.shape[1] > 1 and value.shape[2] == 4
        if has_box_shape or _BOXES_NAME.search(name):
            raise create_not_classifier_error(f"its output {name!r} holds boxes, as an object detector's does")


def _is_score_vector(value: Array, batch_size: int) -> bool:
    """Return whether `value` has one vector of floats for each image, ignoring axes of size 1."""
    if value.dtype.kind != "f" or value.size == 0:
        return False
    if batch_size > 1 and value.shape[:1] != (batch_size,):
        return False
    image_shape = value.shape[1:] if batch_size > 1 else value.shape
    return sum(size > 1 for size in image_shape) <= 1
