"""Logits and gradients from the server, compared with NumPy, torch and finite differences."""

import numpy as np
import pytest
import torch

from tests.support import toys
from zoogate.losses import Loss

IMAGES = toys.make_images(5)
LABELS = np.array([0, 1, 2, 3, 0])
TARGETS = np.array([1, 2, 3, 0, 2])


@pytest.fixture(scope="module")
def gateway(shared_server):
    with shared_server.connect() as gateway:
        yield gateway


def test_uint8_and_float_pixels_give_the_same_outputs(gateway):
    model = gateway.model("linear")
    uint8_images = np.rint(IMAGES * 255).astype(np.uint8)
    np.testing.assert_allclose(model.scores(IMAGES), toys.compute_logits(IMAGES), atol=1e-4)
    assert np.array_equal(model.scores(uint8_images), model.scores(IMAGES))
    assert np.array_equal(model.gradient(uint8_images, LABELS).gradient, model.gradient(IMAGES, LABELS).gradient)


def test_default_loss_is_cross_entropy_summed_over_images(gateway):
    images = torch.tensor(IMAGES, requires_grad=True)
    logits = (images.flatten(1) - 0.5) @ torch.tensor(toys.make_weights())
    torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS), reduction="sum").backward()
    result = gateway.model("linear").gradient(IMAGES, LABELS)
    np.testing.assert_allclose(result.gradient, images.grad, atol=1e-5)
    np.testing.assert_allclose(result.logits, logits.detach(), atol=1e-4)


@pytest.mark.parametrize("targets", [None, TARGETS])
@pytest.mark.parametrize("loss", Loss)
def test_gradient_of_each_loss_matches_finite_differences(gateway, loss, targets):
    model = gateway.model("convolutional")
    gradient = model.gradient(IMAGES, LABELS, loss=loss, targets=targets).gradient
    step = 1e-3 * np.random.default_rng(0).normal(size=IMAGES.shape).astype(np.float32) / 3
    loss_after = loss(model.scores(IMAGES + step).astype(float), LABELS, targets)
    loss_before = loss(model.scores(IMAGES - step).astype(float), LABELS, targets)
    predicted_change = (gradient * step).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(predicted_change, (loss_after - loss_before) / 2, rtol=0.02, atol=2e-5)


def test_identity_cotangents_give_the_jacobian(gateway):
    jacobian = gateway.model("linear").gradient(IMAGES, cotangents=np.tile(np.eye(4), (5, 1, 1))).gradient
    np.testing.assert_allclose(jacobian.reshape(5, 4, -1), np.tile(toys.make_weights().T, (5, 1, 1)), atol=1e-6)


def test_fast_gradient_is_close_and_does_not_affect_scores(gateway):
    model = gateway.model("convolutional")
    scores_before = model.scores(IMAGES)
    exact_gradient = model.gradient(IMAGES, LABELS, fast=False).gradient
    fast_gradient = model.gradient(IMAGES, LABELS, fast=True).gradient
    assert np.corrcoef(exact_gradient.ravel(), fast_gradient.ravel())[0, 1] > 0.99
    assert np.array_equal(model.scores(IMAGES), scores_before)


def test_resnet_gradient_matches_finite_differences(gateway, add_reference_model, test_data):
    model = gateway.model(add_reference_model("resnet20_natural"))
    dataset = np.load(test_data / "cifar10/test.npz")
    images = (dataset["images"][:16].transpose(0, 3, 1, 2) / 255).clip(0.01, 0.99)
    labels = dataset["labels"][:16]
    gradient = model.gradient(images, labels, loss="margin").gradient
    gradient_norms = np.linalg.norm(gradient.reshape(16, -1), axis=1)
    step_size = 3e-4
    step = step_size * gradient / gradient_norms[:, None, None, None]
    loss_change = Loss.MARGIN(model.scores(images + step), labels) - Loss.MARGIN(model.scores(images - step), labels)
    np.testing.assert_allclose(loss_change / (2 * step_size), gradient_norms, rtol=0.02)


def test_nan_output_is_charged_and_does_not_affect_the_rest_of_the_batch(shared_server):
    key = shared_server.create_key()
    images = toys.make_images(3)
    images[1, 0, 0, 0] = 0.125  # The model gives NaN for this pixel value.
    expected_logits = toys.compute_logits(images)
    with shared_server.connect(key) as gateway:
        model = gateway.model("nan_when_marked")
        assert model.labels(images).tolist() == [expected_logits[0].argmax(), -1, expected_logits[2].argmax()]
        result = model.gradient(images, [0, 0, 0])
        for logits in (model.scores(images), result.logits):
            assert np.isnan(logits[1]).all()
            np.testing.assert_allclose(logits[::2], expected_logits[::2], atol=1e-4)
        assert np.isfinite(result.gradient[::2]).all()
    assert shared_server.get_spent_queries(key) == 9
