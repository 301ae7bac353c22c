"""Runs a user's torch module as a pure float32 function on the CPU, whatever its code assumes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FLOAT_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double)
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


class CpuMode(TorchFunctionMode):
    """Keeps tensors on the CPU where code names a CUDA device. With `force_float32`, it overrides float types too."""

    def __init__(self, *, force_float32: bool = False) -> None:
        super().__init__()
        self._force_float32 = force_float32

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Call the torch function `func` with CUDA devices, and other float types if `force_float32`, replaced."""
        if func is torch.Tensor.cuda:
            return args[0]
        if self._force_float32 and func in _FLOAT_CASTS:
            return args[0].float()
        if func in (torch.Tensor.to, torch.Tensor.type, torch._C._nn._parse_to):
            args = [self._replace_argument(value) for value in args]
        return func(*args, **{name: self._replace_argument(value) for name, value in (kwargs or {}).items()})

    def _replace_argument(self, value: Any) -> Any:
        """Return the CPU for a CUDA device, float32 for another float type if `force_float32`, and else `value`."""
        if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
            return torch.device("cpu")
        if self._force_float32 and isinstance(value, torch.dtype) and value in _OTHER_FLOATS:
            return torch.float32
        return value


def prepare_module(model: torch.nn.Module) -> None:
    """Put `model` in evaluation mode, in float32, on the CPU, in place."""
    model.float()
    model.cpu()
    model.eval()


def call_module(model: torch.nn.Module, pixels: torch.Tensor, *, override_casts: bool) -> Any:
    """Return `model(pixels)`. With `override_casts`, casts to CUDA or other float types give the CPU and float32."""
    with CpuMode(force_float32=True) if override_casts else nullcontext():
        return model(pixels)


def probe_module(model: torch.nn.Module, pixels: torch.Tensor) -> tuple[Any, bool]:
    """Run `model` on a copy of `pixels` without gradients, and return its result and whether it needs `override_casts`.

    It does if the plain call raises RuntimeError or AssertionError. An error of the second call is raised.
    """
    with torch.no_grad():
        try:
            return call_module(model, pixels.clone(), override_casts=False), False
        except RuntimeError, AssertionError:  # A build of torch without CUDA raises AssertionError.
            return call_module(model, pixels.clone(), override_casts=True), True
