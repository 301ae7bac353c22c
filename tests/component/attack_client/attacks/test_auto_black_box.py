"""The diagnoses of `auto-score` and `auto-label`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attack_client import evaluate
from attack_client.attacks.components.stall_detector import StallDetector
from attack_client.attacks.score.coarse_scores import CoarseScoreDetector, has_coarse_clean_scores
from attack_client.engine.result import Diagnosis
from attack_client.engine.threat_model import AttackCriterion
from model_server.runtime.torch_graph import convert_to_torch
from tests.support import toys
from tests.support.local_models import LinearModule, attack_images, open_modules
from zoogate.output_policy import NO_POLICY

IMAGES = toys.make_images(3)


class RoundedProbabilities(LinearModule):
    """Log-probabilities with two decimals. A negligible term keeps the top class unique."""

    def forward(self, images):
        logits = super().forward(images)
        rounded = ((logits / 8).softmax(dim=1).round(decimals=2) + 1e-6).log()
        return rounded + 1e-4 * (logits == logits.amax(dim=1, keepdim=True))


class ScrambledScores(LinearModule):
    """The linear model's labels, with a margin that is a hash of the image."""

    def forward(self, images):
        logits = super().forward(images)
        hashes = torch.sin(1e4 * logits.sum(dim=1, keepdim=True)).abs()
        return (logits == logits.amax(dim=1, keepdim=True)) * (3 + hashes) + hashes * torch.arange(4) / 4


class ScoresScrambledFarFromBoundary(ScrambledScores):
    def forward(self, images):
        logits = LinearModule.forward(self, images)
        top, runner_up = logits.topk(2).values.split(1, dim=1)
        return logits.where(top - runner_up < 0.01, super().forward(images))


class ShiftedTopScore(LinearModule):
    """The margin jumps at the boundary, but the lower scores are the linear model's."""

    def forward(self, images):
        logits = super().forward(images)
        return logits + 20 * (logits == logits.amax(dim=1, keepdim=True))


class DecoyScores(LinearModule):
    """The linear model's labels as a hard vote, with scores and gradients that lead away from an error."""

    def forward(self, images):
        logits = super().forward(images)
        return 20 * (logits == logits.amax(dim=1, keepdim=True)) - torch.tanh(logits / 100)


class RoundedLogits(LinearModule):
    def forward(self, images):
        logits = super().forward(images)
        return logits.round() + (logits == logits.amax(dim=1, keepdim=True))


def run_attack(name, module, output_directory, **options):
    return attack_images(open_modules(victim=module), name, IMAGES, output_directory, **options)[0]


def feed_first_window(logits):
    detector = CoarseScoreDetector()
    return detector.detect_coarse_scores(logits[:, 1] - logits[:, 0], logits)


def test_rounded_scores_are_coarse_and_unrounded_ones_are_not():
    logits = np.random.default_rng(0).normal(0, 0.4, (24, 10)).astype(np.float32)
    assert not feed_first_window(logits)
    assert feed_first_window(logits.round(1))


def test_changes_that_the_model_ignores_are_not_taken_for_rounding():
    logits = np.random.default_rng(0).normal(size=(12, 10)).astype(np.float32)
    assert not feed_first_window(logits.repeat(2, axis=0))


@pytest.mark.parametrize(
    ("gain", "is_stochastic", "expected_query_count"), [(0, False, 1000), (1e-4, False, None), (0, True, None)]
)
def test_a_stall_is_a_whole_window_without_improvement(gain, is_stochastic, expected_query_count):
    detector = StallDetector(SimpleNamespace(query_budget=2000, is_stochastic=is_stochastic))
    stalled_counts = (count for count in range(1, 2001) if detector.detect_stall(-gain * count, 1))
    assert next(stalled_counts, None) == expected_query_count


@pytest.mark.parametrize(
    ("module", "expected_diagnosis"),
    [
        (RoundedProbabilities(), Diagnosis.COARSE_SCORES),
        (ScrambledScores(), Diagnosis.MARGIN_JUMP),
        (ScoresScrambledFarFromBoundary(), Diagnosis.STALLED),
    ],
)
def test_auto_score_breaks_what_auto_label_does_when_scores_are_useless(tmp_path, module, expected_diagnosis):
    distances = toys.compute_min_distances(IMAGES, "l2")
    # Under a few seeds, scrambled lower scores meet at the boundary by chance, and the diagnosis is then a stall.
    options = {"norm": "l2", "eps": 1.25 * distances.max(), "seed": 1}
    assert all(row["success"] for row in run_attack("auto-label", module, tmp_path / "label", **options))
    rows = run_attack("auto-score", module, tmp_path / "score", **options)
    assert all(row["success"] for row in rows)
    assert expected_diagnosis in rows[distances.argmax()]["diagnostics"]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_auto_score_makes_the_queries_of_auto_label_when_the_clean_scores_are_rounded(tmp_path, norm):
    options = {"norm": norm, "eps": 1.5 * toys.compute_min_distances(IMAGES, norm).max()}
    label_rows = run_attack("auto-label", RoundedLogits(), tmp_path / "label", **options)
    score_rows = run_attack("auto-score", RoundedLogits(), tmp_path / "score", **options)
    assert all(row["success"] for row in label_rows)
    assert [row["trace_queries"] for row in score_rows] == [row["trace_queries"] for row in label_rows]


@pytest.mark.parametrize(
    ("logits", "is_coarse"),
    [
        ([3.1, -0.2, 0.5], True),
        (np.log([0.97, 0.03, 1e-45]), True),
        (np.log([1, 1e-6, 1e-6]), True),
        ([3.14, -0.2, 0.5], False),
        ([-1e-9, -21.37, -30.02], False),  # A confident model's log-probabilities.
        ([-1e-9, -21.37], False),
        ([5.27, 0, 0], False),
    ],
)
def test_rounding_is_recognized_from_the_clean_scores(logits, is_coarse):
    task = SimpleNamespace(
        clean_logits=np.array(logits, np.float32), output_policy=NO_POLICY, criterion=AttackCriterion(0)
    )
    assert has_coarse_clean_scores(task) == is_coarse


@pytest.mark.parametrize("attack", ["auto", "auto-score"])
def test_decoy_scores_are_attacked_by_labels(tmp_path, attack):
    distances = toys.compute_min_distances(IMAGES, "l2")
    rows = run_attack(attack, DecoyScores(), tmp_path / "run", norm="l2", eps=1.25 * distances.max())
    assert all(row["success"] for row in rows)
    assert Diagnosis.MARGIN_JUMP in rows[distances.argmax()]["diagnostics"]


@pytest.mark.parametrize("module", [LinearModule(), ShiftedTopScore()], ids=["honest", "shifted top score"])
def test_scores_that_lead_to_the_boundary_are_kept(tmp_path, module):
    eps = 0.5 * toys.compute_min_distances(IMAGES, "l2").min()
    rows = run_attack("auto-score", module, tmp_path / "run", norm="l2", eps=eps, queries=300)
    assert [list(row["diagnostics"]) for row in rows] == [[]] * len(IMAGES)


def test_auto_label_restarts_once_it_has_converged_and_keeps_its_best_example(tmp_path):
    rows = run_attack("auto-label", LinearModule(), tmp_path / "run", norm="l2", limit=1)
    (row,) = [row for row in rows if row["success"]]
    assert Diagnosis.STALLED in row["diagnostics"]
    assert row["distance"] < 1.01 * toys.compute_min_distances(IMAGES, "l2")[row["source_index"]]


def test_only_reversed_scores_are_diagnosed_as_manipulated(test_data):
    """Under L0, removing a pixel of image 13 moves the undefended model's margin against its other logits."""
    module = convert_to_torch(test_data / "models" / "cnn_a_pgd_linf2.onnx", "cpu")
    with np.load(test_data / "cifar10" / "test.npz") as arrays:
        images, labels = arrays["images"][:14], arrays["labels"][:14]

    def count_diagnoses(**options):
        rows = evaluate(module, images, labels, attack="auto-score", verbose=False, **options).rows
        return sum(Diagnosis.MANIPULATED_SCORES in diagnoses for diagnoses in rows["diagnostics"].to_pylist())

    def reverse_margin(_module, _inputs, logits):
        top, runner_up = logits.topk(2).values.split(1, dim=1)
        return logits.where(logits < top, runner_up + 10 - (top - runner_up))

    assert count_diagnoses(norm="l0", eps=3) == 0
    assert count_diagnoses(eps=2 / 255, queries=300) == 0
    module.register_forward_hook(reverse_margin)
    assert count_diagnoses(eps=2 / 255, queries=300) > 0
