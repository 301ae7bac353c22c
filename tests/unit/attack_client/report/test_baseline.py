"""The comparison with a baseline, on stored rows."""

import json
from itertools import count

import numpy as np
import pytest
from scipy import stats

from attack_client import CheckFailed, InvalidInput, compare_results
from attack_client.report.comparison_text import format_comparison
from attack_client.report.release_gate import ReleaseGate
from tests.support.results_builder import INCONCLUSIVE, MISCLASSIFIED, SURVIVED, UNFINISHED, ResultsBuilder

BROKEN = 0.05
IMAGES = [SURVIVED, SURVIVED, SURVIVED, BROKEN]
SQUARE = {"attack": "square", "access": "scores"}
AUTO = {"attack": "auto", "settings": {"effort": "standard"}}
AUTO_SCORE = AUTO | {"attack": "auto-score", "access": "scores"}


@pytest.fixture
def write_run(tmp_path):
    """Return a function that writes a run of PGD at eps 0.1, and returns its path."""
    numbers = count()

    def write_run(images=IMAGES, model="m", attack="pgd", **fields):
        path = tmp_path / f"run{next(numbers)}"
        path.mkdir()
        ResultsBuilder(path).add_run(model, attack, images, **{"eps": 0.1} | fields)
        return path / "0"

    return write_run


def get_error_code(*arguments, **options):
    with pytest.raises(InvalidInput) as failure:
        compare_results(*arguments, **options)
    return failure.value.code


def test_lost_images_are_listed_with_their_causes(write_run):
    baseline = write_run([SURVIVED] * 4 + [BROKEN])
    files = {"file": ["a.png", "b\x1b[2J.png", "c\udcff.png", "d.png", "e.png"]}
    result = compare_results(
        write_run([BROKEN, MISCLASSIFIED, INCONCLUSIVE, SURVIVED, SURVIVED], columns=files), baseline
    )
    (comparison,) = result.comparisons
    assert [(image.sample, image.file, image.cause, image.distance) for image in comparison.lost_images] == [
        (0, "a.png", "broken", BROKEN),
        (1, "b\x1b[2J.png", "misclassified", None),
        (2, "c\\xff.png", "inconclusive", None),
    ]
    robust, clean = comparison.robust, comparison.clean
    assert (robust.baseline_accuracy, robust.accuracy, robust.lost_count, robust.gained_count) == (0.8, 0.4, 3, 1)
    assert (clean.baseline_accuracy, clean.accuracy) == (1, 0.8)
    assert "\x1b" not in format_comparison(comparison)
    with pytest.raises(CheckFailed, match=r"from 80\.0% to 40\.0%"):
        result.require_passed()


@pytest.mark.parametrize(
    ("lost_count", "max_drop", "expected"),
    [
        (2, None, True),
        (3, None, False),
        (1, 0, False),
        (0, 0, True),
        (7, "7%", True),
        (8, 0.07, False),
        (2, "1", False),
    ],
)
def test_gate_fails_exactly_if_the_drop_exceeds_the_maximum(write_run, lost_count, max_drop, expected):
    candidate = write_run([BROKEN] * lost_count + [SURVIVED] * (100 - lost_count))
    assert compare_results(candidate, write_run([SURVIVED] * 100), max_drop=max_drop).passed == expected


@pytest.mark.parametrize("max_drop", ["", "some", "-1%", "101", "nan", "2%%", True])
def test_invalid_max_drop_is_rejected(write_run, max_drop):
    assert get_error_code(write_run(), write_run(), max_drop=max_drop) == "invalid_max_drop"


@pytest.mark.parametrize("seed", range(5))
def test_images_are_paired_in_any_order_and_among_further_images(write_run, seed):
    generator = np.random.default_rng(seed)
    was_robust, is_robust = generator.random(30) < 0.7, generator.random(40) < 0.5
    order = generator.permutation(40).tolist()
    baseline = write_run([SURVIVED if value else BROKEN for value in was_robust])
    candidate = write_run([SURVIVED if is_robust[i] else BROKEN for i in order], columns={"digest": order})
    result = compare_results(candidate, baseline)
    (comparison,) = result.comparisons
    lost = np.flatnonzero(was_robust & ~is_robust[:30]).tolist()
    gained_count = int((~was_robust & is_robust[:30]).sum())
    assert sorted(order[image.sample] for image in comparison.lost_images) == lost
    assert comparison.robust.difference == pytest.approx(is_robust[:30].mean() - was_robust.mean())
    assert comparison.robust.p_value == pytest.approx(stats.binomtest(len(lost), len(lost) + gained_count).pvalue)
    assert "30 of 40 images" in result.notes[0]


@pytest.mark.parametrize(
    ("baseline_fields", "fields"),
    [
        ({}, {"images": IMAGES[:3]}),
        ({}, {"columns": {"digest": [0, 1, 2, 9]}}),
        ({}, {"columns": {"label": [0, 0, 1, 0]}}),
        ({}, {"labels": None}),
        ({"columns": {"digest": [0, 0, 2, 3]}}, {}),
        ({"target": "random"}, {"target": "random", "seed": 1}),
        ({"target": "file", "columns": {"target": [1] * 4}}, {"target": "file", "columns": {"target": [1, 1, 1, 2]}}),
        ({"target": "file", "columns": {"target": [1] * 4}}, {"target": "file", "columns": {"digest": [9] * 4}}),
    ],
)
def test_different_images_are_refused(write_run, baseline_fields, fields):
    assert get_error_code(write_run(**fields), write_run(**baseline_fields)) == "baseline_images_differ"


@pytest.mark.parametrize(
    "fields", [{"eps": 0.05}, {"eps": 0.2}, {"norm": "l2"}, {"target": "3"}, {"kappa": 5}, {"pixels": "uint8"}]
)
def test_different_threat_model_is_refused(write_run, fields):
    assert get_error_code(write_run(**fields), write_run(), allow_weak_attack=True) == "baseline_threat_model_missing"


@pytest.mark.parametrize(
    ("baseline_fields", "fields"),
    [
        ({"settings": {"steps": 100}}, {"settings": {"steps": 50}}),
        ({"settings": {"step_size": 0.1}}, {"settings": {"step_size": 10}}),
        ({}, {"attack": "fgsm"}),
        ({}, {"eps": None}),
        ({}, {"queries": 10, "full_cap": 100}),
        ({}, {"random": True, "draws": 2}),
        ({}, {"surrogate": "other"}),
        ({}, AUTO_SCORE),
        ({}, AUTO | {"settings": {"effort": "quick"}}),
        ({}, AUTO | {"full_cap": 5000}),
        ({"revision": 2}, {"revision": 1}),
        ({"surrogate": "large"}, {"surrogate": "small"}),
        (AUTO, {}),
        (AUTO | {"settings": {"effort": "thorough"}}, AUTO),
        (AUTO_SCORE | {"queries": 500, "full_cap": 100}, AUTO_SCORE),
        (AUTO_SCORE, AUTO_SCORE | {"output_policy": "top-1"}),
        (AUTO_SCORE, AUTO | {"attack": "auto-label", "access": "label"}),
        (SQUARE, SQUARE | {"random": True}),
        (SQUARE, SQUARE | {"queries_per_try": 10}),
        (SQUARE | {"queries": 500}, AUTO_SCORE),
    ],
)
def test_weaker_attack_is_refused_unless_allowed(write_run, baseline_fields, fields):
    paths = write_run(**fields), write_run(**baseline_fields)
    assert get_error_code(*paths) == "attack_weaker_than_baseline"
    result = compare_results(*paths, allow_weak_attack=True)
    assert result.passed
    assert "may hide a regression" in result.notes[0]


@pytest.mark.parametrize(
    ("baseline_fields", "fields"),
    [
        ({"attack": "fgsm"}, {"attack": "fgsm", "seed": 1}),
        ({"attack": "fgsm"}, {}),
        ({"settings": {"steps": 2}}, {"settings": {"steps": 3}}),
        ({}, AUTO),
        ({}, {"random": True, "draws": 20, "queries": 2000}),
        (SQUARE, AUTO),
        (SQUARE, AUTO_SCORE),
        (AUTO | {"settings": {"effort": "quick"}}, AUTO),
        ({"attack": "auto", "revision": 0, "queries": 900}, AUTO | {"revision": 2}),
    ],
)
def test_attack_that_is_at_least_as_strong_is_accepted(write_run, baseline_fields, fields):
    assert compare_results(write_run(**fields), write_run(**baseline_fields)).passed


def test_checkpoints_with_different_names_are_compared(write_run):
    result = compare_results(write_run(model="today"), write_run(model="last-week"))
    assert result.passed
    assert result.notes == ["'today' is compared with the baseline's 'last-week'."]


@pytest.mark.parametrize("stop", ["budget spent", "refused by a detector"])
def test_unfinished_image_fails_a_candidate_and_invalidates_a_baseline(write_run, stop):
    unfinished = write_run([*IMAGES[:3], UNFINISHED], columns={"stop": ["attack ended"] * 3 + [stop]})
    result = compare_results(unfinished, write_run(), max_drop="100%")
    assert (result.passed, result.failures[0].code) == (False, "comparison_unfinished")
    assert get_error_code(write_run(), unfinished) == "baseline_unfinished"


def test_inconclusive_images_of_the_baseline_do_not_offset_lost_images(write_run):
    candidate = write_run([BROKEN, SURVIVED, SURVIVED])
    result = compare_results(candidate, write_run([SURVIVED, INCONCLUSIVE, SURVIVED]))
    assert (result.passed, result.comparisons[0].image_count) == (False, 2)
    assert get_error_code(candidate, write_run([INCONCLUSIVE, INCONCLUSIVE, MISCLASSIFIED])) == "baseline_inconclusive"


def test_images_whose_label_is_the_target_do_not_shift_the_pairs(write_run):
    fields = {"target": "0", "columns": {"stop": ["label is the target", *["attack ended"] * 3]}}
    result = compare_results(write_run([SURVIVED, SURVIVED, BROKEN, BROKEN], **fields), write_run(**fields))
    assert (result.comparisons[0].image_count, [image.sample for image in result.comparisons[0].lost_images]) == (
        3,
        [2],
    )


def test_minimum_norm_runs_are_compared_at_the_baselines_median_distance(write_run):
    distances = [0.01, 0.02, 0.03, 0.04, 0.05]
    baseline = write_run(distances, eps=None)
    assert compare_results(write_run(distances, eps=None), baseline, max_drop=0).passed
    (comparison,) = compare_results(write_run([d * 0.7 for d in distances], eps=None), baseline).comparisons
    assert (comparison.threat_model.eps, comparison.verdict, comparison.robust.lost_count) == (0.03, "regressed", 1)


def test_unlabelled_images_are_paired_whatever_the_models_predict(write_run):
    result = compare_results(write_run(labels=None, columns={"label": [1, 2, 3, 4]}), write_run(labels=None))
    assert (result.passed, json.loads(result.format_json())["comparisons"][0]["clean"]) == (True, None)


def test_unusable_baseline_is_refused(write_run, tmp_path):
    run = write_run()
    assert get_error_code(run, tmp_path / "missing") == "file_not_found"
    assert get_error_code(run, run / ".." / run.name) == "baseline_is_output"
    assert get_error_code(run, write_run(attack="clever", kind="clever", eps=None)) == "baseline_without_attacks"


def test_only_an_added_attack_is_noted_as_a_possible_cause_of_a_drop(write_run, tmp_path):
    builder = ResultsBuilder(tmp_path).add_run("m", "pgd", IMAGES, eps=0.1).add_run("m", "fgsm", IMAGES, eps=0.1)
    gate = ReleaseGate(baseline=builder.load_results())
    assert gate.evaluate_directory(write_run()).notes == []
    (note,) = gate.evaluate_directory(write_run(**AUTO)).notes
    assert "may be due to a stronger attack" in note


def test_a_comparison_names_the_target_and_the_label(write_run):
    fields = {"target": "7", "class_names": {0: "tench, Tinca tinca", 7: "cock"}}
    result = compare_results(write_run([BROKEN, *IMAGES[1:]], **fields), write_run(**fields))
    text = format_comparison(result.comparisons[0])
    assert "target 7 (cock)" in text
    assert "lost sample 0 (label 0 tench)" in text
    (comparison,) = json.loads(result.format_json())["comparisons"]
    assert (comparison["threat_model"]["target"], comparison["threat_model"]["target_name"]) == ("7", "cock")
    assert (comparison["lost_images"][0]["label"], comparison["lost_images"][0]["class_name"]) == (0, "tench")
