"""The torch device on which gradient attacks compute, and copies to it."""

import numpy as np
import torch
from torch import Tensor

from zoogate.arrays import Columns, Ints
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count


def resolve_device(name: str) -> torch.device:
    """Return the device for --device. `auto` is the first GPU that torch can use, or else the CPU.

    Raise InvalidInput for a CUDA device that torch does not find.
    """
    gpu_count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpu_count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= gpu_count:
        raise InvalidInput(
            f"--device {name} is not available: torch finds {format_count(gpu_count, 'CUDA device')}.",
            code="device_unavailable",
            parameter="--device",
            value=name,
            hint="Use --device auto or --device cpu.",
        )
    return torch.device("cuda", index)


def to_device(array: Columns, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for the device.

    On a CPU, the tensor shares the memory of `array`. CUDA stages pageable memory before the call returns.
    """
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def select_rows(tensor: Tensor, rows: Ints) -> Tensor:
    """Return `tensor[rows]`, without a copy if that is all of `tensor`."""
    if len(rows) == len(tensor) and (rows == np.arange(len(rows))).all():
        return tensor
    return tensor.index_select(0, to_device(rows, tensor.device))
