"""Norms, rounding, resizing and the verification, as properties."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from attack_client.engine.norms import L1_NORM, NORMS, project_to_feasible_set
from attack_client.engine.quantization import quantize_uint8, quantize_within_ball
from attack_client.engine.resizing import resize_backward, resize_images
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}

SHAPE = (3, 6, 5)
rngs, norms = st.integers(0, 2**32).map(np.random.default_rng), st.sampled_from([NORMS[name] for name in ORDERS])
radii = st.floats(1 / 255, 3)


def sample_image_and_point(rng):
    image = quantize_uint8(rng.uniform(-0.2, 1.2, SHAPE).clip(0, 1))
    return image, (image + rng.choice([-1, 1], SHAPE) * rng.choice([0.01, 0.3, 2])).astype(np.float32)


@given(rngs, norms, radii)
def test_a_projection_at_the_usable_radius_passes_the_verification(rng, norm, radius):
    (image, point), threat = sample_image_and_point(rng), ThreatModel(norm, radius)
    projected = project_to_feasible_set(norm, point, image, threat.get_attack_radius(radius))
    assert compute_allowed_distance(projected, image, threat) == pytest.approx(
        np.linalg.norm((projected - image).ravel(), ORDERS[norm.name]), rel=1e-5
    )
    np.testing.assert_allclose(
        project_to_feasible_set(norm, *map(torch.tensor, (point, image)), threat.get_attack_radius(radius)),
        projected,
        atol=1e-6,
    )


@given(rngs, norms, radii)
def test_rounding_keeps_a_point_of_the_ball_in_it(rng, norm, radius):
    (image, point), threat = sample_image_and_point(rng), ThreatModel(norm, radius, is_uint8=True)
    projected = project_to_feasible_set(norm, point, image, threat.get_attack_radius(radius))
    (quantized,) = quantize_within_ball(projected[None], image, norm, threat.get_attack_radius(radius))
    assert compute_allowed_distance(quantized, image, threat) is not None
    assert abs(quantized - projected).max() < 1.02 / 255


def test_rounding_is_to_the_nearest_level():
    assert quantize_uint8(np.float32([127.9 / 255, 127.4 / 255])).tolist() == pytest.approx([128 / 255, 127 / 255])


@given(rngs, radii)
def test_the_l1_projection_is_the_soft_threshold_that_meets_the_radius(rng, radius):
    perturbation = rng.normal(size=SHAPE)
    threshold = brentq(lambda threshold: (abs(perturbation) - threshold).clip(0).sum() - radius, 0, 10)
    np.testing.assert_allclose(
        L1_NORM.project_onto_ball(perturbation, radius),
        np.sign(perturbation) * (abs(perturbation) - threshold).clip(0),
        atol=1e-9,
    )


@given(rngs, norms, st.sampled_from([1e-25, 1, 1e15]))
def test_the_steepest_step_gains_the_dual_norm(rng, norm, scale):
    gradient = rng.normal(size=SHAPE).astype(np.float32)
    step = norm.compute_steepest_direction(gradient * np.float32(scale))
    assert np.linalg.norm(step.ravel(), ORDERS[norm.name]) == pytest.approx(1, rel=1e-5)
    assert (step * gradient).sum() == pytest.approx(np.linalg.norm(gradient.ravel(), ORDERS[norm.dual.name]), rel=1e-5)
    assert not norm.compute_steepest_direction(0 * gradient).any()


@given(rngs, st.integers(2, 20), st.integers(2, 20))
def test_resizing_and_its_gradient_match_torch(rng, height, width):
    images = torch.tensor(rng.random((2, *SHAPE), np.float32), requires_grad=True)
    expected = torch.nn.functional.interpolate(images, (height, width), mode="bilinear", antialias=True)
    weights = rng.random(expected.shape, np.float32)
    expected.backward(torch.tensor(weights))
    np.testing.assert_allclose(resize_images(images.numpy(force=True), height, width), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(resize_backward(weights, *SHAPE[1:]), images.grad, atol=1e-4)


@pytest.mark.parametrize("value", [0.5 + 1.001 / 8, np.nan, 0.5 + 0.3 / 255])
def test_the_verification_rejects_a_point_outside_the_ball_or_off_the_grid(value):
    image = np.full(SHAPE, 0.5, np.float32)
    example = image.copy()
    example[1, 2, 3] = value
    assert (
        compute_allowed_distance(example, image, ThreatModel(NORMS["linf"], 1 / 8, is_uint8=bool(value < 0.6))) is None
    )
