"""Exports the examples of a run or a study into a new directory."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from attack_client.audit.ledger_sources import LedgerSources
from attack_client.audit.reconciliation import reconcile_queries
from attack_client.engine.quantization import to_uint8
from attack_client.export.clean_images import CleanImages, require_clean_image
from attack_client.export.files import (
    ExportedExample,
    SkippedExample,
    SkipReason,
    write_labels_files,
    write_npz,
    write_png,
    write_skipped_file,
)
from attack_client.export.models import create_changed_model_error
from attack_client.export.selection import QUERIES_DIRECTORY, Example, SelectedRun
from attack_client.export.staging import stage_files
from attack_client.export.verification import create_verification_job
from attack_client.jobs.base import ModelHandle
from attack_client.jobs.progress import Progress
from attack_client.jobs.runner import create_budget_error, initialize_directory, run_job, track_requests
from attack_client.storage.directories import RunDirectory
from attack_client.storage.image_codec import is_quantized
from attack_client.storage.manifest import RunManifest
from attack_client.storage.parquet import mark_in_progress
from attack_client.storage.reconciliation_file import ReconciliationResult, save_reconciliation
from zoogate.errors import CheckFailed, InvalidInput, suggest_choices
from zoogate.receipts import encode_canonical_json

# Opens the victim of a run. The directory is where the export's queries to it are recorded.
type ModelOpener = Callable[[RunManifest, RunDirectory], AbstractContextManager[ModelHandle]]

FORMATS = ("png", "npz")


@dataclass(frozen=True)
class ExportResult:
    """What an export wrote.

    Attributes:
        directory: The output directory.
        example_count: The examples that were written.
        skipped_counts: The examples that were not, by reason. skipped.csv lists them.
        query_count: The queries that verified the PNG files.
        audited_query_count: Those of them that a ledger confirms. A torch module or an external model has none.
    """

    directory: Path
    example_count: int
    skipped_counts: dict[str, int]
    query_count: int
    audited_query_count: int


def export_runs(
    runs: Sequence[SelectedRun],
    output_directory: Path,
    file_format: str,
    open_model: ModelOpener,
    data_path: Path | None,
) -> ExportResult:
    """Write the examples of `runs` to `output_directory`, as "png" or "npz", and return the counts.

    An example that is not an 8-bit image is rounded, and verified on the model from `open_model`. `data_path` supplies
    clean images that a run did not store. Until all are done, only the record of the queries is visible.
    """
    _validate_format(file_format, runs)
    skipped = [SkippedExample(Example(run, row), SkipReason.NOT_KEPT) for run in runs for row in run.unstored_rows]
    reconciliations = []
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(closing(run.reader))
        root = stack.enter_context(stage_files(output_directory, _compute_export_hash(runs, file_format)))
        if file_format == "npz":
            for run in runs:
                if run.rows:
                    write_npz(root, run)
            example_count = sum(len(run.rows) for run in runs)
        else:
            exported, pending_by_model = _export_quantized_examples(runs, root, data_path)
            for subdirectory, examples in pending_by_model.items():
                queries = RunDirectory(output_directory / QUERIES_DIRECTORY / subdirectory)
                reconciliations.append(_verify_examples(examples, queries, open_model, data_path, root))
                for outcome in _read_outcomes(examples, queries):
                    if isinstance(outcome, ExportedExample):
                        exported.append(outcome)
                    else:
                        skipped.append(outcome)
            exported.sort(key=lambda entry: entry.example.png_path)
            write_labels_files(root, exported)
            example_count = len(exported)
        if skipped:
            write_skipped_file(root, skipped)
    return ExportResult(
        directory=output_directory,
        example_count=example_count,
        skipped_counts=dict(Counter(str(entry.reason) for entry in skipped)),
        query_count=sum(result.server + result.unaudited for result in reconciliations),
        audited_query_count=sum(result.server for result in reconciliations),
    )


def _validate_format(file_format: str, runs: Sequence[SelectedRun]) -> None:
    """Raise InvalidInput for an unknown `file_format`, or for PNG if a run's images do not have 1 or 3 channels."""
    if file_format not in FORMATS:
        raise InvalidInput(
            f"there is no --format {file_format!r}.",
            code="unknown_format",
            parameter="--format",
            value=file_format,
            hint=suggest_choices(file_format, FORMATS),
        )
    for run in runs:
        if file_format == "png" and run.manifest.shape[0] not in (1, 3):
            raise InvalidInput(
                f"a PNG has 1 or 3 channels, and {run.manifest.identity.model!r} takes {run.manifest.shape[0]}.",
                code="unsupported_channel_count",
                parameter="--format",
                value=file_format,
                hint="Use --format npz.",
            )


def _export_quantized_examples(
    runs: Sequence[SelectedRun], root: Path, data_path: Path | None
) -> tuple[list[ExportedExample], dict[str, list[Example]]]:
    """Write a PNG under `root` for each example that already is an 8-bit image, and so needs no query.

    Return those, and the other examples by their model's subdirectory. Raise InvalidInput if one of the others has no
    stored clean image, and `data_path` is None.
    """
    exported = []
    pending_by_model: dict[str, list[Example]] = {}
    for run in runs:
        for example in run.iterate_examples():
            point = run.reader.read_example(example.row)
            if is_quantized(point):
                write_png(root / example.png_path, to_uint8(point))
                exported.append(ExportedExample(example, example.row.example_prediction, example.row.distance))
            else:
                require_clean_image(example, data_path)
                pending_by_model.setdefault(str(run.subdirectory.parent), []).append(example)
    return exported, pending_by_model


def _verify_examples(
    examples: Sequence[Example], queries: RunDirectory, open_model: ModelOpener, data_path: Path | None, root: Path
) -> ReconciliationResult:
    """Round one model's `examples` to 8 bits, and write a PNG under `root` for each that is still adversarial.

    The queries are recorded in `queries`, where an interrupted call resumes, and their reconciliation is returned.
    Raise an error if the model has changed, the budget is spent, or the ledger disagrees.
    """
    manifest = examples[0].run.manifest
    with queries.lock_directory(), open_model(manifest, queries) as handle, track_requests(handle.gateway, queries):
        if handle.metadata.fingerprint != manifest.identity.fingerprint:
            raise create_changed_model_error(manifest)
        job = create_verification_job(handle, examples, CleanImages(data_path, handle.metadata.card), root)
        initialize_directory(job, queries)
        with mark_in_progress(queries):
            if not run_job(job, queries, Progress()):
                raise create_budget_error([handle])
        sources = LedgerSources([handle.gateway], local_server_home=queries.local_server_home)
        reconciliation = reconcile_queries(queries, sources)
        save_reconciliation(queries, reconciliation)
    if reconciliation.problems:
        raise CheckFailed(
            f"the export's query counts and the ledger disagree: {reconciliation.problems[0]}",
            code="ledger_mismatch",
            hint=f"See `attack-client reconcile {queries.path}`.",
        )
    return reconciliation


def _read_outcomes(examples: Sequence[Example], queries: RunDirectory) -> Iterator[ExportedExample | SkippedExample]:
    """Yield for each of `examples` whether it was exported or skipped, from the verification's rows in `queries`."""
    for example, row in zip(examples, queries.read_rows(), strict=True):
        if row.success:
            yield ExportedExample(example, row.example_prediction, row.distance)
        else:
            yield SkippedExample(example, SkipReason(row.stop))


def _compute_export_hash(runs: Sequence[SelectedRun], file_format: str) -> str:
    """Return a hash of what is exported, so that only the same export resumes in an output directory."""
    contents = [[run.manifest.tag, [[row.sample, row.attempt] for row in run.rows]] for run in runs]
    return sha256(encode_canonical_json([file_format, contents])).hexdigest()[:16]
