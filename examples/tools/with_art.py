"""ART against an endpoint: PGD with gradient access, Square with scores, and HopSkipJump with labels."""

from art.attacks.evasion import HopSkipJump, ProjectedGradientDescent, SquareAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn


def run_attack(module: nn.Module, images: Tensor, labels: Tensor, eps: float, access: str, class_count: int) -> None:
    shape = tuple(images.shape[1:])
    model = PyTorchClassifier(module, nn.CrossEntropyLoss(), shape, class_count, clip_values=(0, 1), device_type="cpu")
    if access == "gradient":
        attack = ProjectedGradientDescent(model, eps=eps, eps_step=eps / 4, max_iter=20, verbose=False)
    elif access == "scores":
        attack = SquareAttack(model, eps=eps, max_iter=1000, verbose=False)
    else:
        attack = HopSkipJump(model, norm="inf", max_iter=10, verbose=False)
    attack.generate(images.numpy(), labels.numpy())
