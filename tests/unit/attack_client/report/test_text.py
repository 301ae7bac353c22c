"""A run's metrics and warnings, and the evidence on the adaptive attacks."""

import pytest

from attack_client.analysis.adaptive_attacks import ADAPTIVE_ATTACKS
from attack_client.attacks import ATTACKS
from attack_client.engine.result import INCONCLUSIVE_STOPS, Diagnosis
from attack_client.report.adaptive_text import DIAGNOSIS_DESCRIPTIONS
from attack_client.report.sections import SECTIONS
from attack_client.report.terminal import format_run_summary, list_adaptive_attack_summaries, list_run_notes
from attack_client.report.text import ADAPTIVE_ATTACK_NORMS, format_metrics
from tests.support.results_builder import INCONCLUSIVE, MISCLASSIFIED, SURVIVED, UNFINISHED


def add_auto_run(results_builder):
    columns = {
        "stage": ["screen", "restart", None],
        "diagnostics": [[], ["restarts disagree"], ["restarts disagree", "from a later version"]],
    }
    images = [[(2, 0.1)], [(80, 0.1)], SURVIVED]
    return results_builder.add_run("m", "auto", images, eps=0.1, settings={"effort": "standard"}, columns=columns)


def get_stop_note(results_builder, stop, attack="pgd", **options):
    run = results_builder.add_run(
        "m", attack, [UNFINISHED], eps=0.1, columns={"stop": [stop]}, **options
    ).load_last_run()
    (note,) = list_run_notes(run)
    return note


def test_median_counts_a_failed_attack_as_infinity_and_excludes_untested_images(results_builder):
    images = [MISCLASSIFIED, 0.2, 0.4, 0.8, SURVIVED, UNFINISHED, INCONCLUSIVE]
    metrics = format_metrics(results_builder.add_run("m", "a", images, norm="l2").load_last_run())
    assert metrics["median distance (attacked images)"] == "0.6"


@pytest.mark.parametrize("stop", INCONCLUSIVE_STOPS)
def test_every_inconclusive_stop_has_a_cause_and_a_hint(results_builder, stop):
    count, _cause, _hint, *_ = get_stop_note(results_builder, stop).split(". ")
    assert count == "Inconclusive, and not counted as robust by this run: 1 image"


@pytest.mark.parametrize(
    ("stop", "expected_hint", "applicable_options", "inapplicable_options"),
    [
        ("unusable answers", "--pixels uint8", {}, {"pixels": "uint8"}),
        ("zero gradient", "Use auto", {}, {"attack": "auto"}),
        ("zero gradient", "Use auto", {}, {"norm": "patch", "access": "label"}),
        ("zero gradient", "Use auto", {}, {"surrogate": "n"}),
        ("flat scores", "auto-score", {"access": "scores"}, {"access": "scores", "attack": "auto-score"}),
        ("no example on the surrogate", "--kappa", {"surrogate": "n", "kappa": 5}, {"surrogate": "n"}),
    ],
)
def test_hint_is_offered_only_where_it_applies(
    results_builder, stop, expected_hint, applicable_options, inapplicable_options
):
    assert expected_hint in get_stop_note(results_builder, stop, **applicable_options)
    assert expected_hint not in get_stop_note(results_builder, stop, **inapplicable_options)


def test_note_names_both_a_changed_setting_and_a_reduced_query_cap(results_builder):
    options = {"full_cap": 500, "weakened_settings": ["steps=2 (default 20)"], "columns": {"stop": ["query cap"]}}
    (note,) = list_run_notes(results_builder.add_run("m", "pgd", [SURVIVED], eps=0.1, **options).load_last_run())
    assert "steps=2 (default 20), queries=100 (default 500)" in note


@pytest.mark.parametrize("name", ADAPTIVE_ATTACKS)
def test_recommended_attacks_support_exactly_the_listed_norms(name):
    assert set(ATTACKS[name].norms) == set(ADAPTIVE_ATTACK_NORMS[name])


def test_every_diagnosis_has_a_description():
    assert set(DIAGNOSIS_DESCRIPTIONS) == set(Diagnosis)


def test_terminal_summary_has_one_line_on_the_adaptive_attack(results_builder):
    results = add_auto_run(results_builder).load_results()
    expected = (
        "effort standard; restarts disagree on 2 images, from a later version on 1 image; "
        "1 image broken in the last half of the survivors' queries (after query 50)"
    )
    _, rows = format_run_summary(results.runs[0])
    assert dict(rows)["diagnostics"] == expected
    assert list_adaptive_attack_summaries(results) == [f"auto on m (L∞ ≤ 0.1, untargeted): {expected}."]


def test_effort_is_marked_if_the_query_cap_was_reduced(results_builder):
    options = {"access": "scores", "settings": {"effort": "standard"}, "full_cap": 5000}
    results = results_builder.add_run("m", "auto-score", [SURVIVED], eps=0.1, **options).load_results()
    assert "effort standard (limited); no diagnostics fired" in list_adaptive_attack_summaries(results)[0]


def test_older_run_does_not_claim_that_no_diagnostic_fired(results_builder):
    results = results_builder.add_run("m", "auto", [0.1, SURVIVED], eps=0.1).load_results()
    assert "effort and diagnostics not recorded" in list_adaptive_attack_summaries(results)[0]
    assert all(hasattr(block, "rows") for block in SECTIONS["Adaptive attacks"](results))


def test_report_has_the_convergence_the_diagnostics_and_the_stages(results_builder):
    convergence, diagnostics, descriptions, stages = SECTIONS["Adaptive attacks"](
        add_auto_run(results_builder).load_results()
    )
    assert convergence.format_rows() == [["m", "auto", "L∞ ≤ 0.1, untargeted", "standard", "3", "2", "1", "50", "1"]]
    assert [row[3:] for row in diagnostics.format_rows()] == [
        ["restarts disagree", "2", "1"],
        ["from a later version", "1", "0"],
    ]
    assert descriptions.rows[0] == ["restarts disagree", *DIAGNOSIS_DESCRIPTIONS[Diagnosis.RESTARTS_DISAGREE]]
    assert [row[3:] for row in stages.format_rows()] == [["screen", "1", "2", "2"], ["restart", "1", "80", "80"]]


def test_method_section_names_the_operators_that_automatic_bpda_replaces(results_builder):
    results_builder.add_run("plain", "auto", [0.1], eps=0.1)
    results_builder.add_run("rounded", "auto", [0.1], eps=0.1, masking_operators=["Round", "Sign"])
    model_table = next(SECTIONS["Method"](results_builder.load_results()))
    assert [row[3] for row in model_table.rows] == ["", "automatic BPDA (backward pass only) replaces Round, Sign"]


def test_terminal_text_has_no_control_characters(results_builder):
    header, _ = format_run_summary(results_builder.add_run("m\x1b[2J", "pgd", [0.1], eps=0.1).load_last_run())
    assert header[0] == "pgd on m?[2J"


def test_survivors_with_masked_gradients_get_a_note(results_builder):
    columns = {"stop": ["masked gradient"]}
    run = results_builder.add_run("m", "auto", [SURVIVED], eps=0.1, columns=columns).load_last_run()
    assert any("gradients were masked on 1 surviving image" in note for note in list_run_notes(run))
