"""What a module's outputs on synthetic images show: whether it is stochastic, and its fingerprint."""

import pickle
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, nn
from torch.nn.functional import interpolate

from attack_client.remote.global_generators import preserve_global_generators

PROBE_COUNT = 4
_PROBE_GRID_SIZE = 6
_REPEAT_COUNT = 4
# For a module that draws from a global generator. It detects a change that occurs in 10% of calls, 99.8% of the time.
_REPEAT_COUNT_WITH_DRAWS = 64
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def create_probe_images(shape: tuple[int, int, int], device: torch.device, seed: int = 0) -> Tensor:
    """Return `PROBE_COUNT` float32 images of the C×H×W `shape`, in [0,1]: random blocks with noise, fixed by `seed`."""
    rng = np.random.default_rng(seed)
    grid = torch.from_numpy(rng.random((PROBE_COUNT, shape[0], _PROBE_GRID_SIZE, _PROBE_GRID_SIZE), np.float32))
    noise = torch.from_numpy(rng.random((PROBE_COUNT, *shape), np.float32))
    return (0.9 * interpolate(grid, shape[1:]) + 0.1 * noise).to(device)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of torch, NumPy and `random`, and restore their states on exit."""
    cuda_devices = [device] if device.type == "cuda" else []
    with preserve_global_generators(), torch.random.fork_rng(cuda_devices, device_type="cuda"):
        seed %= 2**32  # The range that NumPy accepts.
        torch.default_generator.manual_seed(seed)
        for cuda_device in cuda_devices:
            torch.cuda.default_generators[cuda_device.index].manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield


def are_logits_close(first: Tensor, second: Tensor) -> bool:
    """Return whether they have one shape and agree to 1e-4 (relative) plus 1e-5 (absolute). NaN equals NaN."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


@torch.no_grad()
def is_stochastic(compute_logits: Callable[[Tensor], Tensor], probes: Tensor) -> bool:
    """Return whether repeated calls on `probes` give different logits."""
    generator_states = _serialize_generator_states(probes.device)
    first_logits = compute_logits(probes)
    has_drawn = generator_states != _serialize_generator_states(probes.device)
    repeat_count = _REPEAT_COUNT_WITH_DRAWS if has_drawn else _REPEAT_COUNT
    return not all(are_logits_close(first_logits, compute_logits(probes)) for _ in range(repeat_count))


def _serialize_generator_states(device: torch.device) -> bytes:
    """Return the states of the global generators of torch, NumPy and `random`, as bytes that can be compared."""
    torch_states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps([[state.numpy() for state in torch_states], np.random.get_state(), random.getstate()])


def hash_module(module: nn.Module) -> str:
    """Return a hash of the structure, the parameters, the buffers and the float attributes of `module`."""
    digest = blake3(_MEMORY_ADDRESS.sub("", repr(module)).encode(errors="replace"))
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(values.contiguous().flatten().view(torch.uint8).numpy(force=True))
    for submodule in module.modules():  # Such as a noise level or a threshold. Integers are often call counters.
        digest.update(repr([item for item in vars(submodule).items() if isinstance(item[1], float)]).encode())
    return digest.hexdigest(16)


def hash_behavior(module_hash: str, compute_outputs: Callable[[], list[Tensor]], device: torch.device) -> str:
    """Return a hex hash of `module_hash` and of each tensor of `compute_outputs` that is equal in two seeded calls.

    It reveals a change in the module's code. The tensors are rounded to bfloat16, so that another thread count or
    processor rarely changes the hash.
    """
    digest, repetitions = blake3(module_hash.encode()), []
    for _ in range(2):
        with seed_global_generators(0, device):
            repetitions.append(compute_outputs())
    for first, second in zip(*repetitions, strict=True):
        if are_logits_close(first, second):
            digest.update(first.bfloat16().float().numpy(force=True).tobytes())
    return digest.hexdigest(16)
