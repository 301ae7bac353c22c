"""Each baseline attack, with the strongest settings found for its query budget.

A recipe may return its final points, which the worker evaluates. Otherwise the query counter has seen them.
"""

from itertools import product
from math import inf
from types import SimpleNamespace
from typing import Any

import foolbox
import numpy as np
import torch
import torchattacks
from adv_lib.attacks import carlini_wagner_l2
from adv_lib.attacks import fmn as fast_minimum_norm
from torch import Tensor, nn

from benchmarks.peers.original_code import adapt_model, import_original_module
from benchmarks.peers.query_counter import NORM_ORDERS

_NORM_NAMES: Any = {"linf": "Linf", "l2": "L2", "l1": "L1"}


def _run_foolbox(
    name: str, model: nn.Module, images: Tensor, labels: Tensor, eps: float | None, **settings: Any
) -> Any:
    attack = getattr(foolbox.attacks, name)(**settings)
    foolbox_model = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    try:
        return attack.run(foolbox_model, images, labels, **({"epsilon": eps} if eps else {}))
    except ValueError:  # An error with another cause recurs in the second run.
        if not isinstance(attack, foolbox.attacks.BoundaryAttack | foolbox.attacks.HopSkipJumpAttack):
            raise
    # A decision-based attack fails to start if noise has the image's class. Start it from a solid colour instead.
    solid_images = (torch.tensor(rgb).view(1, 3, 1, 1).expand_as(images) for rgb in product((0.0, 1.0), repeat=3))
    starting_points = next(image for image in solid_images if model(image).argmax() != labels)
    return attack.run(foolbox_model, images, labels, starting_points=starting_points)


def run_fgsm(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return _run_foolbox(f"{_NORM_NAMES[norm]}FastGradientAttack", model, images, labels, eps)


def run_bim(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return _run_foolbox(
        f"{_NORM_NAMES[norm]}BasicIterativeAttack", model, images, labels, eps, rel_stepsize=0.25, steps=20
    )


def run_mim(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return _run_foolbox(
        f"{_NORM_NAMES[norm]}MomentumIterativeFastGradientMethod",
        model,
        images,
        labels,
        eps,
        rel_stepsize=0.25,
        steps=20,
    )


def run_pgd(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return _run_foolbox(
        f"{_NORM_NAMES[norm]}ProjectedGradientDescentAttack", model, images, labels, eps, rel_stepsize=0.25, steps=20
    )


def run_torchattacks_pgd(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return torchattacks.PGD(model, eps, eps / 4, 20)(images, labels)


def run_apgd(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return torchattacks.APGD(model, _NORM_NAMES[norm], eps, steps=100, loss="ce")(images, labels)


def run_apgd_dlr(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return torchattacks.APGD(model, _NORM_NAMES[norm], eps, steps=100, loss="dlr")(images, labels)


def run_apgd_targeted(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return torchattacks.APGDT(model, _NORM_NAMES[norm], eps, steps=100)(images, labels)


def run_autoattack(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    from pyautoattack import AutoAttack

    return AutoAttack(model, eps=eps, norm=_NORM_NAMES[norm], seed=0).run_standard_evaluation(images, labels)[0]


def run_deepfool(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    _run_foolbox(f"{_NORM_NAMES[norm]}DeepFoolAttack", model, images, labels, None)


def run_cw(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    carlini_wagner_l2(
        model, images, labels, initial_const=0.1, binary_search_steps=6, max_iterations=100, abort_early=False
    )


def run_ead(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    budget = {"binary_search_steps": 6, "steps": 100, "abort_early": False}
    _run_foolbox("EADAttack", model, images, labels, None, initial_const=1.0, decision_rule="L1", **budget)


def run_fmn(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> Any:
    return fast_minimum_norm(model, images, labels, NORM_ORDERS[norm], False, 100, 10.0 if norm == "linf" else 1.0)


def run_dim(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    return torchattacks.DIFGSM(model, eps, 0.15 * eps, 10, decay=1, resize_rate=0.85, diversity_prob=0.7)(
        images, labels
    )


def run_ti(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    """The default kernel size of 15 suits 224×224 images, and is much weaker at 32×32."""
    return torchattacks.TIFGSM(model, eps, 0.15 * eps, 10, 1, len_kernel=3, resize_rate=0.85, diversity_prob=0.7)(
        images, labels
    )


def run_square(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    seed = int(np.random.randint(2**31))
    return torchattacks.Square(model, _NORM_NAMES[norm], eps, 5000, p_init=0.05 if norm == "linf" else 0.1, seed=seed)(
        images, labels
    )


def run_spsa(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Any:
    class SpsaWithIterateQueries(torchattacks.SPSA):  # type: ignore[misc]
        def spsa_grad(self, points: Tensor, *arguments: Any) -> Any:
            model(points)  # The original never queries an iterate, so it could not stop at the first success.
            return super().spsa_grad(points, *arguments)

    return SpsaWithIterateQueries(model, eps, delta=1e-3, lr=0.3 * eps, nb_iter=1000, nb_sample=50)(images, labels)


def run_zoo(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    from art.attacks.evasion import ZooAttack
    from art.estimators.classification import PyTorchClassifier

    network = nn.Sequential(nn.Hardtanh(0, 1), model, nn.LogSoftmax(dim=1))  # ART's probes exceed [0,1].
    classifier = PyTorchClassifier(network, nn.NLLLoss(), images.shape[1:], 10, clip_values=(0, 1), device_type="cpu")
    options = {"abort_early": False, "use_resize": False, "use_importance": False, "verbose": False}
    attack = ZooAttack(classifier, learning_rate=0.005, max_iter=1000, initial_const=10.0, variable_h=1e-3, **options)
    attack.generate(images.numpy(), labels.numpy())


def run_boundary(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    _run_foolbox("BoundaryAttack", model, images, labels, None)


def run_hopskipjump(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    _run_foolbox("HopSkipJumpAttack", model, images, labels, None, constraint=norm)


def run_art_hopskipjump(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import PyTorchClassifier

    shape, classes = images.shape[1:], model(images).shape[1]
    classifier = PyTorchClassifier(model, nn.NLLLoss(), shape, classes, clip_values=(0, 1), device_type="cpu")
    HopSkipJump(classifier, norm=NORM_ORDERS[norm], verbose=False).generate(images.numpy())


def run_original_rays(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    """RayS by its authors, without early stopping."""
    module = import_original_module("RayS", "RayS_Single")
    with adapt_model(model) as victim:
        module.RayS(victim, early_stopping=False)(images, labels)


def run_original_adba(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    """ADBA by its authors, with midpoint bisection. Its median search repeats forever on two near-equal directions."""
    module = import_original_module("ADBA/code", "ADBA")
    settings = SimpleNamespace(channels=3, initDir=1, offspringN=2, binaryM=0, budget=inf)
    with adapt_model(model) as victim:
        module.ATK_ADBA(victim, images, 0, labels, 0, 0, 8, settings)


def run_original_cgba(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    """CGBA by its authors. As in TtBA's code, only ImageNet images get low-frequency probes."""
    module = import_original_module("CGBA", "proposed_attack")
    settings = {"dim_reduc_factor": 4 if images.shape[-1] >= 224 else 1, "attack_method": "CGBA"}
    with adapt_model(model) as victim:
        module.Proposed_attack(victim, images, [0], [1], torch.zeros(1), torch.ones(1), **settings).Attack()


def run_original_ttba(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> None:
    """TtBA by its authors, without early stopping."""
    module = import_original_module("TtBA", "TtBA")
    with adapt_model(model) as victim:
        module.Attacker(SimpleNamespace(budget=10_000, epsilon=0, early=0), victim, images, 0).attack()


def run_gradients(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None) -> Tensor:
    """Compute eight gradients of each image."""
    for _ in range(8):
        points = images.clone().requires_grad_()
        torch.autograd.grad(nn.functional.cross_entropy(model(points), labels, reduction="sum"), points)
    return images
