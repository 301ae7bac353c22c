"""The search of `auto-label` with surrogates, whose gradients are priors for the victim's."""

from collections.abc import Callable
from math import sqrt

import numpy as np

from attack_client.attacks.decision.boundary_search import bisect_to_boundary, find_starting_point
from attack_client.attacks.decision.boundary_tracking import track_boundary
from attack_client.attacks.decision.posterior_tracking import track_posterior_mean
from attack_client.attacks.decision.start_direction import START_TOLERANCE, find_start_direction
from attack_client.attacks.decision.surrogate_start import (
    Ray,
    compute_margin_weights,
    compute_perturbation,
    compute_transfer_weights,
    find_transfer_ray,
    query_ensemble_gradient,
    query_unit_gradient,
    refine_ray,
    select_rival_class,
)
from attack_client.engine.contract import Search, Step, Task
from attack_client.engine.norms import L2_NORM
from attack_client.engine.result import StopReason
from zoogate.arrays import Floats

# These were tuned on `cnn_a_pgd_linf2`, `convex_small_l2_36` and a small natural CNN.
_PRIOR_GRADIENT_COUNT, _RANDOM_LOGIT_WEIGHT = 16, 0.5
_TEXTURE_ALIGNMENT = 5  # The best texture's cosine with the victim's gradient, times √(C·H·W).
_MAX_START_COSINE = 0.9
_MAX_LINF_TRANSFER_RATIO = 0.6  # Of the radius of a useful transfer ray to that of the best texture.


def search_with_surrogates(task: Task, run_targeted_search: Callable[[Task, Floats], Search]) -> Search:
    """Start from the surrogates' gradients, and then estimate the victim's with their statistics as the prior.

    For L2, `run_targeted_search` continues instead if there is a target, and else `track_boundary` if a start without
    surrogates is nearer. Return NO_START without any adversarial point. Return None if the surrogates have no gradient,
    which costs the victim no query, or if they are too poor for an untargeted L∞ search.
    """
    clean_gradient = yield from query_ensemble_gradient(task, np.zeros_like(task.image), compute_transfer_weights(task))
    if not clean_gradient.any():
        return None
    task.set_stage("auto-label-transfer")
    transfer_ray = yield from find_transfer_ray(task, clean_gradient)
    if transfer_ray:
        if task.criterion.target is None:
            transfer_ray = yield from select_rival_class(task, transfer_ray)
        transfer_ray = yield from refine_ray(task, transfer_ray)

    task.set_stage("auto-label-priors")
    texture_ray = yield from _find_ray_without_surrogates(task)
    rays = [ray for ray in (transfer_ray, texture_ray) if ray]
    if not rays:
        return StopReason.NO_START
    ray = min(rays, key=lambda ray: ray.radius)
    if task.norm is L2_NORM and (task.criterion.target is not None or ray is texture_ray):
        # The usual L2 searches are faster with poor surrogates, and more reliable on a target's curved boundary.
        task.set_stage("auto-label")
        start = (task.image + ray.radius * compute_perturbation(task, ray.gradient)).clip(0, 1)
        return (yield from (track_boundary if task.criterion.target is None else run_targeted_search)(task, start))
    is_poor = texture_ray is not None and ray.radius > _MAX_LINF_TRANSFER_RATIO * texture_ray.radius
    if task.norm is not L2_NORM and task.criterion.target is None and is_poor:
        task.set_stage("auto-label")
        return None
    # On a planar boundary, a ray's cosine with the gradient is inversely proportional to its radius.
    cosine = min(_TEXTURE_ALIGNMENT / sqrt(task.image.size) * rays[-1].radius / ray.radius, _MAX_START_COSINE)
    prior_gradients = yield from _query_prior_gradients(task, ray)
    return (yield from track_posterior_mean(task, ray.gradient, ray.radius, cosine, prior_gradients))


def _find_ray_without_surrogates(task: Task) -> Step[Ray | None]:
    """Query the victim for the start that `auto-label` uses without surrogates, and return the ray through it.

    Return None if there is no start, if it is the clean image, or if its label is unusable.
    """
    point = yield from find_starting_point(task)
    if point is None:
        return None
    if task.criterion.target is None:
        point, _ = yield from find_start_direction(task, point)
    else:
        point = yield from bisect_to_boundary(task, point, START_TOLERANCE)
    perturbation = point - task.image
    radius = task.norm.compute_norm(perturbation).item()
    label = int((yield point[None]).labels[0])
    return Ray(perturbation, radius, label) if radius and label >= 0 else None


def _query_prior_gradients(task: Task, ray: Ray) -> Step[list[Floats]]:
    """Return the surrogates' gradients of the margin plus random logits, at random points of `ray`."""
    margin_weights, rng = compute_margin_weights(task, ray.rival_class), task.rng
    noise_scale = _RANDOM_LOGIT_WEIGHT * sqrt(10 / task.class_count)
    perturbation = ray.radius * compute_perturbation(task, ray.gradient)
    gradients = []
    for index in range(_PRIOR_GRADIENT_COUNT):
        noise = rng.standard_normal(task.class_count, np.float32)
        weights = rng.standard_normal() * margin_weights + noise_scale * noise
        offset = rng.uniform(0, 0.7) * perturbation
        gradients.append((yield from query_unit_gradient(task, index % task.surrogate_count, offset, weights)))
    return gradients
