"""The target class of each image in a targeted attack."""

from dataclasses import dataclass

import numpy as np

from attack_client.data import Dataset
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.access import Access
from zoogate.arrays import Floats, Ints
from zoogate.errors import AccessDenied, InvalidInput, suggest_choices

_MODES = ("random", "least-likely", "file")


@dataclass(frozen=True)
class Targets:
    mode: str  # One of _MODES, or a class index.
    classes: Ints  # The classes to select from; for `file`, one per sample.

    @property
    def needs_scores(self) -> bool:
        """Whether the targets depend on the model's scores, as least-likely classes do."""
        return self.mode == "least-likely"

    def select_target(self, sample: int, label: int, logits: Floats, rng: np.random.Generator) -> int:
        """Return the target class of `sample`. It equals `label` only if the mode leaves no other choice."""
        if self.mode == "file":
            return int(self.classes[sample])
        other_classes = self.classes[self.classes != label]
        if self.mode not in _MODES or not other_classes.size:
            return int(self.classes[0])
        return int(other_classes[logits[other_classes].argmin()] if self.needs_scores else rng.choice(other_classes))


def parse_targets(text: str, model: ModelMetadata, data: Dataset, count: int, needs_start: bool) -> Targets:
    """Resolve --target for the first `count` samples of `data`.

    An attack that `needs_start` begins at an image of its target, so its random targets are classes that `data` has.
    """
    mode, class_count = text.strip().lower(), model.card.classes
    if mode == "file":
        return Targets(mode, _get_file_targets(data, count))
    if mode == "least-likely" and model.access == Access.LABEL:
        raise AccessDenied(
            "--target least-likely requires scores access; only label access is available.",
            code="target_requires_scores",
            parameter="--target",
            value=text,
            hint="Use --target random.",
        )
    if mode == "least-likely" and not model.output_policy.is_default:
        raise AccessDenied(
            f"--target least-likely requires every score; {model.name!r} has the output policy {model.output_policy}.",
            code="target_requires_scores",
            parameter="--target",
            value=text,
            hint="Use --target random.",
        )
    if mode in _MODES:
        if mode == "random" and needs_start and data.labels is not None:
            dataset_classes = np.unique(data.labels)
            if len(dataset_classes) > 1:
                return Targets(mode, dataset_classes)
        return Targets(mode, np.arange(class_count))
    is_class_index = mode.isdecimal() and int(mode) < class_count
    class_index = int(mode) if is_class_index else _find_class_by_name(text, data, class_count)
    return Targets(str(class_index), np.array([class_index]))


def _get_file_targets(data: Dataset, count: int) -> Ints:
    """Return the dataset's targets. Raise InvalidInput unless each of the first `count` samples has one."""
    if data.targets is None:
        raise InvalidInput(
            "--target file requires a `target` column or array, and the dataset has none.",
            code="targets_missing",
            parameter="--target",
            value="file",
            hint="Add one, or use --target random.",
        )
    missing_indices = np.flatnonzero(data.targets[:count] < 0).tolist()
    if missing_indices:
        sample_name = data.get_file_name(missing_indices[0]) or f"sample {missing_indices[0]}"
        raise InvalidInput(
            f"{sample_name} has no target.",
            code="sample_target_missing",
            parameter="--target",
            value="file",
            hint="Fill in its `target`, or remove its row.",
        )
    return data.targets


def _find_class_by_name(text: str, data: Dataset, class_count: int) -> int:
    """Return the index of the class whose name, or one of whose comma-separated synonyms, is `text`.

    Raise InvalidInput unless exactly one class matches.
    """
    requested_name = text.strip().lower()
    names_by_class = [[name.lower(), *map(str.strip, name.lower().split(","))] for name in data.class_names]
    matches = [index for index, names in enumerate(names_by_class) if requested_name in names]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InvalidInput(
            f"--target {text!r} matches several classes: {matches}.",
            code="ambiguous_target",
            parameter="--target",
            value=text,
            hint="Pass the class index.",
        )
    raise InvalidInput(
        f"--target must be a mode, a class name or an index from 0 to {class_count - 1}; got {text!r}.",
        code="unknown_target",
        parameter="--target",
        value=text,
        hint=suggest_choices(requested_name, [*_MODES, *(names[1] for names in names_by_class)]),
    )
