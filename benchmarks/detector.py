"""What the near-duplicate detector is worth: the adaptive attacks with and without `watch refuse`."""

from statistics import median
from typing import NamedTuple

from attack_client import connect
from attack_client.engine.norms import format_distance, format_norm
from benchmarks.harness import Harness, Rows, matches_filter, print_header, print_row
from benchmarks.peers.jobs import get_cifar10_test_path

_IMAGE_COUNT = 100  # The first of the test set. The spaced searches were tuned on others.
_MAX_QUERIES = 10_000


class DetectorCase(NamedTuple):
    attack: str
    norm: str
    eps: float
    target: str | None = None
    model: str = "resnet20_natural"


_CASES = {
    "scores": DetectorCase("auto-score", "linf", 0.05),
    "labels": DetectorCase("auto-label", "linf", 0.05),
    "scores-targeted": DetectorCase("auto-score", "linf", 0.05, "random"),
    "scores-small": DetectorCase("auto-score", "linf", 4 / 255),
    "scores-l2": DetectorCase("auto-score", "l2", 0.5),
    "labels-l2": DetectorCase("auto-label", "l2", 1.0),
    "gradients": DetectorCase("auto", "linf", 2 / 255, model="resnet2b_pgd_linf2"),
}


def measure_detector(harness: Harness, row_filter: str) -> None:
    """Print each case's successes and their queries, without the detector and with it."""
    result_columns = ("broken", "queries")
    detector_columns = (*(f"{name}, detector" for name in result_columns), "rejections", "unfinished")
    print_header("row", "model", "attack", "ε", *result_columns, *detector_columns)
    for name, case in _CASES.items():
        if not matches_filter(name, row_filter):
            continue
        model_name = harness.serve_model(case.model)
        watched_name = harness.add_model(f"{model_name}-watched", f"zoo:{model_name}", "--watch=refuse")
        plain_rows = _run_case(harness, case, model_name, key_name=f"{name}-plain")
        watched_rows = _run_case(harness, case, watched_name, key_name=f"{name}-watched")
        threat = f"{format_norm(case.norm)} {format_distance(case.eps, case.norm)}"
        cells: list[object] = [name, f"`{case.model}`", f"`{case.attack}`", threat]
        for rows in (plain_rows, watched_rows):
            broken_count = sum(row["status"] == "broken" for row in rows)
            cells += [f"{broken_count} of {len(rows)}", _format_success_statistics(rows, "queries")]
        unfinished_count = sum(row["status"] == "unfinished" for row in watched_rows)
        print_row(*cells, _format_success_statistics(watched_rows, "refused_queries"), unfinished_count)


def _run_case(harness: Harness, case: DetectorCase, model_name: str, key_name: str) -> Rows:
    """Return the rows of the correctly classified images. The key is new, so the detector has no history of it."""
    token = harness.run_command("model-server", "keys", "create", key_name, f"--budget={10**9}", "--access=gradient")
    options = {"norm": case.norm, "eps": case.eps, "target": case.target, "queries": _MAX_QUERIES}
    with connect(key=token.strip()) as gateway:
        rows = harness.run_attack(
            case.attack, model_name, get_cifar10_test_path(), gateway, limit=_IMAGE_COUNT, **options
        )
    return [row for row in rows if row["clean_correct"]]


def _format_success_statistics(rows: Rows, column: str) -> str:
    """Return the median of `column` over the broken images, and its mean in parentheses."""
    values = [row[column] for row in rows if row["status"] == "broken"]
    return f"{median(values):,.0f} ({sum(values) / len(values):,.0f})" if values else ""
