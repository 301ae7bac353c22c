"""The regression of `auto-score`, on linear models, whose gradients and smallest distances are known."""

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

from attack_client.attacks.score.regression import GradientRegression
from tests.support import toys
from tests.support.attack_runs import run_local_attack
from tests.support.local_models import LinearModule


class AffineModule(torch.nn.Module):
    def __init__(self, weights, biases):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.register_buffer("biases", torch.tensor(biases, dtype=torch.float32))

    def forward(self, images):
        return (images - 0.5).flatten(1) @ self.weights.T + self.biases


@pytest.mark.parametrize("shape", [(1, 1, 9), (1, 7, 5), (3, 4, 6), (4, 3, 3)])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_mean_converges_to_each_gradient(shape, batch_size):
    rng = np.random.default_rng(0)
    gradients = rng.standard_normal((3, np.prod(shape)), np.float32) * np.float32([[1], [2], [4]])
    regression = GradientRegression(np.ones(shape, np.float32), 3, len(gradients), rng)
    while regression.observation_count < 10 * gradients.shape[1]:
        changes = rng.standard_normal((batch_size, *shape), np.float32)
        output_changes = changes.reshape(batch_size, -1) @ gradients.T
        regression.record_changes(changes, output_changes, output_changes)
    norms = np.linalg.norm(gradients, axis=1)
    for regression.objective_index, gradient in enumerate(gradients):
        error = regression.sample_directions(1, spread=0).ravel() - gradient
        assert np.linalg.norm(error) < 0.1 * np.linalg.norm(gradient)
    assert regression.estimate_gradient_norms().argsort().tolist() == norms.argsort().tolist()


@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("logit_scale", [1e-3, 1, 1234.5])
def test_auto_score_reaches_a_class_behind_an_unreachable_runner_up(tmp_path, norm, dual_order, logit_scale):
    images, eps = np.full((1, 3, 8, 8), 0.5, np.float32), 0.05
    weights = np.random.default_rng(1).standard_normal((4, images.size))
    weights /= eps * np.linalg.norm(weights, dual_order, axis=1, keepdims=True)  # Each logit can change by 1.
    weights *= np.array([[0], [0.05], [1], [0.05]])
    victim = AffineModule(logit_scale * weights, logit_scale * np.array([1, 0.887, 0.213, -1.04]))
    run = run_local_attack(tmp_path, "auto-score", images, [0], victim=victim, norm=norm, eps=eps, queries=400)
    assert run.success.all()
    assert victim(torch.tensor(run.examples)).argmax().item() == 2


def test_linf_search_changes_windows_until_they_are_too_slow_and_then_follows_the_regression(tmp_path):
    queried_images = []

    class RecordingModule(LinearModule):
        def forward(self, images):
            queried_images.extend(images.numpy(force=True))
            return super().forward(images)

    images = toys.make_images(1)
    eps = 0.01 * toys.compute_min_distances(images, "linf").item()
    run_local_attack(tmp_path, "auto-score", images, victim=RecordingModule(), eps=eps, queries=23)
    queries = np.array(queried_images[-23:])

    def is_window_change(index):
        """Return whether query `index` differs from an earlier one only within a square of half the image's side."""
        changes = (queries[:index] != queries[index]).any(axis=1)
        return any(
            np.ptp(np.argwhere(change), axis=0).max() < images.shape[-1] // 2 for change in changes if change.any()
        )

    assert [is_window_change(index) for index in range(4, 23)] == [True] * 16 + [False] * 3


def test_openblas_has_one_thread_during_an_attack_and_its_own_count_afterwards(tmp_path):
    openblas = ThreadpoolController().select(prefix="libscipy_openblas")
    thread_counts = []

    class RecordingModule(LinearModule):
        def forward(self, images):
            thread_counts.append(max(library["num_threads"] for library in openblas.info()))
            return super().forward(images)

    with openblas.limit(limits=2):
        run_local_attack(tmp_path, "auto-score", toys.make_images(1), victim=RecordingModule(), eps=1e-4, queries=10)
        assert (thread_counts[0], thread_counts[-1]) == (2, 1)
        assert {library["num_threads"] for library in openblas.info()} == {2}
