"""Follows the decision boundary along the mean of a posterior over the victim's gradient."""

from collections.abc import Iterable
from itertools import count
from math import exp, log, sqrt

import numpy as np

from attack_client.attacks.components.gradient_posterior import GradientPosterior
from attack_client.attacks.decision.boundary_search import compute_l2_length
from attack_client.attacks.decision.radius_controller import RadiusController
from attack_client.attacks.decision.surrogate_start import compute_perturbation
from attack_client.engine.contract import Search, Task
from attack_client.engine.norms import LINF_NORM
from zoogate.arrays import Floats

# These were tuned on `cnn_a_pgd_linf2`, `convex_small_l2_36` and a small natural CNN.
_POPULATION_SIZE = 8
_PROBE_SPREAD, _SPREAD_HALVING_QUERIES = 0.7, 2000  # The probes' length, relative to the perturbation's.
_AXIS_QUERY_INTERVAL = 3  # In populations.
_MIN_AXIS_GAIN, _URGENT_AXIS_GAIN = 0.003, 0.05  # Relative. From the second on, a query does not wait for the interval.
_LINF_COVERAGE_EXPONENT = 0.5


class _AxisSearch:
    """Chooses the radii of queries without a probe, which are nearer to the image than the probes are.

    The boundary's curvature offsets them from the probes' radius. A staircase procedure follows that offset.
    """

    def __init__(self, radius: float) -> None:
        self._best_radius, self._log_offset = radius, 0.0

    def propose_radius(self, probe_radius: float, iteration: int) -> float | None:
        """Return `probe_radius` times the offset, kept below the smallest adversarial radius, or None for no query.

        A query is due at every third `iteration`, and whenever it would improve on that radius by more than 5%.
        """
        radius = min(probe_radius * exp(self._log_offset), (1 - _MIN_AXIS_GAIN) * self._best_radius)
        is_due = iteration % _AXIS_QUERY_INTERVAL == 0 or radius < (1 - _URGENT_AXIS_GAIN) * self._best_radius
        return radius if is_due else None

    def record_answer(self, radius: float, probe_radius: float, is_adversarial: bool, log_step: float) -> None:
        """Record the query at `radius`. If adversarial, it is the new best, and the offset falls `log_step` below it.

        A failure raises the offset by `log_step`, unless the best radius had limited `radius`.
        """
        if is_adversarial:
            self._best_radius, self._log_offset = radius, log(radius / probe_radius) - log_step
        elif radius < (1 - _MIN_AXIS_GAIN) * self._best_radius:
            self._log_offset += log_step


def track_posterior_mean(
    task: Task, gradient: Floats, radius: float, cosine: float, prior_gradients: Iterable[Floats] = ()
) -> Search:
    """Shrink the distance along a `GradientPosterior`'s mean, which probes refine, until the driver stops it.

    The mean starts along `gradient`, which is adversarial at `radius`, and whose estimated `cosine` with the victim's
    gradient is in (0,1). `prior_gradients` give the initial variances. A probe is orthogonal to the mean, so its label
    is the sign of the mean's error along it.
    """
    prior_mean = cosine / sqrt(1 - cosine**2) / compute_l2_length(gradient) * gradient
    coverage_exponent = _LINF_COVERAGE_EXPONENT if task.norm is LINF_NORM else 0
    posterior = GradientPosterior(prior_mean, prior_gradients, task.rng, task.image, coverage_exponent)
    shape = task.image.shape
    controller = RadiusController(radius, task.norm.compute_diameter(shape), _POPULATION_SIZE)
    axis_search = _AxisSearch(radius)
    for iteration in count(1):
        mean = posterior.compute_mean()
        mean_length, axis = compute_l2_length(mean), compute_perturbation(task, mean)
        normal = mean.ravel() / mean_length
        probes = posterior.get_next_probes(_POPULATION_SIZE)
        probes -= np.outer(probes @ normal, normal)
        spread = _PROBE_SPREAD / (1 + iteration * _POPULATION_SIZE / _SPREAD_HALVING_QUERIES)
        probe_length = task.clamp_probe_norm(spread * controller.radius * compute_l2_length(axis))
        points = probe_length * probes.reshape(-1, *shape) + controller.radius * axis
        axis_radius = axis_search.propose_radius(controller.radius, iteration)
        if axis_radius:
            points = np.concatenate([points, axis_radius * axis[None]])
        points += task.image
        result = yield points.clip(0, 1, out=points)

        signs = np.where(result.adversarial[: len(probes)], np.float32(1), np.float32(-1))
        mean_sign = float(signs.mean())
        step_size = 0.8 * posterior.probe_deviation / mean_length
        # The more the signs agree, the more they tell of the radius's error, and the less of the gradient.
        posterior.record_signs(signs - mean_sign * abs(mean_sign))
        normal_spread = probe_length / max(controller.radius * float(axis.ravel() @ normal), 1e-30)
        if axis_radius:
            log_step = 0.3 * normal_spread * step_size + 0.002
            axis_search.record_answer(axis_radius, controller.radius, bool(result.adversarial[-1]), log_step)
        # The boundary moves little between two populations, so a low gain filters the noise of `mean_sign`.
        gain = min(0.1 + 2 * step_size / normal_spread, 0.8)
        controller.update_radius(mean_sign, normal_spread, step_size, gain, integral_gain=0.15 * gain**2)
    return None
