"""Each recipe's loss, on a linear network where NumPy computes the expected value independently."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, rel_entr, softmax
from torch import nn

from model_training.recipes import RECIPES
from model_training.recipes.adp import Ensemble
from model_training.recipes.contract import TrainingStep
from model_training.recipes.feature_denoising import Denoiser
from tests.support import toys

IMAGES = toys.make_images(6)
EPS = 0.01
FEATURES = IMAGES.reshape(6, -1).astype(float)


def make_weights(class_count=2, seed=2):
    return toys.make_weights(class_count, seed).astype(float) / 5


def build_network(class_count=2, seed=2):
    layer = nn.Linear(toys.SIZE, class_count, bias=False)
    layer.weight.data = torch.tensor(make_weights(class_count, seed).T, dtype=torch.float32)
    return nn.Sequential(nn.Flatten(), layer)


def compute_recipe_loss(recipe, labels, model=None, images=IMAGES, class_count=2, static_models=(), **settings):
    torch.manual_seed(0)
    step = TrainingStep(
        model or build_network(class_count),
        torch.tensor(images),
        torch.tensor(labels),
        class_count,
        static_models=static_models,
    )
    return RECIPES[recipe].compute_loss(step, **settings)


def compute_cross_entropy(points, labels, class_count=2, seed=2):
    return -log_softmax(points @ make_weights(class_count, seed), axis=1)[np.arange(len(labels)), labels].mean()


LABELS = np.array([0, 1, 1, 0, 1, 0])
# With two classes, the worst point of a box is the corner along the weights' difference.
ASCENT_DIRECTION = np.sign(make_weights().T[1 - LABELS] - make_weights().T[LABELS])
WORST_CASE_FEATURES = FEATURES + EPS * ASCENT_DIRECTION


def test_natural_is_the_clean_cross_entropy():
    assert compute_recipe_loss("natural", LABELS).item() == pytest.approx(
        compute_cross_entropy(FEATURES, LABELS), rel=1e-5
    )


@pytest.mark.parametrize("recipe", ["pgd-at", "feature-denoising", "convex"])
def test_the_adversarial_cross_entropy_is_that_of_the_worst_corner(recipe):
    exact = {"projections": 0} if recipe == "convex" else {}
    assert compute_recipe_loss(recipe, LABELS, eps=EPS, **exact).item() == pytest.approx(
        compute_cross_entropy(WORST_CASE_FEATURES, LABELS), rel=1e-4
    )


def test_a_single_step_reaches_most_of_the_radius():
    """From a uniform start, a step of 1.25 radii that is clipped to the ball ends at 0.859 of it on average."""
    fast = compute_recipe_loss("pgd-at", LABELS, eps=EPS, steps=1).item()
    assert fast == pytest.approx(compute_cross_entropy(FEATURES + 0.859 * EPS * ASCENT_DIRECTION, LABELS), rel=0.01)


def test_trades_adds_the_divergence_at_a_corner():
    clean = softmax(FEATURES[0] @ make_weights())
    corners = [
        rel_entr(clean, softmax((FEATURES[0] + sign * EPS * ASCENT_DIRECTION[0]) @ make_weights())).sum()
        for sign in (1, -1)
    ]
    actual = compute_recipe_loss("trades", LABELS[:1], images=IMAGES[:1], eps=EPS).item() - compute_cross_entropy(
        FEATURES[:1], LABELS[:1]
    )
    assert any(actual == pytest.approx(6 * divergence, rel=1e-3) for divergence in corners)


def test_alp_adds_the_squared_logit_distance():
    pairing = (((WORST_CASE_FEATURES - FEATURES) @ make_weights()) ** 2).sum(axis=1).mean()
    assert compute_recipe_loss("alp", LABELS, eps=EPS).item() == pytest.approx(
        compute_cross_entropy(WORST_CASE_FEATURES, LABELS) + 0.25 * pairing, rel=1e-4
    )


def test_ens_at_steps_along_the_static_models_gradient():
    model, recorded_inputs = build_network(), []
    model.register_forward_pre_hook(lambda _, inputs: recorded_inputs.append(inputs[0].detach().flatten(1).numpy()))
    actual = compute_recipe_loss("ens-at", LABELS, model, static_models=[build_network(seed=9)] * 9, eps=EPS).item()
    change, other = recorded_inputs[-1][6:] - FEATURES, make_weights(seed=9).T
    radii = abs(change).max(axis=1, keepdims=True)
    np.testing.assert_allclose(change, radii * np.sign(other[1 - LABELS] - other[LABELS]), atol=1e-6)
    assert 0 < radii.min() < radii.max() <= EPS
    assert actual == pytest.approx(
        (compute_cross_entropy(FEATURES, LABELS) + compute_cross_entropy(FEATURES + change, LABELS)) / 2, rel=1e-5
    )


def compute_deep_defense_loss(matrix, labels):
    logits, total = FEATURES @ matrix, 0
    for image, scores, label in zip(FEATURES, logits, labels, strict=True):
        top = scores.argmax()
        lengths = {
            k: (scores[top] - scores[k]) / np.linalg.norm(matrix[:, top] - matrix[:, k]) for k in {0, 1, 2, 3} - {top}
        }
        exponent = -25 * min(lengths.values()) if top == label else 5 * lengths[label]
        total += 15 * np.exp(exponent / np.linalg.norm(image)) - log_softmax(scores)[label]
    return total / len(FEATURES)


def test_deep_defense_differentiates_through_the_deepfool_step():
    labels, model = (FEATURES @ make_weights(4)).argmax(axis=1), build_network(4)
    labels[:2] = (labels[:2] + 1) % 4
    actual = compute_recipe_loss("deep-defense", labels, model, class_count=4)
    actual.backward()
    assert actual.item() == pytest.approx(compute_deep_defense_loss(make_weights(4), labels), rel=1e-5)
    # A distance is invariant to scaling the weights only if the boundary's normal is differentiated too.
    perturbation = 1e-6 * make_weights(4)
    loss_change = compute_deep_defense_loss(make_weights(4) + perturbation, labels) - compute_deep_defense_loss(
        make_weights(4), labels
    )
    assert (model[1].weight.grad.numpy().T * perturbation).sum() == pytest.approx(loss_change, rel=1e-2)


def test_adp_subtracts_entropy_and_diversity():
    labels, seeds, total = np.arange(6) % 4, (1, 2, 3), 0
    for image, label in zip(FEATURES, labels, strict=True):
        members = np.array([softmax(image @ make_weights(4, seed)) for seed in seeds])
        non_label = np.delete(members, label, axis=1)
        non_label /= np.linalg.norm(non_label, axis=1, keepdims=True)
        entropy = -(members.mean(axis=0) * np.log(members.mean(axis=0))).sum()
        total += (
            -np.log(members[:, label]).sum()
            - 2 * entropy
            - 0.5 * np.log(np.linalg.det(non_label @ non_label.T + 1e-6 * np.eye(3)))
        )
    actual = compute_recipe_loss("adp", labels, Ensemble(build_network(4, seed) for seed in seeds), class_count=4)
    assert actual.item() == pytest.approx(total / 6, rel=2e-3)


def test_a_denoiser_adds_the_non_local_mean():
    block, vectors = Denoiser(3), IMAGES[0].reshape(3, 64).T
    np.testing.assert_array_equal(block(torch.tensor(IMAGES)).detach(), IMAGES)
    block.mix.weight.data = torch.eye(3).view(3, 3, 1, 1)
    means = [softmax(vectors @ vector / 3**0.5) @ vectors for vector in vectors]
    np.testing.assert_allclose(block(torch.tensor(IMAGES[:1])).detach().reshape(3, 64).T, vectors + means, rtol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "settings", "expected_std"),
    [("gaussian", {"sigma": 0.3}, 0.3), ("rse", {"input_sigma": 0.4, "sigma": 0.3}, 0.5)],
)
def test_the_noise_recipes_add_noise_of_their_sigmas(recipe, settings, expected_std):
    model = nn.Sequential(*(nn.Conv2d(1, 1, 1, bias=False) for _ in range(2)), nn.Flatten())
    for layer in model[:2]:
        nn.init.ones_(layer.weight)
    RECIPES[recipe].add_noise(model, settings)
    blank, label = np.zeros((1, 1, 200, 200), np.float32), np.array([7])
    torch.manual_seed(0)
    noise = model(torch.tensor(blank)).detach().numpy()
    assert noise.std() == pytest.approx(expected_std, rel=0.02)
    assert compute_recipe_loss(recipe, label, model, blank, **settings).item() == pytest.approx(
        -log_softmax(noise[0])[7], rel=1e-5
    )
