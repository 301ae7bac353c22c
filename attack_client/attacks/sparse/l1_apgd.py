"""APGD in the intersection of an L1 ball with [0,1] (Croce and Hein 2021)."""

from collections.abc import Callable

import torch
from torch import Tensor

from attack_client.attacks.sparse.l1_projection import project_onto_l1_box
from attack_client.engine.gradient_contract import GradientTask

_PHASES = ((3, 0.3), (2, 0.6), (1, 1.0))  # Each radius in eps, and the fraction of the queries spent at its end.
_CHECKPOINT_FRACTION = 0.04  # Of a phase's steps.
_INITIAL_DENSITY = 0.2  # The fraction of the values that a step changes.
_DECAY, _MIN_STEP_SIZE, _STABLE_DENSITY_RATIO = 1.5, 0.1, 0.95


def run_l1_apgd(task: GradientTask, objective: Callable[[Tensor], tuple[Tensor, Tensor]], steps: int) -> None:
    """Maximize `objective` from a random point in balls of 3, 2 and 1 eps, with `steps` + 1 gradients in all."""
    perturbations, query_count = task.sample_random_points() - task.images, 0
    for scale, end_fraction in _PHASES:
        phase_queries = int(end_fraction * (steps + 1)) - query_count
        perturbations = _run_phase(task, objective, perturbations, scale * task.eps, phase_queries)
        query_count += phase_queries


def _run_phase(
    task: GradientTask,
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    radii: Tensor,
    query_count: int,
) -> Tensor:
    """Run `query_count` steps on `objective` from the perturbation `start`, and return the best one within `radii`.

    The step size falls while the best one's sparsity is stable.
    """
    images, value_count = task.images, start.shape[1:].numel()
    best_perturbations = perturbations = project_onto_l1_box(start, images, radii)
    best_values, best_gradients = torch.full_like(radii, -torch.inf), torch.zeros_like(images)
    step_sizes, counts = radii, (_count_nonzero(perturbations) / _DECAY).clip(1, _INITIAL_DENSITY * value_count)
    for step in range(1, query_count + 1):
        values, gradients = objective(images + perturbations)
        is_better = values.view_as(radii) > best_values
        best_values = values.view_as(radii).where(is_better, best_values)
        best_perturbations = perturbations.where(is_better, best_perturbations)
        best_gradients = gradients.where(is_better, best_gradients)
        if step > 1 and step % max(int(_CHECKPOINT_FRACTION * query_count), 1) == 0:
            previous_counts, counts = counts, (_count_nonzero(best_perturbations) / _DECAY).clip(min=1)
            is_sparser = counts < _STABLE_DENSITY_RATIO * previous_counts
            step_sizes = radii.where(is_sparser, (step_sizes / _DECAY).maximum(_MIN_STEP_SIZE * radii))
            perturbations = best_perturbations.where(is_sparser, perturbations)
            gradients = best_gradients.where(is_sparser, gradients)
        directions = _compute_sparse_sign(gradients, counts)
        perturbations = project_onto_l1_box(perturbations + step_sizes * directions, images, radii)
    return best_perturbations


def _count_nonzero(perturbations: Tensor) -> Tensor:
    """Return each row's number of nonzero values, N×1×1×1, as floats."""
    return (perturbations != 0).sum(dim=(1, 2, 3), keepdim=True, dtype=perturbations.dtype)


def _compute_sparse_sign(gradients: Tensor, counts: Tensor) -> Tensor:
    """Return the signs of each row's `counts` largest gradient values, scaled to an L1 norm of 1."""
    magnitudes, indices = gradients.abs(), counts.view(-1, 1).long() - 1
    thresholds = magnitudes.flatten(1).topk(int(indices.max()) + 1).values.gather(1, indices).view_as(counts)
    signs = gradients.sign() * (magnitudes >= thresholds)
    return signs / _count_nonzero(signs).clip(min=1)
