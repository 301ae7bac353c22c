"""Makes the served labels equal those of the source's own label output, or rejects the source."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from model_server.zoo.canonical.graph_editor import Array, GraphEditor, get_attribute
from model_server.zoo.canonical.label_subgraph import LabelSubgraph, Outputs
from model_server.zoo.canonical.output_adapter import OUTPUT_NAME, OutputAdapter
from model_server.zoo.canonical.validation import create_probe_images
from model_server.zoo.import_options import ImportOptions
from zoogate.errors import InvalidInput

_LABEL_NAME = re.compile("label|class|pred|ind(ex|ices)|top", re.IGNORECASE)
_CLASS_ATTRIBUTES = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")
_PROBE_SEEDS = 6
_BISECTED_PAIRS = 3
_BISECTION_STEPS = 8
_TIE_TOLERANCE = 1e-5

type SubgraphFactory = Callable[[list[Array], str, str], LabelSubgraph]  # Takes images, label name and scores name.
type ClassLabel = int | str


@dataclass(frozen=True)
class LabelMapping:
    """How the source's logits become logits whose argmax is the source's label."""

    negate: bool = False
    order: tuple[int, ...] = ()  # For each class id, its column in the scores. Empty if they are the same.
    class_names: tuple[str, ...] = ()

    @property
    def assumptions(self) -> list[str]:
        """Phrases that tell the operator how the scores were changed."""
        phrases = []
        if self.negate:
            phrases.append("scores negated, since the label output is their argmin")
        if self.order:
            phrases.append("scores reordered by the file's class ids")
        return phrases


def read_class_table(model: ModelProto) -> list[ClassLabel]:
    """Return the class id or name that the graph's nodes state for each column of the scores; [] if there are none."""
    editor = GraphEditor(model)
    tables = [get_attribute(node, name) for node in model.graph.node for name in _CLASS_ATTRIBUTES]
    for node in model.graph.node:
        if node.op_type in ("CategoryMapper", "LabelEncoder"):
            keys = _get_first_attribute(node, ("cats_int64s", "keys_int64s"))
            values = _get_first_attribute(node, ("cats_strings", "values_strings", "values_int64s", "classes_strings"))
            tables.append([value for _, value in sorted(zip(keys or range(len(values)), values, strict=False))])
    for output in model.graph.output:
        lookup = editor.find_computing_node(output.name)
        if lookup is not None and lookup.op_type in ("Gather", "ArrayFeatureExtractor"):
            table = editor.get_constant(lookup.input[0])
            if table is not None and table.ndim == 1 and table.dtype.kind != "f":
                tables.append(table.tolist())
    return [_decode_label(label) for label in next(filter(None, tables), [])]


def find_label_mapping(
    run_source: Callable[[Array], Outputs],
    create_subgraph: SubgraphFactory | None,
    shape: tuple[int, int, int],
    scores_name: str,
    class_table: list[ClassLabel],
    adapter: OutputAdapter,
    options: ImportOptions,
) -> LabelMapping:
    """Return the mapping under which the argmax of the output `scores_name` is the source's label.

    `run_source` returns the source's flattened outputs for one canonical image of `shape`. `create_subgraph` is None
    unless the source is an ONNX graph with several outputs. Without a label output, `class_table` alone decides. Raise
    InvalidInput if the label output is neither the argmax nor the argmin of the scores.
    """
    column_count = max(adapter.score_count, 2)
    if len(class_table) != column_count:
        class_table = list(range(column_count))
    outputs = run_source(create_probe_images(shape)[0])
    label_names = [name for name, value in outputs.items() if _is_label_output(name, value)]
    if not label_names:
        return _create_mapping(class_table, adapter, options, negate=False)
    label_name = next(filter(_LABEL_NAME.search, label_names), label_names[0])
    images = [image for seed in range(_PROBE_SEEDS) for image in create_probe_images(shape, seed)]
    probes = _probe_source(run_source, images, lambda outputs: _expand_scores(outputs[scores_name], adapter))

    def is_label_top_class(probe: Outputs, name: str, sign: int) -> bool:
        """Return whether the source's label in `probe` is an argmax of `sign` × its output `name`."""
        scores = sign * _expand_scores(probe[name], adapter)
        return _is_top_class(_decode_label(probe[label_name][0]), scores, class_table)

    def matches_label(name: str, sign: int) -> bool:
        """Return whether the argmax of `sign` × the output `name` is the source's label on every probe."""
        if not all(is_label_top_class(probe, name, sign) for probe in probes):
            return False
        if create_subgraph is None:
            return True
        subgraph = create_subgraph(images, label_name, name)
        if any(_has_inversion(ranked, sign * scores) for ranked, scores in subgraph.generate_head_scores(column_count)):
            return False
        return all(is_label_top_class(probe, name, sign) for probe in subgraph.generate_synthetic_outputs(column_count))

    score_names = [scores_name]
    if options.output:  # It may select a second classification layer, while the label describes the first.
        score_names += [
            name
            for name, value in outputs.items()
            if name != scores_name and value.dtype.kind == "f" and len(value) == adapter.score_count
        ]
    if any(matches_label(name, sign=1) for name in score_names):
        return _create_mapping(class_table, adapter, options, negate=False)
    if matches_label(scores_name, sign=-1):
        return _create_mapping(class_table, adapter, options, negate=True)
    raise InvalidInput(
        f"The model's label output {label_name!r} is not always the argmax of {scores_name!r}, so served labels would "
        "differ from the model's own.",
        code="label_output_mismatch",
        value=label_name,
        hint="Export it with class scores whose argmax is the label, or select such an output with --output.",
    )


def apply_label_mapping(graph: bytes, mapping: LabelMapping) -> bytes:
    """Return the serialized `graph` with its logits negated and reordered as `mapping` requires."""
    if not mapping.negate and not mapping.order:
        return graph
    model = onnx.load_from_string(graph)
    editor = GraphEditor(model)
    logits = editor.create_unique_name("source_logits")
    model.graph.node[-1].output[0] = logits
    if mapping.negate:
        logits = editor.add_node("Mul", logits, editor.add_constant(-1))
    if mapping.order:
        logits = editor.add_gather(logits, mapping.order, axis=1)
    editor.add_node("Identity", logits, output=OUTPUT_NAME)
    serialized: bytes = model.SerializeToString(deterministic=True)
    return serialized


def _get_first_attribute(node: NodeProto, names: tuple[str, ...]) -> list[bytes | int]:
    """Return the first non-empty attribute of `node` among `names`, or an empty list."""
    return next(filter(None, (get_attribute(node, name) for name in names)), [])


def _create_mapping(
    class_table: list[ClassLabel], adapter: OutputAdapter, options: ImportOptions, *, negate: bool
) -> LabelMapping:
    """Return the mapping for `class_table`: names become its `class_names`, and permuted ids its `order`.

    Ids other than 0 to N − 1, or permuted ones with a dropped background class, raise InvalidInput. With --class-names,
    they leave the columns in order instead.
    """
    if isinstance(class_table[0], str):
        return LabelMapping(negate, class_names=tuple(map(str, class_table)))
    class_ids = np.array(class_table)
    indices = np.arange(len(class_ids))
    if np.array_equal(class_ids, indices):
        return LabelMapping(negate)
    if np.array_equal(np.sort(class_ids), indices) and not adapter.drops_background:
        return LabelMapping(negate, tuple(np.argsort(class_ids).tolist()))
    if not options.class_names:
        listed_ids = ", ".join(map(str, class_table[:5]))
        if len(class_table) > 5:
            listed_ids += ", …"
        raise InvalidInput(
            f"The model's class ids are {listed_ids}, but served labels are 0 to {adapter.class_count - 1}, so data "
            "with the model's ids would be scored wrongly.",
            code="class_names_required",
            parameter="--class-names",
            hint="Pass --class-names with a name for each id in that order, and label the data by those names.",
        )
    return LabelMapping(negate)


def _probe_source(
    run_source: Callable[[Array], Outputs], images: list[Array], get_scores: Callable[[Outputs], Array]
) -> list[Outputs]:
    """Return the outputs of `run_source` for `images`, then for blends of them that approach decision boundaries.

    It bisects between adjacent images whose `get_scores` differ in argmax, which reveals a threshold or a class prior.
    """
    probes = [run_source(image) for image in images]
    samples = [(image, get_scores(probe).argmax()) for image, probe in zip(images, probes, strict=True)]
    pairs = [(first, second) for first, second in pairwise(samples) if first[1] != second[1]]
    for (inside, top_class), (outside, _) in pairs[:_BISECTED_PAIRS]:
        for _ in range(_BISECTION_STEPS):
            midpoint = (inside + outside) / 2
            probes.append(run_source(midpoint))
            if get_scores(probes[-1]).argmax() == top_class:
                inside = midpoint
            else:
                outside = midpoint
    return probes


def _is_label_output(name: str, value: Array) -> bool:
    """Return whether the flat output `value` holds labels: integers, booleans or strings.

    Several values count as top-k labels only if `name` matches `_LABEL_NAME`.
    """
    if value.dtype.kind not in "iubOU":
        return False
    return len(value) == 1 or (len(value) > 1 and bool(_LABEL_NAME.search(name)))


def _expand_scores(scores: Array, adapter: OutputAdapter) -> Array:
    """Return one image's `scores` in float64. A single score s becomes (1 − s, s) after a sigmoid, and else (−s, s)."""
    scores = scores.astype(np.float64)
    if adapter.score_count > 1:
        return scores
    return np.append(1 - scores if adapter.activation == "sigmoid" else -scores, scores)


def _is_top_class(label: ClassLabel, scores: Array, class_table: list[ClassLabel]) -> bool:
    """Return whether the column of `label` in `class_table` has the highest of `scores`, ties included."""
    min_top_score = scores.max() - _compute_tie_tolerance(scores)
    return label in class_table and bool(scores[class_table.index(label)] >= min_top_score)


def _has_inversion(first_scores: Array, second_scores: Array) -> bool:
    """Return whether the two arrays order some pair of classes oppositely. A tie in either is no inversion."""
    order = np.argsort(first_scores)
    first_scores, second_scores = first_scores[order], second_scores[order].astype(np.float64)
    lower_counts = np.searchsorted(first_scores, first_scores - _compute_tie_tolerance(first_scores))
    lower_maxima = np.maximum.accumulate(np.append(-np.inf, second_scores))[lower_counts]
    return bool((lower_maxima > second_scores + _compute_tie_tolerance(second_scores)).any())


def _compute_tie_tolerance(scores: Array) -> float:
    """Return the absolute difference within which two `scores` tie: `_TIE_TOLERANCE` × the largest finite magnitude."""
    return float(_TIE_TOLERANCE * np.abs(scores[np.isfinite(scores)]).max(initial=0))


def _decode_label(label: bytes | ClassLabel) -> ClassLabel:
    """Return `label` as a Python string or integer. ONNX stores strings as UTF-8 bytes."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return label if isinstance(label, str) else int(label)
