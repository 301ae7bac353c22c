"""The options with which an operator describes a model where its source does not."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from zoogate.errors import InvalidInput, suggest_choices
from zoogate.input_layout import CHANNELS, MAX_SIDE
from zoogate.model_card import INTERPOLATIONS

LAYOUTS = ("nchw", "nhwc")
MAX_CROP_FRACTION = 1.5  # Above 1, the resized image is padded. timm's largest value is 1.15.
MAX_STD = 2


@dataclass(frozen=True)
class ImportOptions:
    """The source's input is (image − mean) / std × pixel_max, for an image in [0,1]. None means not specified."""

    mean: tuple[float, ...] | None = None  # On the [0,1] scale, in RGB order.
    std: tuple[float, ...] | None = None
    size: tuple[int, int] | None = None  # Height, width.
    channels: int | None = None
    layout: str | None = None
    pixel_max: float | None = None
    bgr: bool | None = None
    background: bool | None = None  # Whether to drop class 0.
    class_names: Path | None = None
    weights: Path | None = None
    weights_key: str | None = None  # Selects one of several state dicts in `weights`.
    crop_fraction: float | None = None
    interpolation: str | None = None
    output: str | None = None
    argmax: bool = False  # Whether a multi-label model's label is its highest score.

    def __post_init__(self) -> None:
        """Raise InvalidInput for an invalid normalization or geometry, or for --weights-key without --weights."""
        self._validate_normalization()
        self._validate_geometry()
        if self.weights_key is not None and self.weights is None:
            raise InvalidInput(
                f"--weights-key {self.weights_key} requires --weights.",
                code="weights_required",
                parameter="--weights-key",
                value=self.weights_key,
                hint="Pass the checkpoint with --weights.",
            )

    def list_specified_fields(self) -> list[str]:
        """Return the names of the fields that differ from their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def reject_options(self, field_names: Collection[str], source_description: str) -> None:
        """Raise InvalidInput if any of `field_names` is specified: "--FLAG cannot apply to `source_description`"."""
        flags = [format_flag(name) for name in self.list_specified_fields() if name in field_names]
        if flags:
            raise InvalidInput(
                f"{' and '.join(flags)} cannot apply to {source_description}.",
                code="option_not_applicable",
                parameter=flags[0],
                hint="Remove the option." if len(flags) == 1 else "Remove these options.",
            )

    def _validate_normalization(self) -> None:
        """Raise InvalidInput if `mean`, `std` or `pixel_max` has a wrong length or is out of range."""
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in CHANNELS:
                raise _create_option_error(name, values, "one value or three (R,G,B)")
        scale_hint = "Divide values on the 0–255 scale by 255."
        if self.mean and not all(0 <= value <= 1 for value in self.mean):
            raise _create_option_error("mean", self.mean, "in [0,1]", scale_hint)
        if self.std and not all(0 < value <= MAX_STD for value in self.std):
            raise _create_option_error("std", self.std, f"above 0 and at most {MAX_STD}", scale_hint)
        if self.pixel_max not in (None, 1, 255):
            raise _create_option_error(
                "pixel_max", self.pixel_max, "1 or 255", "For other ranges, use --mean and --std."
            )

    def _validate_geometry(self) -> None:
        """Raise InvalidInput if `size`, `channels`, `crop_fraction`, `layout` or `interpolation` is not allowed."""
        if self.size is not None and (len(self.size) != 2 or not all(0 < side <= MAX_SIDE for side in self.size)):
            raise _create_option_error("size", self.size, f"a height and a width from 1 to {MAX_SIDE}")
        if self.channels not in (None, *CHANNELS):
            raise _create_option_error("channels", self.channels, "1 or 3")
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= MAX_CROP_FRACTION:
            raise _create_option_error("crop_fraction", self.crop_fraction, f"above 0 and at most {MAX_CROP_FRACTION}")
        for name, choices in (("layout", LAYOUTS), ("interpolation", INTERPOLATIONS)):
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise _create_option_error(name, value, " or ".join(choices), suggest_choices(value, choices))


def format_flag(field_name: str) -> str:
    """Return the command-line flag of a field of `ImportOptions`."""
    return f"--{field_name.replace('_', '-')}"


def format_option_value(field_name: str, value: Any) -> str:
    """Return `value` as it is typed on the command line."""
    if not isinstance(value, tuple):
        return str(value)
    separator = "x" if field_name == "size" else ","
    return separator.join(f"{number:g}" for number in value)


def _create_option_error(field_name: str, value: Any, requirement: str, hint: str | None = None) -> InvalidInput:
    """Return the error "--FLAG must be `requirement`; got `value`" for the option `field_name`."""
    flag = format_flag(field_name)
    message = f"{flag} must be {requirement}; got {format_option_value(field_name, value)}."
    return InvalidInput(message, code="invalid_model_option", parameter=flag, value=value, hint=hint)
