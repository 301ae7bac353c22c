"""The worker of one GPU."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_server.defenses.contract import Draws
from model_server.runtime.backends.compilation import BackgroundCompiler, CompileJob, bind_weights
from model_server.runtime.backends.cuda_graphs import GraphRecorder
from model_server.runtime.backends.cuda_network import Bucket, CudaNetwork
from model_server.runtime.backends.device_copy import get_streams
from model_server.runtime.backends.onnxruntime import get_onnx_cuda_error
from model_server.runtime.backends.pytorch import TF32_LOCK, configure_threads
from model_server.runtime.backends.variants import VariantSet
from model_server.runtime.batching_config import (
    ESTIMATED_ACTIVATION_BYTES_PER_VALUE,
    BatchingConfig,
    BatchLimits,
    derive_gpu_config,
)
from model_server.runtime.composition import call_on_host, compose_model
from model_server.runtime.devices import Device
from model_server.runtime.gradients import Objectives, differentiate_in_mode
from model_server.runtime.loader import ModelKey, Network, load_network, read_graph
from model_server.runtime.masking.smoothing import Surrogate, build_surrogate
from model_server.runtime.model_cache import ModelCache, get_default_memory_limit
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.precision import FAST_PRECISIONS, Precision
from model_server.runtime.requests import WorkItem, collect_seeds, merge_objectives, select_rows
from model_server.runtime.torch_graph import NoGradientError
from model_server.runtime.torch_graph.conversion import SimplifiedGraph, build_module, simplify_graph
from zoogate.arrays import Floats, Pixels
from zoogate.gradient_modes import GradientMode

log = logging.getLogger(__name__)

_PROBE_ROWS = 4


@dataclass(frozen=True)
class _LoadedGraph:
    """A graph in torch or, if it cannot be converted, in ONNX Runtime."""

    network: CudaNetwork | Network
    noise_shapes: Sequence[tuple[int, ...]]
    file_bytes: int
    get_surrogate: Callable[[], Surrogate] | None = None  # Its first call must be on the device's thread.

    def get_size(self) -> int:
        """Return the bytes that count against the device's memory limit."""
        return self.network.size_bytes if isinstance(self.network, CudaNetwork) else self.file_bytes


@dataclass(frozen=True)
class _BatchOutput:
    """The results of one batch, with a row for each image."""

    logits: Tensor  # On the host.
    gradients: Tensor | None  # On the device.
    suspect_mask: Tensor | None  # On the host: the rows that reduced precision may have overflowed or underflowed.


class CudaWorker:
    """One thread launches every kernel, since cuDNN's plans are cached by thread. It never waits for a batch.

    The callers' threads upload the next batch meanwhile, and wait for the results.
    """

    max_concurrent_batches = 2  # One computes while the next is uploaded. More would leave less to merge.

    def __init__(
        self,
        device: Device,
        get_path: Callable[[str], Path],
        memory_limit: int | None = None,
        compiler: BackgroundCompiler | None = None,
    ) -> None:
        """Create the streams, the model cache and the thread of `device`, and configure torch's threads.

        `get_path` maps a graph's digest to its file. `memory_limit` is in bytes; the default is half of the device's
        memory.
        """
        configure_threads()
        self.device, self._compiler = device, compiler
        self._streams = get_streams(torch.device(device.name))
        self._is_cuda = device.gradient_type == "cuda"  # The same code runs on a CPU, where it can be tested.
        self._device_bytes = (
            torch.cuda.get_device_properties(device.name).total_memory if self._is_cuda else get_default_memory_limit()
        )
        limit_bytes = self._device_bytes // 2 if memory_limit is None else memory_limit
        self._cache = ModelCache(get_path, limit_bytes, self._load_graph, _LoadedGraph.get_size, self._unload_graph)
        self._thread = ThreadPoolExecutor(1, device.name, self._initialize_thread)

    def estimate_batching(self, model: ModelConfig) -> BatchingConfig:
        """Return batch sizes for `model` from its input size and the device's memory, without loading it."""
        activation_bytes = ESTIMATED_ACTIVATION_BYTES_PER_VALUE * model.value_count
        return derive_gpu_config(model.value_count, model.passes, activation_bytes, self._device_bytes)

    def measure_batching(self, model: ModelConfig) -> BatchingConfig:
        """Load `model`, and return batch sizes from its measured activations.

        If any of its graphs runs in ONNX Runtime, return `estimate_batching(model)`.
        """
        with self._cache.acquire_models(model.keys["torch"]) as graphs:
            networks = _get_cuda_networks(graphs)
            if len(networks) < len(graphs):
                return self.estimate_batching(model)
            activation_bytes = sum(network.variants.activation_bytes for network in networks)
        return derive_gpu_config(model.value_count, model.passes, activation_bytes, self._device_bytes)

    def allocate_request(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Pixels:
        """Return an uninitialised array of `shape` in pinned host memory: uint8 if `dtype` is, and else float32."""
        return self._streams.allocate_host_tensor(shape, torch.uint8 if dtype == np.uint8 else torch.float32).numpy()

    def compute_logits(self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits) -> Floats:
        """Return the logits of the concatenated `items`, on the host."""
        return self._compute_batch(model, items, limits).logits.numpy()

    def compute_gradients(
        self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits
    ) -> tuple[Floats, Tensor]:
        """Return the logits of the concatenated `items` on the host, and their gradients on the device."""
        output = self._compute_batch(model, items, limits)
        assert output.gradients is not None
        return output.logits.numpy(), output.gradients

    def find_masking_operators(self, model: ModelConfig) -> list[str]:
        """Return descriptions of the parts of the graphs of `model` that mask gradients. It loads the model."""
        with self._cache.acquire_models(model.keys["torch"]) as graphs:
            surrogates = self._thread.submit(_build_surrogates, graphs).result()
        return [description for surrogate in surrogates for description in surrogate.descriptions]

    def release_memory(self, model: ModelConfig) -> None:
        """Evict the idle networks of other models, and drop the CUDA graphs of `model`."""
        self._cache.evict_idle_models(model.keys["torch"])
        with self._cache.acquire_models(model.keys["torch"]) as graphs:
            self._thread.submit(self._release_graphs, _get_cuda_networks(graphs)).result()

    def _compute_batch(self, model: ModelConfig, items: list[WorkItem], limits: BatchLimits) -> _BatchOutput:
        """Compute `items`, and then recompute in float32 the rows that reduced precision may have corrupted."""
        precisions = FAST_PRECISIONS if items[0].fast else (model.precision,)
        with self._cache.acquire_models(model.get_gradient_keys(items[0].mode)) as graphs:
            output = self._run_batch(model, graphs, items, limits, precisions)
            if output.suspect_mask is not None and output.suspect_mask.numpy().any():
                rows = np.flatnonzero(output.suspect_mask.numpy())
                float32_output = self._run_batch(model, graphs, select_rows(items, rows), limits, (Precision.FLOAT32,))
                self._thread.submit(_replace_rows, output, torch.from_numpy(rows), float32_output).result()
                self._streams.record_event(self._streams.compute).synchronize()
        return output

    def _run_batch(
        self,
        model: ModelConfig,
        graphs: Mapping[ModelKey, _LoadedGraph],
        items: list[WorkItem],
        limits: BatchLimits,
        precisions: Sequence[Precision],
    ) -> _BatchOutput:
        """Upload `items`, compute them on the device's thread at the first usable of `precisions`, and wait.

        Return the finished output. The rows in its `suspect_mask` are not recomputed.
        """
        streams = self._streams
        with streams.module.stream(streams.host_to_device):
            images = streams.upload_images([item.images for item in items])
            objectives = [(loss, list(map(streams.upload_array, arrays))) for loss, arrays in merge_objectives(items)]
        uploaded = streams.record_event(streams.host_to_device)

        def launch_kernels() -> tuple[_BatchOutput, Any]:
            """Enqueue the batch after its upload, and return its output with the event that marks its end."""
            uploaded.wait(streams.compute)
            try:
                output = self._launch_batch(model, graphs, items, images, objectives, limits, precisions)
            except Exception:
                streams.record_event(streams.compute).synchronize()  # The inputs are about to be freed.
                raise
            finally:
                for network in _get_cuda_networks(graphs):
                    network.release_activations()
            return output, streams.record_event(streams.compute)

        output, finished = self._thread.submit(launch_kernels).result()
        finished.synchronize()
        return output

    def _launch_batch(
        self,
        model: ModelConfig,
        graphs: Mapping[ModelKey, _LoadedGraph],
        items: list[WorkItem],
        images: Tensor,
        objectives: Objectives,
        limits: BatchLimits,
        precisions: Sequence[Precision],
    ) -> _BatchOutput:
        """Enqueue the batch's kernels at the first usable of `precisions`, and the download of its logits.

        It runs on the device's thread. The output is valid only once the compute stream has reached this point.
        """
        if items[0].mode == GradientMode.SMOOTHED:
            _build_surrogates(graphs)
        networks, used_precisions = {}, set()
        for key, graph in graphs.items():
            if isinstance(graph.network, CudaNetwork):
                variant = graph.network.variants.select_variant(precisions, allows_fusion=items[0].fast)
                used_precisions.add(variant.precision)
                forward = partial(
                    graph.network.compute_logits, variant, limits.network_rows if key.graph.batchable else 1
                )
            else:
                forward = partial(call_on_host, graph.network)
            networks[key] = Network(forward, True, graph.noise_shapes, graph.get_surrogate)
        is_reduced = bool(used_precisions & {Precision.FLOAT16, Precision.BFLOAT16})
        # The members of an ensemble share the flag, so TF32 is used only if every member passed its check.
        with TF32_LOCK.use_precision(Precision.TF32 if used_precisions == {Precision.TF32} else Precision.FLOAT32):
            if objectives:
                logits, gradients, cotangents = differentiate_in_mode(
                    model, networks, Network.__call__, items, images, objectives
                )
                mask = _find_degenerate_rows(logits, gradients, cotangents) if is_reduced else None
            else:
                function = compose_model(model.pipeline, networks, Network.__call__, Draws(collect_seeds(items)))
                with torch.no_grad():
                    logits, gradients = function(images), None
                mask = ~logits.isfinite().all(dim=1) if is_reduced else None
        download = self._streams.download_tensor
        return _BatchOutput(download(logits), gradients, None if mask is None else download(mask))

    def _initialize_thread(self) -> None:
        """Bind the device's thread to its GPU and to the compute stream."""
        if self._is_cuda:
            torch.cuda.set_device(self.device.name)
            torch.cuda.set_stream(self._streams.compute)
        torch.autograd.set_multithreading_enabled(False)  # Backward passes run on this thread too.

    def _load_graph(self, key: ModelKey, path: Path) -> _LoadedGraph:
        """Load the graph at `path` in torch, or in ONNX Runtime if it cannot be converted.

        The host's part runs on the caller's thread, so that it does not block other models.
        """
        graph, noise_shapes = read_graph(key, path)
        shapes = list(noise_shapes.values())
        file_bytes = path.stat().st_size
        try:
            network = self._thread.submit(self._build_network, key, path, simplify_graph(graph), shapes).result()
        except NoGradientError as error:
            onnx_device = "cpu" if not self._is_cuda or get_onnx_cuda_error() else self.device.name
            fields = {"graph": key.graph.digest[:12], "device": onnx_device, "cause": str(error)}
            log.info("served by ONNX Runtime", extra={"fields": fields})
            return _LoadedGraph(load_network(replace(key, engine="onnx"), path, onnx_device), shapes, file_bytes)
        module = network.variants.float32.module
        get_surrogate = cache(partial(build_surrogate, module, [key.shape, *shapes], key.graph.batchable))
        return _LoadedGraph(network, shapes, file_bytes, get_surrogate)

    def _build_network(
        self, key: ModelKey, path: Path, graph: SimplifiedGraph, noise_shapes: Sequence[tuple[int, ...]]
    ) -> CudaNetwork:
        """Return `graph` as a network on the device, with its activations measured. It runs on the device's thread.

        Raise NoGradientError if torch cannot reproduce or differentiate the graph.
        """
        with TF32_LOCK.use_precision(Precision.FLOAT32):
            module = build_module(graph, self.device.name)
        name = key.graph.digest[:12]
        variants = VariantSet(module, [key.shape, *noise_shapes], _PROBE_ROWS if key.graph.batchable else 1, name)
        compile_bucket = partial(self._compile_bucket, self._compiler, key, path) if self._compiler else None
        return CudaNetwork(variants, GraphRecorder(self._streams), name, compile_bucket)

    def _compile_bucket(
        self, compiler: BackgroundCompiler, key: ModelKey, path: Path, bucket: Bucket, adopt: Callable[..., None]
    ) -> None:
        """Queue the compilation of `bucket`. `adopt` later gets the compiled function, on the device's thread."""
        job = CompileJob(
            graph_path=str(path),
            digest=key.graph.digest,
            batchable=key.graph.batchable,
            shape=key.shape,
            noisy=key.noisy,
            device=self.device.name,
            precision=bucket.variant.precision,
            row_count=bucket.row_count,
            differentiable=bucket.differentiable,
        )
        weights = bucket.variant.module.weights
        compiler.submit_job(job, lambda compiled: self._thread.submit(adopt, bind_weights(compiled, weights)))

    def _unload_graph(self, graph: _LoadedGraph) -> None:
        """Schedule the release of the CUDA graphs of `graph`, which the cache has evicted, on the device's thread."""
        if isinstance(graph.network, CudaNetwork):
            self._thread.submit(self._release_graphs, [graph.network])

    def _release_graphs(self, networks: Sequence[CudaNetwork]) -> None:
        """Wait for the running kernels, drop the CUDA graphs of `networks`, and empty torch's memory cache."""
        self._streams.record_event(self._streams.compute).synchronize()
        for network in networks:
            network.release_graphs()
        torch.cuda.empty_cache()


def _get_cuda_networks(graphs: Mapping[ModelKey, _LoadedGraph]) -> list[CudaNetwork]:
    """Return the networks of those `graphs` that run in torch, and not in ONNX Runtime."""
    return [graph.network for graph in graphs.values() if isinstance(graph.network, CudaNetwork)]


def _build_surrogates(graphs: Mapping[ModelKey, _LoadedGraph]) -> list[Surrogate]:
    """Return the smoothed surrogate of each of `graphs` that runs in torch. The first call builds it, in float32."""
    with TF32_LOCK.use_precision(Precision.FLOAT32):
        return [graph.get_surrogate() for graph in graphs.values() if graph.get_surrogate]


def _find_degenerate_rows(logits: Tensor, gradients: Tensor, cotangents: Tensor) -> Tensor:
    """Return a mask of the rows with a non-finite value, or with a zero gradient for a non-zero cotangent."""
    magnitudes = torch.linalg.vector_norm(gradients, torch.inf, dim=(2, 3, 4))
    has_vanished: Tensor = (magnitudes == 0) & cotangents.any(dim=2)
    is_finite: Tensor = (magnitudes + logits.sum(dim=1, keepdim=True).abs()) < torch.inf
    return (has_vanished | ~is_finite).any(dim=1)


def _replace_rows(output: _BatchOutput, rows: Tensor, replacement: _BatchOutput) -> None:
    """Overwrite those `rows` of the logits and gradients of `output` with `replacement`."""
    output.logits[rows] = replacement.logits
    if output.gradients is not None and replacement.gradients is not None:
        output.gradients[rows] = replacement.gradients
