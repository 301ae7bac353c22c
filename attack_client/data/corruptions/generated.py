"""Generates corruptions from any image, at the severities of CIFAR-10-C or ImageNet-C."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from attack_client.data.corruptions import BENCHMARK_KINDS, GENERATED_SOURCE, CorruptionSource, filters
from attack_client.data.dataset import Dataset
from zoogate.arrays import Floats, to_unit_range
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

MAX_SMALL_SIDE = 64


class _Corruption(NamedTuple):
    function: Callable[..., Floats]
    # The function's parameters at each severity: for images up to `MAX_SMALL_SIDE`, and for larger ones.
    small_parameters: Sequence[Any]
    large_parameters: Sequence[Any]


# `frost` is absent, because it is a blend with the authors' photographs.
_CORRUPTIONS = {
    "gaussian_noise": _Corruption(
        filters.add_gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.1), (0.08, 0.12, 0.18, 0.26, 0.38)
    ),
    "shot_noise": _Corruption(filters.add_shot_noise, (500, 250, 100, 75, 50), (60, 25, 12, 5, 3)),
    "impulse_noise": _Corruption(
        filters.add_impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07), (0.03, 0.06, 0.09, 0.17, 0.27)
    ),
    "defocus_blur": _Corruption(
        filters.apply_defocus_blur,
        ((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)),
        ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)),
    ),
    "glass_blur": _Corruption(
        filters.apply_glass_blur,
        ((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
        ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)),
    ),
    "motion_blur": _Corruption(
        filters.apply_motion_blur,
        ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)),
        ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15)),
    ),
    "zoom_blur": _Corruption(
        filters.apply_zoom_blur,
        ((1.06, 7), (1.11, 12), (1.15, 16), (1.2, 21), (1.25, 26)),
        ((1.11, 12), (1.15, 16), (1.2, 11), (1.24, 13), (1.3, 11)),
    ),
    "snow": _Corruption(
        filters.add_snow,
        (
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ),
        (
            (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
            (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
            (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
            (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
        ),
    ),
    "fog": _Corruption(
        filters.add_fog,
        ((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)),
        ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)),
    ),
    "brightness": _Corruption(filters.raise_brightness, (0.05, 0.1, 0.15, 0.2, 0.3), (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": _Corruption(filters.reduce_contrast, (0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05)),
    "elastic_transform": _Corruption(
        filters.apply_elastic_transform,
        ((0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)),
        ((0.0625, 0.01, 0), (0.08125, 0.01, 0), (0.10625, 0.01, 0), (0.125, 0.01, 0), (0.15, 0.01, 0)),
    ),
    "pixelate": _Corruption(filters.pixelate_image, (0.95, 0.9, 0.85, 0.75, 0.65), (0.6, 0.5, 0.4, 0.3, 0.25)),
    "jpeg_compression": _Corruption(filters.compress_as_jpeg, (80, 65, 58, 50, 40), (25, 18, 15, 10, 7)),
}
GENERATED_KINDS = tuple(_CORRUPTIONS)


def open_generated_corruptions(data: Dataset, card: ModelCard, seed: int) -> CorruptionSource:
    """Return corruptions of `data` whose noise depends on `seed` and on an image's stored index, not on its order.

    Raise InvalidInput unless the model has 1 or 3 channels.
    """
    if card.shape[0] not in (1, 3):
        raise InvalidInput(
            f"corruptions are generated for 1 or 3 channels, and the model takes {card.shape[0]}.",
            code="unsupported_channel_count",
            value=card.shape[0],
            hint="Save your own corruptions in the layout of CIFAR-10-C, and pass `--set files=DIRECTORY`.",
        )

    def read_image(sample: int, image: Floats, kind: str, severity: int) -> Floats:
        """Return `image` with the corruption `kind` at `severity`, seeded by the stored index of `sample`."""
        return generate_corruption(image, kind, severity, (seed, data.get_source_index(sample)))

    return CorruptionSource(GENERATED_SOURCE, GENERATED_KINDS, GENERATED_KINDS, read_image)


def generate_corruption(image: Floats, kind: str, severity: int, seeds: Sequence[int]) -> Floats:
    """Return the C×H×W `image` in [0,1] with the corruption `kind` at `severity` (1 to 5), as floats on 8-bit levels.

    C is 1 or 3, and `seeds` fixes the noise. The parameters are those of CIFAR-10-C if a side is at most
    `MAX_SMALL_SIDE`, and otherwise those of ImageNet-C.
    """
    corruption = _CORRUPTIONS[kind]
    is_small = min(image.shape[1:]) <= MAX_SMALL_SIDE
    parameters = (corruption.small_parameters if is_small else corruption.large_parameters)[severity - 1]
    rng = np.random.default_rng([*seeds, BENCHMARK_KINDS.index(kind), severity])
    corrupted = corruption.function(image, rng, *(parameters if isinstance(parameters, tuple) else [parameters]))
    return to_unit_range(np.rint(corrupted.clip(0, 1) * 255).astype(np.uint8, order="C"))
