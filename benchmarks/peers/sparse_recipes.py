"""The baselines for L0, L1 and patches. Their keyword arguments are the settings that `benchmarks.tuning` selects."""

import os
import sys
from typing import Any

import foolbox
import numpy as np
import torch
from adv_lib.attacks import sigma_zero
from torch import Tensor, nn


class _RepeatedRowCache(nn.Module):
    """Queries only the rows that differ from the previous call's, since Foolbox repeats those that it has finished."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._points = self._logits = torch.empty(0)
        self.eval()

    def forward(self, points: Tensor) -> Tensor:
        if points.shape != self._points.shape:
            self._logits = self._model(points)
        else:
            is_changed = (points != self._points).flatten(1).any(dim=1)
            if is_changed.any():
                self._logits[is_changed] = self._model(points[is_changed])
        self._points = points.clone()
        return self._logits.clone()


def run_sigma_zero(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None, *, steps: int, rate: float, threshold: float
) -> None:
    sigma_zero(model, images, labels, steps, rate, τ_0=threshold)


def run_pointwise(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: None, *, noise_steps: int) -> None:
    """The bisection of the remaining values is left out, since it changes no pixel count."""
    foolbox_model = foolbox.PyTorchModel(_RepeatedRowCache(model), (0, 1), device="cpu")
    starts = foolbox.attacks.SaltAndPepperNoiseAttack(noise_steps).run(foolbox_model, images, labels)
    has_start = (starts != images).flatten(1).any(dim=1)
    attack = foolbox.attacks.PointwiseAttack(l2_binary_search=False)
    attack.run(foolbox_model, images[has_start], labels[has_start], starting_points=starts[has_start])


def run_l1_apgd(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, *, steps: int, runs: int
) -> None:
    """AutoAttack's APGD-CE with `runs` restarts, and its APGD-T with `runs` targets. `standard` has 5 of 100 steps."""
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, eps=eps, norm="L1", seed=0)
    attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    attack.apgd.n_restarts = attack.apgd_targeted.n_target_classes = runs
    attack.apgd.n_iter_orig = attack.apgd_targeted.n_iter_orig = steps
    attack.run_standard_evaluation(images, labels)


def run_l1_square(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, *, queries: int, area: float
) -> None:
    from pyautoattack.square import SquareAttack

    SquareAttack(model, "L1", queries, eps, area, device="cpu").perturb(images, labels)


def run_sparse_rs(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    norm: str,
    eps: float,
    *,
    queries: int,
    alpha: float,
    location_period: int | None = None,
) -> None:
    """The authors' code, which is not a package. ZOOGATE_SPARSE_RS names a clone of github.com/fra31/sparse-rs."""
    sys.path.append(os.environ["ZOOGATE_SPARSE_RS"])
    from rs_attacks import RSAttack  # type: ignore[import-not-found]

    norm_name, pixel_count = ("L0", int(eps)) if norm == "l0" else ("patches", int(eps) ** 2)
    # Up to a side of 4, the default `random_squares` paints single pixels too, and takes much longer.
    options = {"verbose": False, "init_patches": "random", "update_loc_period": location_period}
    RSAttack(model, norm_name, queries, pixel_count, alpha, **options).perturb(images, labels)


def run_art_patch(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    norm: str,
    eps: float,
    *,
    stride: int,
    steps: int,
    rate: float,
    optimizer: str,
) -> None:
    """ART's patch, optimized for each image alone, at each location of a grid from the center outwards.

    Its default is one patch for all images at random rotations, scales and locations, which is far weaker.
    """
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    class PatchPerImage(AdversarialPatchPyTorch):  # type: ignore[misc]
        """ART's loss and update on a batch. A patch is pasted without ART's resampling, which only blurs it."""

        def __init__(self, image_count: int, **options: Any) -> None:
            super().__init__(classifier, batch_size=image_count, **options)
            self._patch.data = self._patch.data.repeat(image_count, 1, 1, 1)

        def _random_overlay(self, images: Tensor, patch: Tensor, **_: Any) -> Tensor:
            (left, top), points = self.patch_location, images.clone()
            points[..., top : top + side, left : left + side] = patch
            return points

    side, shape = int(eps), images.shape[1:]
    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1), device_type="cpu")
    max_offset = shape[1] - side
    offsets = range(max_offset % stride // 2, max_offset + 1, stride)
    locations = [(left, top) for top in offsets for left in offsets]
    locations.sort(key=lambda location: sum((offset - max_offset / 2) ** 2 for offset in location))
    options = {"rotation_max": 0.0, "patch_type": "square", "targeted": False, "verbose": False, "max_iter": steps}
    options |= {"patch_shape": (shape[0], side, side), "optimizer": optimizer, "learning_rate": rate}
    points, classes = images.numpy(), labels.numpy()
    is_robust = classifier.predict(points).argmax(axis=1) == classes
    for location in locations:
        points, classes = points[is_robust], classes[is_robust]
        if not len(points):
            return
        attack = PatchPerImage(len(points), patch_location=location, **options)
        attack.generate(points, np.eye(10)[classes], shuffle=False)
        is_robust = classifier.predict(attack.apply_patch(points, scale=1)).argmax(axis=1) == classes
