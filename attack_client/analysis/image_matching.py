"""Finds a baseline's images among those of another run, by their pixels, labels and targets."""

from collections import defaultdict, deque
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from attack_client.analysis.run_results import RunResults
from attack_client.data import Dataset
from zoogate.arrays import Ints


class ImageKey(NamedTuple):
    digest: int
    label: int | None  # None for unlabelled data, where each model's own prediction is the label.
    # The class for --target file, and the seed and sample that determine a random target. Otherwise None.
    target: int | tuple[int, int] | None


class ImageDifference(StrEnum):
    COUNT = "count"
    PIXELS = "pixels"
    LABEL = "label"
    TARGET = "target"


class UnmatchedImage(NamedTuple):
    sample: int  # In the baseline.
    difference: ImageDifference  # From the candidate's image with the same sample index.


def list_image_keys(run: RunResults, data: Dataset | None = None) -> list[ImageKey | None]:
    """Return the pixel digest, label and target that identify each image of `run`.

    The digests come from `data` if it is given. Otherwise they come from the rows, and an image that no attempt reached
    has the key None.
    """
    samples = range(run.image_count)
    digests = run.rows.digest.tolist() if data is None else [data.get_digest(sample) for sample in samples]
    labels = run.rows.label.tolist() if run.manifest.is_labelled else [None] * run.image_count
    targets: Sequence[int | tuple[int, int] | None] = [None] * run.image_count
    if run.identity.target == "random":
        targets = [(run.identity.seed, sample) for sample in samples]
    elif run.identity.target == "file":
        if data is None or data.targets is None:
            targets = [row.target for row in run.directory.read_rows()]
        else:
            targets = data.targets.tolist()
    return [ImageKey(digests[i], labels[i], targets[i]) if digests[i] >= 0 else None for i in samples]


def match_images(
    baseline_keys: Sequence[ImageKey | None], candidate_keys: Sequence[ImageKey | None]
) -> Ints | UnmatchedImage:
    """Return the candidate's sample index for each image of the baseline, or the first image that it lacks.

    The order may differ. Where either key is None, the images with the same sample index are assumed to match.
    """
    if len(candidate_keys) < len(baseline_keys):
        return UnmatchedImage(len(candidate_keys), ImageDifference.COUNT)
    samples_by_key: defaultdict[ImageKey | None, deque[int]] = defaultdict(deque)
    for sample, key in enumerate(candidate_keys):
        samples_by_key[key].append(sample)

    matched_samples = []
    for sample, key in enumerate(baseline_keys):
        candidate_key = candidate_keys[sample]
        if key is None or candidate_key is None or _differs_by_missing_target(key, candidate_key):
            matched_samples.append(sample)
        elif samples_by_key[key]:
            matched_samples.append(samples_by_key[key].popleft())
        else:
            return UnmatchedImage(sample, _find_difference(key, candidate_key))
    return np.array(matched_samples, np.int64)


def _differs_by_missing_target(first: ImageKey, second: ImageKey) -> bool:
    """Return whether two keys have the same pixels and label, and exactly one of them has a target.

    A row has no target if the run stopped before the image's clean prediction.
    """
    is_same_image = (first.digest, first.label) == (second.digest, second.label)
    return is_same_image and (first.target is None) != (second.target is None)


def _find_difference(baseline_key: ImageKey, candidate_key: ImageKey) -> ImageDifference:
    """Return the first of pixels, label and target in which two unequal keys differ."""
    if baseline_key.digest != candidate_key.digest:
        return ImageDifference.PIXELS
    return ImageDifference.LABEL if baseline_key.label != candidate_key.label else ImageDifference.TARGET
