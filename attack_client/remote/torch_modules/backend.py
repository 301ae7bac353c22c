"""The backend of `evaluate` for a user's module."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

from attack_client.remote.backends.protocol import Batch, ModelOutput, QuerySpec
from attack_client.remote.backends.pytorch import Objective, TorchBackend, compute_input_gradients, get_module_device
from attack_client.remote.model_metadata import BatchingConfig
from attack_client.remote.torch_modules.adapter import ModuleAdapter
from attack_client.remote.torch_modules.bpda import create_smoothed_module
from attack_client.remote.torch_modules.conventions import ExampleReader, ModuleOptions, create_adapter
from attack_client.remote.torch_modules.probes import (
    are_logits_close,
    create_probe_images,
    hash_behavior,
    seed_global_generators,
)
from attack_client.remote.torch_modules.state import isolate_module
from zoogate.errors import InvalidInput, ZoogateError
from zoogate.gradient_modes import GradientMode

# The pixel values of one forward pass, and the range of its batch size. The CPU's were tuned on ResNet-20.
_CPU_BATCH_VALUES, _CPU_BATCH_SIZES = 64 * 3 * 32 * 32, (4, 128)
_ACCELERATOR_BATCH_VALUES, _ACCELERATOR_BATCH_SIZES = 256 * 3 * 32 * 32, (16, 256)
_CONCURRENT_REQUESTS = 2  # One is computed while the attack prepares the other.
_MAX_DYNAMIC_MMAP_BYTES = 31 * 2**20
_OMP_PAUSE_SOFT = 1  # From omp.h.
_HALF_DTYPES = (torch.float16, torch.bfloat16)


class ModuleBackend(TorchBackend):
    """Calls `adapter` from the one thread of `executor`, in which it is also constructed."""

    def __init__(
        self, name: str, adapter: ModuleAdapter, probes: Tensor, executor: ThreadPoolExecutor, batch_size: int | None
    ) -> None:
        """Probe `adapter` for the input forms that it accepts and for masked gradients, and derive `metadata`.

        Without a `batch_size`, one is selected from `probes`. It is 1 for a module that fails on batches.
        """
        self._adapter, self._executor = adapter, executor
        supports_batches = _supports_batches(adapter, probes[:3])
        all_probes = probes if supports_batches else probes[:1]
        probes = all_probes[:2]  # Only the analysis of masking needs more.
        super().__init__(name, adapter, (probes.shape[1], probes.shape[2], probes.shape[3]), probes)
        self._batch_size = (batch_size or _select_batch_size(probes)) if supports_batches else 1
        self._accepts_variables = _accepts_variables(adapter, probes[:1])
        self._uses_channels_last = probes.is_cpu and _accepts_channels_last(adapter, probes)
        self._smoothed = None
        with suppress(InvalidInput, RuntimeError):  # The module fails under the replacement derivatives.
            self._smoothed = create_smoothed_module(adapter, all_probes, self._compute_native_gradients)
        self.metadata = replace(
            self.metadata,
            fingerprint=hash_behavior(
                self.metadata.fingerprint, partial(self._sample_outputs, probes[:1]), probes.device
            ),
            batching=BatchingConfig(self._batch_size, self._batch_size, _CONCURRENT_REQUESTS, not probes.is_cpu),
            gradient_modes=(GradientMode.SMOOTHED,) if self._smoothed else (),
            masking_operators=self._smoothed.descriptions if self._smoothed else (),
        )

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Queue `batch` for the module's thread, and return the function that waits for its output."""
        images = self._load_images(batch)  # The caller may reuse its buffers.
        return self._executor.submit(self._compute_output, images, batch, self._batch_size).result

    def _differentiate(self, images: Tensor, objective: Objective, spec: QuerySpec) -> tuple[Tensor, Tensor]:
        """Return the logits and the N×M×C×H×W gradients of one draw, by the backward pass that `spec.mode` selects.

        Raise InvalidInput if the module's backward pass fails.
        """
        is_smoothed = spec.mode == GradientMode.SMOOTHED
        compute_gradients = self._compute_native_gradients
        if self._smoothed and is_smoothed:
            compute_gradients = self._smoothed.compute_input_gradients
        elif self._uses_channels_last:  # Labels and scores keep the layout in which the user calls the module.
            images = images.contiguous(memory_format=torch.channels_last)
        is_half = self._adapter.convention.dtype in _HALF_DTYPES or torch.is_autocast_enabled(images.device.type)
        try:
            if is_half and spec.loss:
                return _compute_scaled_gradients(compute_gradients, images, objective)
            logits, gradients = compute_gradients(images, objective)
        except ZoogateError, torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InvalidInput(
                f"the module's backward pass failed ({type(error).__name__}: {error}).",
                code="module_backward_failed",
                parameter="model",
                hint='It must support torch.autograd.grad. attack="auto-score" needs no gradients.',
            ) from error
        return logits, gradients.contiguous()

    def _compute_native_gradients(self, images: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Return the logits and the gradients of the module's own backward pass; zero if it rejects autograd inputs."""
        if self._accepts_variables:
            return compute_input_gradients(self._adapter, images, objective)
        return compute_input_gradients(
            torch.no_grad()(lambda points: self._adapter(points.detach())), images, objective
        )

    def _sample_outputs(self, probes: Tensor) -> list[Tensor]:
        """Return the values that the fingerprint hashes: the logits of `probes`, and a scalar from their gradient.

        The scalar is the inner product of `probes` with the gradient of logit 0 − logit 1. It is omitted if the
        backward pass fails.
        """
        try:
            logits, gradients = self._compute_native_gradients(probes, lambda scores: scores[:, 0] - scores[:, 1])
        except Exception:  # A gradient query reports the failure, and other queries do not depend on it.
            with torch.no_grad():
                return [self._adapter(probes)]
        return [logits, (gradients[:, 0] * probes).sum()]


@contextmanager
def open_module_backend(
    name: str,
    module: nn.Module,
    shape: tuple[int, int, int],
    options: ModuleOptions,
    read_examples: ExampleReader,
    *,
    seed: int = 0,
    batch_size: int | None = None,
) -> Iterator[ModuleBackend]:
    """Yield a backend for `module`, in evaluation mode and with the global random generators seeded by `seed`.

    Both are restored on exit. `shape` is C×H×W, and `read_examples` gives labelled images that select among several
    outputs. The module runs in its own thread, with the caller's thread count and autocast, but without its `no_grad`
    or `inference_mode`.
    """
    device = get_module_device(module)
    thread_count = torch.get_num_threads()

    def create_backend(autocast_dtype: torch.dtype | None) -> ModuleBackend:
        """Apply the caller's thread count, device and autocast to this thread, and probe the module in it."""
        torch.set_num_threads(thread_count)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if autocast_dtype:
            torch.set_autocast_enabled(device.type, True)
            torch.set_autocast_dtype(device.type, autocast_dtype)
            torch.set_autocast_cache_enabled(False)
        probes = create_probe_images(shape, device)
        return ModuleBackend(name, create_adapter(module, probes, options, read_examples), probes, executor, batch_size)

    # Freeing a large block raises glibc's dynamic thresholds (mallopt(3)), so that the activations of one batch are not
    # unmapped and paged in again for the next.
    torch.empty(_MAX_DYNAMIC_MMAP_BYTES, dtype=torch.uint8, device="cpu")
    with ExitStack() as stack:
        stack.enter_context(isolate_module(module))
        stack.enter_context(seed_global_generators(seed, device))
        if "torch._dynamo" in sys.modules:
            # Compiled code would be recompiled for the changing batch sizes, and cannot run several backward passes.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _release_openmp_threads()
        executor = ThreadPoolExecutor(1, thread_name_prefix="zoogate-module")
        stack.callback(executor.shutdown, cancel_futures=True)  # It waits for a call in progress.
        is_autocast = torch.is_autocast_enabled(device.type)
        yield executor.submit(create_backend, torch.get_autocast_dtype(device.type) if is_autocast else None).result()


def _release_openmp_threads() -> None:
    """End the calling thread's idle OpenMP threads, which its next parallel operator starts again.

    While a process has more of them than cores, libgomp's threads sleep between operators, and a pass on a small batch
    takes up to twice as long.
    """
    if pause_resources := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause_resources(_OMP_PAUSE_SOFT)


def _select_batch_size(probes: Tensor) -> int:
    """Return the default batch size for images of the size and device of `probes`."""
    value_count = _CPU_BATCH_VALUES if probes.is_cpu else _ACCELERATOR_BATCH_VALUES
    min_size, max_size = _CPU_BATCH_SIZES if probes.is_cpu else _ACCELERATOR_BATCH_SIZES
    return min(max(value_count // prod(probes.shape[1:]), min_size), max_size)


@torch.no_grad()
def _supports_batches(adapter: ModuleAdapter, probes: Tensor) -> bool:
    """Return False if the module rejects a batch, or if an image's logits depend on the other images of its batch.

    A module whose logits vary even with the global generators seeded counts as supporting batches.
    """
    other_batch = torch.cat([probes[:1], probes[1:2] / 4, (4 * probes[2:]).clip(max=1)])

    def compute_first_logits(images: Tensor) -> Tensor:
        """Return the logits of the first of `images`, with the global generators seeded."""
        with seed_global_generators(0, probes.device):
            return adapter.forward(images)[0]

    try:
        logits = compute_first_logits(probes)
        if are_logits_close(logits, compute_first_logits(other_batch)):
            return True
        return not are_logits_close(logits, compute_first_logits(probes))  # It draws from a generator of its own.
    except InvalidInput:
        return False


def _accepts_variables(adapter: ModuleAdapter, probes: Tensor) -> bool:
    """Return whether the module runs on images that require gradients, which `Tensor.numpy` rejects."""
    try:
        with torch.enable_grad():
            adapter(probes.detach().requires_grad_())
    except InvalidInput:
        return False
    return True


def _accepts_channels_last(adapter: ModuleAdapter, probes: Tensor) -> bool:
    """Return whether the module has a backward pass, and unchanged logits, for `probes` in `torch.channels_last`."""
    with seed_global_generators(0, probes.device), torch.no_grad():
        expected_logits = adapter(probes)
    try:
        with seed_global_generators(0, probes.device):
            images = probes.contiguous(memory_format=torch.channels_last)
            logits = compute_input_gradients(adapter, images, lambda scores: scores[:, 0])[0]
    except Exception:  # `Tensor.view` rejects that format.
        return False
    return are_logits_close(logits, expected_logits)


def _compute_scaled_gradients(
    compute_gradients: Callable[[Tensor, Objective], tuple[Tensor, Tensor]], images: Tensor, loss: Objective
) -> tuple[Tensor, Tensor]:
    """Return the logits and the N×1×C×H×W gradients of `loss`, from `compute_gradients` with loss scaling.

    Each image's loss is scaled for the backward pass and its gradient is scaled back, since in half precision the
    cross-entropy gradient of a confident image would underflow.
    """
    scales = []

    def compute_scaled_loss(logits: Tensor) -> Tensor:
        """Return a linear function of `logits` with the loss's gradient, scaled to a maximum of 1.

        Record the scales.
        """
        variables = logits.detach().requires_grad_()
        cotangents = torch.autograd.grad(loss(variables).sum(), variables)[0]
        scales.append(cotangents.abs().amax(dim=1, keepdim=True).clamp_min(1e-30))
        return (logits * (cotangents / scales[0])).sum(dim=1)

    logits, gradients = compute_gradients(images, compute_scaled_loss)
    return logits, (gradients * scales[0].view(-1, 1, 1, 1, 1)).contiguous()
