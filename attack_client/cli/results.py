"""`attack-client report`, `compare` and `reconcile`, which read the output directories of runs and studies."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from attack_client.cli.options import BASELINE_HELP, AllowWeakAttackOption, MaxDropOption
from attack_client.cli.output import print_gate_result
from attack_client.remote.tokens import read_token, read_token_variable
from zoogate.cli import print_table
from zoogate.errors import CheckFailed, InvalidInput

_MAX_PRINTED_PROBLEMS = 10


def report(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="The output directories of runs or studies.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: report.html in the first DIR.")] = None,
    all_figures: Annotated[bool, Option("--all-figures", help="Draw every figure of a large study.")] = False,
) -> None:
    """Write one HTML report of one or more runs or studies, and print its path."""
    from attack_client.api.stored_results import create_report

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InvalidInput(
            f"--out must name an HTML file; got {out}.",
            code="report_path_not_html",
            parameter="--out",
            value=str(out),
            hint=f"Write, for example, {out / 'report.html'}.",
        )
    print(create_report(directories, out, all_figures))


def compare(
    directory: Annotated[Path, Argument(metavar="DIR", help="The output directory of a run or a study.")],
    baseline: Annotated[Path, Option(metavar="DIR", help=BASELINE_HELP)],
    max_drop: MaxDropOption = None,
    allow_weak_attack: AllowWeakAttackOption = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON, with every lost image.")] = False,
) -> None:
    """Compare a stored run or study with a baseline, image by image. Sends no query and writes no file."""
    from attack_client.api.stored_results import compare_results

    gate_result = compare_results(directory, baseline, max_drop=max_drop, allow_weak_attack=allow_weak_attack)
    if as_json:
        print(gate_result.format_json())
    else:
        print_gate_result(gate_result)
    gate_result.require_passed()


def reconcile(
    directory: Annotated[Path, Argument(metavar="DIR", help="The output directory of a run or a study.")],
    endpoint: Annotated[
        list[str] | None,
        Option(envvar="ZOOGATE_ENDPOINT", help="A gateway, as HOST:PORT or unix:PATH. Repeatable."),
    ] = None,
    key_file: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A file with a token that the run used, in addition to ZOOGATE_KEY. Repeatable."),
    ] = None,
    export: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="The output of `model-server audit export`, instead of the server. Repeatable."),
    ] = None,
) -> None:
    """Compare the query counts of a run or a study with the server's ledger. Exits with 0 only if they agree."""
    from attack_client.api.stored_results import reconcile_directory

    tokens = [*map(read_token, key_file or ()), read_token_variable()]
    result = reconcile_directory(directory, endpoint or (), [token for token in tokens if token], export or ())
    rows: list[tuple[str, object]] = [
        ("in the run's results", result.client),
        ("in unfinished results that were redone", result.redone),
        ("in cells that the suite no longer has", result.dropped),
        ("for images in flight at an interruption", result.format_ledger_count(result.interrupted)),
        ("charged by the ledger", result.format_ledger_count(result.server)),
        ("in idempotent retries, not charged", result.format_ledger_count(result.replayed)),
    ]
    if result.unaudited:
        rows.append(("on models without a ledger", result.unaudited))
    print_table(("queries", "count"), rows)
    if result.problems:
        lines = [f"the run and the ledger disagree ({len(result.problems):,} found):"]
        lines += result.problems[:_MAX_PRINTED_PROBLEMS]
        raise CheckFailed("\n  ".join(lines), code="ledger_mismatch")
    if result.unaudited:
        raise CheckFailed("no ledger confirms the queries of an external model.", code="queries_unaudited")
    print("Every charge is explained.")
