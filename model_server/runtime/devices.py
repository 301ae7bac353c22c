"""Resolves `--device` into the devices that a server runs on."""

import ctypes
import re
import sys
from dataclasses import dataclass
from functools import cached_property

from model_server.runtime.backends.onnxruntime import get_onnx_cuda_error
from zoogate.errors import InvalidInput

_CUDA_LIST = re.compile(r"cuda:\d{1,4}(,cuda:\d{1,4})*")


@dataclass(frozen=True)
class Device:
    name: str = "cpu"  # Where torch runs: "cpu" or "cuda:N". On a GPU it answers labels and scores too.
    onnx_on_cuda: bool = False  # Only ONNX Runtime can use the GPU, so labels and scores run there.

    @cached_property
    def gradient_type(self) -> str:
        """Where gradients are computed: "cpu" or "cuda"."""
        return self.name.partition(":")[0]

    @cached_property
    def scores_type(self) -> str:
        """Where labels and scores are computed: "cpu" or "cuda"."""
        return "cuda" if self.onnx_on_cuda else self.gradient_type


def find_devices(option: str) -> list[Device]:
    """Return the devices for `option`: auto, cpu, cuda (every GPU), or a list such as cuda:0,cuda:1.

    `auto` is every GPU that torch finds. Without one it is the CPU, with ONNX Runtime on CUDA if that works. Raise an
    error for an unknown option, a GPU that is missing or repeated, or `cuda` without a GPU.
    """
    option = option.lower().replace(" ", "")
    if option == "cpu":
        return [Device()]
    if option not in ("auto", "cuda") and not _CUDA_LIST.fullmatch(option):
        hint = "Use auto, cpu, cuda, or a list of GPUs such as cuda:0,cuda:1."
        raise _create_device_error("unknown_device", f"there is no --device {option!r}.", option, hint)
    has_driver = _is_driver_installed()
    gpu_count = _count_gpus() if has_driver else 0
    if not gpu_count:
        if option == "auto":
            return [Device(onnx_on_cuda=has_driver and get_onnx_cuda_error() is None)]
        cause = "torch finds no CUDA device" if has_driver else "no NVIDIA driver is installed"
        hint = "Use --device cpu or --device auto."
        raise _create_device_error("cuda_unavailable", f"--device {option} cannot be used: {cause}.", option, hint)
    available_names = [f"cuda:{index}" for index in range(gpu_count)]
    names = available_names if option in ("auto", "cuda") else option.split(",")
    for name in names:
        if name not in available_names:
            hint = f"Choose from: {', '.join(available_names)}."
            raise _create_device_error("gpu_not_found", f"--device names {name}, which does not exist.", option, hint)
        if names.count(name) > 1:
            raise _create_device_error("duplicate_gpu", f"--device names {name} twice.", option, "List each GPU once.")
    return [Device(name) for name in names]


def find_torch_device(option: str) -> str:
    """Return "cpu" or "cuda:N": the first device that `find_devices` returns for `option`.

    Raise InvalidInput if `option` is a list of several GPUs, or is not usable.
    """
    devices = find_devices(option)
    if "," in option:
        message, hint = f"--device {option} names {len(devices)} GPUs.", f"Use one, such as {devices[0].name}."
        raise _create_device_error("too_many_gpus", message, option, hint)
    return devices[0].name


def _create_device_error(code: str, message: str, option: str, hint: str) -> InvalidInput:
    """Return the InvalidInput for the value `option` of --device."""
    return InvalidInput(message, code=code, parameter="--device", value=option, hint=hint)


def _is_driver_installed() -> bool:
    """Check for the NVIDIA driver without importing torch, which takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _count_gpus() -> int:
    """Return the number of CUDA devices that torch can use. It imports torch."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
