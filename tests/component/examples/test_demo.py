"""The demo's data split, and the finding that it computes. tests/e2e/test_demo.py runs the whole demo."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from examples import demo


def test_the_test_images_are_held_out(tmp_path):
    demo.write_digits(tmp_path / "train.npz", tmp_path / "test.npz")
    with np.load(tmp_path / "train.npz") as training_set, np.load(tmp_path / "test.npz") as test_set:
        assert training_set["images"].shape == (1297, 8, 8)
        assert test_set["images"].shape == (500, 8, 8)
        assert test_set["images"].max() == 255
        assert set(test_set["labels"]) == set(range(10))
        assert not set(map(bytes, training_set["images"])) & set(map(bytes, test_set["images"]))


def test_each_run_gets_its_own_directory_and_ignores_the_users_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"ZOOGATE_LEDGER": "production.sqlite", "HF_HOME": "cache"})
    for _ in range(2):
        demo.enter_working_directory(tmp_path / "new/demo")
        assert Path.cwd().parent == tmp_path / "new/demo"
    assert len(list((tmp_path / "new/demo").iterdir())) == 2
    assert os.environ == {"ZOOGATE_HOME": "home", "HF_HOME": "cache"}


def test_each_image_counts_with_its_worst_conclusive_result(tmp_path):
    results = [
        ("a", 0, "broken", 0.3),
        ("a", 0, "broken", 0.1),
        ("a", 0, "survived", None),
        ("a", 1, "survived", None),
        ("a", 1, "unfinished", None),
        ("b", 1, "unfinished", None),
        ("b", 0, "misclassified", None),
    ]
    rows = [dict(zip(("model", "sample", "status", "distance"), result, strict=True)) for result in results]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "results.parquet")
    distances = demo.read_min_distances(tmp_path / "results.parquet")
    assert {model: values.tolist() for model, values in distances.items()} == {"a": [0.1, np.inf], "b": [0, 0]}


@pytest.mark.parametrize(
    ("standard", "robust", "expected"),
    [
        ([0.02, 0.05], [0, 0.2], 0.02),
        ([0.01, 0.04, 0.04, 0.04], [0, 0.02, 0.03, 0.2], 0.04),  # The curves touch at 0.01, before they cross.
        ([0.02, 0.05], [0.2, 0.2], None),  # The robust model is never worse.
        ([0.02, 0.2], [0, 0.05], None),  # The robust model is never better.
        ([0.02, 0.15], [0, 0.2], None),  # It is better only beyond max_eps.
    ],
)
def test_a_crossing_requires_a_reversed_ranking(standard, robust, expected):
    assert demo.find_crossing(np.array(standard), np.array(robust), max_eps=0.1) == expected


def test_the_finding_is_computed_from_the_distances():
    standard, robust = np.full(10, 0.03), np.repeat([0, 0.2], 5)
    finding = demo.format_comparison(standard, robust, 0.1)
    # The Clopper–Pearson bound for 10 of 10 is 0.025 ** (1 / 10).
    assert finding.startswith("On 10 held-out digits, the standard model has 100.0% [69.2%, 100.0%] clean accuracy")
    assert "they have 0.0% [0.0%, 30.8%] and 50.0% [18.7%, 81.3%]: the curves cross at ε = 0.030." in finding
    assert "does not reverse" in demo.format_comparison(standard, standard, 0.1)
