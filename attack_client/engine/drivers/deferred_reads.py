"""Collects the small tensors that the host needs, so that a step reads from the device once."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoogate.arrays import Floats


class DeferredReads:
    """Queues small tensors, and copies them to the host together in one read."""

    def __init__(self) -> None:
        self._reads: list[tuple[Tensor, Callable[[Floats], None]]] = []

    def defer_read(self, values: Tensor, callback: Callable[[Floats], None]) -> None:
        """At the next `flush_reads`, call `callback` with the current `values`, as a flat float32 array."""
        self._reads.append((values.flatten().to(torch.float32, copy=True), callback))

    def flush_reads(self) -> None:
        """Copy all deferred values to the host in one read, and call their callbacks in order."""
        reads, self._reads = self._reads, []
        if not reads:
            return
        all_values, end = torch.cat([values for values, _ in reads]).numpy(force=True), 0
        for values, callback in reads:
            start, end = end, end + len(values)
            callback(all_values[start:end])
