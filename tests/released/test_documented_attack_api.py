"""`run_attack` and `wrap`, as the docs show them at commit eaab81f."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from attack_client import InvalidInput, run_attack, wrap
from tests.support import toys

IMAGES = toys.make_images(3)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
COLUMNS = """model attack norm eps kappa pixels surrogates cell sample file label target status stop stage clean_correct
    success distance queries gradient_queries check_queries shared_queries surrogate_queries refused_queries
    survives_rounding clean_prediction example_prediction clean_share success_share clean_margin target_rank
    zero_gradient trace_queries trace_distances attempt"""
TINY_EPS = 1e-4  # Below every image's distance to the decision boundary, so attacks run to their end.


@pytest.fixture
def run(shared_server, write_toy_data, tmp_path):
    """Calls `run_attack` on IMAGES, with the output in `tmp_path / "out"`."""
    defaults = {"model": "linear", "data": write_toy_data(IMAGES), "out": tmp_path / "out"}
    with shared_server.connect() as gateway:
        yield lambda attack, **options: run_attack(gateway, attack, **defaults | options)


def get_column(rows, name):
    return [row[name] for row in rows]


def test_run_attack_returns_the_documented_columns(run, tmp_path):
    rows = run("pgd", eps=16 / 255, limit=2)
    assert set(COLUMNS.split()) <= rows[0].keys()
    assert get_column(rows, "status") == ["broken"] * 2
    assert pq.read_table(tmp_path / "out/results.parquet")["distance"].to_pylist() == get_column(rows, "distance")
    assert (toys.compute_logits(np.load(tmp_path / "out/examples.npy")).argmax(axis=1) != LABELS[:2]).all()


@pytest.mark.parametrize(
    ("attack", "options", "expected"),
    [
        ("pgd", {"norm": "l2", "eps": 0.1, "normalised": True}, {"norm": "l2", "eps": 0.1 * toys.SIZE**0.5}),
        ("bim", {"eps": TINY_EPS, "steps": 3, "batch": 2}, {"status": "survived", "gradient_queries": 3}),
        ("bim", {"eps": TINY_EPS, "settings": {"steps": 4}}, {"gradient_queries": 4}),
        ("square", {"eps": TINY_EPS, "queries": 7}, {"queries": 7, "stop": "query cap"}),
        ("bim", {"eps": 0.2, "check_rounding": True, "kappa": 1}, {"survives_rounding": True, "kappa": 1}),
        ("bim", {"eps": 0.2, "fast": True}, {"success": True}),
        ("fgsm", {"eps": TINY_EPS, "model": "noisy", "draws": 6, "limit": 1}, {"gradient_queries": 6}),
        ("bim", {"eps": TINY_EPS, "steps": 2, "surrogates": ["convolutional"]}, {"queries": 1, "surrogate_queries": 2}),
    ],
)
def test_run_attack_option_takes_effect(run, attack, options, expected):
    rows = run(attack, **options)
    assert len(rows) == options.get("limit", 3)
    for row in rows:
        assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_target_and_pixels_constrain_the_examples(run, tmp_path):
    rows = run("pgd", eps=32 / 255, target="least-likely", pixels="uint8")
    examples, targets = np.load(tmp_path / "out/examples.npy"), toys.compute_logits(IMAGES).argmin(axis=1).tolist()
    assert get_column(rows, "target") == toys.compute_logits(examples).argmax(axis=1).tolist() == targets
    np.testing.assert_allclose(examples * 255, np.rint(examples * 255), atol=1e-4)


def test_queries_per_try_sets_the_query_limit_of_a_radius_search(run, tmp_path):
    rows = run("square", queries_per_try=2)
    assert all(0 < queries <= 30 for queries in get_column(rows, "queries"))
    assert json.loads((tmp_path / "out/run.json").read_text())["identity"]["queries"] == 30


def test_seed_fixes_the_examples(run, tmp_path):
    for name, seed in (("first", 1), ("repeat", 1), ("other", 2)):
        run("pgd", eps=0.1, seed=seed, out=tmp_path / name)
    first, repeat, other = (np.load(tmp_path / name / "examples.npy") for name in ("first", "repeat", "other"))
    assert np.array_equal(first, repeat) and not np.array_equal(first, other)


def test_allow_chance_attacks_a_model_at_chance_accuracy(run, write_toy_data, tmp_path):
    images = toys.make_images(50)
    data = write_toy_data(images, toys.compute_logits(images).argmin(axis=1), name="mislabelled.npz")
    with pytest.raises(InvalidInput, match="--allow-chance"):
        run("fgsm", eps=0.1, data=data, out=tmp_path / "refused")
    assert get_column(run("fgsm", eps=0.1, data=data, allow_chance=True), "status") == ["misclassified"] * 50


def test_wrap_attacks_a_function(write_toy_data, tmp_path):
    gateway = wrap(toys.compute_logits, size=8)
    rows = run_attack(
        gateway, "auto-score", model="mine", data=write_toy_data(IMAGES), out=tmp_path / "out", eps=16 / 255
    )
    assert get_column(rows, "status") == ["broken"] * 3


def test_wrap_takes_the_documented_fields():
    batch_sizes = []

    def predict(batch):
        batch_sizes.append(len(batch))
        return toys.compute_logits(batch.transpose(0, 3, 1, 2) / 255 * 0.25 + 0.5).argmax(axis=1)

    preprocessing = {"size": "8x8", "channels": 3, "layout": "nhwc", "mean": 0.5, "std": 0.25, "pixel_max": 255}
    gateway = wrap(predict, **preprocessing, crop_fraction=0.9, classes=4, batch=2, input="x", output="", version="1")
    images = toys.make_images(20)
    assert gateway.model("mine").labels(images).tolist() == toys.compute_logits(images).argmax(axis=1).tolist()
    assert max(batch_sizes) == 2
