"""Converts between the engine's float32 images and logits, and what a user's module takes and returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn

from zoogate.errors import InvalidInput, ZoogateError

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


class InputLayout(StrEnum):
    NCHW = "N×C×H×W"
    NHWC = "N×H×W×C"
    NHW = "N×H×W"


@dataclass(frozen=True)
class CallConvention:
    """How a module is called, and how its result is read."""

    layout: InputLayout = InputLayout.NCHW
    dtype: torch.dtype = torch.float32
    output_name: str = ""  # A key of `flatten_outputs`.
    returns_probabilities: bool = False
    rejects_single_image: bool = False  # Typically because it calls `squeeze()`.


class ModuleAdapter(nn.Module):
    """Maps float32 N×C×H×W images in [0,1] to float32 logits. `mean` and `std` have one value, or one per channel."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self, module: nn.Module, convention: CallConvention, mean: Tensor | None = None, std: Tensor | None = None
    ) -> None:
        """Wrap `module`, which is called by `convention`. `mean` and `std`, unless None, normalize its input."""
        super().__init__()
        self.module, self.convention = module, convention
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def extra_repr(self) -> str:
        """Return the text of `convention` for the module's `repr`, which the fingerprint hashes."""
        return repr(self.convention)

    def forward(self, images: Tensor) -> Tensor:
        """Return the float32 N×classes logits of `images`; the logarithm, if the module returns probabilities."""
        if len(images) == 1 and self.convention.rejects_single_image:
            return self.forward(images.repeat(2, 1, 1, 1))[:1]
        scores = self.compute_outputs(images)[self.convention.output_name].float().reshape(len(images), -1)
        return scores.clamp_min(_MIN_PROBABILITY).log() if self.convention.returns_probabilities else scores

    def compute_outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Normalize `images`, call the module in its layout and dtype, and return every output tensor by name.

        Raise InvalidInput if the module fails.
        """
        inputs = images if self.mean is None else images - self.mean
        inputs = inputs if self.std is None else inputs / self.std
        if self.convention.layout == InputLayout.NHWC:
            inputs = inputs.permute(0, 2, 3, 1).contiguous()
        elif self.convention.layout == InputLayout.NHW:
            inputs = inputs[:, 0]
        inputs = inputs.to(self.convention.dtype, copy=True)  # The module may overwrite its input.
        return flatten_outputs(call_user_code(lambda: self.module(inputs), inputs))


def call_user_code[Result](function: Callable[[], Result], inputs: Tensor) -> Result:
    """Return `function()`, and raise its exception as an InvalidInput that gives the dtype and shape of `inputs`.

    A ZoogateError or torch's OutOfMemoryError is raised unchanged.
    """
    try:
        return function()
    except ZoogateError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InvalidInput(
            f"the module failed on a {inputs.dtype} batch of shape {tuple(inputs.shape)} "
            f"({type(error).__name__}: {error}).",
            code="module_failed",
            parameter="model",
            hint="Its forward must take one batch of images, and return class scores.",
        ) from error


def flatten_outputs(result: Any, path: Sequence[str] = ()) -> dict[str, Tensor]:
    """Return the tensors in the nested `result`, named by `path` and their keys, fields or indices, as in "aux.0".

    A bare tensor has the name "", and other values are dropped.
    """
    if isinstance(result, Tensor):
        return {".".join(path): result}
    fields: Mapping[Any, Any]
    if isinstance(result, Mapping):
        fields = result
    elif isinstance(result, tuple | list):
        fields = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    elif is_dataclass(result) or hasattr(result, "logits"):
        fields = {name: getattr(result, name) for name in getattr(result, "__dataclass_fields__", ["logits"])}
    else:
        return {}
    outputs: dict[str, Tensor] = {}
    for key, value in fields.items():
        outputs |= flatten_outputs(value, [*path, str(key)])
    return outputs
