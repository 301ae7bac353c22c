"""Matches every ledger charge of a run or a study with its journals, its rows and its Parquet files."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing

import numpy as np

from attack_client.audit.ledger_sources import LedgerSources
from attack_client.engine.result import StopReason
from attack_client.storage.directories import OutputDirectory, RunDirectory
from attack_client.storage.journal import CompletionEntry, RequestEntry, read_journal
from attack_client.storage.jsonl import create_corrupt_file_error, read_json_lines
from attack_client.storage.parquet import PublishedCounts, count_table_queries, list_tables, read_published_counts
from attack_client.storage.reconciliation_file import ReconciliationResult
from attack_client.storage.rows import parse_row
from zoogate.arrays import Ints
from zoogate.chain import Entry, EntryKind
from zoogate.errors import CheckFailed
from zoogate.formatting import format_count

_NO_ROW = -1
_COUNT_NAMES = ("queries", "surrogate_queries")  # The columns of the count arrays.


class _RunQueryCounts:
    """The queries that one run's rows claim, and those that it was charged, by attempt (a start or a resumption).

    The arrays have a row for each sample, and the columns of `_COUNT_NAMES`.
    """

    def __init__(self, run: RunDirectory) -> None:
        """Read the query counts that the rows of `run` claim. Raise an error if a row's sample is out of range."""
        self.run = run
        manifest = run.read_manifest()
        self.tag, self.cell, self.sample_count = manifest.tag, manifest.cell, manifest.image_count
        self.fingerprints = [manifest.identity.fingerprint]
        self.fingerprints += [surrogate.fingerprint for surrogate in manifest.identity.surrogates]
        self.unaudited_models = {*manifest.unaudited_surrogates, *(() if manifest.public_key else (0,))}
        self.completed_attempts: set[int] = set()
        shape = (self.sample_count, len(_COUNT_NAMES))
        self._charged: dict[int, Ints] = defaultdict(lambda: np.zeros(shape, np.int64))
        self._claimed: dict[int, Ints] = defaultdict(lambda: np.full(shape, _NO_ROW))
        # An HTTP endpoint's query cap can interrupt a journalled request, which the row then does not count.
        self._capped_samples: dict[int, list[int]] = defaultdict(list)
        latest_totals = np.zeros(self.sample_count, np.int64)
        for row in read_json_lines(run.rows_path, parse_row):
            if not 0 <= row.sample < self.sample_count:
                raise create_corrupt_file_error(run.rows_path)
            self._claimed[row.attempt][row.sample] = row.queries + row.check_queries, row.surrogate_queries
            latest_totals[row.sample] = row.total_queries
            if row.stop == StopReason.BUDGET and 0 in self.unaudited_models:
                self._capped_samples[row.attempt].append(row.sample)
        self.latest_total = int(latest_totals.sum())
        self.redone_total = sum(int(counts.clip(min=0).sum()) for counts in self._claimed.values()) - self.latest_total

    def add_charge(self, request: RequestEntry) -> None:
        """Add the queries of the journalled `request` to what its samples were charged in its attempt."""
        column = int(request.model > 0)
        self._charged[request.attempt][list(request.samples), column] += list(request.samples.values())

    def compare_rows_with_charges(self, result: ReconciliationResult, location: str) -> None:
        """Add a problem to `result` for each row whose count differs from its charges. `location` begins each message.

        The charges of samples that were in flight when their attempt ended are added to `result.interrupted` instead.
        """
        for attempt in sorted(self._charged.keys() | self._claimed.keys()):
            charged, claimed = self._charged[attempt], self._claimed[attempt].clip(min=0)
            in_flight_mask = (self._claimed[attempt] == _NO_ROW) & (attempt not in self.completed_attempts)
            capped_samples = self._capped_samples[attempt]
            in_flight_mask[capped_samples, 0] = charged[capped_samples, 0] > claimed[capped_samples, 0]
            result.interrupted += int((charged - claimed)[in_flight_mask].sum())
            for sample, column in np.argwhere(~in_flight_mask & (claimed != charged)):
                result.add_problem(
                    f"{location}sample {sample}: {_COUNT_NAMES[column]} is {claimed[sample, column]:,} in the run, "
                    f"and {charged[sample, column]:,} in the ledger."
                )

    def get_claimed_counts(self, attempt: int, sample: int) -> list[int]:
        """Return the victim and surrogate queries in the row that `attempt` saved for `sample`; zeros without a row."""
        if attempt not in self._claimed or sample not in range(self.sample_count):
            return [0, 0]
        return list(self._claimed[attempt][sample].clip(min=0))


class _RequestIndex:
    """The journalled requests by id, in a temporary file, so that memory does not grow with the journals."""

    def __init__(self) -> None:
        """Create an empty table of requests in a temporary SQLite database."""
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE requests (id TEXT PRIMARY KEY, run_index, attempt, model, samples, charge_count)"
        )

    def add_request(self, run_index: int, request: RequestEntry) -> None:
        """Store `request`, of the run at `run_index`, as not charged yet."""
        values = (request.id, run_index, request.attempt, request.model, json.dumps(list(request.samples.items())))
        self._database.execute("INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?, 0)", values)

    def record_charge(self, request_id: str) -> tuple[int, RequestEntry, int] | None:
        """Count a charge of `request_id`, and return its run's index, the request and its number of charges so far.

        Return None if it is not journalled.
        """
        record = self._database.execute(
            "UPDATE requests SET charge_count = charge_count + 1 WHERE id = ? "
            "RETURNING run_index, attempt, model, samples, charge_count",
            [request_id],
        ).fetchone()
        if record is None:
            return None
        run_index, attempt, model, samples, charge_count = record
        return run_index, RequestEntry(attempt, request_id, model, dict(json.loads(samples))), charge_count

    def close(self) -> None:
        self._database.close()


def reconcile_queries(directory: OutputDirectory, sources: LedgerSources) -> ReconciliationResult:
    """Compare the rows, journals and Parquet files in `directory` with the ledgers of `sources`.

    Return the totals. A discrepancy, or a chain that fails verification, is an entry of `problems`, not an exception.
    Nothing is written.
    """
    result = ReconciliationResult()
    all_counts = [_RunQueryCounts(run) for run in directory.list_charged_runs()]
    with closing(_RequestIndex()) as requests:
        for run_index, counts in enumerate(all_counts):
            _index_journal(counts, run_index, requests, result)
        try:
            _match_ledger_entries(
                sources.read_verified_entries(directory.read_receipts()), requests, all_counts, result
            )
        except CheckFailed as error:
            result.problems.insert(0, str(error))
            result.chain_holds = False
    current_paths = {run.path for run in directory.list_runs()}
    current_counts = {}
    for counts in all_counts:
        if result.chain_holds:
            location = "" if counts.run.path == directory.path else f"cell {counts.cell}, "
            counts.compare_rows_with_charges(result, location)
        result.redone += counts.redone_total
        if counts.run.path in current_paths:
            result.client += counts.latest_total
            current_counts[counts.cell] = counts
        else:
            result.dropped += counts.latest_total
    _check_parquet_files(directory, current_counts, result)
    return result


def _index_journal(
    counts: _RunQueryCounts, run_index: int, requests: _RequestIndex, result: ReconciliationResult
) -> None:
    """Add one run's journalled requests to `requests`, and its completed attempts to `counts`.

    Requests to a model without a ledger are counted as charged, and added to `result.unaudited`. An entry with an
    unknown sample or model raises the error for a corrupt file.
    """
    for entry in read_journal(counts.run.journal_path):
        if isinstance(entry, CompletionEntry):
            counts.completed_attempts.add(entry.attempt)
            continue
        has_valid_samples = entry.samples and min(entry.samples) >= 0 and max(entry.samples) < counts.sample_count
        if not (has_valid_samples and 0 <= entry.model < len(counts.fingerprints)):
            raise create_corrupt_file_error(counts.run.journal_path)
        if entry.model in counts.unaudited_models:  # The journal is the only record of these queries.
            counts.add_charge(entry)
            result.unaudited += sum(entry.samples.values())
        requests.add_request(run_index, entry)


def _match_ledger_entries(
    entries: Iterable[Entry],
    requests: _RequestIndex,
    all_counts: Sequence[_RunQueryCounts],
    result: ReconciliationResult,
) -> None:
    """Assign each charge to the samples of its journalled request. Other users' charges on the key are skipped.

    It adds to the `server` and `replayed` totals of `result`, and records a problem for each charge that is unknown,
    repeated or different.
    """
    tags = {counts.tag for counts in all_counts}
    for entry in entries:
        if entry.kind == EntryKind.REPLAY:
            if entry.run in tags:
                result.replayed += entry.count
            continue
        match = requests.record_charge(entry.request_id)
        if match is None:
            if entry.run in tags:
                result.server += entry.count
                result.add_problem(f"{_describe_charge(entry)} for a request that is not in the run's journal.")
            continue
        run_index, request, charge_count = match
        counts = all_counts[run_index]
        counts.add_charge(request)
        result.server += entry.count
        total = sum(request.samples.values())
        expected = (total, request.samples, counts.fingerprints[request.model])
        if charge_count > 1:
            result.add_problem(f"{_describe_charge(entry)} for a request that was already charged.")
        elif (entry.count, entry.get_queries_by_sample(), entry.fingerprint) != expected:
            result.add_problem(f"{_describe_charge(entry)}, and differs from the journalled request of {total:,}.")


def _describe_charge(entry: Entry) -> str:
    """Return text such as "entry 7 of the key 'alice' charges 64 queries"."""
    return f"entry {entry.sequence} of the key {entry.key!r} charges {format_count(entry.count, 'query', 'queries')}"


def _check_parquet_files(
    directory: OutputDirectory, counts_by_cell: dict[str, _RunQueryCounts], result: ReconciliationResult
) -> None:
    """Add a problem to `result` for each Parquet file whose query counts differ from the rows in `counts_by_cell`.

    Missing rows are a problem only if `directory` is not marked as in progress: after a kill, a file may lack some.
    """
    is_complete = not directory.read_manifest().in_progress
    for table in list_tables(directory):
        first_mismatch: PublishedCounts | None = None
        total = 0
        for row in read_published_counts(table.path):
            total += row.victim_queries + row.surrogate_queries + row.shared_queries
            counts = counts_by_cell.get(row.cell)
            expected = counts.get_claimed_counts(row.attempt, row.sample) if counts else [0, 0]
            if first_mismatch is None and [row.victim_queries, row.surrogate_queries] != expected:
                first_mismatch = row
        problem = f"{table.path.name} does not show the counts that the run saved"
        if first_mismatch:
            result.add_problem(f"{problem}, first for sample {first_mismatch.sample}.")
        elif is_complete and total != count_table_queries(table):
            result.add_problem(f"{problem}.")
