"""Finds a ray to the decision boundary from surrogates' gradients, with a few label queries."""

from itertools import cycle
from typing import NamedTuple

import numpy as np

from attack_client.attacks.decision.boundary_search import MAX_BISECTION_STEPS
from attack_client.engine.contract import Step, Task
from attack_client.engine.norms import L2_NORM, LINF_NORM
from zoogate.arrays import Floats

_JITTER_FRACTION = 0.5  # Of the perturbation's length.
_SIGN_SOFTNESS = 0.3  # For L∞, a value below this fraction of the mean magnitude moves its pixel in proportion.
_MIN_RADIUS, _MAX_RADIUS = 0.0025, 0.3  # Of the transfer path, as fractions of the norm's diameter.
_RADIUS_GROWTH, _TARGETED_RADIUS_GROWTH, _MOMENTUM = 1.5, 1.25, 0.8
_MAX_ENUMERATED_CLASSES = 10
_RADIUS_TOLERANCE = 0.06  # Relative, of a bisection.
_MIN_IMPROVEMENT = 0.04  # Relative, for a ray to replace the best one.
_REFINEMENT_STEP, _REFINEMENT_SWEEPS = 0.6, 2


class Ray(NamedTuple):
    """`compute_perturbation(task, gradient)` × `radius` is adversarial, and gives the label `rival_class`."""

    gradient: Floats
    radius: float
    rival_class: int


def compute_perturbation(task: Task, gradient: Floats) -> Floats:
    """Return the steepest direction of norm 1 for an estimated `gradient`.

    For L∞ it is the sign, except that values below 0.3 of the mean magnitude shrink in proportion.
    """
    if task.norm is not LINF_NORM:
        return task.norm.compute_steepest_direction(gradient)
    return (gradient / max(_SIGN_SOFTNESS * float(abs(gradient).mean()), 1e-30)).clip(-1, 1)


def compute_margin_weights(task: Task, rival_class: int | None) -> Floats:
    """Return the logit weights of `rival_class` minus the label. For None, the mean logit takes the rival's role."""
    weights = np.full(task.class_count, (rival_class is None) / task.class_count, np.float32)
    if rival_class is not None:
        weights[rival_class] = 1
    weights[task.criterion.label] -= 1
    return weights


def query_unit_gradient(task: Task, surrogate_index: int, perturbation: Floats, weights: Floats) -> Step[Floats]:
    """Return a surrogate's gradient at unit L2 length, or zeros if the surrogates' query cap is reached.

    It is taken at a random point near the image plus `perturbation`, where it is less specific to the surrogate.
    """
    if not task.can_query_surrogate(surrogate_index):
        return np.zeros_like(task.image)
    noise = L2_NORM.compute_steepest_direction(task.rng.standard_normal(task.image.shape, np.float32))
    point = task.image + perturbation + _JITTER_FRACTION * L2_NORM.compute_norm(perturbation) * noise
    gradient = yield from task.query_surrogate_gradient(surrogate_index, point.clip(0, 1), weights)
    return L2_NORM.compute_steepest_direction(gradient)


def query_ensemble_gradient(task: Task, perturbation: Floats, weights: Floats) -> Step[Floats]:
    """Query each surrogate's gradient of its logits times `weights`, at the image plus `perturbation`.

    Return the sum of these gradients, each scaled to unit length.
    """
    total = np.zeros_like(task.image)
    for surrogate_index in range(task.surrogate_count):
        total += yield from query_unit_gradient(task, surrogate_index, perturbation, weights)
    return total


def compute_transfer_weights(task: Task) -> Floats:
    """Return the logit weights that lower the label's logit, and raise that of the target if there is one."""
    weights = compute_margin_weights(task, None)
    if task.criterion.target is not None:
        weights += 2 * (compute_margin_weights(task, task.criterion.target) - weights)
    return weights


def find_transfer_ray(task: Task, clean_gradient: Floats) -> Step[Ray | None]:
    """Run momentum ascent on the surrogates at a growing radius, until the victim's label meets the criterion.

    `clean_gradient` is the ensemble's gradient of `compute_transfer_weights`. Each radius costs one victim query.
    Return the first adversarial ray, or None if the radius reaches its limit without one.
    """
    diameter = task.norm.compute_diameter(task.image.shape)
    growth = _RADIUS_GROWTH if task.criterion.target is None else _TARGETED_RADIUS_GROWTH
    gradient, radius, weights = clean_gradient, _MIN_RADIUS * diameter, compute_transfer_weights(task)
    while radius < _MAX_RADIUS * diameter:
        ray = yield from bisect_ray(task, gradient, radius)
        if ray:
            return ray
        perturbation = radius * compute_perturbation(task, gradient)
        gradient = _MOMENTUM * gradient + (yield from query_ensemble_gradient(task, perturbation, weights))
        radius *= growth
    return None


def select_rival_class(task: Task, ray: Ray) -> Step[Ray]:
    """Return the nearest of `ray` and the ensemble's rays towards its class and, if there are few, each other class.

    Each class queries every surrogate twice, and the victim along the resulting ray.
    """
    excluded_classes = (ray.rival_class, task.criterion.label)
    classes = range(task.class_count if task.class_count <= _MAX_ENUMERATED_CLASSES else 0)
    for rival_class in (ray.rival_class, *(index for index in classes if index not in excluded_classes)):
        weights = compute_margin_weights(task, rival_class)
        gradient = yield from query_ensemble_gradient(task, np.zeros_like(task.image), weights)
        gradient += yield from query_ensemble_gradient(
            task, 0.7 * ray.radius * compute_perturbation(task, gradient), weights
        )
        ray = (yield from bisect_ray(task, gradient, (1 - _MIN_IMPROVEMENT) * ray.radius)) or ray
    return ray


def refine_ray(task: Task, ray: Ray) -> Step[Ray]:
    """Turn `ray` towards each surrogate's gradient in turn, and keep the turns that shorten it, as SQBA does.

    So a surrogate's weight grows with its use on this victim. It ends when every surrogate has failed twice in a row.
    Each turn queries one surrogate, and the victim along the turned ray. Return the shortest ray.
    """
    failure_count = 0
    for surrogate_index in cycle(range(task.surrogate_count)):
        sweep = failure_count // task.surrogate_count
        if sweep == _REFINEMENT_SWEEPS:
            break
        perturbation = task.rng.uniform(0.3, 1) * ray.radius * compute_perturbation(task, ray.gradient)
        weights = compute_margin_weights(task, ray.rival_class)
        turn = yield from query_unit_gradient(task, surrogate_index, perturbation, weights)
        gradient = L2_NORM.compute_steepest_direction(ray.gradient) + _REFINEMENT_STEP / (1 + sweep) * turn
        shorter_ray = yield from bisect_ray(task, gradient, (1 - _MIN_IMPROVEMENT) * ray.radius)
        ray, failure_count = (shorter_ray, 0) if shorter_ray else (ray, failure_count + 1)
    return ray


def bisect_ray(task: Task, gradient: Floats, max_radius: float) -> Step[Ray | None]:
    """Bisect along `compute_perturbation(task, gradient)`, and return the shortest adversarial ray, to within 6%.

    Return None, after one query, if the point at `max_radius` is not adversarial.
    """
    perturbation = compute_perturbation(task, gradient)
    ray, lower_radius, radius = None, 0.0, max_radius
    for _ in range(MAX_BISECTION_STEPS):
        result = yield (task.image + radius * perturbation).clip(0, 1)[None]
        if result.adversarial[0]:
            ray = Ray(gradient, radius, int(result.labels[0]))
        else:
            lower_radius = radius
        if ray is None or ray.radius - lower_radius <= _RADIUS_TOLERANCE * ray.radius:
            break
        radius = (lower_radius + ray.radius) / 2 if lower_radius else 0.7 * ray.radius
    return ray
