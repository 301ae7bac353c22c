"""The patch threat model: its size, its verification, and both attacks against a linear model's closed form."""

import numpy as np
import pytest
import torch

from attack_client.engine.norms import PATCH_NORM
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance
from tests.support import toys
from tests.support.attack_runs import run_local_attack
from tests.support.local_models import NoisyModule, RoundingModule

IMAGES = np.concatenate([toys.make_patch_images(count, side) for count, side in ((4, 1), (4, 2), (2, 3))])
SIDES = np.repeat([1, 2, 3], [4, 4, 2])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_the_size_agrees_with_the_verification_and_bounds_a_projection(convert):
    rng = np.random.default_rng(0)
    perturbations = (rng.normal(size=(200, 3, 6, 9)) * (rng.random((200, 3, 6, 9)) < 0.015)).astype(np.float32)
    expected = [PATCH_NORM.compute_verified_norm(abs(perturbation)) for perturbation in perturbations]
    assert set(expected) == set(range(10))
    assert PATCH_NORM.compute_norm(convert(perturbations)).flatten().tolist() == expected
    sides = rng.integers(1, 10, (200, 1, 1, 1)).astype(np.float32)
    projected = np.asarray(PATCH_NORM.project_onto_ball(convert(perturbations), convert(sides)))
    assert (PATCH_NORM.compute_norm(projected) <= sides).all()
    assert ((projected == perturbations).all(axis=(1, 2, 3)) == (expected <= sides.ravel())).all()


@pytest.mark.parametrize("is_uint8", [False, True])
@pytest.mark.parametrize("pixel", [(0, 1, 4), (1, 5, 4), (2, 3, 2), (0, 3, 6)])
def test_the_verification_rejects_one_pixel_outside_the_patch(pixel, is_uint8):
    image, threat = toys.make_images(1)[0], ThreatModel(PATCH_NORM, 3, is_uint8=is_uint8)
    example = image.copy()
    example[:, 2:5, 3:6] = 1
    assert compute_allowed_distance(example, image, threat) == 3
    example[pixel] = image[pixel] + 1 / 255 if is_uint8 else np.nextafter(image[pixel], 1)
    assert compute_allowed_distance(example, image, threat) is None


@pytest.mark.parametrize("name", ["patch", "auto", "patch-score"])
def test_the_smallest_side_is_exact_on_a_linear_model(tmp_path, name):
    options = {"queries_per_try": 400} if name == "patch-score" else {}
    assert run_local_attack(tmp_path, name, IMAGES, norm="patch", **options).distance.tolist() == SIDES.tolist()


def test_the_first_patch_is_the_optimum_of_a_linear_model(tmp_path):
    """It costs one gradient for each of the three wrong classes, and one query."""
    run = run_local_attack(tmp_path, "patch", IMAGES, eps=2, queries=4)
    assert run.success.tolist() == (SIDES <= 2).tolist()


def test_scores_take_over_from_a_zero_gradient(tmp_path):
    run = run_local_attack(tmp_path, "patch", IMAGES[:8], victim=RoundingModule(), eps=2)
    assert set(run.stage) == {"patch-score"}
    assert run.success.all()


@pytest.mark.parametrize("name", ["patch", "patch-score"])
def test_a_stochastic_model_is_broken(tmp_path, name):
    options = {"draws": 2} if name == "patch" else {}
    assert run_local_attack(tmp_path, name, IMAGES[:2], victim=NoisyModule(), eps=3, **options).success.all()
