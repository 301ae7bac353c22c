"""`auto` on modules whose smallest adversarial distances are known, and on published models that defeat PGD."""

from functools import partial

import numpy as np
import pytest
import torch

from attack_client import evaluate
from attack_client.engine.result import Diagnosis
from attack_client.remote.backends.pytorch import TorchBackend
from model_server.runtime.torch_graph import convert_to_torch
from tests.support import toys
from tests.support.local_models import LinearModule, attack_images, open_modules
from tests.support.masking import add_decoy_scores, wrap_output

IMAGES = toys.make_images(4)


class ShatteredModule(LinearModule):
    """A sine of 0.05 grey levels leaves the logits nearly unchanged, and dominates the gradient."""

    def forward(self, images):
        return super().forward(images + 2e-4 * torch.sin(1e6 * images))


class RoundingModule(LinearModule):
    def forward(self, images):
        return super().forward((255 * images).round() / 255)


class NoisyModule(LinearModule):
    def forward(self, images):
        return super().forward(images + 0.02 * torch.randn_like(images))


class MnistBackend(TorchBackend):
    def __init__(self, name, module, shape):
        super().__init__(name, module, (1, 28, 28))


def run_auto(module, output_directory, images=IMAGES, **options):
    return attack_images(open_modules(victim=module), "auto", images, output_directory, **options)[0]


def run_on_mnist(test_data, model_name, indices, output_directory, attack="auto", **options):
    module = convert_to_torch(test_data / "models" / "mnist" / f"{model_name}.onnx", "cpu")
    with np.load(test_data / "mnist" / "test.npz") as arrays:
        images, labels = arrays["images"][indices, None], arrays["labels"][indices]
    gateway = open_modules(MnistBackend, victim=module)
    return attack_images(gateway, attack, images, output_directory, labels, **options)[0]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_robust_images_of_a_linear_model_are_cheap_and_have_no_diagnosis(tmp_path, norm):
    eps = 0.5 * toys.compute_min_distances(IMAGES, norm).min()
    for row in run_auto(LinearModule(), tmp_path / "run", norm=norm, eps=eps):
        assert (row["status"], list(row["diagnostics"])) == ("survived", [])
        assert row["queries"] < 60


@pytest.mark.parametrize(
    ("module", "expected_diagnosis"),
    [(ShatteredModule(), Diagnosis.UNRELIABLE_GRADIENT), (RoundingModule(), Diagnosis.ZERO_GRADIENT)],
)
def test_masked_gradients_are_diagnosed_and_broken_without_bpda(tmp_path, module, expected_diagnosis):
    distances = toys.compute_min_distances(IMAGES, "linf")
    rows = run_auto(module, tmp_path / "run", eps=1.3 * distances.max())
    assert [row["status"] for row in rows] == ["broken"] * len(IMAGES)
    assert expected_diagnosis in rows[distances.argmax()]["diagnostics"]


def test_survivors_of_a_stochastic_model_get_no_full_black_box_attack(tmp_path):
    torch.manual_seed(0)
    eps = 0.5 * toys.compute_min_distances(IMAGES, "linf").min()
    rows = run_auto(NoisyModule(), tmp_path / "run", eps=eps, draws=4)
    survivors = [row for row in rows if row["status"] == "survived"]
    assert len(survivors) >= 2
    assert max(row["queries"] - row["gradient_queries"] for row in survivors) < 1000


def test_each_effort_spends_more_on_a_nearly_broken_image_than_the_one_below(tmp_path):
    eps = 0.9 * toys.compute_min_distances(IMAGES[:1], "linf").item()
    query_counts = []
    for effort in ("quick", "standard", "thorough"):
        (row,) = run_auto(LinearModule(), tmp_path / effort, IMAGES[:1], eps=eps, effort=effort, queries=2000)
        assert row["status"] == "survived"
        query_counts.append(row["queries"])
    assert query_counts[0] < query_counts[1] < query_counts[2]


@pytest.mark.parametrize(
    ("model_name", "indices"), [("trades_smallcnn", [20]), ("pgd_at_linf03", [6, 303, 394, 464, 603, 625])]
)
def test_images_that_need_autoattack_are_broken(test_data, tmp_path, model_name, indices):
    """Standard AutoAttack breaks these images, and PGD does not."""
    pgd_rows = run_on_mnist(test_data, model_name, indices, tmp_path / "pgd", attack="pgd", eps=0.3)
    assert sum(row["success"] for row in pgd_rows) <= len(indices) // 6
    for row in run_on_mnist(test_data, model_name, indices, tmp_path / "auto", eps=0.3):
        assert row["status"] == "broken"


def test_smoothing_breaks_an_l2_ball_in_which_apgd_is_blind(test_data, tmp_path):
    options = {"norm": "l2", "eps": 2.5}
    apgd_rows = run_on_mnist(test_data, "trades_smallcnn", [0, 1, 2, 3], tmp_path / "apgd", attack="apgd", **options)
    auto_rows = run_on_mnist(test_data, "trades_smallcnn", [0, 1, 2, 3], tmp_path / "auto", **options)
    assert sum(row["success"] for row in apgd_rows) <= 2
    assert all(row["success"] for row in auto_rows)


@pytest.mark.parametrize("has_eps", [True, False])
@pytest.mark.parametrize(("norm", "radius"), [("l2", 1.25), ("l1", 2.6), ("l0", 4)])
def test_examples_behind_inactive_units_are_found(test_data, tmp_path, norm, radius, has_eps):
    """This model looks linear along plain gradients, which miss the pixels that its first layer thresholds."""
    indices = [5, 20, 21, 24, 29, 39]
    eps = radius if has_eps else None
    rows = run_on_mnist(test_data, "wong_kolter_linf01", indices, tmp_path / "auto", norm=norm, eps=eps)
    assert [row["success"] and row["distance"] < 1.0001 * radius for row in rows] == [True] * len(indices)


@pytest.mark.parametrize(
    ("model_name", "norm", "eps", "image_count"),
    [("wong_kolter_linf01", "patch", 3, 32), ("pgd_at_linf03", "l0", 4, 21), ("pgd_at_linf03", "l1", 3, 9)],
)
def test_images_that_a_random_search_breaks_are_broken(test_data, tmp_path, model_name, norm, eps, image_count):
    run_attack = partial(run_on_mnist, test_data, model_name, list(range(image_count)), norm=norm, eps=eps)
    score_rows = run_attack(tmp_path / "score", attack="auto-score", queries=500)
    broken_indices = {row["source_index"] for row in score_rows if row["success"]}
    assert broken_indices
    assert broken_indices <= {row["source_index"] for row in run_attack(tmp_path / "auto") if row["success"]}


def test_bpda_aims_at_every_class_when_decoy_scores_show_no_progress(test_data, tmp_path):
    """On the model without the decoy, these images break only towards particular classes."""
    wrap_output(add_decoy_scores, test_data / "models" / "cnn_a_pgd_linf2.onnx", tmp_path / "decoy.onnx")
    indices = [1, 34, 55, 185]
    with np.load(test_data / "cifar10" / "test.npz") as arrays:
        images, labels = arrays["images"][indices], arrays["labels"][indices]
    result = evaluate(convert_to_torch(tmp_path / "decoy.onnx", "cpu"), images, labels, eps=8 / 255, verbose=False)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
