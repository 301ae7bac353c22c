"""The public interface of a defense, and the helpers that defenses share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import prod
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_server.defenses.counter_rng import CounterGenerator
from zoogate.settings import Between

MAX_PASSES = 1000
# The maximum number of values in one image's copies in a network pass: a CPU's cache size, and a GPU's full batch.
_CPU_PASS_VALUES, _GPU_PASS_VALUES = 2**16, 128 * 3 * 224 * 224

Model = Callable[[Tensor], Tensor]  # Images to logits.
Passes = Annotated[int, Between(1, MAX_PASSES)]  # The setting must be named `passes`: batch sizes depend on it.
Sigma = Annotated[float, Between(0, 10)]


class Noise(NamedTuple):
    """Standard deviations of the noise before a network's first convolution, and before the later ones."""

    first: float
    later: float


@dataclass(frozen=True)
class Defense:
    """A defense's function and traits. `apply` wraps `model`, and returns N×classes logits for N×C×H×W `images`."""

    # apply(model, images, draws, *, settings...) -> logits. The first line of its docstring appears in listings.
    apply: Callable[..., Tensor]
    random: bool = False  # Whether it is stochastic, and so may use `draws`.
    stand_in: str = ""  # Describes the BPDA approximation. Empty if the backward pass is exact.
    on_output: bool = False  # Whether it changes only the logits. Such a defense wraps the input defenses.
    convolution_noise: Callable[[Mapping[str, Any]], Noise] | None = None  # From its settings.


class Draws:
    """One random number generator for each image, so that its noise does not depend on the rest of the batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._device_generator: CounterGenerator | None = None

    def normal(self, images: Tensor, *shape: int) -> Tensor:
        """Return standard normal values of shape `len(images)` × `shape`, on the device of `images`.

        It reads only the length and device of `images`. Each call advances the generators.
        """
        return self._draw_values(np.random.Generator.standard_normal, CounterGenerator.draw_normal, images, shape)

    def uniform(self, images: Tensor, *shape: int) -> Tensor:
        """Return uniform values in [0,1) of shape `len(images)` × `shape`, on the device of `images`.

        It reads only the length and device of `images`. Each call advances the generators.
        """
        return self._draw_values(np.random.Generator.random, CounterGenerator.draw_uniform, images, shape)

    @cached_property
    def _host_generators(self) -> list[np.random.Generator]:
        """A NumPy generator for each image, from that image's seed."""
        # NumPy takes the whole 128-bit seed; torch's CPU generator would keep 32 bits, few enough to search.
        return [np.random.Generator(np.random.SFC64(seed)) for seed in self._seeds]

    def _draw_values(
        self,
        fill_on_host: Callable[..., object],
        draw_on_device: Callable[[CounterGenerator, int], Tensor],
        images: Tensor,
        shape: tuple[int, ...],
    ) -> Tensor:
        """Return `len(images)` × `shape` values: from NumPy's generators on a CPU, and a counter-based one on a GPU.

        It advances those generators. Raise RuntimeError if the defense does not declare `random=True`.
        """
        if not self._seeds:
            raise RuntimeError("a defense that uses `draws` must declare random=True")
        # An image's copies from `sample_logits` are adjacent, and share its generator.
        copy_count = len(images) // len(self._seeds)
        if not images.is_cpu:
            self._device_generator = self._device_generator or CounterGenerator(self._seeds, images.device)
            return draw_on_device(self._device_generator, copy_count * prod(shape)).reshape(len(images), *shape)
        values = np.empty((len(self._seeds), copy_count, *shape), np.float32)
        for generator, block in zip(self._host_generators, values, strict=True):
            fill_on_host(generator, dtype=np.float32, out=block)
        return torch.from_numpy(values).flatten(0, 1)


def sample_logits(model: Model, images: Tensor, passes: int) -> Tensor:
    """Run a stochastic `model` on `passes` copies of each image, and return logits, images × passes × classes.

    `model` receives batches in which the copies of an image are adjacent. It must add the noise itself.
    """
    # The chunk size determines the order of each generator's values, so it must not depend on the batch size.
    max_values = _CPU_PASS_VALUES if images.is_cpu else _GPU_PASS_VALUES
    max_copy_count = max(1, max_values // images[0].numel())
    chunks = []
    for start in range(0, passes, max_copy_count):
        copy_count = min(max_copy_count, passes - start)
        logits = model(images.repeat_interleave(copy_count, dim=0))
        chunks.append(logits.unflatten(0, (len(images), copy_count)))
    return torch.cat(chunks, dim=1)


class Backward(StrEnum):
    """The type of a setting named `backward`. `exact` turns off BPDA, and gives the true derivative."""

    STAND_IN = "stand-in"
    EXACT = "exact"


def bpda(value: Tensor, stand_in: Tensor, backward: str = Backward.STAND_IN) -> Tensor:
    """Return `value`, with the derivative of `stand_in` (backward pass differentiable approximation).

    If `backward` is "exact", `value` keeps its own derivative, which is zero if it is detached.
    """
    zero = (stand_in - stand_in.detach()).nan_to_num(0)
    if backward == Backward.STAND_IN:
        return value.detach() + zero
    return value + 0 * zero  # A `value` that is not differentiable gets a zero gradient, not an error.
