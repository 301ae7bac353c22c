"""Deep Defense."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from model_training.inner_attacks import use_eval_mode
from model_training.recipes.contract import Recipe, Schedule, TrainingStep, Weight
from zoogate.settings import Count


def compute_loss(
    step: TrainingStep, *, weight: Weight = 15.0, reward: Weight = 25.0, penalty: Weight = 5.0, rivals: Count = 9
) -> Tensor:
    """Lengthen DeepFool's L2 step for correctly classified images, and shorten it for others (Yan et al. 2018).

    The regularizer is `weight` × exp(c × the step's length relative to the image's), where c is −`reward` for a
    correctly classified image, and `penalty` for another. The step goes to the nearest of the `rivals` next likeliest
    classes or, for a misclassified image, to its label.
    """
    images = step.images.detach().requires_grad_()
    with use_eval_mode(step.network):
        logits = step.compute_logits(images)
    predictions, *candidate_classes = logits.topk(min(rivals + 1, step.class_count), dim=1).indices.T

    def compute_boundary_distance(classes: Tensor, *, create_graph: bool) -> Tensor:
        """Return the distance to the linearized boundary between `predictions` and `classes`."""
        margins = (logits.gather(1, predictions[:, None]) - logits.gather(1, classes[:, None]))[:, 0]
        (gradients,) = torch.autograd.grad(margins.sum(), images, retain_graph=True, create_graph=create_graph)
        distances: Tensor = margins / (gradients.flatten(1).square().sum(dim=1) + 1e-12).sqrt()
        return distances

    distances = [compute_boundary_distance(classes, create_graph=False).detach() for classes in candidate_classes]
    nearest_classes = torch.stack(candidate_classes).gather(0, torch.stack(distances).argmin(dim=0)[None])[0]
    is_correct = predictions == step.labels
    step_lengths = compute_boundary_distance(nearest_classes.where(is_correct, step.labels), create_graph=True)
    relative_lengths: Tensor = (step_lengths / step.images.flatten(1).norm(dim=1).clamp(min=1)).clamp(max=1)
    exponents = relative_lengths * torch.where(is_correct, -reward, penalty)
    return cross_entropy(logits, step.labels) + weight * exponents.exp().mean()


RECIPE = Recipe(
    compute_loss, Schedule(5, 0.002, milestones=(0.8,), batch_size=100), fine_tunes=True, requires_float32=True
)
