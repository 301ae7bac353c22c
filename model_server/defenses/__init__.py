"""The registry of defenses, and the spec that configures one. torch is imported only when a defense is loaded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zoogate.registry import Registry
from zoogate.settings import format_setting_pairs, parse_setting_pairs, resolve_settings

if TYPE_CHECKING:
    from model_server.defenses.contract import Defense, Noise

DEFENSES: Registry[Defense] = Registry(
    "defense",
    {
        "jpeg": "model_server.defenses.jpeg:DEFENSE",
        "bit-depth": "model_server.defenses.bit_depth:DEFENSE",
        "resize-pad": "model_server.defenses.resize_pad:DEFENSE",
        "randmix": "model_server.defenses.randmix:DEFENSE",
        "rse": "model_server.defenses.rse:DEFENSE",
        "noise": "model_server.defenses.noise:DEFENSE",
        "aaa": "model_server.defenses.aaa:DEFENSE",
        "smooth": "model_server.defenses.smooth:DEFENSE",
    },
)


@dataclass(frozen=True)
class DefenseSpec:
    """A defense's name and all its settings, so that a later change of a default alters no stored model.

    The field names are stored in the zoo, and are part of a model's fingerprint.
    """

    name: str
    settings: dict[str, Any]

    @staticmethod
    def parse_text(text: str) -> DefenseSpec:
        """Return the spec for NAME[:SETTING=VALUE,...], a value of --defense, with the defaults filled in."""
        name, _, pairs = text.partition(":")
        name = name.strip().lower()
        raw_settings = parse_setting_pairs(pairs.split(",") if pairs else [], name)
        return DefenseSpec(name, resolve_settings(DEFENSES[name].apply, raw_settings, name))

    def __str__(self) -> str:
        return f"{self.name}:{format_setting_pairs(self.settings)}" if self.settings else self.name

    @property
    def defense(self) -> Defense:
        """The registered implementation of `name`. Its module, and so torch, is imported on first use."""
        return DEFENSES[self.name]

    @property
    def passes(self) -> int:
        """The number of Monte Carlo samples, and so of network passes, for one image."""
        return int(self.settings.get("passes", 1))

    @property
    def has_exact_backward(self) -> bool:
        """Whether the operator turned off the defense's BPDA approximation."""
        return self.settings.get("backward") == "exact"

    @property
    def stand_in(self) -> str:
        """The description of the BPDA approximation in use; empty if the backward pass is exact."""
        return "" if self.has_exact_backward else self.defense.stand_in

    @property
    def convolution_noise(self) -> Noise | None:
        """The noise that the defense adds before the network's convolutions; None if it adds none."""
        return self.defense.convolution_noise(self.settings) if self.defense.convolution_noise else None
