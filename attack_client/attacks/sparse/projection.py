"""Projections onto the intersection of an L0 or L1 ball with [0,1], and the smallest example of a linear model.

Projecting onto the ball and then clipping, as is done for L∞ and L2, would leave most of a sparse budget unused.
"""

import torch
from torch import Tensor

from attack_client.attacks.sparse.l1_projection import project_onto_l1_box
from attack_client.engine.norms import L0_NORM, Norm


def project_sparsely(norm: Norm, perturbations: Tensor, images: Tensor, radii: Tensor) -> Tensor:
    """Return the perturbations nearest to `perturbations` that have at most `radii` and keep `images` in [0,1]."""
    if norm is not L0_NORM:
        return project_onto_l1_box(perturbations, images, radii)
    clipped = (images + perturbations).clip_(0, 1).sub_(images)
    # What keeping a pixel takes off the squared distance to `perturbations`.
    savings = (2 * perturbations).sub_(clipped).mul_(clipped).sum(dim=1).flatten(1)
    counts = radii.view(-1, 1).clip(max=savings.shape[1])
    indices = savings.topk(int(counts.max())).indices
    is_kept = torch.arange(1, indices.shape[1] + 1, device=indices.device) <= counts
    mask = torch.zeros_like(savings).scatter_(1, indices, is_kept.to(savings.dtype))
    return clipped.mul_(mask.view_as(images[:, :1]))


def solve_linear_model(norm: Norm, gradients: Tensor, images: Tensor, gaps: Tensor) -> Tensor:
    """Return the N×C×H×W perturbations of the smallest `norm` whose inner products with `gradients` reach `gaps`.

    They keep `images` in [0,1], and `gaps` is N×1×1×1. Where there is no solution, every value is moved to the bound
    that its gradient points to.
    """
    extremes = (gradients.sign() + images).clip(0, 1) - images
    gains = gradients * extremes
    if norm is L0_NORM:
        gains = priorities = gains.sum(dim=1, keepdim=True)
    else:
        priorities = gradients.abs()
    order = priorities.flatten(1).argsort(dim=1, descending=True, stable=True)
    sorted_gains = gains.flatten(1).gather(1, order)
    open_gaps = gaps.view(-1, 1) - (sorted_gains.cumsum(dim=1) - sorted_gains)
    fractions = (open_gaps >= 0).to(gains.dtype) if norm is L0_NORM else open_gaps / sorted_gains.clip(min=1e-30)
    return extremes * torch.empty_like(fractions).scatter_(1, order, fractions.clip(0, 1)).view_as(gains)
