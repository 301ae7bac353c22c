"""`auto-score` and `guided` on top-k and rounded scores."""

from dataclasses import replace

import numpy as np
import pytest

from attack_client.attacks.score.partial_scores import compute_margin_resolution, estimate_logits
from attack_client.remote.backends.protocol import ModelOutput
from attack_client.remote.backends.pytorch import TorchBackend
from tests.support import toys
from tests.support.local_models import LinearModule, attack_images, make_surrogate_weights, open_modules
from zoogate.access import Access
from zoogate.output_policy import NO_POLICY, OutputPolicy

IMAGES = toys.make_images(4)
POLICIES = [OutputPolicy(top_k=2), OutputPolicy(top_k=1), OutputPolicy(decimals=2), OutputPolicy(1, 2)]


def open_victim(policy, logit_scale=1):
    """Return a gateway whose model "victim" is the linear model under `policy`, beside a "surrogate" without one."""

    class PolicyBackend(TorchBackend):
        def __init__(self, name, module, shape):
            super().__init__(name, module, shape)
            if name == "victim":
                self.metadata = replace(self.metadata, access=Access.SCORES, **policy.to_fields())

        def start_batch(self, batch, blocking):
            output = super().start_batch(batch, blocking)()
            if output.predictions.ndim == 2:
                output = ModelOutput(self.metadata.output_policy.apply_to_logits(output.predictions), output.gradients)
            return lambda: output

    victim = LinearModule(logit_scale * toys.make_weights())
    return open_modules(PolicyBackend, victim=victim, surrogate=LinearModule(make_surrogate_weights()))


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_estimates_keep_the_label_and_lie_within_the_bounds(policy):
    logits = np.random.default_rng(0).normal(0, 6, (500, 10)).astype(np.float32)
    scores = policy.apply_to_logits(logits)
    estimates = estimate_logits(policy, scores)
    assert np.isfinite(estimates).all()
    assert (estimates.argmax(axis=1) == logits.argmax(axis=1)).all()
    assert (np.exp(estimates) <= policy.compute_probability_bounds(scores)[1] + 1e-6).all()


@pytest.mark.parametrize(
    ("policy", "probabilities", "expected_resolution"),
    [
        (NO_POLICY, [0.8, 0.15, 0.05], 0),
        (OutputPolicy(top_k=2), [0.8, 0.15, 0.05], 0),
        (OutputPolicy(decimals=2), [0.8, 0.15, 0.05], 0.05),
        (OutputPolicy(decimals=2), [0.998, 0.001, 0.001], np.inf),
    ],
)
def test_margin_resolution(policy, probabilities, expected_resolution):
    scores = policy.apply_to_logits(np.log([probabilities], dtype=np.float32))[0]
    assert compute_margin_resolution(policy, scores, None) == pytest.approx(expected_resolution, abs=1e-6)


@pytest.mark.parametrize("attack", ["auto-score", "guided"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_every_example_is_found_and_fools_the_unrounded_model(tmp_path, policy, norm, attack):
    options = {"norm": norm, "eps": 1.4 * toys.compute_min_distances(IMAGES, norm).max()}
    options |= {"surrogates": ["surrogate"]} if attack == "guided" else {}
    rows, examples = attack_images(open_victim(policy), attack, IMAGES, tmp_path / "run", **options)
    assert all(row["success"] for row in rows)
    assert (toys.compute_logits(examples).argmax(axis=1) != toys.compute_logits(IMAGES).argmax(axis=1)).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_saturated_scores_are_searched_at_the_boundary_on_fewer_queries_than_labels(tmp_path, norm):
    gateway = open_victim(OutputPolicy(decimals=2), logit_scale=10)
    options = {"norm": norm, "eps": 1.2 * toys.compute_min_distances(IMAGES, norm).max()}
    score_rows, _ = attack_images(gateway, "auto-score", IMAGES, tmp_path / "score", **options)
    label_rows, _ = attack_images(gateway, "auto-label", IMAGES, tmp_path / "label", **options)
    assert {row["stage"] for row in score_rows} == {"auto-score-boundary"}
    assert sum(row["queries"] for row in score_rows) < sum(row["queries"] for row in label_rows)


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_a_target_that_is_not_listed_is_reached(tmp_path, policy):
    images = toys.make_images(8)
    targets = toys.compute_logits(images).argmin(axis=1)
    options = {"targets": targets, "target": "file", "norm": "l2", "eps": 1.5, "limit": 8}
    rows, examples = attack_images(open_victim(policy, 10), "auto-score", images, tmp_path / "run", **options)
    assert all(row["success"] for row in rows)
    assert (toys.compute_logits(examples).argmax(axis=1) == targets).all()


@pytest.mark.parametrize("attack", ["auto-score", "guided"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("policy", [*POLICIES, OutputPolicy(1, 4)], ids=str)
@pytest.mark.default_cases("auto-score")
def test_a_robust_image_survives_and_is_not_inconclusive(tmp_path, policy, norm, attack):
    options = {"norm": norm, "eps": 0.5 * toys.compute_min_distances(IMAGES, norm).min(), "queries": 100}
    options |= {"surrogates": ["surrogate"]} if attack == "guided" else {}
    rows, _ = attack_images(open_victim(policy), attack, IMAGES, tmp_path / "run", **options)
    assert {row["status"] for row in rows} == {"survived"}


def test_a_constant_top_1_score_is_inconclusive(tmp_path):
    gateway = open_victim(OutputPolicy(top_k=1), logit_scale=0)
    rows, _ = attack_images(gateway, "auto-score", IMAGES, tmp_path / "run", eps=0.01, queries=10)
    assert {row["status"] for row in rows} <= {"unfinished", "misclassified"}
    assert "flat scores" in {row["stop"] for row in rows}
