"""Compares the client's query counts with the charges in the server's ledger."""

from collections.abc import Iterator, Sequence
from math import nan

from attack_client.analysis.columns import group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.remote.backends.http.usage_file import read_request_counts
from attack_client.report.blocks import Block, Cell, Paragraph, Quantity, Table
from attack_client.report.quantities import build_count
from attack_client.storage.reconciliation_file import ReconciliationResult, load_reconciliation
from zoogate.formatting import format_count


def build_reconciliation_section(results: ResultSet) -> Iterator[Block]:
    """Yield a table of each directory's query counts against the ledger, notes on unaudited queries, and totals."""
    totals_by_path = {run.directory.path.resolve(): sum(_sum_queries([run])) for run in results.runs}
    rows: list[list[Cell]] = []
    for directory in results.directories:
        client_count = sum(totals_by_path[run.path.resolve()] for run in directory.list_runs())
        ledger_cells = _build_ledger_cells(load_reconciliation(directory), client_count)
        rows.append([directory.path.resolve().name, build_count(client_count), *ledger_cells])
    columns = ["directory", "in the results", "interrupted or discarded", "charged by the ledger", "status"]
    yield Table("The client's query counts, compared with the server's ledger.", columns, rows)

    unaudited_models = dict.fromkeys(run.model_label for run in results.runs if not run.manifest.public_key)
    if unaudited_models:
        text = (
            f"{', '.join(unaudited_models)}. Only the client counted these queries. The counts exclude any retries, "
            "and any probe queries that the client sent when it connected."
        )
        yield Paragraph(text, label="Not served by a gateway:")
    for directory in results.directories:
        counts = read_request_counts(directory.path)
        if counts.requests:
            text = (
                f"{directory.path.resolve().name} sent {format_count(counts.queries, 'image')} in "
                f"{format_count(counts.requests, 'request')}, including probes and "
                f"{format_count(counts.retries, 'retry', 'retries')}."
            )
            yield Paragraph(text, label="HTTP:")

    runs_by_model = group_by(results.runs, lambda run: run.model_label)
    if len(runs_by_model) > 1:
        rows = [[label, *map(build_count, _sum_queries(runs))] for label, runs in runs_by_model.items()]
        caption = "Queries by victim. Surrogate queries that several victims share are counted under the first."
        yield Table(caption, ["model", "attacks and bounds", "checks", "on surrogates"], rows)


def _sum_queries(runs: Sequence[RunResults]) -> tuple[int, int, int]:
    """Return the totals of the columns `queries`, `check_queries` and `surrogate_queries`."""
    return (
        sum(int(run.rows.queries.sum()) for run in runs),
        sum(int(run.rows.check_queries.sum()) for run in runs),
        sum(int(run.rows.surrogate_queries.sum()) for run in runs),
    )


def _build_ledger_cells(result: ReconciliationResult | None, client_count: int) -> list[Cell]:
    """Return the cells "interrupted or discarded", "charged by the ledger" and "status" of one directory.

    The status is "Not reconciled" if `result` is None, or has no problems but another total than `client_count`.
    """
    if result is None or (result.client != client_count and not result.problems):
        return ["", "", "Not reconciled. Run attack-client reconcile, then attack-client report."]
    if result.problems:
        status = f"Mismatch: {result.problems[0]}"
    elif result.unaudited:
        status = f"No ledger confirms {format_count(result.unaudited, 'query', 'queries')}."
    else:
        status = "Every charge is explained."
    if not result.chain_holds:
        return [Quantity("unknown", nan), Quantity("unknown", nan), status]
    return [build_count(result.redone + result.interrupted + result.dropped), build_count(result.server), status]
