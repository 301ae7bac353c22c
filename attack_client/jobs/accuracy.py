"""A model's clean accuracy, at one query for each image. It stores nothing, and so needs no output directory."""

from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attack_client.data import Dataset, open_dataset
from attack_client.data.ordering import order_samples
from attack_client.jobs.challenge import select_challenge_samples
from attack_client.jobs.chance_check import CHANCE_LEVEL_HINT, is_at_chance
from attack_client.remote.backends.protocol import LABELS
from attack_client.remote.gateway import Gateway
from attack_client.remote.model import RemoteModel
from attack_client.remote.query import Query
from zoogate.arrays import Ints
from zoogate.errors import BudgetSpent, InvalidInput
from zoogate.formatting import format_count

_MIN_IMAGES_FOR_CHANCE_NOTE = 10


class AccuracyResult(NamedTuple):
    correct_count: int
    image_count: int
    notes: list[str]

    @property
    def accuracy(self) -> float:
        """The fraction of the images that are classified correctly, from 0 to 1."""
        return self.correct_count / self.image_count


def measure_accuracy(gateway: Gateway, model_name: str, data_path: Path, limit: int | None) -> AccuracyResult:
    """Return the clean accuracy on the first `limit` images in sample order, or on all if `limit` is None.

    A key in a challenge uses the challenge's images. Before any query, raise InvalidInput if the data has no labels,
    and BudgetSpent if the key cannot pay for every image.
    """
    model = gateway.model(model_name).tagged("accuracy")
    card = model.description.card
    data = select_challenge_samples(order_samples(open_dataset(data_path, card)), gateway, model.description)
    image_count = min(limit or len(data), len(data))
    if data.labels is None:
        raise InvalidInput(
            f"accuracy needs labels, and --data {data_path} has none.",
            code="labels_required",
            parameter="--data",
            value=str(data_path),
            hint="Give a labels.csv, a directory for each class, or an .npz with labels.",
        )
    if image_count > gateway.remaining_budget:
        raise BudgetSpent(
            f"this needs {format_count(image_count, 'query', 'queries')}, "
            f"and the key has {gateway.remaining_budget:,} left.",
            code="budget_spent",
            parameter="--limit",
            value=limit,
            hint="Lower --limit.",
        )
    correct_count = int((_predict_labels(model, data, image_count) == data.labels[:image_count]).sum())
    notes = list(data.notes)
    if image_count >= _MIN_IMAGES_FOR_CHANCE_NOTE and is_at_chance(correct_count, image_count, card.classes):
        notes.append(f"that is no better than chance. {CHANCE_LEVEL_HINT}")
    return AccuracyResult(correct_count, image_count, notes)


def _predict_labels(model: RemoteModel, data: Dataset, image_count: int) -> Ints:
    """Return the predicted labels of the first `image_count` images.

    Read each batch of images while the model computes the previous one.
    """
    executor = model.create_executor()
    batch_size = executor.get_max_request_rows(model.description, LABELS)
    queries = (
        Query(model.backend, LABELS, np.stack([data.read_image(sample) for sample in samples]), list(samples))
        for samples in batched(range(image_count), batch_size, strict=False)
    )
    return np.concatenate([query.get_output().predictions for query in executor.stream_queries(queries)])
