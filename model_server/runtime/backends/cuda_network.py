"""A network on a GPU: a differentiable function that replays captured graphs, compiled ones once they are ready."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_server.runtime.allocator import is_out_of_memory
from model_server.runtime.backends.cuda_graphs import CapturedPasses, GraphRecorder, get_bucket_size
from model_server.runtime.backends.passes import NetworkFunction, Passes
from model_server.runtime.backends.pytorch import TF32_LOCK, configure_compiled_backward
from model_server.runtime.backends.variants import Variant, VariantSet, describe_error
from model_server.runtime.precision import Precision

log = logging.getLogger(__name__)

_CALLS_BEFORE_COMPILING = 256  # Of one bucket: some seconds of sustained use, against a minute of compiling.
_MAX_CAPTURE_FAILURES = 2
_TIMED_REPLAYS = 5


class Bucket(NamedTuple):
    """What one captured graph computes: a precision, a batch size, and whether it has a backward pass."""

    variant: Variant
    row_count: int
    differentiable: bool


# Starts compiling a bucket in the background, and later calls the second argument, on the device's thread.
CompileFunction = Callable[[Bucket, Callable[[Callable[..., Tensor]], None]], None]


class CudaNetwork:
    """One graph on a GPU, with CUDA graphs for each `Bucket` in use. Only the device's thread may call its methods."""

    def __init__(
        self, variants: VariantSet, recorder: GraphRecorder, name: str, compile_bucket: CompileFunction | None
    ) -> None:
        """Start without captured graphs. `name` is for the log, and with `compile_bucket` None nothing is compiled."""
        self.variants = variants
        self._recorder, self._name, self._compile_bucket = recorder, name, compile_bucket
        self._graphs: dict[Bucket, CapturedPasses] = {}
        self._call_counts = Counter[Bucket]()
        self._failure_count = 0
        self._last_forward: tuple[object, Passes] | None = None  # The call whose activations are still there.

    @property
    def size_bytes(self) -> int:
        """The GPU memory of the weights at every precision, and of the captured graphs."""
        input_bytes = sum(passes.input_bytes for passes in list(self._graphs.values()))
        return self.variants.weight_bytes + self._recorder.pool_bytes + input_bytes

    def compute_logits(self, variant: Variant, max_rows: int, *inputs: Tensor) -> Tensor:
        """Return the logits of `variant` for `inputs` (images, then any noise), in passes of at most `max_rows`.

        They are differentiable if autograd tracks the images. The first call of a bucket captures its CUDA graphs. The
        caller holds TF32_LOCK.
        """
        if len(inputs[0]) > max_rows:
            chunks = zip(*(tensor.split(max_rows) for tensor in inputs), strict=True)
            return torch.cat([self.compute_logits(variant, max_rows, *chunk) for chunk in chunks])
        differentiable = torch.is_grad_enabled() and inputs[0].requires_grad
        bucket = Bucket(variant, get_bucket_size(len(inputs[0]), max_rows), differentiable)
        if bucket not in self._graphs and self._failure_count < _MAX_CAPTURE_FAILURES:
            self._capture_bucket(bucket, autotune=bucket.row_count == max_rows)
        self._count_call(bucket)
        if differentiable:
            logits: Tensor = _NetworkCall.apply(self, bucket, *inputs)
            return logits
        return self.run_forward(bucket, None, inputs)

    def run_forward(self, bucket: Bucket, token: object, inputs: Sequence[Tensor]) -> Tensor:
        """Return the detached logits of `inputs`, from the bucket's captured graph if it has one, and else eagerly.

        `token` is any unique object, with which `run_backward` identifies this pass's activations.
        """
        passes = self._graphs.get(bucket) or bucket.variant.create_passes(bucket.differentiable)
        self._last_forward = token, passes
        return passes.forward(*inputs)

    def run_backward(self, bucket: Bucket, token: object, inputs: Sequence[Tensor], cotangent: Tensor) -> Tensor:
        """Return the image gradient of `cotangent` for the forward pass that `token` names.

        Repeat the forward pass first if a later one, as of a defense with several, overwrote its activations.
        """
        if not self._last_forward or self._last_forward[0] is not token:
            self.run_forward(bucket, token, inputs)
        assert self._last_forward
        return self._last_forward[1].backward(cotangent)

    def release_activations(self) -> None:
        """Forget the last forward pass, which frees its activations unless they belong to a captured graph."""
        self._last_forward = None

    def release_graphs(self) -> None:
        """Drop every captured graph and call count. Later calls capture the graphs again.

        The kept activations and the memory pool are released too.
        """
        self.release_activations()
        self._graphs.clear()
        self._call_counts.clear()
        self._recorder.start_new_pool()
        self._recorder.pool_bytes = 0

    def _capture_passes(
        self, bucket: Bucket, autotune: bool, function: NetworkFunction | None = None
    ) -> CapturedPasses:
        """Capture and self-test the passes of `bucket`: those of `function`, or else of the variant's module."""
        self.release_activations()
        create_passes = partial(bucket.variant.create_passes, bucket.differentiable, function)
        probe = self.variants.probe.resize_batch(bucket.row_count)
        try:
            return CapturedPasses(self._recorder, create_passes, probe, bucket.differentiable, autotune)
        except Exception:
            self._recorder.start_new_pool()
            raise

    def _capture_bucket(self, bucket: Bucket, autotune: bool) -> None:
        """Store the captured passes of `bucket`. A failure, other than for memory, is only counted and logged."""
        try:
            self._graphs[bucket] = self._capture_passes(bucket, autotune)
        except Exception as error:  # An operator that waits for the host cannot be captured.
            if is_out_of_memory(error):
                raise
            self._failure_count += 1
            log.warning(
                "no CUDA graph", extra={"fields": self._get_log_fields(bucket) | {"cause": describe_error(error)}}
            )

    def _count_call(self, bucket: Bucket) -> None:
        """Count a call of `bucket`, and start compiling it at the `_CALLS_BEFORE_COMPILING`th.

        float32 is not compiled: its time goes to the convolutions, and its answers should not change in mid-run.
        """
        self._call_counts[bucket] += 1
        is_due = self._call_counts[bucket] == _CALLS_BEFORE_COMPILING and bucket in self._graphs
        if is_due and self._compile_bucket and bucket.variant.precision != Precision.FLOAT32:
            log.info("compiling", extra={"fields": self._get_log_fields(bucket)})
            self._compile_bucket(bucket, partial(self._try_install_compiled_graphs, bucket))

    def _try_install_compiled_graphs(self, bucket: Bucket, compiled: Callable[..., Tensor]) -> None:
        """Replace the bucket's graphs by those of `compiled`, if they agree with float32 and are faster."""
        if bucket not in self._graphs:
            return
        fields = self._get_log_fields(bucket)
        try:
            with TF32_LOCK.use_precision(bucket.variant.precision), configure_compiled_backward():
                passes = self._capture_passes(bucket, True, compiled)
                self.variants.check_passes(passes, bucket.row_count, bucket.differentiable)
            speedup = self._time_passes(self._graphs[bucket], bucket) / self._time_passes(passes, bucket)
        except Exception as error:
            log.warning("compiled network not used", extra={"fields": fields | {"cause": describe_error(error)}})
            return
        if speedup > 1:
            self._graphs[bucket] = passes
        event = "compiled network in use" if speedup > 1 else "compiled network not used"
        log.info(event, extra={"fields": fields | {"speedup": round(speedup, 2)}})

    def _time_passes(self, passes: Passes, bucket: Bucket) -> float:
        """Return the seconds of the fastest of `_TIMED_REPLAYS` runs of `passes` at the bucket's size."""
        probe, durations = self.variants.probe.resize_batch(bucket.row_count), []
        for _ in range(_TIMED_REPLAYS):
            start = time.perf_counter()
            probe.run_passes(passes, bucket.differentiable)[-1].sum().item()
            durations.append(time.perf_counter() - start)
        return min(durations)

    def _get_log_fields(self, bucket: Bucket) -> dict[str, object]:
        """Return the fields that identify this network and `bucket` in a log event."""
        return {
            "graph": self._name,
            "device": str(bucket.variant.module.device),
            "precision": bucket.variant.precision,
            "batch_size": bucket.row_count,
            "gradients": bucket.differentiable,
        }


class _NetworkCall(torch.autograd.Function):
    """Connects a `CudaNetwork`'s separate forward and backward passes to autograd."""

    @staticmethod
    def forward(ctx: Any, network: CudaNetwork, bucket: Bucket, *inputs: Tensor) -> Tensor:
        """Return the network's logits for `inputs`, and keep what `backward` needs in `ctx`."""
        ctx.network, ctx.bucket, ctx.token = network, bucket, object()
        ctx.save_for_backward(*inputs)
        return network.run_forward(bucket, ctx.token, inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        """Return the gradient of the images for `cotangent`, and None for every other argument of `forward`."""
        inputs = ctx.saved_tensors
        gradient = ctx.network.run_backward(ctx.bucket, ctx.token, inputs, cotangent)
        return None, None, gradient, *[None] * (len(inputs) - 1)
