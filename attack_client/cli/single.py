"""Runs one job and prints its summary, for `run`, `check`, `clever` and `certify`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from attack_client.api.runs import ModelSource, run_and_report
from attack_client.cli.options import check_local_options
from attack_client.cli.output import (
    format_ledger_status,
    list_http_usage_rows,
    print_gate_result,
    print_notes,
    print_warnings,
)
from attack_client.cli.progress import handle_interrupts, show_progress
from attack_client.jobs.options import RunOptions
from attack_client.jobs.progress import Progress
from attack_client.jobs.registry import JobType
from attack_client.storage.directories import RunDirectory
from zoogate.cli import print_table

if TYPE_CHECKING:
    from attack_client.report.release_gate import ReleaseGate


def run_and_print(
    job_type: JobType, options: RunOptions, source: ModelSource, output_path: Path, gate: ReleaseGate | None = None
) -> None:
    """Run one job in `output_path`, and print its summary.

    Raise after printing if the counts contradict the ledger, if the budget ran out, or if `gate` fails.
    """
    check_local_options(source.model_options, local=source.is_local)
    directory = RunDirectory(output_path)
    with handle_interrupts(directory):
        result, final = run_and_report(job_type, options, source, directory, show_run_progress, gate)

    from attack_client.report.terminal import format_corruption_tables, format_run_summary, list_run_notes

    for table in format_corruption_tables(final.results):
        print(table.caption)
        print_table(table.columns, table.rows)
        print()
    (run,) = final.results.runs
    header, rows = format_run_summary(run)
    count_rows = [("ledger", format_ledger_status(final)), *list_http_usage_rows(directory.path)]
    print_table(header, [*rows, *count_rows, ("report", directory.report_path)])
    print_notes(list_run_notes(run))
    print_warnings(final.results)
    print_gate_result(final.gate_result)
    final.require_reconciled()
    result.require_complete()
    if final.gate_result:
        final.gate_result.require_passed()


@contextmanager
def show_run_progress(notes: Sequence[str], progress: Progress) -> Iterator[None]:
    """Print `notes`, and show `progress` on stderr for as long as the context lasts."""
    print_notes(notes)
    with show_progress(progress):
        yield
