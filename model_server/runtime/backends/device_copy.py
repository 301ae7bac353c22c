"""Copies between the host and a torch device, each direction on a stream of its own, so that they overlap kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoogate.arrays import Floats, Pixels


class DeviceStreams:
    """The streams of one device. On a CPU they are torch's no-op streams."""

    def __init__(self, device: torch.device) -> None:
        """Create the streams of `device`: compute, capture, and one of high priority for each copy direction."""
        self.device = device
        self.module = torch.get_device_module(device)
        arguments = {"device": device} if device.type == "cuda" else {}
        self.compute = self.module.Stream(**arguments)
        self.capture = self.module.Stream(**arguments)
        self.host_to_device = self.module.Stream(priority=-1, **arguments)
        self.device_to_host = self.module.Stream(priority=-1, **arguments)
        # Dividing by a Python number multiplies by its reciprocal, which differs from the host in the last bit.
        self._max_uint8 = torch.tensor(255.0).to(device)

    def record_event(self, stream: Any) -> Any:
        """Return an event that completes once the work that is now in `stream` has finished."""
        event = self.module.Event()
        event.record(stream)
        return event

    def upload_images(self, parts: Sequence[Pixels]) -> Tensor:
        """Return the concatenated `parts` on the device, as float32; uint8 parts are divided by 255.

        The copies are only enqueued, on the current stream.
        """
        images = torch.empty((sum(map(len, parts)), *parts[0].shape[1:]), device=self.device)
        for part, destination in zip(parts, images.split([len(part) for part in parts]), strict=True):
            if part.dtype == np.uint8:
                torch.div(self.upload_array(part), self._max_uint8, out=destination)
            else:
                destination.copy_(wrap_array(part), non_blocking=True)
        return images

    def upload_array(self, array: Pixels) -> Tensor:
        """Enqueue a copy of `array` to the device on the current stream, and return that tensor."""
        return wrap_array(array).to(self.device, non_blocking=True)

    def allocate_host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialised host tensor, which is pinned if the device is a GPU."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def download_tensor(self, tensor: Tensor) -> Tensor:
        """Return a host copy of `tensor`, which is valid once the current stream has reached this point."""
        return self.allocate_host_tensor(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)


@cache
def get_streams(device: torch.device) -> DeviceStreams:
    """Return the streams of `device`, which the whole process shares."""
    return DeviceStreams(device)


def wrap_array(array: Pixels) -> Tensor:
    """Return a tensor that shares the memory of `array`, or a copy if `array` is read-only."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def copy_to_host(tensor: Tensor, destination: Floats) -> None:
    """Copy `tensor` into `destination`, and wait. The kernels that write `tensor` must have finished.

    A pinned `destination` is written by DMA.
    """
    streams = get_streams(tensor.device)
    with streams.module.stream(streams.device_to_host):
        torch.from_numpy(destination).copy_(tensor)


def add_on_device(total: Any, parts: Sequence[Any], weight: float) -> Tensor:
    """Add `weight` times `parts`, concatenated by rows, to `total` in place; wait, and return the sum.

    If `total` is None, the sum starts from zeros on the device of `parts[0]`.
    """
    device = parts[0].device if total is None else total.device
    streams = get_streams(device)
    with streams.module.stream(streams.device_to_host):
        result: Tensor = parts[0].new_zeros(sum(map(len, parts)), *parts[0].shape[1:]) if total is None else total
        for part, destination in zip(parts, result.split([len(part) for part in parts]), strict=True):
            destination.add_(part.to(device), alpha=weight)
    streams.record_event(streams.device_to_host).synchronize()  # The caller frees `parts` to other streams.
    return result
