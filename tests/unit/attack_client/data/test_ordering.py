"""Every prefix of the sample order is a representative sample."""

from pathlib import Path

import numpy as np
import pytest

from attack_client.data import Dataset
from attack_client.data.dataset import SampleOrder
from attack_client.data.ordering import order_samples, select_samples
from attack_client.jobs.example_pairing import pair_examples

SORTED_LABELS = np.repeat(np.arange(10), 40)


def create_dataset(labels=None, files=(), size=None):
    """Return a dataset in which the only pixel of each image is its stored index."""
    return Dataset(size or len(labels), lambda index: np.full((1, 1, 1), index, np.float32), labels, labels, files)


def read_pixels(dataset):
    return [round(dataset.read_image(sample).item()) for sample in range(len(dataset))]


@pytest.mark.parametrize(
    "labels",
    [SORTED_LABELS, SORTED_LABELS[::-1], np.tile(SORTED_LABELS[::2], 2), np.roll(SORTED_LABELS, 7)],
    ids=["ascending", "descending", "two sorted splits", "one class in two blocks"],
)
def test_prefix_of_grouped_data_has_every_class_equally(labels):
    dataset = order_samples(create_dataset(labels))
    assert np.bincount(dataset.labels[:40]).tolist() == [4] * 10
    indices = read_pixels(dataset)
    assert sorted(indices) == list(range(400))
    assert dataset.source_indices.tolist() == indices
    assert dataset.labels.tolist() == dataset.targets.tolist() == labels[indices].tolist()


def test_prefix_keeps_the_class_proportions_and_spans_the_class_list():
    assert np.bincount(order_samples(create_dataset(np.repeat([0, 1], [300, 100]))).labels[:40]).tolist() == [30, 10]
    labels = order_samples(create_dataset(np.repeat(np.arange(1000), 5))).labels[:40]
    assert set(labels // 100) == set(range(10))


def test_shuffled_data_keeps_its_order():
    labels = np.random.default_rng(0).permutation(SORTED_LABELS)
    assert read_pixels(order_samples(create_dataset(labels))) == list(range(400))
    assert read_pixels(order_samples(create_dataset(np.array([1, 1, 0, 0])))) == [0, 1, 2, 3]


def test_unlabelled_files_are_grouped_by_name():
    files = tuple(f"{name}.{index}.jpg" for name in ("cat", "dog") for index in range(5))
    assert order_samples(create_dataset(files=files, size=10)).files[:3] == ("cat.0.jpg", "dog.0.jpg", "cat.1.jpg")


@pytest.mark.parametrize("files", [(), tuple(f"{index:03}.png" for index in range(400))], ids=["array", "files"])
@pytest.mark.parametrize("limit", [20, 40, 100])
def test_prefix_of_unlabelled_data_is_spread_over_all_of_it(files, limit):
    dataset = order_samples(create_dataset(files=files, size=400))
    indices = read_pixels(dataset)
    assert sorted(indices) == list(range(400))
    assert dataset.source_indices.tolist() == indices
    class_counts = np.bincount(SORTED_LABELS[indices[:limit]], minlength=10)
    assert class_counts.min() >= 1
    assert np.abs(class_counts - limit / 10).max() <= 2


@pytest.mark.parametrize("order", [SampleOrder.STORED, SampleOrder.STRATIFIED])
def test_unlabelled_data_resumes_unpermuted_in_an_earlier_order(order):
    assert read_pixels(order_samples(create_dataset(size=400), order)) == list(range(400))


@pytest.mark.parametrize("is_in_sample_order", [True, False])
def test_examples_of_unlabelled_data_are_paired_in_stored_or_sample_order(is_in_sample_order):
    stored_dataset = create_dataset(size=400)
    dataset = order_samples(stored_dataset)
    origin = dataset if is_in_sample_order else stored_dataset
    stored_examples = Dataset(90, lambda index: origin.read_image(index) + 0.1)
    examples, images = pair_examples(stored_examples, dataset, Path("examples.npy"))
    assert read_pixels(examples) == read_pixels(images)[:90]


@pytest.mark.parametrize("example_count", [400, 90])
@pytest.mark.parametrize("is_in_sample_order", [True, False])
def test_examples_are_paired_in_stored_or_sample_order(example_count, is_in_sample_order):
    stored_dataset = create_dataset(SORTED_LABELS)
    dataset = order_samples(stored_dataset)
    origin = dataset if is_in_sample_order else stored_dataset
    stored_examples = Dataset(example_count, lambda index: origin.read_image(index) + 0.1)
    examples, images = pair_examples(stored_examples, dataset, Path("examples.npy"))
    assert read_pixels(examples) == read_pixels(images)[:example_count]
    assert len(set(images.labels[:10])) > 2


def test_example_files_are_paired_by_path():
    files = tuple(f"{label}/{index % 40}.png" for index, label in enumerate(SORTED_LABELS))
    stored_dataset = create_dataset(SORTED_LABELS, files)
    stored_examples = select_samples(stored_dataset, np.array([0, 1, 40, 41, 80, 81]))
    examples, images = pair_examples(stored_examples, order_samples(stored_dataset), Path("examples"))
    assert read_pixels(examples) == read_pixels(images) == [0, 80, 40, 1, 81, 41]
