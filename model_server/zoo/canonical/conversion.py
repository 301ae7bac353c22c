"""Converts any ONNX classifier to the canonical graph: inspects it, rewrites it, and checks the equivalence."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import numpy as np
import onnx
from onnx import ModelProto

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.canonical import validation
from model_server.zoo.canonical.class_names import align_class_names, read_class_names_file, read_metadata_class_names
from model_server.zoo.canonical.dynamic_batch import make_batch_dynamic
from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.canonical.graph_editor import Array, filter_in_place
from model_server.zoo.canonical.graph_passes import (
    is_low_precision,
    prune_graph,
    release_tensor_name,
    repair_graph,
    upgrade_graph,
)
from model_server.zoo.canonical.input_adapter import INPUT_NAME, InputAdapter, infer_input_adapter, prepend_input_nodes
from model_server.zoo.canonical.input_metadata import apply_input_metadata
from model_server.zoo.canonical.label_output import apply_label_mapping, find_label_mapping, read_class_table
from model_server.zoo.canonical.label_subgraph import LabelSubgraph, Outputs, extract_first_row
from model_server.zoo.canonical.legacy_operators import rewrite_legacy_operators
from model_server.zoo.canonical.output_adapter import (
    OUTPUT_NAME,
    OutputAdapter,
    append_output_nodes,
    list_output_adapters,
    remove_activation,
)
from model_server.zoo.canonical.output_selection import select_scores_output, unwrap_score_outputs
from model_server.zoo.canonical.svm import replace_svm_scores
from model_server.zoo.import_options import ImportOptions
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing, ModelCard

TRAINING_METADATA_KEY = "zoogate.training"
TORCH_INTERPOLATIONS = ("bilinear", "bicubic")  # Those for which `Framing.torch_resampling` can be set.
_MAX_TRAINING_LENGTH = 500
_MAX_GRAPH_BYTES = 2**31 - 2**20  # Protobuf's limit, less 1 MiB for the added nodes.


@dataclass(frozen=True)
class CanonicalModel:
    """An imported model, whose serialized ONNX `graph` maps float32 N×C×H×W RGB images in [0,1] to logits."""

    graph: bytes = field(repr=False)
    card: ModelCard
    batchable: bool  # If false, the graph takes exactly one image.
    assumptions: tuple[str, ...]  # What was inferred, as phrases for the operator.
    training: str  # The recipe and its settings, for a model from `model-train`.

    def count_parameters(self) -> int:
        """Return the number of values in all of the graph's initializers."""
        return sum(prod(tensor.dims) for tensor in onnx.load_from_string(self.graph).graph.initializer)


@dataclass(frozen=True)
class ReferenceModel:
    """The source as its own library runs it. The canonical graph must reproduce its outputs."""

    run_inference: Callable[[Array], Outputs]
    scores_name: str


@dataclass(frozen=True)
class SourceMetadata:
    """What a source provides in addition to its ONNX graph."""

    class_names: tuple[str, ...] = ()
    framing: Framing = field(default_factory=Framing)
    assumptions: tuple[str, ...] = ()
    reference: ReferenceModel | None = None  # Set if the graph was exported from another library.


def validate_model_size(size_bytes: int) -> None:
    """Raise InvalidInput if a graph of `size_bytes` would exceed protobuf's limit of 2 GB."""
    if size_bytes > _MAX_GRAPH_BYTES:
        raise InvalidInput(
            f"The model's size is {size_bytes / 2**30:.1f} GB; the limit is 2 GB.",
            code="model_too_large",
            value=size_bytes,
            hint="Use a smaller model.",
        )


def canonicalize_model(model: ModelProto, options: ImportOptions, metadata: SourceMetadata) -> CanonicalModel:
    """Return the canonical form of `model`, which is modified and must not be used afterwards.

    `options` take precedence over `metadata` and the graph's own metadata. Raise InvalidInput if `model` is not a
    deterministic image classifier, or if the result does not reproduce its outputs on probe images.
    """
    if options.class_names:
        class_names = read_class_names_file(options.class_names)
    else:
        class_names = metadata.class_names or read_metadata_class_names(model)
    training = next((entry.value for entry in model.metadata_props if entry.key == TRAINING_METADATA_KEY), "")

    model = repair_graph(model)
    class_table = read_class_table(model)
    rewrite_legacy_operators(model)
    options, metadata_assumptions = apply_input_metadata(model, options)
    assumptions = [*metadata.assumptions, *metadata_assumptions]
    if options.output is None:
        assumptions += replace_svm_scores(model)
    assumptions += unwrap_score_outputs(model)
    input_adapter = infer_input_adapter(model, options)

    images = validation.create_probe_images(input_adapter.layout.shape)
    feeds = [input_adapter.create_feed(image) for image in images]
    batch_size = input_adapter.layout.batch_size
    has_several_outputs = len(model.graph.output) > 1
    create_subgraph = None
    if has_several_outputs and metadata.reference is None:
        create_subgraph = partial(LabelSubgraph, model.SerializeToString(), input_adapter)
    reference = metadata.reference or _create_onnx_reference(model, feeds[0], batch_size, options)
    scores = validation.compute_reference_scores(
        lambda feed: reference.run_inference(feed)[reference.scores_name], feeds, batch_size
    )
    if has_several_outputs and not options.output:
        assumptions.append(f"output {model.graph.output[0].name!r}")
    validation.reject_random_operators(model)

    tolerance = validation.LOW_PRECISION_TOLERANCE if is_low_precision(model) else validation.FLOAT32_TOLERANCE
    model = upgrade_graph(model)
    validate_model_size(sum(len(tensor.raw_data) for tensor in model.graph.initializer))
    release_tensor_name(model, INPUT_NAME)
    release_tensor_name(model, OUTPUT_NAME)
    check = validation.EquivalenceCheck(images, scores, tolerance)
    output_adapters = list_output_adapters(model, scores, options)
    graph, output_adapter, batchable = _find_equivalent_graph(model, input_adapter, output_adapters, check)

    mapping = find_label_mapping(
        lambda image: _run_single_image(reference, input_adapter, image),
        create_subgraph,
        input_adapter.layout.shape,
        reference.scores_name,
        class_table,
        output_adapter,
        options,
    )
    assumptions += [*input_adapter.assumptions, *output_adapter.assumptions, *mapping.assumptions]
    if output_adapter.drops_background and options.background is None:
        assumptions.append("class 0 of 1001 is background, and dropped")
    class_names = class_names or mapping.class_names
    class_names = align_class_names(class_names, output_adapter, required=bool(options.class_names))
    framing = _override_framing(metadata.framing, options)
    return CanonicalModel(
        graph=apply_label_mapping(graph, mapping),
        card=ModelCard(input_adapter.layout.shape, output_adapter.class_count, class_names, framing),
        batchable=batchable,
        assumptions=tuple(assumptions),
        training=str(training[:_MAX_TRAINING_LENGTH]),
    )


def _override_framing(framing: Framing, options: ImportOptions) -> Framing:
    """Return the source's `framing` with --crop-fraction and --interpolation applied."""
    interpolation = options.interpolation or framing.interpolation
    return replace(
        framing,
        crop_fraction=options.crop_fraction or framing.crop_fraction,
        interpolation=interpolation,
        torch_resampling=framing.torch_resampling and interpolation in TORCH_INTERPOLATIONS,
    )


def _create_onnx_reference(model: ModelProto, feed: Array, batch_size: int, options: ImportOptions) -> ReferenceModel:
    """Return a reference that runs `model`, with all its outputs, in ONNX Runtime.

    Then prune `model`, in place, to the output with the class scores. That output is selected from a run on `feed`, a
    valid input of `batch_size` images.
    """
    hint = "Export it again, with standard operators only."
    with convert_errors("ONNX Runtime cannot load the model", code="unsupported_graph", hint=hint):
        session = open_session(model.SerializeToString())
    input_name = model.graph.input[0].name
    output_names = [output.name for output in model.graph.output]

    def run_inference(feed: Array) -> Outputs:
        """Run the ONNX session on `feed`, and return its array outputs by name. Raise InvalidInput if that fails."""
        message = f"The model does not run on an input of {'×'.join(map(str, feed.shape))}"
        with convert_errors(message, code="inference_failed", hint="Check --size, --channels and --layout."):
            values = session.run(output_names, {input_name: feed})
        return {name: value for name, value in zip(output_names, values, strict=True) if isinstance(value, np.ndarray)}

    scores_name = select_scores_output(run_inference(feed), batch_size, options)
    scores_index = output_names.index(scores_name)
    filter_in_place(model.graph.output, [index == scores_index for index in range(len(output_names))])
    prune_graph(model)
    return ReferenceModel(run_inference, scores_name)


def _run_single_image(reference: ReferenceModel, input_adapter: InputAdapter, image: Array) -> Outputs:
    """Run `reference` on one canonical `image`, and return its values in each output, flattened, by output name.

    Outputs that are empty, or that lack a row for each image of the source's batch, are omitted.
    """
    batch_size = input_adapter.layout.batch_size
    return {
        name: extract_first_row(value, batch_size)
        for name, value in reference.run_inference(input_adapter.create_feed(image)).items()
        if value.size > 0 and (batch_size == 1 or value.shape[:1] == (batch_size,))
    }


def _find_equivalent_graph(
    model: ModelProto,
    input_adapter: InputAdapter,
    output_adapters: list[OutputAdapter],
    check: validation.EquivalenceCheck,
) -> tuple[bytes, OutputAdapter, bool]:
    """Return the first candidate graph that passes `check`, its output adapter, and whether it is batchable.

    Raise InvalidInput if none passes.
    """
    for output_adapter in output_adapters:
        for graph, batchable in _generate_candidates(model, input_adapter, output_adapter, check.images[0]):
            with suppress(Exception):  # A candidate that ONNX Runtime rejects has failed the check.
                if check.accepts_graph(graph, output_adapter, batchable=batchable):
                    return graph, output_adapter, batchable
    raise InvalidInput(
        "The converted model's outputs differ from its source's on sample images.",
        code="equivalence_check_failed",
        hint="Export it to ONNX in evaluation mode, with opset 13 or later and no data-dependent control flow.",
    )


def _generate_candidates(
    model: ModelProto, input_adapter: InputAdapter, output_adapter: OutputAdapter, image: Array
) -> Iterator[tuple[bytes, bool]]:
    """Yield (serialized graph, batchable) for each way to put the adapters around a copy of `model`, best first.

    The ways are: batched as it is, batched after `make_batch_dynamic` on the canonical `image`, and for one image.
    """
    for batchable, rewrite_batch in ((True, False), (True, True), (False, False)):
        candidate = deepcopy(model)
        remove_activation(candidate, output_adapter)
        prune_graph(candidate)
        if rewrite_batch:
            feed = input_adapter.create_feed(image)
            if feed.dtype.kind == "f":
                feed = feed.astype(np.float32)
            try:
                make_batch_dynamic(candidate, input_adapter.layout, feed)
            except Exception:  # The shapes cannot be measured, which leaves the unbatched candidate.
                continue
        prepend_input_nodes(candidate, input_adapter, batchable=batchable)
        append_output_nodes(candidate, output_adapter, None if batchable else input_adapter.layout.batch_size)
        prune_graph(candidate)
        yield candidate.SerializeToString(deterministic=True), batchable
