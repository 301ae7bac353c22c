"""The command-line options that override or filter a suite."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from zoogate.model_options import ModelOptions

if TYPE_CHECKING:
    from attack_client.data import Dataset
    from attack_client.jobs.base import ModelHandle
    from zoogate.model_card import ModelCard


@dataclass(frozen=True)
class ConnectionOptions:
    """How the suite's models are reached."""

    local: bool = False  # Serve each model that has a source from a local server.
    endpoint: str | None = None
    token: str | None = field(default=None, repr=False)
    weights_directory: Path | None = None  # The base of model file paths. Default: the suite's directory.
    open_models: Mapping[str, ModelHandle] = field(default_factory=dict)  # By name. They replace the suite's entries.


@dataclass(frozen=True)
class SuiteOverrides:
    data: Path | None = None
    create_dataset: Callable[[ModelCard], Dataset] | None = None  # For data in memory, of which `data` is the name.
    limit: int | None = None
    effort: str | None = None
    models: Sequence[str] = ()  # A filter. If the suite has no models: their names, or with `local` their sources.
    attacks: Sequence[str] = ()  # A filter.
    connection: ConnectionOptions = field(default_factory=ConnectionOptions)
    device: str = "auto"
    model_options: ModelOptions = field(default_factory=ModelOptions)  # Applies to the sources in `models`.
    keep_examples: bool = True  # False overrides the suite.

    def is_selected(self, model_name: str, attack_name: str) -> bool:
        """Return whether the filters `models` and `attacks` include this model and attack."""
        is_model_selected = not self.models or model_name in self.models
        is_attack_selected = not self.attacks or attack_name in map(str.lower, self.attacks)
        return is_model_selected and is_attack_selected
