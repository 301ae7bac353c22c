"""`auto-label` with surrogates, on the linear model, whose minimum distances are known."""

import json
from functools import partial

import numpy as np
import pytest

from attack_client.analysis.access_levels import AccessLevel
from attack_client.attacks.components.gradient_posterior import GradientPosterior
from tests.support import toys
from tests.support.attack_runs import run_local_attack
from tests.support.local_models import LinearModule, RoundingModule, make_surrogate_weights

every_norm = pytest.mark.parametrize("norm", ["l2", "linf"])
every_goal = pytest.mark.parametrize("target", [None, 2])


@pytest.fixture
def run_attack(tmp_path):
    return partial(run_local_attack, tmp_path)


def measure_distance_ratio(run_attack, norm, target, queries, surrogate):
    """Return the geometric mean of the distance that `auto-label` finds, relative to the minimum."""
    images = toys.make_images(30)
    images = images[np.argsort(toys.compute_logits(images).argmax(axis=1) == 2, kind="stable")]
    options = {"norm": norm, "target": target, "queries": queries, "limit": 4}
    run = run_attack("auto-label", images, surrogate=surrogate, **options)
    assert run.success.all()
    minimum = toys.compute_min_distances(images[:4], norm, targets=target)[run.source_index]
    return np.exp(np.log(run.distance / minimum).mean())


@every_norm
@every_goal
def test_a_good_surrogate_comes_near_the_minimum_with_a_third_of_the_queries(run_attack, norm, target):
    ratio = measure_distance_ratio(run_attack, norm, target, 100, LinearModule(make_surrogate_weights()))
    assert ratio < min(1.3, measure_distance_ratio(run_attack, norm, target, 300, None))


@every_norm
@every_goal
def test_an_unrelated_surrogate_costs_little(run_attack, norm, target):
    ratio = measure_distance_ratio(run_attack, norm, target, 800, LinearModule(toys.make_weights(seed=11)))
    assert ratio < 1.15 * measure_distance_ratio(run_attack, norm, target, 800, None)


@every_norm
def test_a_surrogate_without_a_gradient_changes_no_query(run_attack, norm):
    run_label_attack = partial(run_attack, "auto-label", toys.make_images(2), norm=norm, queries=120)
    run = run_label_attack(surrogate=RoundingModule())
    np.testing.assert_array_equal(run.examples, run_label_attack().examples)
    assert (run.surrogate_queries == 1).all()


def test_the_search_continues_when_the_surrogate_cap_is_reached(run_attack):
    surrogate = LinearModule(make_surrogate_weights(10))
    run = run_attack("auto-label", toys.make_images(2), surrogate=surrogate, classes=10, queries=25)
    assert run.surrogate_queries.max() == 25
    assert run.queries.tolist() == [25, 25]
    assert "surrogate cap" not in run.stop


def test_the_summary_names_the_access_level(run_attack):
    run = run_attack("auto-label", toys.make_images(2), surrogate=LinearModule(make_surrogate_weights()), eps=0.2)
    summary = json.loads((run.output_directory / "summary.json").read_text())
    assert [result["access"] for result in summary["results"]] == ["label and surrogates"]


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 19, 27), (1, 2, 3)])
def test_the_posterior_mean_converges_without_a_prior(shape):
    """One sign for each of d orthogonal probes gives a cosine of √(2/π) = 0.8, and this has 3d or more."""
    rng = np.random.default_rng(0)
    gradient = rng.standard_normal(shape, np.float32).ravel()
    gradient /= np.linalg.norm(gradient)
    posterior = GradientPosterior(np.zeros(shape, np.float32), [], rng)
    for _ in range(max(3 * gradient.size // 8, 10)):
        probes = posterior.get_next_probes(8)
        np.testing.assert_allclose(np.linalg.norm(probes, axis=1), 1, rtol=1e-4)
        posterior.record_signs(np.sign(probes @ (gradient - posterior.compute_mean().ravel())))
    mean = posterior.compute_mean().ravel()
    assert mean @ gradient / np.linalg.norm(mean) > 0.9


def test_the_first_probes_follow_the_energy_of_the_surrogate_gradients():
    rng = np.random.default_rng(0)
    gradients = rng.standard_normal((8, 3, 32, 32), np.float32)
    gradients[..., 8:] = 0
    posterior = GradientPosterior(np.zeros((3, 32, 32), np.float32), gradients, rng)
    assert not posterior.get_next_probes(8).reshape(8, 3, 32, 32)[..., 8:].any()


def test_without_surrogate_gradients_the_first_probes_are_smooth_and_at_the_edges_of_the_image():
    rng = np.random.default_rng(0)
    image = np.full((3, 32, 32), 0.5, np.float32)
    image[..., :16] = rng.random((32, 16))
    probes = GradientPosterior(np.zeros_like(image), [], rng, image).get_next_probes(8).reshape(8, *image.shape)
    assert np.square(probes[..., :16]).sum() > 3 * np.square(probes[..., 16:]).sum()
    assert np.square(np.diff(probes)).sum() < 0.5 * np.square(probes).sum()  # White noise has a ratio of 2.


def test_only_levels_with_surrogates_include_label_attacks_with_surrogates():
    including_levels = {str(level) for level in AccessLevel if level.is_at_least(AccessLevel.GUIDED_LABEL)}
    assert including_levels == {"gradient", "scores and surrogates", "label and surrogates"}
    included_levels = {str(level) for level in AccessLevel if AccessLevel.GUIDED_LABEL.is_at_least(level)}
    assert included_levels == {"label and surrogates", "label", "transfer"}
