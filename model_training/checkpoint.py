"""The checkpoint file of a training run, written after each epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from zoogate.errors import InvalidInput
from zoogate.files import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class BestEpoch:
    epoch: int
    weights: dict[str, torch.Tensor]
    accuracies: dict[str, float]  # On the validation set, by the value of `Metric`.


@dataclass(frozen=True)
class TrainingState:
    """The state of one network after `epoch`."""

    epoch: int
    weights: dict[str, torch.Tensor]
    optimizer_state: dict[str, Any]
    best: BestEpoch


class Checkpoint:
    """Stores a `TrainingState` for each network of the run: the recipe's own, and those that it depends on."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        """Load `path` if it exists. Raise InvalidInput if it is corrupt, or was written with another `identity`.

        `identity` has the settings that a resumed run must share, by the names that the error shows.
        """
        self._path = path
        self._identity = dict(identity)
        self._encoded_states: dict[str, dict[str, Any]] = self._read_states() if path.exists() else {}

    def get_state(self, name: str) -> TrainingState | None:
        """Return the last saved state of the network `name`, or None if it has not completed an epoch."""
        encoded = self._encoded_states.get(name)
        if encoded is None:
            return None
        accuracies = dict(encoded["scores"])
        best = BestEpoch(accuracies.pop("epoch"), encoded["best"], accuracies)
        return TrainingState(encoded["epoch"], encoded["network"], encoded["optimiser"], best)

    def save_state(self, name: str, state: TrainingState) -> None:
        """Store `state` for the network `name`, and rewrite the whole file atomically."""
        self._encoded_states[name] = {
            "epoch": state.epoch,
            "best": state.best.weights,
            "scores": state.best.accuracies | {"epoch": state.best.epoch},
            "network": state.weights,
            "optimiser": state.optimizer_state,
        }
        with write_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"format": FORMAT_VERSION, "identity": self._identity, "parts": self._encoded_states}, file)

    def _read_states(self) -> Any:
        """Return the file's encoded states by network. Raise InvalidInput if it is corrupt, or from another run."""
        try:
            content = torch.load(self._path, map_location="cpu", weights_only=True)
            version = content["format"]
        except RuntimeError, UnpicklingError, EOFError, KeyError, TypeError, IndexError:
            raise InvalidInput(
                f"{self._path} is not a valid checkpoint.",
                code="corrupt_checkpoint",
                value=self._path,
                hint="Delete it, or use another --out.",
            ) from None
        if version != FORMAT_VERSION:
            raise InvalidInput(
                f"{self._path} has format {version}, from a later version of zoogate.",
                code="unsupported_format",
                value=version,
                hint="Upgrade to open it.",
            )
        for name, value in self._identity.items():
            stored_value = content.get("identity", {}).get(name)
            if stored_value != value:
                raise InvalidInput(
                    f"{self._path} is from a run with different settings: {name} was {stored_value}, and is {value}.",
                    code="checkpoint_mismatch",
                    parameter="--out",
                    value=self._path,
                    hint="Use another --out.",
                )
        return content.get("parts")
