"""Each test for overestimated robustness, and similar results that must not trigger one."""

import pytest

from attack_client.analysis.diagnostics import DiagnosticCode, find_diagnostics
from attack_client.report.diagnostic_text import format_diagnostic
from tests.support.results_builder import UNFINISHED, build_images

FIXED_EPS = {"eps": 0.01}
SCORES = {"eps": 0.01, "access": "scores"}
TWO_CLASSES = {"columns": {"label": [0, 1] * 20}}

# The expected code and affected count, and the runs as (attack, images, options).
POSITIVE_CASES = [
    (
        DiagnosticCode.BLACK_BOX_BEATS_WHITE_BOX,
        7,
        [("pgd", build_images(5), FIXED_EPS), ("square", build_images(12), SCORES)],
    ),
    (
        DiagnosticCode.BLACK_BOX_BEATS_WHITE_BOX,
        40,
        [("fmn", build_images(40, 0.2), {}), ("rays", build_images(40, 0.1), {"access": "label"})],
    ),
    (
        DiagnosticCode.SINGLE_STEP_BEATS_ITERATIVE,
        7,
        [("pgd", build_images(5), FIXED_EPS), ("fgsm", build_images(12), FIXED_EPS)],
    ),
    (
        DiagnosticCode.ZERO_GRADIENTS,
        40,
        [("pgd", build_images(40), FIXED_EPS | {"columns": {"zero_gradient": [True] * 40}})],
    ),
    (
        DiagnosticCode.MASKED_GRADIENTS,
        40,
        [("pgd", build_images(0), FIXED_EPS | {"columns": {"stop": ["masked gradient"] * 40}})],
    ),
    (
        DiagnosticCode.SATURATED_SOFTMAX,
        40,
        [("pgd", build_images(40), FIXED_EPS | {"columns": {"clean_margin": [900.0] * 40}})],
    ),
    (
        DiagnosticCode.SUCCESS_PLATEAU,
        29,
        [("pgd", build_images(10), FIXED_EPS), ("pgd", build_images(11), {"eps": 0.04})],
    ),
    (DiagnosticCode.UNBOUNDED_ATTACK_FAILS, 10, [("bim", build_images(30), {})]),
    (DiagnosticCode.PROVABLE_MISSES, 5, [("pgd", build_images(30), {"eps": 0.5} | TWO_CLASSES)]),
    (DiagnosticCode.NOT_CONVERGED, 8, [("square", build_images(8, query=90), SCORES)]),
    (
        DiagnosticCode.DETECTOR_REJECTION,
        2,
        [("square", [UNFINISHED] * 2, SCORES | {"columns": {"stop": ["refused by a detector"] * 2}})],
    ),
]
NEGATIVE_CASES = [
    [("auto", build_images(2), {"eps": 0.3} | TWO_CLASSES)],
    [("auto", build_images(1), {"eps": 0.1}), ("auto", build_images(2), {"eps": 0.3})],
    [("auto", build_images(30), {"eps": 0.5})],  # All survivors may have the class of the gray image.
    [("square", build_images(10), SCORES | TWO_CLASSES | {"eps": 0.5, "full_cap": 5000})],
    [("auto", build_images(8, query=90), FIXED_EPS)],
    [("pgd", build_images(10), FIXED_EPS), ("square", build_images(12), SCORES), ("fgsm", build_images(11), FIXED_EPS)],
    [
        ("pgd", build_images(10), FIXED_EPS),
        ("pgd", build_images(25), {"eps": 0.04}),
        ("fgsm", build_images(20), {"eps": 0.5}),
    ],
    [("pgd", build_images(0), {"eps": 0.001}), ("pgd", build_images(0), {"eps": 0.004})],
    [("square", build_images(8, query=50), SCORES)],
    [("square", build_images(40, query=90), SCORES)],
    [
        ("pgd", build_images(10), FIXED_EPS),
        ("square", build_images(0), SCORES),
        ("square", build_images(0), SCORES | {"eps": 0.04}),
    ],
]
# The codes whose hint is a stronger attack.
WEAK_ATTACK_CODES = set(DiagnosticCode) - {
    DiagnosticCode.SATURATED_SOFTMAX,
    DiagnosticCode.NOT_CONVERGED,
    DiagnosticCode.DETECTOR_REJECTION,
}


def load_runs(results_builder, runs):
    for attack, images, options in runs:
        results_builder.add_run("m", attack, images, **options)
    return results_builder.load_results()


def get_hint(results):
    (diagnostic,) = find_diagnostics(results)
    return format_diagnostic(diagnostic, results).hint


@pytest.mark.parametrize(("code", "affected_count", "runs"), POSITIVE_CASES)
def test_diagnostic_reports_its_code_and_affected_images(results_builder, code, affected_count, runs):
    results = load_runs(results_builder, runs)
    (diagnostic,) = find_diagnostics(results)
    assert (diagnostic.code, diagnostic.affected_count) == (code, affected_count)
    message = format_diagnostic(diagnostic, results)
    assert f"{affected_count} of {diagnostic.total_count} images" in message.evidence
    assert ("Run `auto`" in message.hint) == (code in WEAK_ATTACK_CODES)


@pytest.mark.parametrize(("norm", "is_recommended"), [("linf", True), ("l2", True), ("l0", False), ("patch", False)])
def test_detector_hint_recommends_auto_score_only_for_norms_in_which_it_adapts(results_builder, norm, is_recommended):
    options = SCORES | {"norm": norm, "eps": 1, "columns": {"stop": ["refused by a detector"] * 2}}
    hint = get_hint(load_runs(results_builder, [("square", [UNFINISHED] * 2, options)]))
    assert ("auto-score" in hint) == is_recommended


def test_every_code_has_a_positive_case():
    assert {code for code, _, _ in POSITIVE_CASES} == set(DiagnosticCode)


@pytest.mark.parametrize("runs", NEGATIVE_CASES)
def test_plausible_results_have_no_diagnostic(results_builder, runs):
    assert find_diagnostics(load_runs(results_builder, runs)) == []


@pytest.mark.parametrize("runs", [runs for code, _, runs in POSITIVE_CASES if code in WEAK_ATTACK_CODES])
def test_hint_does_not_recommend_auto_after_auto(results_builder, runs):
    auto_runs = [("auto", *runs[0][1:]), *((attack.replace("pgd", "auto"), *rest) for attack, *rest in runs[1:])]
    assert "auto" not in get_hint(load_runs(results_builder, auto_runs))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"access": "scores"}, "Run `auto-score`"),
        ({"norm": "patch", "access": "label"}, "compare it with a transfer attack"),
    ],
)
def test_hint_is_available_for_the_access_level_and_the_norm(results_builder, options, expected):
    assert expected in get_hint(load_runs(results_builder, [("plugin", build_images(30), options)]))


def test_hint_does_not_blame_the_gradients_for_a_weak_white_box_attack(results_builder):
    weak_options = FIXED_EPS | {"weakened_settings": ["steps=2"]}
    runs = [("pgd", build_images(5), weak_options), ("square", build_images(12), SCORES)]
    assert "below their default strength" in get_hint(load_runs(results_builder, runs))


def test_hint_for_an_unconverged_weakened_attack_is_to_restore_its_defaults(results_builder):
    runs = [("pgd", build_images(8, query=90), FIXED_EPS | {"weakened_settings": ["steps=2"]})]
    expected = "Run `pgd` again with its default settings and its default query budget."
    assert get_hint(load_runs(results_builder, runs)).endswith(expected)
