"""The built-in suite `broad`, the suite keys that it uses, and the profile that reports it."""

import json
from collections import Counter, defaultdict

import pytest

from attack_client import evaluate_suite
from attack_client.engine.norms import NORMS
from attack_client.suite.loader import read_suite
from tests.support import toys
from tests.support.input_errors import raises_error
from tests.support.local_models import LinearModule, create_restricted_backend, open_modules
from zoogate.access import Access

IMAGES = toys.make_images(24)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
SUITE = """
threats = [
    { norm = "linf", eps = [0.001, 0.004], max_side = 8 },
    { norm = "linf", eps = 0.5, min_side = 9, fail_under = 1 },
    { norm = "l2", eps = 0.04 },
    { norm = "spatial", eps = 3 },
]
attacks = [
    { name = "pgd", threats = ["linf", "l2"] },
    { name = "square", threats = ["linf", "l2"], queries = 20, fallback = true },
    { name = "spatial", threats = "spatial", settings = { shift = 0 } },
]"""


@pytest.fixture
def suite_path(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    return tmp_path / "suite.toml"


def read_summary(result):
    return json.loads((result.directory / "summary.json").read_text())


@pytest.mark.parametrize("side", [1, 28, 31, 32, 127, 128, 224, 1024])
def test_broad_has_each_threat_model_once_at_every_input_size(side):
    threats = read_suite("broad").parse_suite().threats
    assert Counter(threat.norm for threat in threats if threat.applies_to((3, side, 2 * side))) == Counter(list(NORMS))


def test_broad_attacks_every_threat_model():
    result = evaluate_suite("broad", LinearModule(), IMAGES, LABELS, limit=1, verbose=False)
    (union,) = read_summary(result)["unions"]
    assert sorted(threat["norm"] for threat in union["threat_models"]) == sorted(NORMS)
    assert result.rows.num_rows == len(NORMS)
    assert union["omitted_norms"] == []


def test_the_plan_and_the_union_name_the_threat_model_that_labels_cannot_attack(capsys):
    gateway = open_modules(create_restricted_backend(Access.LABEL), victim=LinearModule())
    result = evaluate_suite("broad", gateway.model("victim"), IMAGES, LABELS, limit=1)
    assert "no attack runs on 'victim' under patch" in capsys.readouterr().err
    assert read_summary(result)["unions"][0]["omitted_norms"] == ["patch"]
    assert "union without patch" in repr(result)
    assert "union of 6 threat models, without patch." in result._repr_html_()


def test_a_truncated_baseline_table_states_its_row_count_and_the_total(tmp_path):
    options = {"limit": 1, "verbose": False}
    baseline = evaluate_suite("broad", LinearModule(), IMAGES, LABELS, **options)
    result = evaluate_suite("broad", LinearModule(), IMAGES, LABELS, baseline=baseline.directory, **options)
    result.write_report(tmp_path / "report.html")
    assert f"The worst 3 of {len(NORMS)} results" in (tmp_path / "report.html").read_text()


def test_the_union_is_each_images_worst_case_at_the_largest_eps(suite_path):
    result = evaluate_suite(suite_path, LinearModule(), IMAGES, LABELS, verbose=False)
    survivors = defaultdict(set)
    for row in result.rows.to_pylist():
        survivors[row["attack"], row["norm"], row["eps"]] |= {row["sample"]} if row["status"] == "survived" else set()
    assert set(survivors) == {
        ("pgd", "linf", 0.001),
        ("pgd", "linf", 0.004),
        ("pgd", "l2", 0.04),
        ("spatial", "spatial", 3),
    }
    robust_count = len(set.intersection(*survivors.values()))
    assert 0 < robust_count < min(map(len, survivors.values()))
    (union,) = read_summary(result)["unions"]
    assert union["robust_accuracy"] == robust_count / 24
    assert [threat["eps"] for threat in union["threat_models"]] == [0.004, 0.04, 3]
    assert f"robust accuracy of {robust_count / 24:.1%}" in result._repr_html_()
    assert "union" in repr(result)


def test_a_fallback_runs_if_the_access_level_excludes_the_earlier_attacks(suite_path):
    gateway = open_modules(create_restricted_backend(Access.SCORES), victim=LinearModule())
    result = evaluate_suite(suite_path, gateway.model("victim"), IMAGES, LABELS, limit=2, verbose=False)
    assert set(result.rows["attack"].to_pylist()) == {"square", "spatial"}


def test_a_suite_without_a_threat_for_the_input_size_is_rejected(suite_path):
    suite_path.write_text('threats = [{ norm = "linf", eps = 0.1, min_side = 9 }]\nattacks = "pgd"')
    with raises_error("no_runnable_cells", "input sizes"):
        evaluate_suite(suite_path, LinearModule(), IMAGES, LABELS, verbose=False)
