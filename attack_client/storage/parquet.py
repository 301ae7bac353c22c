"""results.parquet: a row for each cell and image, rebuilt from the runs' rows.jsonl files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from attack_client.storage.directories import FORMAT_VERSION, OutputDirectory, RunDirectory
from attack_client.storage.manifest import JobKind, RunManifest
from attack_client.storage.rows import Certificate, CleverEstimate, SampleRow
from zoogate.arrays import Ints
from zoogate.errors import InvalidInput
from zoogate.files import write_atomically

type Record = dict[str, Any]  # A row of a table, by column name.

_BATCH_SIZE = 512
_COLUMNS_BY_TYPE = {  # All other columns are int64.
    pa.string(): "model attack norm pixels mask cell file status stop stage transform",
    pa.float64(): "eps kappa distance clean_share success_share clean_margin clever lipschitz fit_quality radius",
    pa.bool_(): "clean_correct success survives_rounding zero_gradient",
    pa.list_(pa.string()): "surrogates diagnostics corruption_errors",
    pa.list_(pa.int64()): "trace_queries",
    pa.list_(pa.float64()): "trace_distances",
}
_MEASUREMENT_COLUMNS = (
    "model norm cell sample source_index file label status clean_correct clean_prediction queries check_queries attempt"
)
_COLUMNS_BY_KIND = {
    JobKind.ATTACK: (
        "model attack norm eps kappa pixels surrogates cell sample source_index file label target status stop stage "
        "clean_correct success distance queries check_queries shared_queries gradient_queries "
        "surrogate_queries refused_queries survives_rounding clean_prediction example_prediction clean_share "
        "success_share clean_margin target_rank zero_gradient diagnostics trace_queries trace_distances attempt "
        "transform corruption_errors mask"
    ),
    JobKind.CLEVER: f"{_MEASUREMENT_COLUMNS} target clever lipschitz fit_quality zero_gradient",
    JobKind.CERTIFY: f"{_MEASUREMENT_COLUMNS} radius votes draws",
}
_COUNT_COLUMNS = ("queries", "check_queries", "surrogate_queries", "shared_queries")


class ResultTable(NamedTuple):
    """One Parquet file, with the runs whose rows it holds."""

    path: Path
    kind: JobKind
    runs: list[RunDirectory]  # In a table of attacks, the models' clean passes come first.


class PublishedCounts(NamedTuple):
    """The query counts that one row of a Parquet file shows."""

    cell: str
    sample: int
    attempt: int
    victim_queries: int
    surrogate_queries: int
    shared_queries: int  # Charged to a clean pass, and not part of `victim_queries`.


def list_tables(directory: OutputDirectory) -> list[ResultTable]:
    """Return the Parquet files that `directory` should have: one for each kind of job.

    results.parquet has the attacks with their clean passes, or else the only kind. Any other kind is in KIND.parquet.
    """
    runs_by_kind: dict[JobKind, list[RunDirectory]] = {}
    for run in directory.list_runs():
        kind = run.read_manifest().kind
        runs_by_kind.setdefault(JobKind.ATTACK if kind == JobKind.CLEAN else kind, []).append(run)
    tables = []
    for kind, runs in runs_by_kind.items():
        is_main_table = kind == JobKind.ATTACK or len(runs_by_kind) == 1
        path = directory.results_path if is_main_table else directory.path / f"{kind}.parquet"
        tables.append(ResultTable(path, kind, runs))
    return tables


def build_records(runs: Sequence[RunDirectory]) -> Iterator[Record]:
    """Yield a dict by column name for each image of each of `runs`, which must start with any clean passes.

    A clean pass yields no rows. Its cost for an image is added to the first row of that model and image.
    """
    unassigned_costs: dict[str, Ints] = {}
    for run in runs:
        manifest = run.read_manifest()
        if manifest.kind == JobKind.CLEAN:
            costs = np.fromiter((row.total_queries for row in run.read_rows()), np.int64)
            unassigned_costs[manifest.identity.model] = costs
            continue
        costs = unassigned_costs.get(manifest.identity.model, np.zeros(0, np.int64))
        cell_columns = _build_cell_columns(manifest)
        for row in run.read_rows():
            shared_queries = 0
            if row.sample < len(costs):
                shared_queries = int(costs[row.sample])
                costs[row.sample] = 0
            yield cell_columns | _build_sample_columns(row, manifest.kind, shared_queries)


def _build_cell_columns(manifest: RunManifest) -> Record:
    """Return the columns that are the same in every row of one run: its model, attack and threat model."""
    identity = manifest.identity
    return {
        "model": identity.model,
        "attack": escape_undecodable_bytes(identity.attack),  # `check` derives it from a file name.
        "norm": identity.norm,
        "eps": identity.eps,
        "kappa": identity.kappa,
        "pixels": identity.pixels,
        "mask": identity.mask or None,
        "cell": manifest.cell,
        "surrogates": identity.surrogate_names,
    }


def _build_sample_columns(row: SampleRow, kind: JobKind, shared_queries: int) -> Record:
    """Return the columns of one image. `shared_queries`, the cost of a clean pass, is added to `check_queries`."""
    columns = vars(row) | {
        "file": escape_undecodable_bytes(row.file),
        "check_queries": row.check_queries + shared_queries,
        "shared_queries": shared_queries,
        "diagnostics": list(row.diagnostics),
        "corruption_errors": None if row.corruption_errors is None else list(row.corruption_errors),
        "trace_queries": list(row.trace_queries),
        "trace_distances": list(row.trace_distances),
    }
    if kind == JobKind.ATTACK:
        for name in (*CleverEstimate._fields, *Certificate._fields):
            del columns[name]
    return columns


def escape_undecodable_bytes(file_name: str) -> str:
    """Return `file_name` with each non-UTF-8 byte as a backslash escape, since Parquet and JSON need Unicode."""
    return file_name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _build_schema(kind: JobKind) -> pa.Schema:
    """Return the Parquet schema of the table for jobs of `kind`, with the format version in its metadata."""
    types = {name: data_type for data_type, names in _COLUMNS_BY_TYPE.items() for name in names.split()}
    columns = {name: types.get(name, pa.int64()) for name in _COLUMNS_BY_KIND[kind].split()}
    return pa.schema(columns, metadata={"zoogate.format": str(FORMAT_VERSION)})


def write_results(directory: OutputDirectory) -> None:
    """Rebuild every Parquet file of `directory`."""
    for table in list_tables(directory):
        schema = _build_schema(table.kind)
        with write_atomically(table.path) as temporary_path, pq.ParquetWriter(temporary_path, schema) as writer:
            for records in batched(build_records(table.runs), _BATCH_SIZE, strict=False):
                writer.write_table(pa.Table.from_pylist(list(records), schema))


@contextmanager
def mark_in_progress(directory: OutputDirectory) -> Iterator[None]:
    """Set `in_progress` in the manifest while the context lasts, and rebuild the Parquet files before and after.

    The report, the summary and the reconciliation are deleted on entry, since new rows make them stale.
    """
    directory.reconciliation_path.unlink(missing_ok=True)
    directory.summary_path.unlink(missing_ok=True)
    directory.report_path.unlink(missing_ok=True)
    _set_in_progress(directory, True)
    write_results(directory)
    try:
        yield
    finally:
        write_results(directory)
        _set_in_progress(directory, False)


def _set_in_progress(directory: OutputDirectory, in_progress: bool) -> None:
    """Rewrite the directory's manifest with the flag `in_progress`."""
    directory.write_manifest(directory.read_manifest().model_copy(update={"in_progress": in_progress}))


def count_table_queries(table: ResultTable) -> int:
    """Return the sum of the attack, check and surrogate queries of `table`, from its runs' rows and not its file."""
    records = build_records(table.runs)
    return sum(record["queries"] + record["check_queries"] + record["surrogate_queries"] for record in records)


def read_published_counts(path: Path) -> Iterator[PublishedCounts]:
    """Yield the query counts of each row of the Parquet file. Raise InvalidInput if it is missing or corrupt."""
    try:
        file = pq.ParquetFile(path)
        count_columns = [name for name in _COUNT_COLUMNS if name in file.schema_arrow.names]
        columns = ["cell", "sample", "attempt", *count_columns]
        for batch in file.iter_batches(_BATCH_SIZE, columns=columns, use_threads=False):
            for record in batch.to_pylist():
                queries, check_queries, surrogate_queries, shared_queries = (
                    record.get(name) or 0 for name in _COUNT_COLUMNS
                )
                victim_queries = queries + check_queries - shared_queries
                yield PublishedCounts(
                    record["cell"],
                    record["sample"],
                    record["attempt"],
                    victim_queries,
                    surrogate_queries,
                    shared_queries,
                )
    except pa.ArrowException, OSError, KeyError:
        raise InvalidInput(
            f"{path} is missing or corrupt.",
            code="results_unreadable",
            value=str(path),
            hint="`attack-client report` rebuilds it.",
        ) from None
