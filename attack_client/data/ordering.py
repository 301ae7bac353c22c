"""Orders a dataset so that every prefix, as taken by --limit, is a representative sample."""

import re
from dataclasses import replace
from math import exp, lgamma
from pathlib import PurePosixPath

import numpy as np

from attack_client.data.dataset import DEFAULT_SAMPLE_ORDER, Dataset, SampleOrder
from zoogate.arrays import Ints

_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
_SIGNIFICANCE_LEVEL = 0.05
_MIN_SPREAD_SIZE = 10  # A prefix of fewer images is not a meaningful sample in any order.
_TRAILING_NUMBER = re.compile(r"[\W_]*\d+\W*$")


def order_samples(data: Dataset, order: SampleOrder = DEFAULT_SAMPLE_ORDER) -> Dataset:
    """Return `data`, which must be in stored order, permuted as `order` specifies, with a note if it is.

    Unless `order` is STORED, data that is grouped by class has its classes interleaved. With SPREAD, other unlabelled
    data of at least 10 images is ordered so that each prefix is evenly spaced. Any other data keeps its order.
    """
    data = replace(data, order=order)
    classes = _infer_classes(data)
    if classes is not None and _is_grouped(classes) and (data.files or not _may_be_shuffled(classes)):
        if order == SampleOrder.STORED:
            return data.copy_with_notes(
                "this run resumes in stored order, which is grouped by class; use a new --out for a stratified sample"
            )
        return select_samples(data, _compute_stratified_indices(classes)).copy_with_notes(
            "the data is grouped by class, so its classes are interleaved; `source_index` is an image's stored index"
        )
    if order == SampleOrder.SPREAD and data.labels is None and len(data) >= _MIN_SPREAD_SIZE:
        return select_samples(data, _compute_spread_indices(len(data))).copy_with_notes(
            "the data has no labels, so samples are taken evenly from all of it; "
            "`source_index` is an image's stored index"
        )
    return data


def select_samples(data: Dataset, indices: Ints) -> Dataset:
    """Return a lazy view of the samples of `data` at `indices`, in that order, which keeps their stored indices."""
    return replace(
        data,
        size=len(indices),
        read=lambda sample: data.read(int(indices[sample])),
        labels=None if data.labels is None else data.labels[indices],
        targets=None if data.targets is None else data.targets[indices],
        files=tuple(data.files[index] for index in indices) if data.files else (),
        source=data if data.source is None else data.source,
        source_indices=indices if data.source_indices is None else data.source_indices[indices],
    )


def _infer_classes(data: Dataset) -> Ints | None:
    """Return the labels of `data` or, for unlabelled files, a group index for each; None for other unlabelled data.

    A group shares its path without the suffix and the trailing number, as cat_12.jpg and cat_3.jpg do.
    """
    if data.labels is not None or not data.files:
        return data.labels
    prefixes = [_TRAILING_NUMBER.sub("", str(PurePosixPath(file).with_suffix(""))) for file in data.files]
    return np.asarray(np.unique(prefixes, return_inverse=True)[1], np.int64)


def _is_grouped(classes: Ints) -> bool:
    """Return whether each class is contiguous, or the class changes less than half as often as in a shuffle.

    It is False for a single class, or for fewer than two samples per class on average.
    """
    counts = np.unique(classes, return_counts=True)[1]
    if not 1 < len(counts) <= len(classes) / 2:
        return False
    change_count = np.count_nonzero(np.diff(classes))
    expected_change_count = len(classes) - (counts**2).sum() / len(classes)
    return bool(change_count == len(counts) - 1 or change_count < expected_change_count / 2)


def _may_be_shuffled(classes: Ints) -> bool:
    """Return whether a random order of `classes` has at least a 5% chance of leaving every class contiguous."""
    counts = np.unique(classes, return_counts=True)[1]
    log_grouped_order_count = lgamma(len(counts) + 1) + sum(lgamma(count + 1) for count in counts)
    return exp(log_grouped_order_count - lgamma(len(classes) + 1)) >= _SIGNIFICANCE_LEVEL


def _compute_stratified_indices(classes: Ints) -> Ints:
    """Return a permutation in which each class is evenly spaced, so that a prefix has the data's class proportions."""
    _, first_indices, class_indices, counts = np.unique(
        classes, return_index=True, return_inverse=True, return_counts=True
    )
    ranks = np.empty(len(classes), np.int64)
    ranks[np.argsort(class_indices, kind="stable")] = np.concatenate([np.arange(count) for count in counts])
    # Low-discrepancy offsets spread a prefix that is shorter than the class count over the whole class list.
    # They follow the order of first appearance, which does not depend on how a model numbers its classes.
    offsets = first_indices.argsort().argsort() * _GOLDEN_RATIO_CONJUGATE % 1
    return np.argsort((ranks + offsets[class_indices]) / counts[class_indices], kind="stable")


def _compute_spread_indices(size: int) -> Ints:
    """Return a permutation of `range(size)` in which every prefix is almost evenly spaced (the three-gap theorem)."""
    return np.argsort(np.arange(size) * _GOLDEN_RATIO_CONJUGATE % 1, kind="stable")
