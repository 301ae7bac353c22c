"""Foolbox against an endpoint: PGD with gradient access, and HopSkipJump otherwise."""

import foolbox
from torch import Tensor, nn


def run_attack(module: nn.Module, images: Tensor, labels: Tensor, eps: float, access: str, class_count: int) -> None:
    model = foolbox.PyTorchModel(module, bounds=(0, 1), device="cpu")
    if access == "gradient":
        foolbox.attacks.LinfPGD(steps=20)(model, images, labels, epsilons=eps)
    else:
        foolbox.attacks.HopSkipJumpAttack(steps=10, constraint="linf")(model, images, labels, epsilons=eps)
