"""Simultaneous perturbation stochastic approximation (SPSA)."""

from functools import partial

import numpy as np

from attack_client.attacks.components.optimizers import Adam
from attack_client.attacks.components.parameter_types import Positive, SampleCount, StepSize
from attack_client.attacks.components.priors import sample_signs
from attack_client.attacks.score.queries import estimate_gradient
from attack_client.engine.contract import Attack, Search, Task
from zoogate.access import Access


def spsa(task: Task, *, samples: SampleCount = 100, sigma: Positive = 1e-3, step_size: StepSize = 0.3) -> Search:
    """Adam on a gradient estimated from Rademacher probes (Uesato et al. 2018).

    `sigma` is the probes' magnitude per pixel, and `step_size` a multiple of eps. An iteration costs `samples` + 1
    queries.
    """
    point, adam = task.image, Adam()
    learning_rate = step_size * task.eps / task.norm.compute_norm(np.ones_like(point)).item()
    while True:
        gradient = yield from estimate_gradient(task, point, partial(sample_signs, task.rng), samples, sigma)
        point = task.project(point + learning_rate * adam.compute_update(gradient))
        yield point[None]


ATTACK = Attack(spsa, Access.SCORES, norms=("linf", "l2"), queries=lambda _: 20_000)
