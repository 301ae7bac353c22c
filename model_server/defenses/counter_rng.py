"""A counter-based generator, Threefry-2x64-20 (Salmon et al. 2011), which draws for a whole batch on its device.

Each value is a function of an image's 128-bit seed and the value's position alone, so no draw depends on the batch.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from math import sqrt

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

BitFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # From two key words and a counter, broadcast, to 64 bits.

_ROTATIONS = (16, 42, 12, 31, 16, 32, 24, 21)
_KEY_PARITY = 0x1BD11BDAA9FC1A22
_ROUND_COUNT = 20
_KERNEL_SOURCE = f"""
template <typename T> T threefry(T key0, T key1, T counter) {{
    typedef unsigned long long word;
    const word keys[3] = {{(word)key0, (word)key1, (word)key0 ^ (word)key1 ^ {_KEY_PARITY}ULL}};
    const int rotations[8] = {{{", ".join(map(str, _ROTATIONS))}}};
    word x0 = (word)counter + keys[0], x1 = keys[1];
    #pragma unroll
    for (int index = 0; index < {_ROUND_COUNT}; index++) {{
        x0 += x1;
        x1 = ((x1 << rotations[index % 8]) | (x1 >> (64 - rotations[index % 8]))) ^ x0;
        if (index % 4 == 3) {{
            const int injection = index / 4 + 1;
            x0 += keys[injection % 3];
            x1 += keys[(injection + 1) % 3] + injection;
        }}
    }}
    return (T)x0;
}}"""


class CounterGenerator:
    """Draws random numbers on `device`, with an independent stream for each 128-bit seed."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        """Use each of the 128-bit `seeds` as a key on `device`, with the counter at zero."""
        words = np.frombuffer(b"".join(seed.to_bytes(16, "little") for seed in seeds), "<i8").reshape(-1, 2)
        self._keys = torch.from_numpy(words.copy()).to(device, non_blocking=True)
        self._counter = 0

    def draw_uniform(self, count: int) -> Tensor:
        """Return `count` values in [0,1) for each seed."""
        return self._draw_integers(count).add_(2**23).mul_(2**-24)

    def draw_normal(self, count: int) -> Tensor:
        """Return `count` standard normal values for each seed, through the inverse distribution function."""
        return self._draw_integers(count).add_(0.5).mul_(2**-23).erfinv_().mul_(sqrt(2))

    def _draw_integers(self, count: int) -> Tensor:
        """Return `count` uniform integers in [-2^23, 2^23) for each seed, as float32, and advance the counter."""
        device, start = self._keys.device, self._counter
        self._counter += (count + 1) // 2
        counters = torch.arange(start, self._counter, device=device)
        bits = select_bit_function(device)(self._keys[:, :1], self._keys[:, 1:], counters[None])
        return (bits.contiguous().view(torch.int32)[:, :count] >> 8).float()


def compute_threefry(key0: Tensor, key1: Tensor, counter: Tensor) -> Tensor:
    """Return 64 random bits, as int64, for each broadcast combination of the key (`key0`, `key1`) and `counter`.

    They are the first word of Threefry's output for the block (counter, 0), computed with plain torch operators.
    """
    keys = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0, x1 = counter + key0, key1
    for index in range(_ROUND_COUNT):
        rotation = _ROTATIONS[index % 8]
        x0 = x0 + x1
        x1 = ((x1 << rotation) | ((x1 >> (64 - rotation)) & (2**rotation - 1))) ^ x0
        if index % 4 == 3:
            injection = index // 4 + 1
            x0 = x0 + keys[injection % 3]
            x1 = x1 + keys[(injection + 1) % 3] + injection
    return x0


@cache
def select_bit_function(device: torch.device) -> BitFunction:
    """Return `compute_threefry` as one fused CUDA kernel for `device`. The result is cached.

    If the kernel cannot be compiled or gives other bits, log a warning and return `compute_threefry` itself.
    """
    words = torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, (3, 64)))
    arguments = words[0, :, None], words[1, :, None], words[2, None]
    try:
        from torch.cuda.jiterator import _create_jit_fn

        kernel: BitFunction = _create_jit_fn(_KERNEL_SOURCE)
        if not kernel(*(tensor.to(device) for tensor in arguments)).cpu().equal(compute_threefry(*arguments)):
            raise RuntimeError("the CUDA kernel disagrees with compute_threefry")
    except Exception as error:  # NVRTC may be missing.
        log.warning("no noise kernel", extra={"fields": {"cause": str(error).strip().rpartition("\n")[2]}})
        return compute_threefry
    return kernel
