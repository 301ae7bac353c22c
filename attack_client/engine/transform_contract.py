"""The input and the result of an attack whose threat model is a finite set of transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from attack_client.data import Dataset
from zoogate.arrays import Floats
from zoogate.model_card import ModelCard
from zoogate.settings import SettingValue


class Transform(NamedTuple):
    name: str  # Unique in its set. Results store it.
    size: float  # In the unit of --eps.
    parameters: tuple[Any, ...]


class TransformTask(NamedTuple):
    """A whole run, before any query."""

    data: Dataset
    image_count: int
    card: ModelCard
    eps: float
    seed: int


@dataclass(frozen=True)
class TransformSet:
    """The functions take a sample's index and its clean image first."""

    transforms: Sequence[Transform]  # In the order in which they are queried.
    apply_transforms: Callable[[int, Floats, Sequence[Transform]], Floats]  # Returns N×C×H×W in [0,1].
    # Returns the image that the verification expects, or None if the threat model does not allow the transform.
    compute_reference: Callable[[int, Floats, Transform], Floats | None]
    variant: str  # The part of the threat model that --eps does not state. Only equal variants are merged or compared.
    settings: Mapping[str, SettingValue]  # What the run stores in place of the attack's settings. It has no path.
    is_exhaustive: bool = False  # Every transform of every image is queried, and the row lists the errors.
