"""NATTACK."""

from functools import partial

import numpy as np

from attack_client.attacks.components.parameter_types import Positive, SampleCount, SideLength
from attack_client.attacks.components.priors import get_grid_shape
from attack_client.attacks.score.queries import query_margins
from attack_client.engine.contract import Attack, Search, Task
from attack_client.engine.resizing import resize_images
from zoogate.access import Access
from zoogate.arrays import Floats

# tanh saturates at 0 and 1, so a pixel that is nearer to them than this moves like a pixel at this distance.
_SATURATION_MARGIN = 0.15


def nattack(
    task: Task, *, samples: SampleCount = 100, sigma: Positive = 0.1, rate: Positive = 0.02, side: SideLength = 32
) -> Search:
    """Learn the mean of a Gaussian distribution whose samples are adversarial (Li et al. 2019).

    The distribution has the standard deviation `sigma`, in tanh space on a grid of at most `side`. `rate` is the
    learning rate. An iteration costs `samples` + 1 queries.
    """
    grid_shape = get_grid_shape(task.image, side)
    unsaturated_image = task.image.clip(_SATURATION_MARGIN, 1 - _SATURATION_MARGIN)
    latent_image = np.arctanh(2 * unsaturated_image - 1)
    offset = task.image - unsaturated_image + 0.5

    def decode_points(latents: Floats, rows: slice) -> Floats:
        """Map those `rows` of `latents`, from the grid in tanh space, to images inside the ball."""
        upsampled = resize_images(latents[rows], *task.image.shape[1:])
        return task.project(np.tanh(latent_image + upsampled) / 2 + offset)

    mean = 0.001 * task.rng.standard_normal(grid_shape, np.float32)
    while True:
        noise = task.rng.standard_normal((samples, *grid_shape), np.float32)
        margins = yield from query_margins(task, samples, partial(decode_points, mean + sigma * noise))
        z_scores = (margins - margins.mean()) / (margins.std() + 1e-7)
        mean += rate / (samples * sigma) * np.tensordot(z_scores, noise, 1)
        yield decode_points(mean[None], slice(1))


ATTACK = Attack(nattack, Access.SCORES, norms=("linf", "l2"), queries=lambda _: 20_000, revision=2)
