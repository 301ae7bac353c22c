"""Loads the training data with the client's readers, and splits, batches and augments it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from math import ceil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from attack_client.data import Dataset, open_dataset
from attack_client.data.ordering import order_samples
from zoogate.arrays import Floats, Ints
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard
from zoogate.receipts import encode_canonical_json

_MAX_CLASS_COUNT = 50_000
_MIN_IMAGE_COUNT = 4
_MAX_VALIDATION_COUNT = 1000
_HASHED_IMAGE_COUNT = 64
_CUDA_LOADER_WORKERS = 8


@dataclass(frozen=True)
class TrainingDataset:
    """The concatenation of `datasets`, split into a training set and a validation set."""

    card: ModelCard
    datasets: Sequence[Dataset]
    locations: Ints  # For each image: the index of its dataset, and its index in that dataset.
    training_indices: Ints
    validation_indices: Ints

    def __getitem__(self, index: int) -> tuple[Floats, int]:
        """Return the C×H×W image in [0,1] and the label at `index` of the concatenated datasets."""
        dataset_index, sample_index = self.locations[index]
        dataset = self.datasets[dataset_index]
        return dataset.read_image(sample_index), dataset.get_label(sample_index) or 0

    def iterate_batches(self, indices: Ints, batch_size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (images, labels) on `device` for `indices`, in their order, without augmentation.

        The batches have nearly equal sizes, which can exceed `batch_size`, so that batch norm gets no tiny last one.
        """
        is_cuda = device.type == "cuda"
        batch_count = max(round(len(indices) / batch_size), 1)
        loader: DataLoader[tuple[Floats, int]] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_sampler=[batch.tolist() for batch in np.array_split(indices, batch_count)],
            num_workers=_CUDA_LOADER_WORKERS if is_cuda else 0,
            pin_memory=is_cuda,
        )
        for images, labels in loader:
            yield images.to(device, memory_format=torch.channels_last, non_blocking=True), labels.to(device)

    def compute_digest(self) -> str:
        """Return a hash of all the labels and of evenly spaced images."""
        labels = [self.datasets[dataset].get_label(sample) for dataset, sample in self.locations]
        stride = ceil(len(self.locations) / _HASHED_IMAGE_COUNT)
        image_digests = [self.datasets[dataset].get_digest(sample) for dataset, sample in self.locations[::stride]]
        return sha256(encode_canonical_json([labels, image_digests])).hexdigest()[:16]


def open_training_dataset(paths: Sequence[Path], size: int, limit: int | None) -> TrainingDataset:
    """Open `paths` as one dataset of at most `limit` RGB images of `size`×`size`, and split it.

    A tenth of the images, up to 1,000, is the validation set. The split is the same for every training seed. Raise
    InvalidInput for unlabelled data, too few images, or fewer than two classes.
    """
    shape = (3, size, size)
    class_count = max(_count_classes(path, shape) for path in paths)
    first_dataset = open_dataset(paths[0], ModelCard(shape, class_count))
    card = ModelCard(shape, class_count, first_dataset.class_names)
    datasets = [first_dataset, *(open_dataset(path, card) for path in paths[1:])]
    locations = _select_locations(datasets, limit)
    distinct_labels = {datasets[index].get_label(sample) for index, sample in locations}
    if len(distinct_labels) < 2 or len(locations) < _MIN_IMAGE_COUNT:
        raise InvalidInput(
            f"Training needs at least {_MIN_IMAGE_COUNT} images and 2 classes; "
            f"got {len(locations)} and {len(distinct_labels)}.",
            code="too_little_training_data",
            parameter="--data",
            hint="Use more data, or a larger --limit.",
        )
    indices = np.random.default_rng(0).permutation(len(locations))
    validation_count = min(ceil(len(locations) / 10), _MAX_VALIDATION_COUNT)
    return TrainingDataset(card, datasets, np.array(locations), indices[validation_count:], indices[:validation_count])


def _select_locations(datasets: Sequence[Dataset], limit: int | None) -> list[tuple[int, int]]:
    """Return (dataset index, sample index) of every image or, with a smaller `limit`, of the first `limit`.

    Data that is sorted by class is interleaved before the limit applies.
    """
    locations = [(index, sample) for index, dataset in enumerate(datasets) for sample in range(len(dataset))]
    if limit is None or limit >= len(locations):
        return locations
    labels = np.array([datasets[index].get_label(sample) for index, sample in locations])
    concatenation = replace(datasets[0], size=len(locations), labels=labels, targets=None, files=())
    ordered = order_samples(concatenation)
    return [locations[ordered.get_source_index(sample)] for sample in range(limit)]


def _count_classes(path: Path, shape: tuple[int, int, int]) -> int:
    """Return the highest label at `path` plus 1 or, if its labels are names, the number of class directories.

    The readers validate labels against a model's classes, so they are given a card with the maximum count. Raise
    InvalidInput if the data has no labels.
    """
    try:
        labels = open_dataset(path, ModelCard(shape, _MAX_CLASS_COUNT)).labels
    except InvalidInput:
        if not path.is_dir():
            raise
        class_directories = [
            child for child in path.iterdir() if child.is_dir() and not child.name.startswith((".", "__"))
        ]
        return len(class_directories) or _MAX_CLASS_COUNT
    if labels is None:
        raise InvalidInput(
            f"{path} has no labels.",
            code="labels_required",
            parameter="--data",
            value=path,
            hint="Use a directory for each class, a labels.csv, or an .npz with labels.",
        )
    return int(labels.max()) + 1


def augment_images(images: Tensor, flip: bool) -> Tensor:
    """Return the square `images`, each shifted at random by up to an eighth of its side, and padded with black.

    With `flip`, each is also mirrored horizontally with probability 1/2.
    """
    image_count, _, side, _ = images.shape
    padding = side // 8
    device = images.device
    offsets = torch.randint(2 * padding + 1, (2, image_count, 1), device=device)
    rows, columns = offsets + torch.arange(side, device=device)
    is_flipped = torch.rand(image_count, 1, device=device) < (0.5 if flip else 0)
    columns = torch.where(is_flipped, columns.flip(1), columns)
    padded = pad(images, [padding] * 4).permute(0, 2, 3, 1)
    image_indices = torch.arange(image_count, device=device)[:, None, None]
    return padded[image_indices, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
