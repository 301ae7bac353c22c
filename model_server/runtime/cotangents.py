"""The derivatives of the named losses with respect to the logits, in few kernel launches."""

import torch
from torch import Tensor

from zoogate.losses import Loss


def compute_cotangent(loss: Loss, logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return the gradient of each row's `loss(logits, labels, targets)` with respect to its logits, as N×classes."""
    if loss == Loss.DLR:
        logits = logits.detach().requires_grad_()
        return torch.autograd.grad(loss(logits, labels, targets).sum(), logits)[0]
    classes = (labels if targets is None else targets)[:, None]
    if loss == Loss.CROSS_ENTROPY:
        # The sum of the other probabilities stays accurate where 1 - p[class] would round to zero.
        other_scores = logits.softmax(dim=1).scatter_(1, classes, 0)
        cotangent = other_scores.scatter_(1, classes, -other_scores.sum(dim=1, keepdim=True))
    else:
        other_scores = logits.scatter(1, classes, -torch.inf)
        if loss == Loss.MARGIN:  # Equal maxima share the gradient.
            other_scores = torch.where(other_scores < other_scores.amax(dim=1, keepdim=True), -torch.inf, other_scores)
        cotangent = other_scores.softmax(dim=1).scatter_(1, classes, -1)
    return cotangent if targets is None else cotangent.neg_()
