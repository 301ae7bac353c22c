"""Operations on stored runs and studies, which query no model: comparing, reporting and reconciling."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from attack_client.api.finalization import summarize_directory, write_directory_report
from attack_client.audit.ledger_sources import open_ledger_sources
from attack_client.audit.reconciliation import reconcile_queries
from attack_client.storage.directories import open_output_directory
from attack_client.storage.parquet import write_results
from attack_client.storage.reconciliation_file import ReconciliationResult, save_reconciliation

if TYPE_CHECKING:
    from attack_client.storage.summary_file import GateResult


def compare_results(
    directory: str | Path,
    baseline: str | Path,
    *,
    max_drop: float | str | None = None,
    allow_weak_attack: bool = False,
) -> GateResult:
    """Compare two stored runs or studies image by image, as `attack-client compare` does. Nothing is written.

    Args:
        directory: The output directory of the new run or study.
        baseline: The output directory of the earlier one.
        max_drop: The largest drop in robust accuracy that passes, such as 0.02 or "2%", which is the default.
        allow_weak_attack: Whether to accept attacks that are weaker than the baseline's.

    Returns:
        The decision. `passed` is False on a regression, and `require_passed()` then raises.

    Raises:
        InvalidInput: The two are not comparable: images, models or threat models differ, or the attack is weaker.
    """
    from attack_client.report.release_gate import create_release_gate

    return create_release_gate(None, baseline, max_drop, allow_weak_attack).evaluate_directory(Path(directory))


def create_report(paths: Sequence[Path], report_path: Path | None = None, all_figures: bool = False) -> Path:
    """Write one HTML report of the runs and studies in `paths`, and return its path.

    It also rebuilds Parquet files that may be stale. Without `report_path`, it writes report.html and any missing
    summary.json in the first directory. Without `all_figures`, a large report omits some figures.
    """
    unique_paths = {path.resolve(): path for path in paths}.values()
    directories = [open_output_directory(path) for path in unique_paths]
    for directory in directories:
        is_finalized = directory.reconciliation_path.exists() and directory.results_path.exists()
        if not is_finalized or directory.read_manifest().in_progress:
            write_results(directory)  # A killed attempt has saved rows that its Parquet file lacks.
    if report_path is None and not directories[0].summary_path.exists():
        summarize_directory(directories[0])
    report_path = report_path or directories[0].report_path
    write_directory_report(directories, report_path, all_figures)
    return report_path


def reconcile_directory(
    path: Path, endpoints: Sequence[str] = (), tokens: Sequence[str] = (), exports: Sequence[Path] = ()
) -> ReconciliationResult:
    """Compare the query counts of the run or study in `path` with the ledgers, and save the result there if possible.

    `endpoints` and `tokens` are used to reach the gateways, and `exports` are files from `model-server audit export`. A
    mismatch is listed in the result's `problems`, and not raised.
    """
    directory = open_output_directory(path)
    with open_ledger_sources(directory, endpoints, tokens, exports) as sources:
        result = reconcile_queries(directory, sources)
    with suppress(OSError):  # An auditor's copy may be read-only.
        save_reconciliation(directory, result)
    return result
