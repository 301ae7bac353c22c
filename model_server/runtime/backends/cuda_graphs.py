"""CUDA graphs of a network's forward and backward passes, each launched with one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock

import torch
from torch import Tensor

from model_server.runtime.backends.device_copy import DeviceStreams
from model_server.runtime.backends.passes import Passes, Probe, check_agreement

_BUCKET_FRACTIONS = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # Of the largest batch. Each bucket costs a capture.
_REPLAY_TOLERANCES = (1e-3, 1e-2)  # The kernels are the same, but some sum in no fixed order.
CAPTURE_LOCK = Lock()  # Autotuning frees the cached memory of every device, which no capture may overlap.


def get_bucket_size(row_count: int, max_rows: int) -> int:
    """Return the batch size to which `row_count` rows are padded for a CUDA graph.

    It is the smallest of the `_BUCKET_FRACTIONS` of `max_rows` that holds them. `row_count` must not exceed `max_rows`.
    """
    sizes = (int(max_rows * fraction) for fraction in _BUCKET_FRACTIONS)
    return next(size for size in sizes if size >= row_count)


class GraphRecorder:
    """Captures graphs into one memory pool. Replaying any of them overwrites the activations of the others."""

    def __init__(self, streams: DeviceStreams) -> None:
        """Start without a memory pool; the first capture on `streams` creates it."""
        self._streams = streams
        self._last_graph: torch.cuda.CUDAGraph | None = None  # A pool lasts only as long as one of its graphs.
        self.pool_bytes = 0

    @contextmanager
    def use_capture_stream(self, autotune: bool) -> Iterator[None]:
        """Run the block on the capture stream, with cuDNN's autotuning if `autotune`, and wait for its kernels.

        Other threads record events on the compute stream, so that one is never captured.
        """
        streams = self._streams
        streams.capture.wait_stream(streams.compute)
        with CAPTURE_LOCK, streams.module.stream(streams.capture):
            torch.backends.cudnn.benchmark = autotune
            try:
                yield
            finally:
                torch.backends.cudnn.benchmark = False
                streams.record_event(streams.capture).synchronize()

    def capture_graph(self, compute: Callable[[], Tensor]) -> tuple[Callable[[], object], Tensor]:
        """Capture `compute` as a CUDA graph. Return the function that replays it, and the tensor that it writes.

        The graph joins the recorder's memory pool, whose growth is added to `pool_bytes`.
        """
        device = self._streams.device
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        if free_bytes < total_bytes // 2:
            torch.cuda.empty_cache()  # The allocator cannot free its cache during a capture.
        graph, reserved_bytes = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(device)
        # `torch.cuda.graph` would synchronise the device and drop the cached pinned memory for each capture.
        graph.capture_begin(self._last_graph.pool() if self._last_graph else None, capture_error_mode="thread_local")
        try:
            output = compute()
        finally:
            graph.capture_end()
        self._last_graph = graph
        self.pool_bytes += max(0, torch.cuda.memory_reserved(device) - reserved_bytes)
        return graph.replay, output

    def start_new_pool(self) -> None:
        """Make the next capture create a new memory pool, as is needed after a failed capture.

        The graphs that were captured before keep their pool.
        """
        self._last_graph = None


class CapturedPasses:
    """A network's passes as CUDA graphs of one batch size, which also serve any smaller batch.

    Spare rows keep an earlier batch's values: no row depends on another.
    """

    def __init__(
        self,
        recorder: GraphRecorder,
        create_passes: Callable[[], Passes],
        probe: Probe,
        differentiable: bool,
        autotune: bool,
    ) -> None:
        """Capture the forward pass of `create_passes()` and, if `differentiable`, its backward pass.

        `probe` sets the batch size, and `autotune` enables cuDNN's autotuning. Raise SelfTestError unless a replay on
        `probe` gives the results of the uncaptured passes.
        """
        self._inputs = [torch.zeros_like(tensor) for tensor in probe.inputs]
        self._cotangent = torch.zeros_like(probe.cotangent)
        self._row_count = 0
        with recorder.use_capture_stream(autotune):
            expected = probe.run_passes(create_passes(), differentiable)  # It also initialises cuDNN for this size.
            passes = create_passes()
            self._replay_forward, self._logits = recorder.capture_graph(partial(passes.forward, *self._inputs))
            if differentiable:
                self._replay_backward, self._gradient = recorder.capture_graph(
                    partial(passes.backward, self._cotangent)
                )
            check_agreement(probe.run_passes(self, differentiable), expected, _REPLAY_TOLERANCES)
        self.input_bytes = sum(tensor.nbytes for tensor in (*self._inputs, self._cotangent))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Copy `inputs` into the static buffers, replay the forward graph, and return a copy of their logits."""
        self._row_count = len(inputs[0])
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input[: self._row_count].copy_(tensor)
        self._replay_forward()
        return self._logits[: self._row_count].clone()

    def backward(self, cotangent: Tensor) -> Tensor:
        """Replay the backward graph for `cotangent`, and return a copy of the image gradient."""
        self._cotangent[: self._row_count].copy_(cotangent)
        self._replay_backward()
        return self._gradient[: self._row_count].clone()
