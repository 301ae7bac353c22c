"""The predictions that decide which images a challenge scores, and which examples it accepts."""

from functools import partial

import numpy as np

from model_server.request_context import RequestContext
from model_server.runtime.model_runner import ModelRunner, SeedFunction
from zoogate.arrays import Bools, Ints, Pixels

STOCHASTIC_DRAW_COUNT = 20


def predict_draws(
    runner: ModelRunner, images: Pixels, get_seeds: SeedFunction, context: RequestContext | None = None
) -> Ints:
    """Return draws × N labels: one draw of a deterministic model, and `STOCHASTIC_DRAW_COUNT` of a stochastic one."""

    def get_draw_seeds(first_draw: int, draw: int, rows: range) -> list[int]:
        """Return the seeds of `rows` for the draw `first_draw` + `draw`."""
        return list(get_seeds(first_draw + draw, rows))

    draws = range(STOCHASTIC_DRAW_COUNT if runner.model.is_stochastic else 1)
    return np.stack([runner.compute_labels(images, partial(get_draw_seeds, draw), context) for draw in draws])


def find_correct_rows(predictions: Ints, labels: Ints) -> Bools:
    """Return a mask of the images whose label more than half of the draws in `predictions` give."""
    return np.asarray((predictions == labels).mean(axis=0) > 0.5)


def find_adversarial_rows(predictions: Ints, labels: Ints) -> Bools:
    """Return a mask of the images for which more than half of the draws give another class than `labels`.

    `predictions` is draws × N. A negative prediction, as for NaN logits, does not count as another class.
    """
    return np.asarray(((predictions != labels) & (predictions >= 0)).mean(axis=0) > 0.5)
