"""`guided` on images that are too large for the regression, with linear models whose weak directions are known."""

import numpy as np
import pytest
import torch

from attack_client import evaluate

SHAPE = (1, 66, 66)
EPS = 0.05
CHECKERBOARD = 1 - 2 * (np.indices(SHAPE).sum(axis=0) % 2)


class TwoClassModule(torch.nn.Module):
    """Class 0 has the logit 0. Class 1 is linear, and reaches 0 at `distance` in L∞ from a gray image."""

    def __init__(self, weights, distance=0.25 * EPS):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights / abs(weights).sum() / distance, dtype=torch.float32))

    def forward(self, images):
        logits = ((images - 0.5) * self.weights).sum(dim=(1, 2, 3)) - 1
        return torch.stack([torch.zeros_like(logits), logits], dim=1) + 0.123  # Else they look rounded.


def sample_weights(seed):
    return np.random.default_rng(seed).standard_normal(SHAPE)


def attack_gray_image(victim, surrogate, queries):
    options = {"attack": "guided", "surrogates": [surrogate], "eps": EPS, "queries": queries, "verbose": False}
    (row,) = evaluate(victim, torch.full((1, *SHAPE), 0.5), [0], **options).rows.to_pylist()
    return row


@pytest.mark.parametrize(
    ("weights", "max_queries"), [(CHECKERBOARD, 2), (np.ones(SHAPE), 100)], ids=["a-texture", "windows"]
)
def test_an_unrelated_surrogate_does_not_delay_textures_and_windows(weights, max_queries):
    row = attack_gray_image(TwoClassModule(weights), TwoClassModule(sample_weights(0)), 500)
    assert (row["status"], row["stage"]) == ("broken", "windows")
    assert row["queries"] <= max_queries


def test_a_surrogate_with_the_victims_gradient_needs_one_query():
    row = attack_gray_image(TwoClassModule(sample_weights(0)), TwoClassModule(sample_weights(0), EPS), 100)
    assert (row["status"], row["stage"], row["queries"]) == ("broken", "guided", 1)


def test_a_robust_image_survives_every_stage():
    row = attack_gray_image(TwoClassModule(sample_weights(0), 2 * EPS), TwoClassModule(sample_weights(1)), 300)
    assert (row["status"], row["queries"]) == ("survived", 300)
