"""What the runtime needs to know about one served model."""

from functools import cached_property
from math import prod

from model_server.runtime.loader import Engine, ModelKey
from model_server.runtime.pipeline import Pipeline
from model_server.runtime.precision import Precision
from zoogate.gradient_modes import GradientMode
from zoogate.model_card import ModelCard


class ModelConfig:
    """A served model's pipeline, card and precision, and the values that the workers derive from them."""

    def __init__(self, pipeline: Pipeline, card: ModelCard, precision: Precision = Precision.FLOAT32) -> None:
        """Derive the forward passes per image, `is_stochastic` and the cache keys from `pipeline`."""
        self.pipeline = pipeline
        self.card = card
        self.precision = precision
        self.bare_graph = pipeline.bare_graph
        self.value_count = prod(card.shape)  # Of one image.
        self.passes = sum(prod(spec.passes for spec in specs) for specs, _ in pipeline.iterate_graphs())
        self.is_stochastic = any(spec.defense.random for spec in pipeline.all_defenses)
        graphs = {(graph, any(spec.convolution_noise for spec in specs)) for specs, graph in pipeline.iterate_graphs()}
        engines: tuple[Engine, ...] = ("onnx", "torch")
        self.keys = {
            engine: [ModelKey(graph, card.shape, engine, noisy) for graph, noisy in graphs] for engine in engines
        }

    @cached_property
    def undefended(self) -> ModelConfig:
        """The same graphs without any defense, for the UNDEFENDED gradient mode."""
        return ModelConfig(self.pipeline.remove_defenses(), self.card, self.precision)

    def get_gradient_keys(self, mode: GradientMode) -> list[ModelKey]:
        """Return the cache keys of the torch networks that a gradient query in `mode` needs.

        UNDEFENDED also needs the graphs without noise inputs.
        """
        if mode == GradientMode.UNDEFENDED:
            return list(dict.fromkeys([*self.keys["torch"], *self.undefended.keys["torch"]]))
        return self.keys["torch"]
