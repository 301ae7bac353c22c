"""The client's gradient ascent on a network in training. Every image takes every step, and the last iterate is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from attack_client.attacks.gradient.ascent import compute_last_iterate
from attack_client.engine.gradient_contract import FeasibleSet
from attack_client.engine.norms import NORMS
from attack_client.remote.backends.pytorch import compute_input_gradients
from zoogate.losses import Loss


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode within the block, and then restore its mode.

    Batch norm then neither couples the images nor updates its statistics on an attack's steps.
    """
    was_training = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(was_training)


def create_feasible_set(images: Tensor, norm: str, eps: float | Tensor) -> FeasibleSet:
    """Return the points that an attack may reach: the `norm` ball of radius `eps` around each image, within [0,1].

    `eps` is one value, or one for each image. Its random points are seeded from torch's generator.
    """
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    radii = (eps * images.new_ones(len(images))).view(-1, 1, 1, 1)
    return FeasibleSet(images, NORMS[norm], radii, lambda: [rng] * len(images))


def maximize_objective(
    network: nn.Module,
    objective: Callable[[Tensor], Tensor],
    feasible_set: FeasibleSet,
    start: Tensor,
    steps: int,
    step_size: float,
) -> Tensor:
    """Return the detached points after `steps` steps of `step_size` × eps from `start`, in evaluation mode.

    `objective` maps the logits of `network` to one value for each image.
    """

    def compute_gradient(points: Tensor) -> Tensor:
        """Return the gradient of `objective` at `points`, N×C×H×W."""
        _, gradients = compute_input_gradients(network, points, objective)
        return gradients[:, 0]

    with use_eval_mode(network), torch.no_grad():
        return compute_last_iterate(feasible_set, start, compute_gradient, steps, step_size)


def run_fgsm(network: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float | Tensor) -> Tensor:
    """Return untargeted adversarial examples: `images` after one step of length `eps` in `norm`.

    The step ascends the log-odds loss. `eps` is one value, or one for each image.
    """
    objective = partial(Loss.LOG_ODDS, labels=labels, targets=None)
    return maximize_objective(network, objective, create_feasible_set(images, norm, eps), images, 1, 1)


def run_pgd(
    network: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, steps: int, targets: Tensor | None = None
) -> Tensor:
    """Return the last iterate of PGD on the log-odds loss, from a random point of each image's ball.

    The step sizes sum to 2.5 × `eps` (Madry et al. 2018). A single step is 1.25 × `eps` (Wong et al. 2020). With
    `targets`, the attack moves towards those classes, and otherwise away from `labels`.
    """
    feasible_set = create_feasible_set(images, norm, eps)
    objective = partial(Loss.LOG_ODDS, labels=labels, targets=targets)
    start = feasible_set.sample_random_points()
    return maximize_objective(network, objective, feasible_set, start, steps, min(2.5 / steps, 1.25))


def sample_random_targets(labels: Tensor, class_count: int) -> Tensor:
    """Return a uniformly random class for each of `labels`, other than the label itself."""
    return (labels + torch.randint_like(labels, 1, class_count)) % class_count
