"""Builds a zoo entry from a source and defenses, and tests that it runs before anything is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from hashlib import sha256
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from model_server.data_directory import validate_name
from model_server.defenses import DefenseSpec
from model_server.runtime.devices import Device
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.model_runner import ModelRunner
from model_server.runtime.pipeline import Graph, Pipeline
from model_server.runtime.precision import Precision
from model_server.runtime.requests import NamedLoss
from model_server.runtime.worker_pool import create_worker_pool
from model_server.zoo.entry import Entry
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.store import Zoo
from zoogate.access import Access
from zoogate.errors import InvalidInput, ZoogateError
from zoogate.losses import Loss
from zoogate.output_policy import OutputPolicy

MAX_DEFENSES = 16
MAX_PASSES_PER_IMAGE = 4096
_ZOO_PREFIX = "zoo:"


@dataclass(frozen=True)
class StagedModel:
    """An entry that is not stored yet."""

    entry: Entry
    graph_files: dict[str, Path]  # By digest.
    assumptions: tuple[str, ...] = ()
    no_gradient_reason: str = ""  # Why `entry.max_access` was lowered from `gradient` to `scores`.


@contextmanager
def stage_model(
    zoo: Zoo,
    name: str,
    source: str,
    expose: Access,
    defenses: Sequence[str],
    options: ImportOptions,
    precision: Precision | None = None,
) -> Iterator[StagedModel]:
    """Import or derive the model `name` from `source`, test it on one image, and yield it without storing it.

    Its `graph_files` may be temporary, so store it before the context exits. `expose` falls to `scores` for a model
    without gradients. `precision` defaults to the one that all bases of a zoo: source share, or else float32. Raise an
    error if the name is in use, or if the source, the `defenses` (values of --defense) or the test fail.
    """
    zoo.require_unused_name(validate_name(name, "model"))
    specs = _parse_defenses(defenses)
    with TemporaryDirectory(prefix="zoogate-") as temporary_directory:
        if source.startswith(_ZOO_PREFIX):
            options.reject_options(options.list_specified_fields(), "a zoo: source, which inherits its bases' options")
            entry = _derive_entry(zoo, name, source, expose, specs)
            staged = StagedModel(entry, zoo.get_graph_files(entry.pipeline))
        else:
            from model_server.zoo.sources import import_model

            model = import_model(source, options)
            graph = Graph(sha256(model.graph).hexdigest(), model.batchable)
            graph_file = Path(temporary_directory, zoo.get_graph_path(graph.digest).name)
            graph_file.write_bytes(model.graph)
            pipeline = Pipeline(specs, (graph,))
            entry = Entry(name, source, expose, model.card, pipeline, model.count_parameters(), model.training)
            staged = StagedModel(entry, {graph.digest: graph_file}, model.assumptions)
        if precision:
            staged = replace(staged, entry=replace(entry, precision=precision))
        _validate_defense_stack(entry.pipeline)
        yield _run_smoke_test(staged)


def _parse_defenses(defenses: Sequence[str]) -> tuple[DefenseSpec, ...]:
    """Parse the values of --defense, and return them in pipeline order, outermost first.

    That is the output defenses in reverse, since the first one listed is their innermost, and then the others as
    listed.
    """
    specs = [DefenseSpec.parse_text(text) for text in defenses]
    output_specs = [spec for spec in specs if spec.defense.on_output]
    input_specs = [spec for spec in specs if not spec.defense.on_output]
    return (*reversed(output_specs), *input_specs)


def _derive_entry(zoo: Zoo, name: str, source: str, expose: Access, specs: tuple[DefenseSpec, ...]) -> Entry:
    """Return an entry with the defenses `specs` around the stored models of `source`, zoo:NAME[,NAME...].

    Several bases form an ensemble. The entry combines their output policies. Raise InvalidInput if they differ in input
    shape or class count.
    """
    bases = [zoo.get_entry(base_name.strip()) for base_name in source.removeprefix(_ZOO_PREFIX).split(",")]
    first = bases[0]
    for base in bases[1:]:
        if (base.card.shape, base.card.classes) != (first.card.shape, first.card.classes):
            raise InvalidInput(
                "The members of an ensemble must agree in input shape and class count; "
                f"{first.name} has {first.card.shape} and {first.card.classes}, "
                f"but {base.name} has {base.card.shape} and {base.card.classes}.",
                code="ensemble_mismatch",
                parameter="SOURCE",
                value=source,
            )
    class_names = next((base.card.class_names for base in bases if base.card.class_names), ())
    has_common_precision = all(base.precision == first.precision for base in bases)
    return Entry(
        name=name,
        source=source,
        max_access=expose,
        card=replace(first.card, class_names=class_names),
        pipeline=Pipeline(specs, tuple(base.pipeline for base in bases)),
        parameter_count=sum(base.parameter_count for base in bases),
        training="; ".join(dict.fromkeys(base.training for base in bases if base.training)),
        precision=first.precision if has_common_precision else Precision.FLOAT32,
        # A wrapper must not reveal the scores that its bases withhold.
        output_policy=reduce(OutputPolicy.combine_with, (base.output_policy for base in bases)),
    )


def _validate_defense_stack(pipeline: Pipeline) -> None:
    """Raise InvalidInput if `pipeline` needs over `MAX_PASSES_PER_IMAGE` network passes for an image.

    Also raise it if a graph has over `MAX_DEFENSES` defenses, or two that add noise before its convolutions.
    """
    pass_count = 0
    for specs, _ in pipeline.iterate_graphs():
        pass_count += prod(spec.passes for spec in specs)
        if len(specs) > MAX_DEFENSES:
            raise InvalidInput(
                f"The model has {len(specs)} defenses; the limit is {MAX_DEFENSES}.",
                code="too_many_defenses",
                parameter="--defense",
                value=len(specs),
            )
        if sum(spec.convolution_noise is not None for spec in specs) > 1:
            raise InvalidInput(
                "Only one defense of a stack can add noise inside the network.",
                code="conflicting_defenses",
                parameter="--defense",
                hint="Remove the others.",
            )
    if pass_count > MAX_PASSES_PER_IMAGE:
        raise InvalidInput(
            f"The defenses need {pass_count:,} forward passes for each image; the limit is {MAX_PASSES_PER_IMAGE:,}.",
            code="too_many_passes",
            parameter="--defense",
            value=pass_count,
            hint="Lower the defenses' `passes`.",
        )


def _run_smoke_test(staged: StagedModel) -> StagedModel:
    """Run one image through the pipeline on the CPU, and raise an error if it fails or its logits have a wrong shape.

    Return `staged`. If it has `gradient` access but its gradient fails, the result has `scores` access and a
    `no_gradient_reason`.
    """
    entry = staged.entry
    pool = create_worker_pool([Device()], staged.graph_files.__getitem__, memory_limit=2**62)
    runner = ModelRunner(ModelConfig(entry.pipeline, entry.card), pool)
    image = np.random.default_rng(0).random((1, *entry.card.shape), np.float32)
    try:
        logits = runner.compute_logits(image, lambda draw, rows: [draw])
    except ZoogateError:
        raise
    except Exception as error:  # A third-party defense can raise anything.
        raise InvalidInput(
            f"The defenses fail on a sample image: {type(error).__name__}: {error}",
            code="defense_failed",
            parameter="--defense",
        ) from None
    if logits.shape != (1, entry.card.classes):
        raise InvalidInput(
            f"The defenses change the shape of the logits from (1, {entry.card.classes}) to {logits.shape}.",
            code="defense_failed",
            parameter="--defense",
        )
    if entry.max_access == Access.GRADIENT:
        loss = NamedLoss(Loss.MARGIN, np.zeros(1, np.int64), None)
        try:
            runner.compute_gradients(image, lambda draw, rows: [draw], loss)
        except Exception as error:
            return replace(staged, entry=replace(entry, max_access=Access.SCORES), no_gradient_reason=str(error))
    return staged
