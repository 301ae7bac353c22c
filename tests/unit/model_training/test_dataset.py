"""Loading, splitting and augmenting the training data."""

import numpy as np
import pytest
import torch
from PIL import Image

from model_training.dataset import augment_images, open_training_dataset
from tests.support import toys

IMAGES = toys.make_images(60)


def test_directories_name_the_classes_and_the_split_is_a_partition(tmp_path):
    for index, image in enumerate(IMAGES[:20]):
        directory = tmp_path / ("dog", "cat")[index % 2]
        directory.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(image.transpose(1, 2, 0) * 255)).save(directory / f"{index}.png")
    dataset = open_training_dataset([tmp_path], 8, None)
    assert (dataset.card.classes, dataset.card.class_names, len(dataset.validation_indices)) == (2, ("cat", "dog"), 2)
    assert sorted([*dataset.training_indices, *dataset.validation_indices]) == list(range(20))


@pytest.mark.parametrize("file_count", [1, 3])
def test_a_limit_on_data_sorted_by_class_keeps_every_class(write_toy_data, file_count):
    labels = np.arange(60) // 20
    splits = np.split(np.arange(60), file_count)
    paths = [write_toy_data(IMAGES[indices], labels[indices], name=f"{indices[0]}.npz") for indices in splits]
    dataset = open_training_dataset(paths, 8, limit=30)
    assert np.bincount([dataset[index][1] for index in range(30)]).tolist() == [10, 10, 10]


def test_a_limit_on_shuffled_data_keeps_the_first_images(write_toy_data):
    dataset = open_training_dataset([write_toy_data(IMAGES, np.arange(60) % 3)], 8, limit=10)
    np.testing.assert_allclose([dataset[index][0] for index in range(len(dataset.locations))], IMAGES[:10])


@pytest.mark.parametrize(("flip", "directions"), [(False, [1]), (True, [1, -1])])
def test_augmentation_produces_every_translation_and_flip(flip, directions):
    torch.manual_seed(0)
    padded = np.pad(IMAGES[0], ((0, 0), (1, 1), (1, 1)))
    crops = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    expected = {crop[..., ::direction].tobytes() for crop in crops for direction in directions}
    assert {image.tobytes() for image in augment_images(torch.tensor(IMAGES[[0] * 400]), flip).numpy()} == expected
