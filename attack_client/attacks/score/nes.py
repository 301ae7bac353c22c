"""Natural evolution strategies (NES)."""

from collections import deque

import numpy as np

from attack_client.attacks.components.parameter_types import Fraction, Positive, SampleCount, StepSize
from attack_client.attacks.score.queries import estimate_gradient
from attack_client.engine.contract import Attack, Search, Task
from zoogate.access import Access
from zoogate.arrays import Floats

_PLATEAU_LENGTH = 20  # In iterations.


def nes(
    task: Task,
    *,
    samples: SampleCount = 100,
    sigma: Positive = 1e-3,
    step_size: StepSize = 0.3,
    momentum: Fraction = 0.9,
) -> Search:
    """Projected steepest ascent with momentum, on a gradient estimated from Gaussian probes (Ilyas et al. 2018).

    `sigma` is the probes' standard deviation. `step_size` is a multiple of eps, and is halved on each plateau, down to
    a tenth. An iteration costs `samples` + 1 queries. `momentum` is the decay of earlier gradients.
    """

    def sample_gaussian_noise(*shape: int) -> Floats:
        return task.rng.standard_normal(shape, np.float32)

    min_step_size = step_size / 10
    point, velocity = task.image, np.zeros_like(task.image)
    recent_margins = deque[float](maxlen=_PLATEAU_LENGTH)
    while True:
        gradient = yield from estimate_gradient(task, point, sample_gaussian_noise, samples, sigma)
        velocity = momentum * velocity + gradient
        point = task.project(point + step_size * task.eps * task.norm.compute_steepest_direction(velocity))
        result = yield point[None]
        recent_margins.append(result.loss[0])
        if len(recent_margins) == _PLATEAU_LENGTH and recent_margins[-1] < recent_margins[0]:
            step_size = max(step_size / 2, min_step_size)
            recent_margins.clear()


ATTACK = Attack(nes, Access.SCORES, norms=("linf", "l2"), queries=lambda _: 20_000)
