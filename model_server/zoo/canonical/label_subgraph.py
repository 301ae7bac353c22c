"""Probes the nodes that compute a source's label, because probe images make only a few classes the top class."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.canonical.graph_editor import Array, GraphEditor, get_attribute, get_input_names
from model_server.zoo.canonical.graph_passes import prune_graph
from model_server.zoo.canonical.input_adapter import InputAdapter

_SHAPE_OPERATORS = ("Shape", "Size")
_RANKING_OPERATORS = ("ArgMax", "ArgMin", "TopK")
_MIN_RELATIVE_GAP = 1e-3  # Between the two leading synthetic scores, as a fraction of the largest magnitude.
_MIN_GAP_EPSILONS = 16  # The same in machine epsilons, which is the larger bound in float16.
_TARGET_PAIR_COUNT = 200  # Limits the number of probe images whose scores are permuted.

type Outputs = dict[str, Array]


class LabelSubgraph:
    """The nodes after the branch tensor: the last tensor on which both `label_name` and `scores_name` depend."""

    def __init__(
        self, graph: bytes, input_adapter: InputAdapter, images: list[Array], label_name: str, scores_name: str
    ) -> None:
        """Find the tensors of `graph` from which its label and scores derive, and record them on `images`."""
        self._model = onnx.load_from_string(graph)
        self._input_name = self._model.graph.input[0].name
        self._batch_size = input_adapter.layout.batch_size
        self._output_names = [label_name, scores_name]
        self._branch_name = _find_branch_tensor(self._model, label_name, scores_name)
        self._ranked_name, self._ranked_sign = _find_ranked_tensor(self._model, label_name)
        self._feed = input_adapter.create_feed(images[0])

        names = list(dict.fromkeys(filter(None, (scores_name, self._branch_name, self._ranked_name))))
        _set_outputs(self._model, names)
        session = open_session(self._model.SerializeToString())
        self._probes = [
            dict(zip(names, session.run(names, {self._input_name: input_adapter.create_feed(image)}), strict=True))
            for image in images
        ]

    def generate_synthetic_outputs(self, class_count: int) -> Iterator[Outputs]:
        """Yield one image's label and scores, by output name, for each synthetic value of the branch tensor.

        Those values make each class the top one in turn. Yield nothing unless that tensor holds class scores.
        """
        if not self._has_score_branch(class_count):
            return
        template = self._probes[0][self._branch_name]
        model = _cut_graph(self._model, self._branch_name, template, self._output_names)
        session = open_session(model.SerializeToString())
        image_feed = {self._input_name: self._feed} if len(model.graph.input) > 1 else {}
        rows = np.stack([extract_first_row(probe[self._branch_name], self._batch_size) for probe in self._probes])
        for row in _generate_synthetic_scores(rows):
            branch_value = np.tile(row, self._batch_size).reshape(template.shape).astype(template.dtype)
            values = session.run(self._output_names, {self._branch_name: branch_value, **image_feed})
            yield {
                name: extract_first_row(value, self._batch_size)
                for name, value in zip(self._output_names, values, strict=True)
            }

    def generate_head_scores(self, class_count: int) -> Iterator[tuple[Array, Array]]:
        """Yield, for each image, the scores that the label ranks and the output scores, as two flat arrays.

        The first is negated for an argmin. Yield nothing unless the label has a classification layer of its own.
        """
        if not self._ranked_name or self._has_score_branch(class_count):
            return
        for probe in self._probes:
            ranked_scores, scores = probe[self._ranked_name], probe[self._output_names[1]]
            # Scores that are computed from the label, an integer, need not preserve the order of the other classes.
            depends_on_label = self._branch_name and probe[self._branch_name].dtype.kind != "f"
            if ranked_scores.size == scores.size and not depends_on_label:
                ranked_row = extract_first_row(ranked_scores, self._batch_size).astype(np.float64)
                yield self._ranked_sign * ranked_row, extract_first_row(scores, self._batch_size)

    def _has_score_branch(self, class_count: int) -> bool:
        """Return whether the branch tensor has at most one float for each class and for a background class."""
        value = self._probes[0].get(self._branch_name)
        if value is None or value.dtype.kind != "f" or value.size % self._batch_size:
            return False
        return bool(0 < value.size // self._batch_size <= class_count + 1)


def extract_first_row(value: Array, batch_size: int) -> Array:
    """Return the first image's values of an output for `batch_size` images, flattened."""
    row: Array = value.reshape(batch_size, -1)[0]
    return row


def _find_branch_tensor(model: ModelProto, label_name: str, scores_name: str) -> str:
    """Return the last node output that depends on the pixel values and that both outputs depend on, or ""."""
    nodes = [node for node in model.graph.node if node.op_type not in _SHAPE_OPERATORS]
    variable_names = {model.graph.input[0].name}
    for node in nodes:
        if not variable_names.isdisjoint(get_input_names(node)):
            variable_names.update(filter(None, node.output))
    label_ancestors, scores_ancestors = {label_name}, {scores_name}
    for node in reversed(nodes):
        for name in node.output:
            if name in variable_names and name in label_ancestors and name in scores_ancestors:
                return str(name)
        for ancestors in (label_ancestors, scores_ancestors):
            if not ancestors.isdisjoint(filter(None, node.output)):
                ancestors.update(get_input_names(node))
    return ""


def _find_ranked_tensor(model: ModelProto, label_name: str) -> tuple[str, int]:
    """Return the name of the input of the ArgMax, ArgMin or TopK that computes `label_name`, and a sign.

    The sign is -1 if the node selects the minimum, and else 1. Return ("", 1) if there is no such node.
    """
    editor = GraphEditor(model)
    node = editor.find_computing_node(label_name)
    while node is not None and node.op_type in ("Gather", "ArrayFeatureExtractor", "CategoryMapper", "LabelEncoder"):
        node = editor.find_computing_node(node.input[-1])
    if node is None or node.op_type not in _RANKING_OPERATORS:
        return "", 1
    selects_minimum = node.op_type == "ArgMin" or not get_attribute(node, "largest", 1)
    return node.input[0], -1 if selects_minimum else 1


def _set_outputs(model: ModelProto, names: list[str]) -> None:
    """Replace the graph's outputs by the tensors `names`, without types or shapes."""
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=name) for name in names)


def _cut_graph(source: ModelProto, name: str, template: Array, output_names: list[str]) -> ModelProto:
    """Return a copy of `source` that computes `output_names` from the tensor `name`, which becomes an input.

    That input has the type and shape of `template`. The image input remains only if a node still reads it.
    """
    model = ModelProto()
    model.CopyFrom(source)
    unused_name = GraphEditor(model).create_unique_name("unused")
    for node in model.graph.node:
        if name in node.output:
            node.output[list(node.output).index(name)] = unused_name
    _set_outputs(model, output_names)
    prune_graph(model)
    del model.graph.value_info[:]
    if not any(model.graph.input[0].name in get_input_names(node) for node in model.graph.node):
        del model.graph.input[:]
    element_type = helper.np_dtype_to_tensor_dtype(template.dtype)
    model.graph.input.append(helper.make_tensor_value_info(name, element_type, template.shape))
    return model


def _generate_synthetic_scores(rows: Array) -> Iterator[Array]:
    """Yield score rows in which each class in turn is the maximum, and the minimum, by a small gap.

    Each is a convex combination of permutations of one of `rows`, so probabilities remain probabilities. A single score
    is swept over its range instead.
    """
    score_count = rows.shape[1]
    if score_count == 1:
        magnitudes = np.geomspace(1e-2, 10, 20)
        is_probability = rows.min() >= 0 and rows.max() <= 1
        values = 0.5 + np.append(-magnitudes, magnitudes) / 21 if is_probability else np.append(-magnitudes, magnitudes)
        yield from values[:, None]
        return
    relative_gap = max(_MIN_RELATIVE_GAP, _MIN_GAP_EPSILONS * float(np.finfo(rows.dtype).eps))
    rng = np.random.default_rng(0)
    finite_rows = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
    for row in finite_rows[: max(1, _TARGET_PAIR_COUNT // score_count)]:
        for sorted_row in (np.sort(row), np.sort(row)[::-1]):
            midpoint, half_gap = sorted_row[:2].mean(), (sorted_row[0] - sorted_row[1]) / 2
            max_half_gap = relative_gap * np.abs(row).max() / 2
            half_gap = np.clip(half_gap, -max_half_gap, max_half_gap)
            sorted_row[:2] = midpoint + half_gap, midpoint - half_gap
            ranks = rng.permutation(score_count)
            for shift in range(score_count):
                yield sorted_row[(ranks + shift) % score_count]
