"""A worker owns one device: its model cache, its memory accounting and, on a GPU, its streams."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from model_server.runtime.backends.onnxruntime import MAX_CONCURRENT_BATCHES
from model_server.runtime.batching_config import BatchingConfig, BatchLimits, derive_cpu_config
from model_server.runtime.devices import Device
from model_server.runtime.loader import ModelKey, load_network
from model_server.runtime.masking.screening import are_logits_saturated, create_probe_inputs, has_masking_candidates
from model_server.runtime.model_cache import ModelCache, get_default_memory_limit
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.requests import WorkItem, collect_seeds, concatenate_parts
from zoogate.arrays import Floats, Pixels, to_unit_range

if TYPE_CHECKING:
    from torch import Tensor

type DeviceArray = Floats | Tensor  # Gradients stay on their device until they have been charged for.


class DeviceWorker(Protocol):
    """Computes batches on one device. The `items` of one call have the same `width`, `fast` and `mode`."""

    device: Device
    max_concurrent_batches: int

    def estimate_batching(self, model: ModelConfig) -> BatchingConfig:
        """Return batch sizes for `model` without loading it."""

    def measure_batching(self, model: ModelConfig) -> BatchingConfig:
        """Return batch sizes for `model`, loading it if they depend on its memory use."""

    def allocate_request(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Pixels:
        """Return an uninitialised host array for a request's images, in the memory that the device reads fastest."""

    def compute_logits(self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits) -> Floats:
        """Return the logits of the concatenated `items`."""

    def compute_gradients(
        self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits
    ) -> tuple[Floats, DeviceArray]:
        """Return the logits of the concatenated `items`, on the host, and their gradients, on the device.

        The gradients are images × width × C × H × W, where width is the number of gradients for each image.
        """

    def find_masking_operators(self, model: ModelConfig) -> list[str]:
        """Describe the parts of the graphs of `model` that mask gradients."""

    def release_memory(self, model: ModelConfig) -> None:
        """Free what can be freed, after `model` ran out of memory."""


class CpuWorker:
    """Labels and scores in ONNX Runtime, and gradients in torch, on the calling thread.

    It imports torch only for a gradient or a defense.
    """

    max_concurrent_batches = MAX_CONCURRENT_BATCHES

    def __init__(self, device: Device, get_path: Callable[[str], Path], memory_limit: int | None = None) -> None:
        """Create an empty model cache of `memory_limit` bytes. `get_path` maps a graph's digest to its file."""
        self.device, self._get_path = device, get_path
        load = partial(load_network, onnx_device=device.scores_type)
        self._cache = ModelCache(get_path, get_default_memory_limit() if memory_limit is None else memory_limit, load)

    def estimate_batching(self, model: ModelConfig) -> BatchingConfig:
        """Return batch sizes for `model`, from its input size and its number of passes."""
        return derive_cpu_config(model.value_count, model.passes, self.device.onnx_on_cuda)

    def measure_batching(self, model: ModelConfig) -> BatchingConfig:
        """Return the estimate, since batch sizes on a CPU do not depend on a measurement."""
        return self.estimate_batching(model)

    def allocate_request(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Pixels:
        return np.empty(shape, dtype)

    def compute_logits(self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits) -> Floats:
        """Return the logits of the concatenated `items` from ONNX Runtime, with the model's defenses applied."""
        keys = model.keys["onnx"]
        with self._cache.acquire_models(keys) as networks:
            if model.bare_graph:
                logits: Floats = networks[keys[0]](_merge_images(items))
                return logits
            from model_server.runtime.composition import compute_defended_logits

            return compute_defended_logits(model.pipeline, networks, _merge_images(items), collect_seeds(items))

    def compute_gradients(
        self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits
    ) -> tuple[Floats, DeviceArray]:
        """Return the logits and the gradients of the concatenated `items`, both from torch.

        If torch only approximates a graph (`is_approximate`), the logits are ONNX Runtime's instead.
        """
        from model_server.runtime.gradients import differentiate_on_cpu

        with self._cache.acquire_models(model.get_gradient_keys(items[0].mode)) as networks:
            logits, gradients = differentiate_on_cpu(model, networks, _merge_images(items), items)
            is_approximate = any(network.is_approximate for network in networks.values())
        return self.compute_logits(model, items, limits) if is_approximate else logits, gradients

    def find_masking_operators(self, model: ModelConfig) -> list[str]:
        """Return descriptions of the parts of the graphs of `model` that mask gradients.

        Only a graph that `_may_mask_gradients` selects is loaded in torch. One that cannot be converted is skipped.
        """
        descriptions: list[str] = []
        for key in filter(self._may_mask_gradients, model.keys["torch"]):
            from model_server.runtime.torch_graph import NoGradientError

            with suppress(NoGradientError), self._cache.acquire_models([key]) as networks:
                get_surrogate = networks[key].get_surrogate
                if get_surrogate:
                    descriptions += get_surrogate().descriptions
        return descriptions

    def release_memory(self, model: ModelConfig) -> None:
        """Evict every idle network except those of `model`."""
        self._cache.evict_idle_models([*model.keys["onnx"], *model.keys["torch"]])

    def _may_mask_gradients(self, key: ModelKey) -> bool:
        """Return whether the graph has a node that could mask gradients, or saturated logits on probe images.

        It may load the graph in ONNX Runtime, but does not import torch.
        """
        with self._cache.reserve_file_memory(key):
            if has_masking_candidates(self._get_path(key.graph.digest)):
                return True
        onnx_key = replace(key, engine="onnx")
        with self._cache.acquire_models([onnx_key]) as networks:
            network = networks[onnx_key]
            inputs = create_probe_inputs([key.shape, *network.noise_shapes], network.batchable)
            return are_logits_saturated(network(*inputs))


def _merge_images(items: Sequence[WorkItem]) -> Floats:
    """Return the images of `items` as one float32 array in [0,1]."""
    return concatenate_parts([to_unit_range(item.images) for item in items])
