"""The subroutines of decision-based attacks: initialization, binary search, and estimating the boundary's normal."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import sqrt

import numpy as np

from attack_client.engine.contract import Step, Task
from attack_client.engine.norms import project_to_feasible_set
from zoogate.arrays import Floats

_NOISE_START_COUNT, _DATASET_START_COUNT, _COLOR_START_COUNT = 5, 50, 45
# A bisection needs more only if a stochastic model has answered "adversarial" for the clean image itself.
MAX_BISECTION_STEPS = 32

DirectionSampler = Callable[[int], Floats]  # Returns that many random directions, in a new array.


def query_is_adversarial(point: Floats) -> Step[bool]:
    """Spend one query on `point`, and return whether it meets the attack's criterion."""
    result = yield point[None]
    return bool(result.adversarial[0])


def find_starting_point(task: Task) -> Step[Floats | None]:
    """Return an adversarial image at any distance, or None if 100 queries find none."""
    for point in iterate_starting_points(task):
        if (yield from query_is_adversarial(point)):
            return point
    return None


def iterate_starting_points(task: Task) -> Iterator[Floats]:
    """Yield uniform noise, images of the dataset and solid colours. A targeted attack tries the dataset first.

    A model gives nearly all noise the same label, so there are few noise images.
    """
    rng, shape = task.rng, task.image.shape
    is_targeted = task.criterion.target is not None
    noise_images = (rng.random(shape, np.float32) for _ in range(_NOISE_START_COUNT))
    if not is_targeted:
        yield from noise_images
    yield from islice(task.iterate_other_images(), _DATASET_START_COUNT)
    if is_targeted:
        yield from noise_images
    for _ in range(_COLOR_START_COUNT):
        yield np.broadcast_to(rng.random((shape[0], 1, 1), np.float32), shape)


def bisect_to_boundary(task: Task, adversarial_point: Floats, precision: float) -> Step[Floats]:
    """Return the nearest adversarial projection of `adversarial_point` onto a ball around the clean image.

    The binary search over the radius ends at the relative error `precision`. It queries the victim once per step.
    """
    lower_radius, upper_radius = 0.0, task.norm.compute_norm(adversarial_point - task.image).item()
    boundary_point = adversarial_point
    for _ in range(MAX_BISECTION_STEPS):
        if upper_radius - lower_radius <= precision * upper_radius:
            break
        radius = (lower_radius + upper_radius) / 2
        candidate = project_to_feasible_set(task.norm, adversarial_point, task.image, radius)
        if (yield from query_is_adversarial(candidate)):
            upper_radius, boundary_point = radius, candidate
        else:
            lower_radius = radius
    return boundary_point


def estimate_boundary_normal(
    task: Task, point: Floats, sample_directions: DirectionSampler, probe_length: float, probe_count: int
) -> Step[Floats]:
    """Return a Monte Carlo estimate of the boundary's normal at `point`, towards the adversarial side, unnormalized.

    It is the sum of the probes' offsets, each signed by its side of the boundary, with the mean sign subtracted as a
    baseline (Chen et al. 2020). It queries the victim at `probe_count` points, `probe_length` from `point` along
    `sample_directions`.
    """
    signed_sum, offset_sum, sign_sum = np.zeros_like(point), np.zeros_like(point), 0.0
    for start in range(0, probe_count, task.max_batch_size):
        probes = sample_directions(min(task.max_batch_size, probe_count - start))
        lengths = np.sqrt(np.einsum("nchw,nchw->n", probes, probes))
        probes *= task.clamp_probe_norm(probe_length) / lengths[:, None, None, None]
        probes += point
        probes.clip(0, 1, out=probes)
        result = yield probes
        signs = np.where(result.adversarial, np.float32(1), np.float32(-1))
        batch_signed_sum, batch_offset_sum = np.tensordot(np.stack([signs, np.ones_like(signs)]), probes - point, 1)
        signed_sum += batch_signed_sum
        offset_sum += batch_offset_sum
        sign_sum += float(signs.sum())
    if abs(sign_sum) == probe_count:  # All probes are on one side, so the baseline would cancel the estimate.
        return signed_sum
    return signed_sum - sign_sum / probe_count * offset_sum


def compute_l2_length(vector: Floats) -> float:
    """Return the L2 norm, at least 1e-15. It takes one NumPy call where `L2_NORM` takes several."""
    return sqrt(max(float(np.vdot(vector, vector)), 1e-30))
