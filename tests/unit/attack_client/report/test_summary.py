"""The report's first page: its headline, its tables by class, its limits, and its Markdown."""

import csv
import re
from random import Random
from unittest.mock import patch

import numpy as np
import pytest

from attack_client import compare_results
from attack_client.analysis.result_grids import build_result_grids
from attack_client.engine.result import StopReason
from attack_client.report.blocks import Table
from attack_client.report.class_tables import build_class_table, compare_classes, format_class_finding
from attack_client.report.fragment import render_html_fragment
from attack_client.report.page import write_report
from attack_client.report.sections import SECTIONS
from attack_client.report.summary.layout import build_finding
from attack_client.report.summary.limits import build_limits
from attack_client.report.summary.setup import format_model_source
from attack_client.storage.summary_file import Summary, save_summary
from tests.support.results_builder import (
    INCONCLUSIVE,
    MISCLASSIFIED,
    SURVIVED,
    UNFINISHED,
    ResultsBuilder,
    build_images,
)

ACCURATE_IMAGES = [0.05] * 60
ROBUST_IMAGES = [MISCLASSIFIED] * 20 + [0.2] * 40


def get_finding(results_builder):
    """Return the headline and its evidence."""
    return [paragraph.text for paragraph in build_finding(results_builder.load_results())]


def add_curve(results_builder, model, images, *epsilons):
    """Add a minimum-norm run, and a run at each of `epsilons` that agrees with it."""
    results_builder.add_run(model, "auto", images, finds_smallest=True)
    for eps in epsilons:
        fixed_images = [SURVIVED if isinstance(image, float) and image > eps else image for image in images]
        results_builder.add_run(model, "auto", fixed_images, eps=eps)


def compare_model_classes(results_builder, images, labels, **fields):
    results_builder.add_run("m", "auto", images, eps=0.1, columns={"label": labels}, **fields)
    return compare_classes(build_result_grids(results_builder.load_results())[0].main_ranking)


def test_headline_names_inconclusive_images_and_the_accuracy_that_they_allow(results_builder):
    results_builder.add_run("m", "auto", [INCONCLUSIVE] * 5 + [0.05] * 3, eps=0.1)
    headline, evidence = get_finding(results_builder)
    assert headline.endswith(", counting 5 inconclusive images as not robust.")
    assert "“m” could reach 62.5%." in evidence


def test_headline_of_a_fixed_eps_names_it_and_claims_nothing_above_it(results_builder):
    results_builder.add_run("m", "auto", build_images(10), eps=8 / 255)
    headline, evidence = get_finding(results_builder)
    assert headline == "“m” has a robust accuracy of 75.0% (95% CI 58.8–87.3) at L∞ ε = 8/255."
    assert "Nothing above ε = 8/255 was evaluated." in evidence
    results_builder.add_run("n", "auto", build_images(30), eps=8 / 255)
    headline, evidence = get_finding(results_builder)
    assert headline == "“m” is the most robust model at L∞ ε = 8/255."
    assert "The order may differ at any other ε." in evidence


def test_headline_names_no_winner_of_an_insignificant_difference(results_builder):
    results_builder.add_run("m", "auto", build_images(10), eps=0.1).add_run("n", "auto", build_images(15), eps=0.1)
    headline, evidence = get_finding(results_builder)
    assert headline == "No model is significantly more robust than all others at L∞ ε = 0.1."
    assert "p = 0.062" in evidence


def test_headline_says_where_crossing_curves_reverse_it(results_builder):
    add_curve(results_builder, "accurate", ACCURATE_IMAGES, 0.1)
    add_curve(results_builder, "robust", ROBUST_IMAGES, 0.1)
    headline, evidence = get_finding(results_builder)
    assert headline == "“robust” is the most robust model at L∞ ε = 0.1, but “accurate” overtakes it below ε = 0.05."
    assert "at any ε ≥ 0.05; below that, “accurate” leads it by up to 33.3 points." in evidence
    (table,) = (block for block in SECTIONS["Curves"](results_builder.load_results()) if isinstance(block, Table))
    assert table.format_rows() == [["accurate", "robust", "0.05", "33.3", "66.7"]]


def test_headline_names_the_winner_at_each_eps(results_builder):
    add_curve(results_builder, "accurate", ACCURATE_IMAGES, 0.01, 0.1, 0.3)
    add_curve(results_builder, "robust", ROBUST_IMAGES, 0.01, 0.1, 0.3)
    assert get_finding(results_builder)[0] == (
        "The most robust model depends on the L∞ budget: “accurate” at ε = 0.01; “robust” at ε = 0.1; "
        "at ε = 0.3, no model is significantly ahead."
    )


def test_crossing_within_sampling_noise_is_in_the_evidence_only(results_builder):
    add_curve(results_builder, "accurate", ACCURATE_IMAGES, 0.1)
    add_curve(results_builder, "robust", [MISCLASSIFIED] * 3 + [0.2] * 57, 0.1)
    headline, evidence = get_finding(results_builder)
    assert headline == "“robust” is the most robust model at L∞ ε = 0.1."
    assert "leads it by up to 5.0 points" in evidence
    assert not any(isinstance(block, Table) for block in SECTIONS["Curves"](results_builder.load_results()))


@pytest.mark.parametrize("seed", range(12))
def test_stated_range_holds_at_every_eps_in_it_and_not_far_outside_it(results_builder, seed):
    rng = np.random.default_rng(seed)
    distances = {name: rng.lognormal(-2, rng.uniform(0.2, 1), 30) for name in "abc"}
    for name, model_distances in distances.items():
        add_curve(results_builder, name, model_distances.tolist(), 0.13)
    _, evidence = get_finding(results_builder)
    leader, clause = re.search(r"No model is ahead of “(.)” on these images at any ε(.*?)(?:;|\.$)", evidence).groups()
    limits = [float(number) for number in re.findall(r"[\d.]+", clause)]
    start = limits[0] if "from" in clause or "≥" in clause else 0
    end = limits[-1] if "from" in clause or "≤" in clause else np.inf

    def is_leading(eps):
        return (distances[leader] > eps).sum() == max((values > eps).sum() for values in distances.values())

    steps = np.concatenate([[start, min(end, 1e9)], *distances.values()])
    assert start <= 0.13 <= end
    assert all(is_leading(eps) for eps in steps if start <= eps <= end)
    assert start == 0 or not all(is_leading(eps) for eps in (0.98 * start, *steps) if 0.98 * start <= eps < start)
    assert end == np.inf or not all(is_leading(eps) for eps in steps if end < eps < 1.02 * end)


@pytest.mark.parametrize(
    ("images", "options", "expected_headline"),
    [
        ([0.01], {"eps": 0.1, "target": "7"}, "“m” is robust on 0 of 1 image at L∞ ε = 0.1 (targeted)."),
        (
            [SURVIVED],
            {"eps": 0.1, "access": "label"},
            "“m” is robust on 1 of 1 image at L∞ ε = 0.1 (label access only).",
        ),
        ([1.0, 2.0, 3.0], {"norm": "l2"}, "“m” is fooled at a median L2 distance of 2."),
        ([SURVIVED] * 3, {}, "The L∞ attacks on “m” failed on at least half of the images."),
        (
            [0.1, UNFINISHED],
            {"eps": 0.1},
            "No model has a complete result (L∞, untargeted, gradient access, 2 images).",
        ),
    ],
)
def test_headline_of_a_small_or_restricted_run(results_builder, images, options, expected_headline):
    results_builder.add_run("m", "auto", images, **options)
    assert get_finding(results_builder)[0] == expected_headline


def test_headline_is_of_the_highest_access_level_and_admits_a_weak_attack(results_builder):
    results_builder.add_run("m", "square", [SURVIVED] * 100, eps=0.1, access="scores")
    results_builder.add_run("m", "fgsm", build_images(20), eps=0.1)
    headline, evidence = get_finding(results_builder)
    assert "50.0%" in headline
    assert "The attacks on “m” were weak" in evidence


def test_limits_name_the_affected_models(results_builder):
    results_builder.add_run("weak", "fgsm", [SURVIVED], eps=0.1)
    results_builder.add_run("untested", "auto", [INCONCLUSIVE], eps=0.1)
    results_builder.add_run("remote", "auto-label", [SURVIVED], eps=0.1, access="label")
    results_builder.add_run("masked", "auto", [SURVIVED], eps=0.1, columns={"zero_gradient": [True]})
    results_builder.add_run("interrupted", "auto", [UNFINISHED], eps=0.1)
    limits = dict(build_limits(results_builder.load_results()).items)
    named_models = {label: re.findall("“(.*?)”", text) for label, text in limits.items() if "“" in text}
    assert named_models == {
        "Flagged:": ["masked"],
        "Weak attack:": ["weak"],
        "Inconclusive:": ["untested"],
        "No white-box attack:": ["remote"],
    }
    assert limits["Unfinished:"].startswith("1 of 5 runs.")
    assert "different attacks" in limits["Upper bound:"]


def test_thousand_classes_of_two_images_are_counted_and_none_is_singled_out(results_builder):
    images = [0.1, 0.1] * 200 + [0.1, SURVIVED] * 500 + [SURVIVED, SURVIVED] * 300
    comparison = compare_model_classes(results_builder, images, np.repeat(range(1000), 2).tolist())
    assert build_class_table(comparison, 10, show_intervals=True).format_rows() == [["m", "200", "500", "300"]]
    assert format_class_finding(comparison).endswith("too few images to estimate a class's accuracy.")


def test_few_small_classes_have_counts_instead_of_percentages(results_builder):
    images = [SURVIVED, 0.1, MISCLASSIFIED, 0.1]
    comparison = compare_model_classes(results_builder, images, [0, 0, 1, 1], class_names={0: "tench, Tinca tinca"})
    rows = build_class_table(comparison, 10, show_intervals=True).format_rows()
    assert rows == [["tench", "2", "2 of 2", "1 of 2"], ["1", "2", "1 of 2", "0 of 2"]]


def test_many_classes_show_the_lowest_and_not_a_class_of_one_unlucky_image(results_builder):
    images = [0.1] + [0.1] * 18 + [SURVIVED] * 2 + ([0.1] * 8 + [SURVIVED] * 12) * 30
    comparison = compare_model_classes(results_builder, images, [0, *np.repeat(range(1, 32), 20).tolist()])
    table = build_class_table(comparison, 2, show_intervals=True)
    assert table.format_rows() == [["1", "20", "100%", "▼ 10% (1–32)"], ["2", "20", "100%", "60% (36–81)"]]
    assert "The lowest 2 of 32 classes" in table.caption


@pytest.mark.parametrize(
    ("fields", "expected_source"),
    [
        ({"source": "/home/me/private/net.onnx"}, "net.onnx"),
        ({"source": "timm:timm/resnet18.a1_in1k"}, "timm:timm/resnet18.a1_in1k"),
        ({"source": "https://me:secret@host:8000/predict?token=secret"}, "https://host:8000/predict"),
        ({"gateways": [{"endpoint": "host:1", "key": "K"}]}, "the gateway host:1"),
        ({}, "not recorded"),
    ],
)
def test_model_source_has_no_local_directory_and_no_credentials(results_builder, fields, expected_source):
    run = results_builder.add_run("m", "auto", [0.1], **fields).load_last_run()
    assert format_model_source(run.manifest) == expected_source


def test_markdown_and_fragment_have_the_results_with_names_as_text(results_builder, tmp_path):
    name = "<b>|*m*"
    columns = {"label": [0, 1] * 30}
    results = results_builder.add_run(name, "auto", ROBUST_IMAGES, columns=columns, norm="l2").load_results()
    write_report(results, tmp_path / "report.html")
    markdown = (tmp_path / "report_files/summary.md").read_text()
    assert r"| \<b\>\|\*m\* | 66.7% | 0.0% (0.0–6.0) |" in markdown
    assert name not in markdown
    assert re.findall("^### (.*)", markdown, re.MULTILINE) == ["What was evaluated", "Results", "What limits the claim"]
    (figure_name,) = re.findall(r"!\[Figure 1]\((.*)\)", markdown)
    assert (tmp_path / "report_files" / figure_name).exists()
    with (tmp_path / "report_files/classes.csv").open(encoding="utf-8-sig") as file:
        rows = [[row[key] for key in ("model", "label", "images", "correct")] for row in csv.DictReader(file)]
    assert rows == [[name, "0", "30", "20"], [name, "1", "30", "20"]]

    fragment = render_html_fragment(results)
    assert name not in fragment
    assert "<td>&lt;b&gt;|*m*</td>" in fragment
    assert fragment.count('<img src="data:image/svg+xml') == 1


def test_first_page_has_the_verdict_and_the_paired_difference_from_a_baseline(results_builder, tmp_path):
    (tmp_path / "old").mkdir()
    baseline_builder = ResultsBuilder(tmp_path / "old").add_run("m", "auto", build_images(10), eps=0.1)
    results = results_builder.add_run("m", "auto", build_images(22), eps=0.1).load_results()
    (directory,) = results.directories
    gate = compare_results(directory.path, baseline_builder.load_last_run().directory.path)
    fields = {"version": "0", "kind": "run", "started": "", "data": "", "complete": True}
    save_summary(directory, Summary(**fields, results=[], unavailable_models=[], gate=gate))
    write_report(results, tmp_path / "report.html")
    markdown = (tmp_path / "report_files/summary.md").read_text()
    assert "**The release gate failed.** 1 of 1 result regressed from the baseline “0”." in markdown
    assert re.search(r"max-drop 2% is exceeded: .* dropped from 75.0% to 45.0%\. See Release gate", markdown)
    assert re.search(r"\| m \| 75.0% \| 45.0% \| −30.0 \(−\S+ to −\S+\) \| \\< 0.001 \| 12 \| 0 \| regressed", markdown)
    assert str(tmp_path) not in markdown
    lost_table = list(SECTIONS["Release gate"](results))[-1]
    assert [row[0] for row in lost_table.format_rows()] == [str(sample) for sample in range(10, 22)]


@pytest.mark.parametrize("seed", range(30))
def test_random_mix_of_runs_has_a_report_whose_tables_have_one_sample_size(results_builder, tmp_path, seed):
    rng = Random(seed)
    for _ in range(rng.randint(1, 7)):
        eps = rng.choice([None, None, 0.02, 0.1])
        states = [MISCLASSIFIED, SURVIVED, INCONCLUSIVE, 0.005, 0.01, 0.02, *[UNFINISHED] * (rng.random() < 0.2)]
        images = rng.choices(rng.sample(states, rng.randint(1, len(states))), k=rng.choice([1, 6, 12]))
        fields = rng.choice([{}, {}, {}, {"labels": None}, {"kappa": 5}, {"target": "1"}, {"surrogate": "s"}])
        columns = {"label": [index % 3 for index in range(len(images))]}
        if "target" in fields:
            columns["stop"] = rng.choices([StopReason.END, StopReason.IS_TARGET], k=len(images))
        access = rng.choice(["gradient", "gradient", "label"])
        attack = rng.choice(["auto", "pgd"])
        results_builder.add_run(rng.choice("mno"), attack, images, eps=eps, access=access, columns=columns, **fields)
    with patch("attack_client.report.page.render_figure", return_value={"svg": b""}):
        write_report(results_builder.load_results(), tmp_path / "report.html")

    assert not re.search(r"\bnan\b|\binf\b|0–∞", (tmp_path / "report.html").read_text())
    for path in tmp_path.glob("report_files/table-*.csv"):
        with path.open(encoding="utf-8-sig") as file:
            assert len({row["images"] for row in csv.DictReader(file) if "rank" in row}) <= 1
