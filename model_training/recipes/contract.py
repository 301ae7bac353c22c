"""The definition of a recipe: a loss, a schedule and, optionally, a change to the network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from torch import Tensor, nn

from model_training.networks.layers import Network
from zoogate.model_card import ModelCard
from zoogate.settings import Between

Settings = Mapping[str, Any]
NetworkFactory = Callable[[], Network]  # Returns a newly initialized network of the selected architecture.
Epsilon = Annotated[float, Between(1e-6, 1)]
Weight = Annotated[float, Between(0, 1000)]


class Norm(StrEnum):
    LINF = "linf"
    L2 = "l2"


class Metric(StrEnum):
    """A validation accuracy. Checkpoints store the values."""

    CLEAN = "clean"
    ROBUST = "robust"
    CERTIFIED = "certified"


@dataclass(frozen=True)
class TrainingStep:
    """The input of a recipe's loss."""

    network: nn.Module
    images: Tensor
    labels: Tensor
    class_count: int
    progress: float = 1  # The completed fraction of the training.
    static_models: Sequence[nn.Module] = ()

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the float32 logits of `network` for the argument `images`, also under mixed precision."""
        logits: Tensor = self.network(images)
        return logits.float()


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float = 0.1
    milestones: tuple[float, ...] = (
        0.5,
        0.75,
    )  # Fractions of the training at which the learning rate is divided by 10.
    weight_decay: float = 2e-4
    batch_size: int = 128
    uses_adam: bool = False  # Otherwise SGD, with a momentum of 0.9.

    def __str__(self) -> str:
        optimizer = "Adam" if self.uses_adam else "SGD"
        return f"{self.epochs} epochs of {optimizer} at {self.learning_rate:g}, in batches of {self.batch_size}"


@dataclass(frozen=True)
class Recipe:
    # compute_loss(step, *, settings...). `--recipes` prints its keyword parameters and its docstring's first line.
    compute_loss: Callable[..., Tensor]
    schedule: Schedule
    selection_metric: Metric = Metric.ROBUST  # Selects the epoch to export.
    build_network: Callable[[NetworkFactory, ModelCard, Settings], nn.Module] = lambda factory, *_: factory()
    # Adds noise to the network for training and validation. The exported network has none.
    add_noise: Callable[[nn.Module, Settings], None] = lambda network, settings: None
    # Returns the value of --defense that adds the same noise to the served model.
    format_defense: Callable[[Settings], str] = lambda settings: ""
    static_model_count: int = 0  # The natural models that are trained first, for `TrainingStep.static_models`.
    fine_tunes: bool = False  # Whether the network is initialized from a natural model.
    requires_float32: bool = False  # Whether the loss is numerically unstable in mixed precision.
