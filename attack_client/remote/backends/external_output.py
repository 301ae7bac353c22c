"""Reads what an external model returns for a batch: labels, class scores, or the indices and scores of a top-k."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from attack_client.remote.backends.external_config import ExternalModelConfig
from zoogate.arrays import Ints, Pixels
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.formatting import format_count
from zoogate.tensors import NO_LABEL

_LABEL_NAME = re.compile("label|class|pred", re.IGNORECASE)


class RawOutput(NamedTuple):
    """A batch's `values`, N labels or N×classes scores, and the `labels` that the model reports beside its scores."""

    values: Pixels  # A label for each image, or N×classes scores with -inf for the classes outside a top-k.
    labels: Ints  # The model's own label, which has the top score of its row; NO_LABEL if it reports none.

    def resolve_ties(self) -> Pixels:
        """Return `values`, with the score of a row's entry in `labels` raised slightly where the top score is tied."""
        if self.values.ndim == 1 or (self.labels == NO_LABEL).all():
            return self.values
        scores, top_scores = self.values.copy(), self.values.max(axis=1)
        is_tied = ((scores == top_scores[:, None]).sum(axis=1) > 1) & np.isfinite(top_scores) & (self.labels >= 0)
        # The increase is large enough to survive a logarithm in float32.
        scores[is_tied, self.labels[is_tied]] += 1e-5 * np.maximum(abs(top_scores[is_tied]), 1e-6)
        return scores

    def drop_background(self) -> RawOutput:
        """Return the output without the scores of class 0, and each label lowered by 1. Label 0 becomes NO_LABEL."""
        labels = (self.labels - 1).clip(min=NO_LABEL)
        return RawOutput(self.values[:, 1:] if self.values.ndim == 2 else (self.values - 1).clip(min=NO_LABEL), labels)


def parse_outputs(outputs: Mapping[str, Pixels], image_count: int, config: ExternalModelConfig) -> RawOutput:
    """Return the labels or the scores among a model's named `outputs`. Raise InvalidInput if that is ambiguous.

    It reads `config.output`, or else the only float output, or else the only output. An integer output beside the
    scores gives their top-k indices if it has their size, or the model's own labels if it is named like them.
    """
    float_names = [name for name, values in outputs.items() if values.dtype.kind == "f"]
    names = [config.output] if config.output else float_names or list(outputs)
    if len(names) != 1 or names[0] not in outputs:
        raise InvalidInput(
            f"the model has no output named {config.output!r}." if config.output else "the model has several outputs.",
            code="output_name_required",
            parameter="output",
            value=config.output,
            hint=f"Select the labels or scores with ?output=NAME. {suggest_choices(config.output, outputs)}",
        )
    values = outputs[names[0]]
    integer_outputs = {name: array for name, array in outputs.items() if array.dtype.kind in "iu" and name != names[0]}
    if values.dtype.kind == "f" and values.shape[:1] == (image_count,):
        for indices in integer_outputs.values():
            if indices.size == values.size:
                return _expand_top_k(indices.reshape(image_count, -1), values.reshape(image_count, -1), config.classes)
    rows = _parse_rows(values, image_count)
    for name, labels in integer_outputs.items():
        if rows.ndim == 2 and labels.size == image_count and _LABEL_NAME.search(name):
            return RawOutput(rows, _validate_labels(rows, labels.ravel().astype(np.int64), name))
    return RawOutput(rows, np.full(image_count, NO_LABEL))


def _parse_rows(output: Pixels, image_count: int) -> Pixels:
    """Return `output` as N×classes float32 scores, or as N integer labels."""
    if output.dtype.kind in "fiu" and output.size and output.shape[:1] == (image_count,):
        rows = output.reshape(image_count, -1)
        if rows.shape[1] > 1 and rows.shape[1] in output.shape[1:]:
            return rows.astype(np.float32)
        if rows.shape[1] == 1 and ((rows == np.rint(rows)) & (rows >= 0)).all():
            return rows[:, 0].astype(np.int64)
    raise InvalidInput(
        f"the model returned {output.dtype} of shape {output.shape} for {format_count(image_count, 'image')}.",
        code="invalid_output_shape",
        hint="For each image, it must return a class index, or a score for each of two or more classes.",
    )


def _expand_top_k(indices: Pixels, top_scores: Pixels, class_count: int) -> RawOutput:
    """Return N×`class_count` scores, with -inf for the classes that a row omits.

    If each row's first score is its highest, that class is the row's label. Raise InvalidInput for an index outside
    `class_count`.
    """
    if indices.min() < 0 or indices.max() >= class_count:
        raise InvalidInput(
            f"the model returns its top {indices.shape[1]} classes, with indices from "
            f"{indices.min()} to {indices.max()}.",
            code="class_count_required",
            parameter="classes",
            value=class_count,
            hint="Pass its number of classes with ?classes=N.",
        )
    scores = np.full((len(indices), class_count), -np.inf, np.float32)
    np.put_along_axis(scores, indices.astype(np.int64), top_scores.astype(np.float32), axis=1)
    if (top_scores[:, :1] >= top_scores).all():  # The list is ranked, so its first class is the model's label.
        return RawOutput(scores, indices[:, 0].astype(np.int64))
    return RawOutput(scores, np.full(len(scores), NO_LABEL))


def _validate_labels(scores: Pixels, labels: Ints, output_name: str) -> Ints:
    """Return `labels`, with NO_LABEL where no score is finite. Raise InvalidInput if one lacks the top score."""
    top_scores = scores.max(axis=1)
    is_top = (scores == top_scores[:, None]) & np.isfinite(top_scores)[:, None]
    is_label_top = (is_top & (np.arange(scores.shape[1]) == labels[:, None])).any(axis=1)
    if (is_top.any(axis=1) & ~is_label_top & (labels != NO_LABEL)).any():
        raise InvalidInput(
            f"the model's output {output_name!r} is not the class with the highest score.",
            code="label_disagrees_with_scores",
            parameter="output",
            value=output_name,
            hint=f"To attack its labels, pass ?output={output_name}&classes=N.",
        )
    return np.where(is_label_top, labels, NO_LABEL)
