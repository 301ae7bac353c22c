"""torchattacks against an endpoint: PGD with gradient access, and Square with scores. It cannot use labels alone."""

import torchattacks
from torch import Tensor, nn


def run_attack(module: nn.Module, images: Tensor, labels: Tensor, eps: float, access: str, class_count: int) -> None:
    if access == "gradient":
        torchattacks.PGD(module, eps=eps, alpha=eps / 4, steps=20)(images, labels)
    else:
        torchattacks.Square(module, eps=eps, n_queries=1000)(images, labels)
