"""The benchmark of Hendrycks and Dietterich 2019: every image under every kind and severity of corruption."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from attack_client.data.corruptions import (
    BENCHMARK_KINDS,
    GENERATED_SOURCE,
    MAX_SEVERITY,
    CorruptionSource,
    format_corruption_name,
)
from attack_client.data.corruptions.published import open_published_corruptions
from attack_client.engine.contract import Attack
from attack_client.engine.transform_contract import Transform, TransformSet, TransformTask
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput, suggest_choices


def corruptions(task: TransformTask, *, files: str = "", kinds: str = "all") -> TransformSet:
    """Accuracy under each kind of common corruption, at each severity up to --eps (default 5), and the worst case.

    `files` is a directory in the layout of CIFAR-10-C or ImageNet-C. Without it, the corruptions are generated. `kinds`
    is a comma-separated list of corruptions, or "all" for the source's default ones.
    """
    if files:
        source = open_published_corruptions(Path(files), task.data, task.card)
    else:
        from attack_client.data.corruptions.generated import open_generated_corruptions  # It imports SciPy.

        source = open_generated_corruptions(task.data, task.card, task.seed)
    selected_kinds = _select_kinds(kinds, source)
    severities = range(1, int(task.eps) + 1)
    transforms = [
        Transform(format_corruption_name(kind, severity), severity, (kind, severity))
        for kind in selected_kinds
        for severity in severities
    ]

    def apply_transforms(sample: int, image: Floats, transforms: Sequence[Transform]) -> Floats:
        """Return the image of `sample` under each of the corruptions `transforms`, N×C×H×W."""
        return np.stack([source.read_image(sample, image, *transform.parameters) for transform in transforms])

    def compute_reference(sample: int, image: Floats, transform: Transform) -> Floats | None:
        """Return the corrupted image for the verification, or None if the threat model excludes `transform`."""
        kind, severity = transform.parameters
        is_allowed = kind in selected_kinds and severity <= task.eps
        return source.read_image(sample, image, kind, severity) if is_allowed else None

    settings = {"source": source.name, "kinds": ",".join(selected_kinds)}
    if source.compute_digest:
        settings["files"] = source.compute_digest(selected_kinds, severities, task.image_count)
    variant = _describe_variant(source, selected_kinds)
    return TransformSet(transforms, apply_transforms, compute_reference, variant, settings, is_exhaustive=True)


def _select_kinds(kinds: str, source: CorruptionSource) -> list[str]:
    """Return the comma-separated `kinds` in the order of `source`. "all" is its default kinds.

    Raise InvalidInput for a kind that `source` lacks.
    """
    requested_kinds = [kind.strip().lower().replace("-", "_") for kind in kinds.split(",")]
    if requested_kinds == ["all"]:
        requested_kinds = list(source.default_kinds)
    for kind in requested_kinds:
        if kind in source.kinds:
            continue
        if source.name == GENERATED_SOURCE:
            message = f"corruptions: the kind {kind!r} cannot be generated."
            hint = f"{suggest_choices(kind, source.kinds)} To read published files, pass `--set files=DIRECTORY`."
        else:
            message = f"corruptions: the {source.name} directory lacks the kind {kind!r}."
            hint = f"Add its files, or evaluate what is there with `--set kinds={','.join(source.kinds)}`."
        raise InvalidInput(message, code="unknown_corruption", parameter="kinds", value=kind, hint=hint)
    return [kind for kind in source.kinds if kind in requested_kinds]


def _describe_variant(source: CorruptionSource, kinds: Sequence[str]) -> str:
    """Return text such as "14 generated kinds", or "snow + fog from CIFAR-10-C" for non-default kinds."""
    is_generated = source.name == GENERATED_SOURCE
    if tuple(kinds) == source.default_kinds:
        return f"{len(kinds)} generated kinds" if is_generated else f"{len(kinds)} kinds from {source.name}"
    return f"generated {' + '.join(kinds)}" if is_generated else f"{' + '.join(kinds)} from {source.name}"


ATTACK = Attack(
    corruptions,
    Access.LABEL,
    norms=("corruptions",),
    queries=lambda settings: len(BENCHMARK_KINDS) * MAX_SEVERITY,
    targeted=False,
    threat_settings=("files", "kinds"),
)
