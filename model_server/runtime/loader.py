"""Loads one stored graph into one engine, for use from the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from model_server.runtime.backends.onnxruntime import CORES, MAX_CONCURRENT_BATCHES, open_session
from model_server.runtime.pipeline import Graph
from zoogate.arrays import Floats, get_array_namespace

if TYPE_CHECKING:
    from model_server.runtime.masking.smoothing import Surrogate

Engine = Literal["onnx", "torch", "parser"]  # The last only reserves memory, and is never loaded.
NoiseShapes = dict[str, tuple[int, ...]]  # Of one image, by the name of the graph's input.

_MIN_VALUES_FOR_THREADS = 3 * 96 * 96


@dataclass(frozen=True)
class ModelKey:
    """The model cache's key: a graph, its C×H×W image shape and its engine. Models with equal keys share a network."""

    graph: Graph
    shape: tuple[int, int, int]
    engine: Engine
    noisy: bool = False  # With an input for noise before each convolution.


@dataclass(frozen=True)
class Network:
    """One graph, loaded in ONNX Runtime or in torch, without any defense around it."""

    forward: Callable[..., Any]  # On NumPy arrays for ONNX Runtime, on tensors for torch.
    batchable: bool
    noise_shapes: Sequence[tuple[int, ...]]
    get_surrogate: Callable[[], Surrogate] | None = None  # In torch only. The first call analyses the graph.
    is_approximate: bool = False  # As `GraphModule.is_approximate`.

    def get_smoothed_network(self) -> Network:
        """Return the automatic BPDA surrogate for the SMOOTHED gradient mode. The first call analyses the graph.

        Return this network itself if it masks no gradients, or runs in ONNX Runtime.
        """
        surrogate = self.get_surrogate() if self.get_surrogate else None
        if surrogate is None or not surrogate.descriptions:
            return self
        return Network(surrogate.module, surrogate.batchable, self.noise_shapes)

    def __call__(self, *inputs: Any) -> Any:
        """Return the logits of `inputs`, the images followed by any noise.

        A graph that is not batchable runs row by row.
        """
        if self.batchable:
            return self.forward(*inputs)
        rows = [self.forward(*(batch[row : row + 1] for batch in inputs)) for row in range(len(inputs[0]))]
        return get_array_namespace(rows[0]).concatenate(rows)


def read_graph(key: ModelKey, path: Path) -> tuple[Path | bytes, NoiseShapes]:
    """Return the graph at `path`, and the shapes of the noise inputs that are added to it if `key.noisy`.

    The graph is `path` itself if it is unchanged, and else its serialized bytes.
    """
    if not key.noisy:
        return path, {}
    import onnx

    from model_server.runtime.noise_inputs import add_noise_inputs

    graph = add_noise_inputs(path.read_bytes(), key.shape, key.graph.batchable)
    noise_inputs = onnx.load_from_string(graph).graph.input[1:]
    return graph, {
        noise.name: tuple(axis.dim_value for axis in noise.type.tensor_type.shape.dim[1:]) for noise in noise_inputs
    }


def load_network(key: ModelKey, path: Path, onnx_device: str = "cpu") -> Network:
    """Load the graph at `path` into the engine of `key`: torch on the CPU, or ONNX Runtime on `onnx_device`."""
    graph, noise_shapes = read_graph(key, path)
    if key.engine == "torch":
        from model_server.runtime.masking.smoothing import build_surrogate
        from model_server.runtime.torch_graph import convert_to_torch

        module, shapes = convert_to_torch(graph, "cpu"), list(noise_shapes.values())
        get_surrogate = cache(partial(build_surrogate, module, [key.shape, *shapes], key.graph.batchable))
        return Network(module, key.graph.batchable, shapes, get_surrogate, module.is_approximate)
    uses_threads = CORES > MAX_CONCURRENT_BATCHES or prod(key.shape) >= _MIN_VALUES_FOR_THREADS
    session = open_session(graph, onnx_device, CORES if uses_threads else 1)
    input_names = ["images", *noise_shapes]

    def forward(*inputs: Floats) -> Any:
        """Run the ONNX Runtime session on the images and any noise, and return the logits."""
        return session.run(None, dict(zip(input_names, map(np.ascontiguousarray, inputs), strict=True)))[0]

    return Network(forward, key.graph.batchable, list(noise_shapes.values()))
