"""The process-wide settings of torch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from threading import Condition

import torch

from model_server.runtime.backends.onnxruntime import CORES, MAX_CONCURRENT_BATCHES
from model_server.runtime.precision import Precision

DTYPES = {
    Precision.FLOAT32: torch.float32,
    Precision.TF32: torch.float32,
    Precision.FLOAT16: torch.float16,
    Precision.BFLOAT16: torch.bfloat16,
}


@cache
def configure_threads() -> None:
    """Divide the cores between the concurrent batches, by setting torch's thread count once."""
    torch.set_num_threads(CORES // MAX_CONCURRENT_BATCHES)


@cache
def is_bfloat16_faster(device_type: str) -> bool:
    """Return whether the hardware computes bfloat16 natively, and not by emulation."""
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def has_tensor_cores(device: torch.device, precision: Precision) -> bool:
    """Return whether a GPU computes the reduced `precision` on tensor cores; True for any other `device`.

    float16 needs compute capability 7, and TF32 and bfloat16 need 8.
    """
    min_capability = 7 if precision == Precision.FLOAT16 else 8
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= min_capability


def configure_compiled_backward() -> AbstractContextManager[object]:
    """Return the context in which to compile or load a network.

    A backward pass is replayed for each cotangent, so compiled code may not overwrite the saved activations.
    """
    from torch._functorch import config

    settings: AbstractContextManager[object] = config.patch(donated_buffer=False, force_non_lazy_backward_lowering=True)
    return settings


class Tf32Lock:
    """Guards torch's TF32 flags, which are global: threads hold it together only if they need the same value."""

    def __init__(self) -> None:
        """Start with no holder, and with torch's TF32 flags not yet set."""
        self._condition = Condition()
        self._holder_count = 0
        self._waiter_counts = Counter[bool]()
        self._allows_tf32: bool | None = None

    @contextmanager
    def use_precision(self, precision: Precision) -> Iterator[None]:
        """Allow TF32 within the block exactly if `precision` is TF32. It is not reentrant.

        It waits for the holders of the other setting, and sets torch's process-wide flags, which it does not restore.
        """
        allows_tf32 = precision == Precision.TF32
        with self._condition:
            self._waiter_counts[allows_tf32] += 1
            self._condition.wait_for(lambda: self._can_enter(allows_tf32))
            self._waiter_counts[allows_tf32] -= 1
            self._holder_count += 1
            if self._allows_tf32 != allows_tf32:
                # The newer `fp32_precision` setting would make a later torch.export in this process fail.
                torch.backends.cudnn.allow_tf32 = allows_tf32
                torch.backends.cuda.matmul.allow_tf32 = allows_tf32
                self._allows_tf32 = allows_tf32
        try:
            yield
        finally:
            with self._condition:
                self._holder_count -= 1
                self._condition.notify_all()

    def _can_enter(self, allows_tf32: bool) -> bool:
        """Return whether the lock is free, or has the same value with no thread waiting for the other one."""
        return not self._holder_count or (self._allows_tf32 == allows_tf32 and not self._waiter_counts[not allows_tf32])


TF32_LOCK = Tf32Lock()
