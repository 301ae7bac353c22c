"""AutoAttack against an endpoint: the full ensemble with gradient access, and its Square with scores."""

from pyautoattack import AutoAttack
from torch import Tensor, nn


def run_attack(module: nn.Module, images: Tensor, labels: Tensor, eps: float, access: str, class_count: int) -> None:
    attack = AutoAttack(module, norm="Linf", eps=eps, device="cpu")
    if access == "gradient":
        attack.run_standard_evaluation(images, labels)
    else:
        attack.square.perturb(images, labels)  # The whole evaluation would first check the gradients.
