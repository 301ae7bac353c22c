"""The output that all commands print after a run or a study."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from zoogate.cli import print_stderr
from zoogate.formatting import format_count

if TYPE_CHECKING:
    from attack_client.analysis.result_set import ResultSet
    from attack_client.api.finalization import FinalResults
    from attack_client.storage.summary_file import GateResult


def print_notes(notes: Iterable[str]) -> None:
    """Print each of `notes` to stderr, after "note: "."""
    for note in notes:
        print_stderr(f"note: {note}")


def print_warnings(results: ResultSet) -> None:
    """Print the diagnostic warnings about `results` to stderr."""
    from attack_client.report.terminal import list_diagnostic_warnings

    for warning in list_diagnostic_warnings(results):
        print_stderr(f"warning: {warning}")


def print_gate_result(gate_result: GateResult | None) -> None:
    """Print the comparisons with the baseline, whether the gate passed, and its notes; nothing for None.

    It does not print why the gate failed: `GateResult.require_passed` raises that.
    """
    from attack_client.report.comparison_text import format_comparison

    if gate_result is None:
        return
    for comparison in gate_result.comparisons:
        print(f"\n{format_comparison(comparison)}")
    print(f"\nRelease gate: {'passed' if gate_result.passed else 'failed'}.", flush=True)
    print_notes(gate_result.notes)


def list_http_usage_rows(directory: Path) -> list[tuple[str, str]]:
    """Return one ("HTTP", text) table row with the requests, queries and retries that `directory` has recorded.

    The list is empty if its run or study sent no request to an HTTP endpoint.
    """
    from attack_client.remote.backends.http.usage_file import read_request_counts

    counts = read_request_counts(directory)
    queries, retries = (
        format_count(counts.queries, "query", "queries"),
        format_count(counts.retries, "retry", "retries"),
    )
    text = f"{format_count(counts.requests, 'request')} with {queries}, including the probes and {retries}"
    return [("HTTP", text)] if counts.requests else []


def format_ledger_status(final: FinalResults) -> str:
    """Return the reconciliation as a clause for the summary, such as "1,200 charged, all explained".

    It also reports a ledger that could not be read or verified, and the queries of models that have no ledger.
    """
    reconciliation = final.reconciliation
    if reconciliation is None:
        reason = final.reconciliation_error.message.removesuffix(".") if final.reconciliation_error else ""
        return f"not compared ({reason}); run `attack-client reconcile`"
    if not reconciliation.chain_holds:
        return "fails verification"
    parts = []
    if reconciliation.server or not reconciliation.unaudited:
        outcome = "with discrepancies" if reconciliation.problems else "all explained"
        parts.append(f"{reconciliation.server:,} charged, {outcome}")
    if reconciliation.unaudited:
        queries = format_count(reconciliation.unaudited, "query", "queries")
        parts.append(f"none for {queries}, which the client alone counted, after its probes")
    return "; ".join(parts)
