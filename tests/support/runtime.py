"""Builds and calls a ModelRunner in the test's own process."""

from hashlib import sha256

import numpy as np
import onnx

from model_server.defenses import DefenseSpec
from model_server.runtime.device_worker import CpuWorker
from model_server.runtime.devices import Device
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.model_runner import ModelRunner
from model_server.runtime.pipeline import Graph, Pipeline
from model_server.runtime.precision import Precision
from model_server.runtime.worker_pool import WorkerPool
from zoogate.model_card import Framing, ModelCard


class GraphStore:
    """A directory of graphs that are canonical apart from their input's name, in place of a zoo."""

    def __init__(self, directory):
        self._directory = directory
        self._cards = {}

    def get_path(self, digest):
        return self._directory / f"{digest}.onnx"

    def build_pipeline(self, members, defenses=""):
        """`members` is an ONNX model or a pipeline, or a list of them. `defenses` are specs, separated by spaces."""
        members = members if isinstance(members, list) else [members]
        parts = [member if isinstance(member, Pipeline) else self._add_graph(member) for member in members]
        return Pipeline(tuple(map(DefenseSpec.parse_text, defenses.split())), tuple(parts))

    def create_runner(self, members, defenses="", *, workers=(), precision=Precision.FLOAT32, **overrides):
        """Return a runner on `workers`, by default one for the CPU. `overrides` are `--batching` settings."""
        pipeline = self.build_pipeline(members, defenses)
        _, graph = next(pipeline.iterate_graphs())
        pool = WorkerPool(workers or [CpuWorker(Device(), self.get_path)])
        return ModelRunner(ModelConfig(pipeline, self._cards[graph], precision), pool, overrides)

    def _add_graph(self, model):
        """Store a copy of `model` whose input is named `images`, record its card, and return its `Graph`."""
        model = onnx.load_from_string(model.SerializeToString())
        image_input = model.graph.input[0]
        for node in model.graph.node:
            node.input[:] = ["images" if name == image_input.name else name for name in node.input]
        image_input.name = "images"
        serialized = model.SerializeToString()
        graph = Graph(sha256(serialized).hexdigest(), batchable=True)
        self.get_path(graph.digest).write_bytes(serialized)
        shape = tuple(axis.dim_value for axis in image_input.type.tensor_type.shape.dim[1:])
        class_count = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
        self._cards[graph] = ModelCard(shape, class_count, (), Framing())
        return graph


def get_seeds(draw, rows):
    return [draw << 64 | row for row in rows]


def compute_gradients(runner, images, objective, **options):
    """Return the logits and the gradients, as arrays."""
    result = runner.compute_gradients(images, get_seeds, objective, **options)
    gradients = np.full((len(images), objective.width, *images.shape[1:]), np.nan, np.float32)
    result.write_gradients(gradients)
    return result.logits, gradients
