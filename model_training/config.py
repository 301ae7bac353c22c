"""The configuration of a training run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zoogate.settings import SettingValue


@dataclass(frozen=True)
class TrainingConfig:
    """The options of `model-train`. None selects the default of the recipe or of the architecture."""

    recipe: str
    data_paths: Sequence[Path]
    architecture: str
    output_path: Path
    epochs: int | None = None
    limit: int | None = None
    settings: Mapping[str, SettingValue] = field(default_factory=dict)
    batch_size: int | None = None
    learning_rate: float | None = None
    size: int | None = None  # The height and width of the input.
    sources: Sequence[str] = ()  # The static models of ens-at.
    flip: bool = True
    seed: int = 0
    device: str = "auto"

    @property
    def checkpoint_path(self) -> Path:
        return self.output_path.with_suffix(".checkpoint")
