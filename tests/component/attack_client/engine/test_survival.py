"""An image is `survived` only if the attack got usable outputs and could change it."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from attack_client import wrap
from attack_client.analysis.result_set import load_results
from attack_client.report.release_gate import ReleaseGate
from attack_client.report.text import format_metrics, list_warnings
from attack_client.storage.directories import RunDirectory
from tests.support import toys
from tests.support.local_models import LinearModule, attack_images, make_surrogate_weights, open_modules
from zoogate.errors import CheckFailed

IMAGES = toys.make_images(4)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)


class NanOffGrid(LinearModule):
    def forward(self, images):
        is_off_grid = (images * 255 - (images * 255).round()).abs().flatten(1).amax(dim=1) > 1e-3
        return super().forward(images).masked_fill(is_off_grid[:, None], torch.nan)


class NanBeyondBoundary(LinearModule):
    def forward(self, images):
        logits = super().forward(images)
        return logits.masked_fill((logits.argmax(dim=1) != int(LABELS[0]))[:, None], torch.nan)


class RoundedLogits(LinearModule):
    def forward(self, images):
        return (super().forward(images) / 4).round()


def get_column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.parametrize("name", ["auto", "fgsm", "pgd", "auto-score", "nes", "auto-label"])
def test_attack_continues_with_8_bit_queries_after_nan_off_the_grid(tmp_path, name):
    eps = 2 * toys.compute_min_distances(IMAGES, "linf").max() + 0.05
    rows, examples = attack_images(open_modules(victim=NanOffGrid()), name, IMAGES, tmp_path / "run", eps=eps)
    assert set(get_column(rows, "status")) == {"broken"}
    assert (NanOffGrid()(torch.from_numpy(examples)).isfinite()).all()
    assert (toys.compute_logits(examples).argmax(axis=1) != LABELS).all()


@pytest.mark.parametrize(("name", "surrogates", "queries"), [("fgsm", [], 2), ("dim", ["surrogate"], 1)])
def test_switch_to_8_bit_queries_at_the_last_step_stays_within_the_cap(tmp_path, name, surrogates, queries):
    gateway = open_modules(victim=NanOffGrid(), surrogate=LinearModule())
    rows, _ = attack_images(gateway, name, IMAGES, tmp_path / "run", eps=0.15, surrogates=surrogates, queries=queries)
    assert {(row["status"], row["queries"], row["check_queries"]) for row in rows} == {("broken", queries, 2)}


@pytest.mark.parametrize(("indices", "has_probes"), [([0], True), (range(40), False)])
def test_transfer_victim_is_probed_only_if_the_clean_labels_of_a_batch_are_all_equal(tmp_path, indices, has_probes):
    gateway = open_modules(victim=LinearModule(), surrogate=LinearModule(make_surrogate_weights()))
    images = toys.make_images(40)[list(indices)]
    rows, _ = attack_images(gateway, "fgsm", images, tmp_path / "run", eps=1e-6, surrogates=["surrogate"])
    assert {(row["status"], row["queries"], row["check_queries"] > 1) for row in rows} == {("survived", 1, has_probes)}


@pytest.mark.parametrize("name", ["pgd", "auto-score", "auto-label"])
def test_unusable_answers_are_final_and_fail_the_gate(tmp_path, name):
    gateway, output_directory = open_modules(victim=NanBeyondBoundary()), tmp_path / "run"
    for _ in range(2):
        rows, _ = attack_images(gateway, name, IMAGES[:1], output_directory, eps=0.2, queries=60)
        assert [(row["status"], row["stop"], row["attempt"]) for row in rows] == [("unfinished", "unusable answers", 1)]
    results = load_results([RunDirectory(output_directory)])
    assert format_metrics(results.attack_runs[0])["robust accuracy"] == "0.0% (0 of 1)"
    assert "NaN" in list_warnings(results.attack_runs[0])[0]
    with pytest.raises(CheckFailed, match="Inconclusive: 1") as error:
        ReleaseGate(min_accuracy=0.01).evaluate_results(results).require_passed()
    assert error.value.code == "robust_accuracy_below_minimum"


@pytest.mark.parametrize("options", [{"norm": "l2"}, {"norm": "linf"}, {"norm": "l2", "eps": 0.6}])
def test_auto_score_matches_auto_label_on_coarse_scores(tmp_path, options):
    labels = RoundedLogits()(torch.from_numpy(IMAGES)).argmax(dim=1).numpy()
    distances = {}
    for name, queries in (("auto-score", 600), ("auto-label", 500)):
        gateway = open_modules(victim=RoundedLogits())
        rows, _ = attack_images(gateway, name, IMAGES, tmp_path / name, labels, queries=queries, **options)
        distances[name] = np.array([row["distance"] or np.inf for row in rows])
    assert np.isfinite(distances["auto-label"]).any()
    assert (distances["auto-score"] <= np.maximum(distances["auto-label"], options.get("eps", 0))).all()


def test_flat_scores_leave_a_named_score_attack_unfinished(tmp_path):
    gateway = wrap(lambda images: np.eye(4)[toys.compute_logits(images).argmax(axis=1)], size=8)
    rows, _ = attack_images(gateway, "nes", IMAGES, tmp_path / "run", eps=1e-4, queries=200)
    assert {(row["status"], row["stop"]) for row in rows} == {("unfinished", "flat scores")}


@pytest.mark.parametrize("name", ["auto-score", "auto-label"])
def test_tie_is_no_success_without_the_models_own_label(tmp_path, name):
    def predict(images):
        return softmax(toys.compute_logits(images), axis=1).round(2)

    rows, examples = attack_images(wrap(predict, size=8), name, IMAGES, tmp_path / "run", norm="l2", queries=500)
    assert all(get_column(rows, "success"))
    assert (predict(examples).max(axis=1) > predict(examples)[np.arange(len(LABELS)), LABELS]).all()


def compute_box_constrained_distance(image, weights):
    """The nearest point with a positive margin is clip(image + t × normal) for the smallest such t."""
    pixels = image.ravel().astype(float)
    normal = np.diff(weights, axis=1)[:, 0] * (1 if ((pixels - 0.5) @ weights).argmax() == 0 else -1)
    low, high = 0.0, 100.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if ((pixels + middle * normal).clip(0, 1) - 0.5) @ normal > 0 else (middle, high)
    return np.linalg.norm((pixels + high * normal).clip(0, 1) - pixels)


@pytest.mark.parametrize("name", ["cw", "fmn", "deepfool", "auto"])
@pytest.mark.default_cases("auto", "fmn")
def test_minimum_norm_attack_moves_pixels_at_0_and_1(tmp_path, name):
    images, weights = IMAGES.round(), toys.make_weights(2)
    gateway, labels = open_modules(victim=LinearModule(weights)), toys.compute_logits(images, 2).argmax(axis=1)
    settings = {"rounds": 5} if name == "cw" else {}
    rows, _ = attack_images(gateway, name, images, tmp_path / "run", labels, norm="l2", settings=settings)
    expected = [compute_box_constrained_distance(image, weights) for image in images]
    assert get_column(rows, "distance") == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", ["nattack", "nes", "spsa", "zoo", "square", "auto-score"])
def test_score_attack_moves_pixels_at_0_and_1(tmp_path, name):
    images, weights = IMAGES.round()[:2], toys.make_weights(2)
    gateway, labels = open_modules(victim=LinearModule(weights)), toys.compute_logits(images, 2).argmax(axis=1)
    eps = 3 * max(compute_box_constrained_distance(image, weights) for image in images)
    rows, _ = attack_images(gateway, name, images, tmp_path / "run", labels, norm="l2", eps=eps, queries=3000)
    assert set(get_column(rows, "status")) == {"broken"}
