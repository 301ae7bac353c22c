"""The last step of a run or a study: reconciling its query counts, and writing its summary and its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from attack_client.audit.ledger_sources import LedgerSources
from attack_client.audit.reconciliation import reconcile_queries
from attack_client.remote.gateway import Gateway
from attack_client.storage.directories import OutputDirectory
from attack_client.storage.reconciliation_file import ReconciliationResult, save_reconciliation
from zoogate.errors import CheckFailed, Unavailable, ZoogateError

if TYPE_CHECKING:
    from attack_client.analysis.result_set import ResultSet
    from attack_client.report.release_gate import ReleaseGate
    from attack_client.storage.summary_file import GateResult


@dataclass(frozen=True)
class FinalResults:
    """The loaded results of a finalized run or study, with its reconciliation and its release gate's decision."""

    results: ResultSet
    reconciliation: ReconciliationResult | None  # None if a ledger could not be read.
    reconciliation_error: ZoogateError | None  # The reason for that.
    gate_result: GateResult | None  # None without a threshold or a baseline.

    def require_reconciled(self) -> None:
        """Raise CheckFailed if the query counts contradict the ledger. A ledger that could not be read passes."""
        if self.reconciliation and self.reconciliation.problems:
            raise CheckFailed(
                f"the query counts and the ledger disagree: {self.reconciliation.problems[0]}",
                code="ledger_mismatch",
                hint="See `attack-client reconcile`.",
            )


def finalize_run(
    directory: OutputDirectory,
    gateways: Sequence[Gateway],
    gate: ReleaseGate | None = None,
    *,
    writes_report: bool = True,
) -> FinalResults:
    """Reconcile a run or a study with the ledgers of `gateways`, and write account.json, summary.json and the report.

    An unreadable ledger, a mismatch and a failed `gate` are returned in the result, and not raised.
    """
    reconciliation = reconciliation_error = None
    try:
        sources = LedgerSources(gateways, local_server_home=directory.local_server_home)
        reconciliation = reconcile_queries(directory, sources)
        save_reconciliation(directory, reconciliation)
    except ZoogateError as error:  # An earlier attempt used another key, or the server has just stopped.
        reconciliation_error = error
    results, gate_result = summarize_directory(directory, gate)
    if writes_report:
        from attack_client.report.page import write_report

        write_report(results, directory.report_path)
    return FinalResults(results, reconciliation, reconciliation_error, gate_result)


def summarize_directory(
    directory: OutputDirectory, gate: ReleaseGate | None = None
) -> tuple[ResultSet, GateResult | None]:
    """Write summary.json, and return the loaded results and the decision of the release gate `gate` on them.

    The decision is None if there is no `gate`, or if it has neither a threshold nor a baseline.
    """
    from attack_client.analysis.result_set import load_results
    from attack_client.analysis.summary import build_summary
    from attack_client.storage.summary_file import save_summary

    results = load_results([directory])
    gate_result = gate.evaluate_results(results) if gate and gate.has_conditions else None
    save_summary(directory, build_summary(results, gate_result))
    return results, gate_result


def write_directory_report(directories: Sequence[OutputDirectory], path: Path, all_figures: bool = False) -> None:
    """Write one HTML report of `directories` to `path`. Without `all_figures`, a large report omits some figures."""
    from attack_client.analysis.result_set import load_results
    from attack_client.report.page import write_report

    write_report(load_results(directories), path, all_figures)


def create_gateway_lost_error(directory: OutputDirectory, cause: Unavailable) -> Unavailable:
    """Return a new error with the code "gateway_lost", the text of `cause`, and a hint on resuming in `directory`."""
    return Unavailable(
        f"a server is unavailable: {cause}",
        code="gateway_lost",
        hint=f"Finished images are saved in {directory.path}. The same command resumes once the server is back.",
    )
