"""Pairs another tool's adversarial examples with the images that they were made from."""

from pathlib import Path, PurePath

import numpy as np

from attack_client.data import Dataset
from attack_client.data.ordering import order_samples, select_samples
from zoogate.arrays import Ints
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count

_COMPARED_EXAMPLE_COUNT = 32


def pair_examples(examples: Dataset, data: Dataset, path: Path) -> tuple[Dataset, Dataset]:
    """Return `examples`, which were read from `path`, and `data`, arranged so that example `i` is that of image `i`.

    They are paired by file name if both have names, and otherwise by position. Further images may follow the paired
    ones. Raise InvalidInput if there are more examples than images, or if their file names do not match.
    """
    if len(examples) > len(data):
        raise InvalidInput(
            f"{path} has {len(examples):,} examples, and --data has only {format_count(len(data), 'image')}.",
            code="too_many_examples",
            value=str(path),
            hint="Give one example for each image, in the same order.",
        )
    stored_data = data if data.source is None else data.source
    if examples.files and data.files:
        source_indices = _match_file_names(examples, stored_data)
    elif data.source is None or _matches_sample_order(examples, data, stored_data):
        return examples, _add_prefix_note(data, len(examples), len(data))
    else:
        source_indices = np.arange(len(examples))
        stored_data = _add_prefix_note(stored_data, len(examples), len(data))
    paired_data = order_samples(select_samples(stored_data, source_indices), data.order)
    example_indices = {int(source_index): index for index, source_index in enumerate(source_indices)}
    indices = [example_indices[paired_data.get_source_index(sample)] for sample in range(len(paired_data))]
    return select_samples(examples, np.array(indices)), paired_data


def _add_prefix_note(data: Dataset, example_count: int, image_count: int) -> Dataset:
    """Return `data`, with a note for the user if the examples cover only its first images."""
    if example_count == image_count:
        return data
    return data.copy_with_notes(
        f"The examples are taken to be those of the first {format_count(example_count, 'image')}."
    )


def _match_file_names(examples: Dataset, data: Dataset) -> Ints:
    """Return each example's index in `data`: by relative path if that identifies every one, otherwise by position.

    File extensions are ignored. Raise InvalidInput if they are paired by position and two names differ.
    """
    indices_by_path = {PurePath(file).with_suffix(""): index for index, file in enumerate(data.files)}
    indices = [indices_by_path.get(PurePath(file).with_suffix(""), -1) for file in examples.files]
    if len(indices_by_path) == len(data) and -1 not in indices and len(set(indices)) == len(indices):
        return np.array(indices)
    for index, (example_file, image_file) in enumerate(zip(examples.files, data.files, strict=False)):
        if PurePath(example_file).stem != PurePath(image_file).stem:
            raise InvalidInput(
                f"the example {example_file} does not match the file at index {index} of --data, {image_file}.",
                code="example_name_mismatch",
                value=example_file,
                hint="Give each example the name of its image.",
            )
    return np.arange(len(examples))


def _matches_sample_order(examples: Dataset, data: Dataset, stored_data: Dataset) -> bool:
    """Return whether `examples` are in the sample order of `data`, as in examples.npy, and not that of `stored_data`.

    It compares their total L2 distance from each, on up to 32 images. A tie gives True.
    """
    indices = np.unique(np.linspace(0, len(examples) - 1, _COMPARED_EXAMPLE_COUNT).astype(int)).tolist()

    def compute_total_distance(images: Dataset) -> float:
        """Return the sum of the L2 distances between the compared examples and `images` at the same indices."""
        return sum(float(np.linalg.norm(examples.read_image(index) - images.read_image(index))) for index in indices)

    return compute_total_distance(data) <= compute_total_distance(stored_data)
