"""Checks that a canonical graph is deterministic, equals its source, and computes each image independently."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.canonical.graph_editor import Array, GraphEditor, iterate_nodes
from model_server.zoo.canonical.input_adapter import INPUT_NAME
from model_server.zoo.canonical.output_adapter import OutputAdapter
from zoogate.errors import InvalidInput

# Fractions of the largest logit. Engines sum in different orders, and low precision amplifies the difference.
FLOAT32_TOLERANCE = 1e-3
LOW_PRECISION_TOLERANCE = 3e-2
_MAX_PROBABILITY_ERROR = 0.1
_EXTREME_PIXEL_VALUES = (np.nan, 1e30, -1e30)

type InferenceFunction = Callable[[Array], Array]


@dataclass(frozen=True)
class EquivalenceCheck:
    """Compares candidate canonical graphs with the source's scores on probe images. `tolerance` is relative."""

    images: Array  # From `create_probe_images`.
    reference_scores: Array  # The source's scores, with a row for each image.
    tolerance: float

    def accepts_graph(self, graph: bytes, adapter: OutputAdapter, *, batchable: bool) -> bool:
        """Return whether `graph` reproduces `reference_scores` and, if `batchable`, does so in any batch."""
        session = open_session(graph)

        def compute_logits(images: Array) -> Array:
            """Run `graph` on a batch of canonical images, and return its N×classes output."""
            logits: Array = session.run(None, {INPUT_NAME: images})[0]
            return logits

        single_image_logits = np.concatenate([compute_logits(image[None]) for image in self.images])
        if not self._matches_reference(single_image_logits, adapter):
            return False
        return not batchable or self._is_batch_independent(compute_logits, single_image_logits)

    def _matches_reference(self, logits: Array, adapter: OutputAdapter) -> bool:
        """Return whether the source's activation, applied to `logits`, gives the source's scores."""
        if logits.shape != (len(self.images), adapter.class_count) or not np.isfinite(logits).all():
            return False
        logits = logits.astype(np.float64)
        if adapter.score_count == 1:
            logits = np.diff(logits)
        scores = np.exp(self.reference_scores) if adapter.activation == "log-softmax" else self.reference_scores
        background_scores, scores = np.split(scores, [int(adapter.drops_background)], axis=1)
        if adapter.activation == "none":
            return self._is_close(logits, scores)
        if adapter.activation == "sigmoid":
            probabilities = (1 + np.tanh(logits / 2)) / 2
        else:
            exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
            total_probability = 1 - background_scores.sum(axis=1) if adapter.activation_output else scores.sum(axis=1)
            probabilities = exponentials * (total_probability / exponentials.sum(axis=1))[:, None]
        max_error = min(self.tolerance * max(1, np.abs(logits).max()), _MAX_PROBABILITY_ERROR)
        return bool(np.abs(probabilities - scores).max() <= max_error)

    def _is_batch_independent(self, compute_logits: InferenceFunction, single_image_logits: Array) -> bool:
        """Return whether an image's logits are close at each batch size, and identical whatever the other image is."""
        batch_logits = compute_logits(self.images)
        if batch_logits.shape != single_image_logits.shape or not self._is_close(batch_logits, single_image_logits):
            return False
        pair_logits = compute_logits(self.images[:2])
        for replacement in (self.images[2], *_EXTREME_PIXEL_VALUES):
            for unchanged_index in (0, 1):
                pair = self.images[:2].copy()
                pair[1 - unchanged_index] = replacement
                if not np.array_equal(compute_logits(pair)[unchanged_index], pair_logits[unchanged_index]):
                    return False
        return self._is_close(pair_logits, single_image_logits[:2])

    def _is_close(self, actual: Array, expected: Array) -> bool:
        """Return whether the largest difference is within `tolerance` of the largest magnitude of `expected`."""
        return bool(np.abs(actual - expected).max() <= self.tolerance * np.abs(expected).max() + 1e-7)


def create_probe_images(shape: tuple[int, int, int], seed: int = 0) -> Array:
    """Return three float32 images of `shape` (C×H×W) in [0,1]: noise, random blocks and a dark ramp.

    They are on the 8-bit grid, so a uint8 input is exact.
    """
    channels, height, width = shape
    rng = np.random.default_rng(seed)
    rows, columns = np.ogrid[:height, :width]
    blocks = rng.random((channels, 4, 4))[:, rows * 4 // height, columns * 4 // width]
    ramp = (rows / height + 2 * columns / width) * rng.uniform(0.05, 0.25, (channels, 1, 1))
    images: Array = (np.rint(np.stack([rng.random(shape), blocks, ramp]) * 255) / 255).astype(np.float32)
    return images


def reject_random_operators(model: ModelProto) -> None:
    """Raise InvalidInput if the graph draws random numbers, or has a dropout in training mode."""
    editor = GraphEditor(model)
    for node in iterate_nodes(model.graph):
        has_training_flag = node.op_type == "Dropout" and len(node.input) > 2
        is_active_dropout = has_training_flag and bool(editor.get_constant(node.input[2]))
        if is_active_dropout or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            raise _create_stochastic_model_error(f"it has a {node.op_type} node")


def compute_reference_scores(compute_scores: InferenceFunction, feeds: list[Array], batch_size: int) -> Array:
    """Return the float64 scores of the first image of each of `feeds`, source inputs of `batch_size` images, as rows.

    Raise InvalidInput if the rows differ in length, contain NaN or +inf, or change when the first feed is repeated.
    """

    def compute_row(feed: Array) -> Array:
        """Return the flattened float64 scores of the first image in `feed`."""
        row: Array = compute_scores(feed).astype(np.float64).reshape(batch_size, -1)[0]
        return row

    rows = [compute_row(feed) for feed in feeds]
    if len({len(row) for row in rows}) > 1:
        raise InvalidInput(
            "The size of the model's output depends on the image, so it does not hold class scores.",
            code="not_a_classifier",
        )
    scores = np.stack(rows)
    if not (scores < np.inf).all():  # A log-probability may be -inf.
        raise InvalidInput(
            "The model returns NaN or infinity for ordinary images.",
            code="non_finite_scores",
            hint="Check its weights, --mean and --std.",
        )
    if not np.array_equal(rows[0], compute_row(feeds[0])):
        raise _create_stochastic_model_error("it returned different scores for the same image")
    return scores


def _create_stochastic_model_error(reason: str) -> InvalidInput:
    """Return the error for a model whose outputs are random. `reason` is a clause with the evidence."""
    return InvalidInput(
        f"The model is stochastic: {reason}.",
        code="stochastic_model",
        hint="Export it in evaluation mode, and add randomness with --defense.",
    )
