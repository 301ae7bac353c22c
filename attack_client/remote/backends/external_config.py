"""The input and output format of an external model, from the query string of its endpoint."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import numpy as np

from attack_client.remote.model_metadata import DEFAULT_BATCHING
from zoogate.arrays import Floats, Pixels
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing
from zoogate.output_policy import MAX_DECIMALS, OutputPolicy
from zoogate.settings import Between, SettingValue, parse_number, resolve_settings

Shape = tuple[int, int, int]


class Layout(StrEnum):
    AUTO = "auto"
    NCHW = "nchw"
    NHWC = "nhwc"


class BackgroundClassMode(StrEnum):
    AUTO = "auto"
    TRUE = "true"
    FALSE = "false"


@dataclass(frozen=True, kw_only=True)
class ExternalModelConfig:
    """The user's settings for an external model's input and output, as in ?size=224&classes=10.

    docs/endpoints.md explains the fields. Their names and values enter the model's fingerprint.
    """

    size: str = ""
    channels: Annotated[int, Between(1, 3)] = 3
    layout: Layout = Layout.AUTO
    pixel_max: Annotated[float, Between(0, 65535)] = 1.0
    mean: str = "0"
    std: str = "1"
    crop_fraction: Annotated[float, Between(0.01, 1)] = 1.0
    classes: Annotated[int, Between(0, 100_000)] = 0
    batch: Annotated[int, Between(1, 4096)] = 32
    input: str = ""
    output: str = ""
    version: str = ""
    background: BackgroundClassMode = BackgroundClassMode.AUTO  # It enters the fingerprint only if a class is dropped.
    # These enter the fingerprint only if they are set.
    top_k: Annotated[int, Between(0, 100_000)] = 0
    decimals: Annotated[int, Between(-1, MAX_DECIMALS)] = -1
    signature: str = ""

    @staticmethod
    def parse_options(raw_values: Mapping[str, Any]) -> ExternalModelConfig:
        """Return the configuration for an endpoint's settings or the keywords of `wrap`, or raise InvalidInput."""
        texts: dict[str, SettingValue] = {
            name.lower().replace("-", "_"): ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            for name, value in raw_values.items()
        }
        if "background" in texts:
            texts["background"] = str(texts["background"]).lower()
        return ExternalModelConfig(**resolve_settings(ExternalModelConfig, texts, "the external model"))

    @property
    def declared_policy(self) -> OutputPolicy:
        """The output policy that the settings `top_k` and `decimals` state."""
        return OutputPolicy(self.top_k or None, None if self.decimals < 0 else self.decimals)

    def to_fingerprint_fields(self) -> dict[str, Any]:
        """Return the settings by name, for the hash that identifies the model.

        `batch` is always 0, `background` is omitted, and `signature`, `top_k` and `decimals` appear only if set.
        """
        excluded_names = ("background", "top_k", "decimals", "signature")
        fields = {name: value for name, value in vars(self).items() if name not in excluded_names}
        signature = {"signature": self.signature} if self.signature else {}
        return fields | {"batch": 0} | signature | self.declared_policy.to_fields()

    @property
    def framing(self) -> Framing:
        """How the data's images are resized and cropped for this model: bicubically, with `crop_fraction`."""
        return Framing(self.crop_fraction)

    def parse_shape(self) -> Shape:
        """Return (channels, height, width). Raise InvalidInput if `size` is missing or malformed."""
        match = re.fullmatch(r"([1-9]\d{0,3})(?:[x,]([1-9]\d{0,3}))?", self.size.lower())
        if not match:
            raise InvalidInput(
                f"size must be the side of the model's input in pixels, or HEIGHTxWIDTH; got {self.size!r}."
                if self.size
                else "the model's input size is required.",
                code="input_size_required",
                parameter="size",
                value=self.size,
                hint="End the endpoint with ?size=224 or ?size=224x320, or set size in the API file or in wrap.",
            )
        return self.channels, int(match[1]), int(match[2] or match[1])

    def create_normalizer(self, channels: int) -> Callable[[Floats], Floats]:
        """Return the function that maps N×C×H×W images in [0,1] to (images − `mean`) / `std` × `pixel_max`.

        Raise InvalidInput unless `mean` and `std` each have one value or `channels` values, and `std` is positive.
        """
        mean = _parse_channel_values("mean", self.mean, channels)
        std = _parse_channel_values("std", self.std, channels)
        if not (std > 0).all():
            raise InvalidInput(
                f"std must be positive; got {self.std}.", code="non_positive_std", parameter="std", value=self.std
            )
        return lambda images: (images - mean) / std * np.float32(self.pixel_max)


def _parse_channel_values(parameter: str, text: str, channels: int) -> Floats:
    """Return one number, or one per channel separated by commas, as a C×1×1 array."""
    try:
        values = np.array([parse_number(number) for number in text.split(",")], np.float32)
        return np.broadcast_to(values, channels)[:, None, None]
    except ValueError:
        raise InvalidInput(
            f"{parameter} must be one number, or one per channel ({channels}) separated by commas; got {text}.",
            code="invalid_channel_values",
            parameter=parameter,
            value=text,
        ) from None


class Predictor(NamedTuple):
    """An external model as a connector supplies it: the (C, H, W) input `shape`, and a thread-safe `predict`."""

    shape: Shape
    # From normalized N×C×H×W images: the model's outputs by name, each with one row per image.
    predict: Callable[[Floats], Mapping[str, Pixels]]
    batch_size: int
    conventions: tuple[str, ...] = ()  # What was inferred about its input, for the user and the fingerprint.
    class_names: tuple[str, ...] = ()
    is_uint8: bool = False  # `predict` rounds each image to 8 bits.
    concurrent_requests: int = DEFAULT_BATCHING.concurrent_requests
    enforces_policy: bool = False  # An inferred output policy applies like a declared one: scores have no floor.
