"""`--fail-under` accepts only images whose robustness is confirmed, and says why the others are not."""

import pytest

from attack_client.jobs.thresholds import parse_accuracy
from attack_client.report.release_gate import ReleaseGate
from tests.support.results_builder import INCONCLUSIVE, SURVIVED, UNFINISHED
from zoogate.errors import CheckFailed, InvalidInput

IMAGES = [SURVIVED, SURVIVED, SURVIVED, 0.05]


def enforce_min_accuracy(results, min_accuracy, allow_weak_attack=False):
    ReleaseGate(min_accuracy, allow_weak_attack=allow_weak_attack).evaluate_results(results).require_passed()


def get_gate_message(results_builder, min_accuracy, allow_weak_attack=False):
    with pytest.raises(CheckFailed) as failure:
        enforce_min_accuracy(results_builder.load_results(), min_accuracy, allow_weak_attack)
    assert failure.value.code == "robust_accuracy_below_minimum"
    return str(failure.value)


@pytest.mark.parametrize(("text", "expected"), [("0.45", 0.45), ("45%", 0.45), ("45", 0.45), ("0.5%", 0.005), ("1", 1)])
def test_accuracy_is_a_fraction_or_a_percentage(text, expected):
    assert parse_accuracy(text) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["", "high", "-1", "101", "nan"])
def test_invalid_accuracy_is_rejected(text):
    with pytest.raises(InvalidInput) as failure:
        parse_accuracy(text)
    assert failure.value.code == "invalid_min_accuracy"


@pytest.mark.parametrize(
    ("attack", "options", "expected_reason"),
    [
        ("pgd", {"settings": {"steps": 19}}, "steps=19 (default 20)"),
        ("pgd", {"settings": {"steps": 100, "step_size": 1e-6}}, "step_size=1e-06"),
        ("cw", {"settings": {"rounds": 1}}, "rounds=1"),
        ("auto", {"settings": {"effort": "quick"}}, "effort=quick"),
        ("fgsm", {}, "single step"),
        ("square", {"access": "scores", "random": True}, "unreliable on stochastic models"),
        ("square", {"access": "scores", "full_cap": 5000}, "queries=100 (default 5,000)"),
        ("auto", {"full_cap": 5000, "columns": {"stop": ["query cap"] * 4}}, "queries=100"),
        ("pgd", {"random": True}, "draws=1"),
        ("pgd", {"kappa": 10}, "kappa above 0"),
    ],
)
def test_weak_attack_passes_only_if_allowed(results_builder, attack, options, expected_reason):
    results_builder.add_run("m", attack, IMAGES, eps=0.1, **options)
    message = get_gate_message(results_builder, 0.4)
    assert expected_reason in message
    assert "--allow-weak-attack" in message
    enforce_min_accuracy(results_builder.load_results(), 0.75, allow_weak_attack=True)
    assert "robust accuracy is 75.0% (3 of 4)" in get_gate_message(results_builder, 0.76, allow_weak_attack=True)


def test_weak_attacks_pass_with_a_stronger_attack_on_the_same_images(results_builder):
    results_builder.add_run("m", "fgsm", IMAGES, eps=0.1)
    results_builder.add_run("m", "square", IMAGES, eps=0.1, access="scores", full_cap=5000)
    assert "Survived only a weak attack: 3" in get_gate_message(results_builder, 0.75)
    results_builder.add_run("m", "pgd", IMAGES, eps=0.1, settings={"steps": 100, "restarts": 5})
    enforce_min_accuracy(results_builder.load_results(), 0.75)


def test_default_attack_covers_only_its_own_images_and_access_level(results_builder):
    results_builder.add_run("m", "fgsm", IMAGES, eps=0.1).add_run("m", "pgd", IMAGES[:1], eps=0.1)
    results_builder.add_run("m", "square", IMAGES, eps=0.1, access="scores")
    assert "1 of 4 images. Survived only a weak attack: 2 (fgsm" in get_gate_message(results_builder, 0.4)


def test_inconclusive_image_is_not_confirmed(results_builder):
    results_builder.add_run("m", "pgd", [SURVIVED, SURVIVED, INCONCLUSIVE, 0.1], eps=0.1)
    enforce_min_accuracy(results_builder.load_results(), 0.5)
    assert "Confirmed robust: 2 of 4 images. Inconclusive: 1;" in get_gate_message(results_builder, 0.51)


def test_unfinished_images_give_an_undetermined_accuracy_and_no_percentage(results_builder):
    results_builder.add_run("m", "pgd", [UNFINISHED], eps=0.1)
    _, reason = get_gate_message(results_builder, 0.4).splitlines()
    assert "undetermined. Confirmed robust: 0 of 1 image. Unfinished: 1; repeat the command" in reason
    assert "%" not in reason


def test_upper_bound_is_stated_if_resuming_cannot_pass(results_builder):
    results_builder.add_run("m", "pgd", [0.1, 0.1, 0.1, UNFINISHED], eps=0.1)
    message = get_gate_message(results_builder, 0.4)
    assert "at most 25.0% (1 of 4)" in message
    assert "resume" not in message


def test_detector_rejection_is_not_reported_as_resumable(results_builder):
    columns = {"stop": ["refused by a detector", "attack ended"]}
    results_builder.add_run("m", "square", [UNFINISHED, SURVIVED], eps=0.1, access="scores", columns=columns)
    assert get_gate_message(results_builder, 0.4).endswith(
        "0 of 2 images. Unknown because a detector stopped the attack: 2."
    )


def test_model_without_a_result_at_any_eps_fails(results_builder):
    results_builder.add_run("m", "pgd", IMAGES, eps=0.1).add_run("n", "fmn", [1.0] * 4, norm="l2")
    assert get_gate_message(results_builder, 0.5).endswith("not met:\n  'n' has no attack result at any eps.")
