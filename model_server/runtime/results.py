"""A request's results, whose gradients stay where they were computed until they are written to the response."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_server.runtime.device_worker import DeviceArray
from model_server.runtime.requests import concatenate_parts
from zoogate.arrays import Floats


class Result(NamedTuple):
    """The N×classes logits of some images and, for a gradient request, their gradients in blocks."""

    logits: Floats
    gradient_parts: Sequence[DeviceArray] = ()  # Blocks of images × columns × C × H × W, in row-major order.

    @staticmethod
    def concatenate_results(results: Sequence[Result]) -> Result:
        """Return one result with the rows of all `results`, in order. The gradients are not copied."""
        if len(results) == 1:
            return results[0]
        parts = [part for result in results for part in result.gradient_parts]
        return Result(concatenate_parts([result.logits for result in results]), parts)

    def write_gradients(self, output: Floats) -> None:
        """Copy the gradients into `output`, of shape images × width × C × H × W, in one pass."""
        row = column = 0
        for part in self.gradient_parts:
            destination = output[row : row + len(part), column : column + part.shape[1]]
            if isinstance(part, np.ndarray):
                destination[...] = part
            else:
                from model_server.runtime.backends.device_copy import copy_to_host

                copy_to_host(part, destination)
            column += part.shape[1]
            if column == output.shape[1]:
                row, column = row + len(part), 0


def add_gradients(total: DeviceArray | None, parts: Sequence[DeviceArray], weight: float) -> DeviceArray:
    """Return `total` plus `weight` times `parts`, concatenated by rows. A `total` of None stands for zero.

    A torch `total` is updated in place; a NumPy one is not.
    """
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if not arrays:
        from model_server.runtime.backends.device_copy import add_on_device

        return add_on_device(total, parts, weight)
    addend = concatenate_parts(arrays) * np.float32(weight)
    return addend if total is None else np.add(total, addend, out=addend)
