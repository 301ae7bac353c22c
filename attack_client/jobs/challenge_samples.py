"""Writes a dataset as the arrays from which `model-server challenge create` makes a challenge."""

from math import prod
from pathlib import Path

import numpy as np

from attack_client.data import open_dataset
from attack_client.data.dataset import compute_image_digest
from attack_client.data.ordering import order_samples
from zoogate.arrays import Pixels, to_unit_range
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_MAX_IMAGE_COUNT = 100_000
_MAX_VALUE_COUNT = 2**30  # A server keeps them in memory: 1 GiB as uint8, or 4 GiB as float32.


def write_challenge_samples(data_path: Path, card: ModelCard, limit: int | None, output_path: Path) -> tuple[str, ...]:
    """Write an .npz with "images", "digests" and any "labels" of the first `limit` samples, preprocessed for `card`.

    "images" is uint8 if that is lossless, and otherwise float32. Return the notes on what was assumed about the data.
    Raise InvalidInput for more images than a challenge may have.
    """
    data = order_samples(open_dataset(data_path, card))
    image_count = min(limit or len(data), len(data))
    max_image_count = min(_MAX_IMAGE_COUNT, _MAX_VALUE_COUNT // prod(card.shape))
    if image_count > max_image_count:
        raise InvalidInput(
            f"a challenge for this model can have at most {max_image_count:,} images; --data has {image_count:,}.",
            code="too_many_images",
            parameter="--data",
            value=image_count,
            hint="Pass --limit.",
        )
    images: Pixels = np.empty((image_count, *card.shape), np.uint8)
    digests = np.empty(image_count, np.int64)
    for sample in range(image_count):
        image = data.read_image(sample)
        digests[sample] = compute_image_digest(image)
        levels = np.rint(image * 255).astype(np.uint8)
        if to_unit_range(levels).tobytes() != image.tobytes():  # The first such image makes the whole array float32.
            images = to_unit_range(images)
        images[sample] = levels if images.dtype == np.uint8 else image
    arrays = {"images": images, "digests": digests}
    if data.labels is not None:
        arrays["labels"] = data.labels[:image_count]
    np.savez(output_path, allow_pickle=False, **arrays)
    return data.notes
