"""The output directory of a run, and that of a study, which holds a run directory for each cell."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, ValidationError

from attack_client.data.dataset import DEFAULT_SAMPLE_ORDER, SampleOrder
from attack_client.storage.manifest import RunManifest
from attack_client.storage.revisions import infer_revision
from attack_client.storage.rows import SampleRow, read_latest_rows
from attack_client.storage.study_manifest import StudyManifest
from zoogate.errors import InvalidInput
from zoogate.files import read_versioned_json, write_atomically
from zoogate.receipts import RECEIPTS_FILE, Receipts, load_receipts

FORMAT_VERSION = 1


class OutputDirectory(ABC):
    """The files that runs and studies have in common.

    Until its run or study has started, a directory's manifest holds only a tag.
    """

    noun: ClassVar[str]

    def __init__(self, path: Path) -> None:
        """Derive the paths of the files in the directory `path`, without touching the disk."""
        self.path = path
        self.manifest_path = path / f"{self.noun}.json"
        self.results_path = path / "results.parquet"
        self.reconciliation_path = path / "account.json"
        self.summary_path = path / "summary.json"
        self.report_path = path / "report.html"
        self.clean_images_path = path / "images.sqlite"
        self.rejected_examples_path = path / "rejected.jsonl"
        self.local_server_home = path / "gateway"

    @abstractmethod
    def read_manifest(self) -> RunManifest | StudyManifest:
        """Return the manifest. Raise InvalidInput if the run or study has not started."""

    @abstractmethod
    def list_runs(self) -> list[RunDirectory]:
        """Return the runs whose rows belong in the results."""

    @abstractmethod
    def list_charged_runs(self) -> list[RunDirectory]:
        """Return the runs that may have sent a request, including cells that the suite no longer has."""

    @contextmanager
    def lock_directory(self, lock_timeout: float = 0) -> Iterator[None]:
        """Create the directory if necessary, and exclude other writers. The lock is reentrant.

        A directory with unrelated contents is rejected and left unchanged. So is one that another process still locks
        after `lock_timeout` seconds. A new directory gets a manifest with a random tag.
        """
        self._create_directory()
        try:
            self._lock.acquire(timeout=lock_timeout)
        except Timeout:
            raise self._create_output_error(
                "is locked by another process", "output_locked", "Wait for it to finish, or use another --out."
            ) from None
        try:
            if self.manifest_path.exists():
                self.read_tag()  # Rejects a corrupt or newer manifest before anything is written.
            else:
                self._write_manifest_fields({"tag": secrets.token_hex(8)})
            yield
        finally:
            self._lock.release()

    def read_tag(self) -> str:
        """Return the tag that identifies this directory's charges in the ledger."""
        with self._read_manifest_fields() as fields:
            return str(fields["tag"])

    def has_started(self) -> bool:
        """Return whether the manifest is complete: it holds only a tag until the run or study is initialized."""
        if not self.manifest_path.exists():
            return False
        with self._read_manifest_fields() as fields:
            return "started" in fields

    def write_manifest(self, manifest: RunManifest | StudyManifest) -> None:
        """Replace the manifest file with `manifest`, atomically."""
        self._write_manifest_fields(manifest.model_dump(exclude_unset=True))

    def read_sample_order(self, default: SampleOrder = DEFAULT_SAMPLE_ORDER) -> SampleOrder:
        """Return the sample order in the manifest, or `default` if no run here has begun an attempt."""
        if not (self.has_started() and self.list_charged_runs()):
            return default
        return self.read_manifest().order

    def read_receipts(self) -> Receipts:
        """Return the saved receipts by the gateway's public key; none if no run may have sent a request."""
        return load_receipts(self.path) if self.list_charged_runs() else {}

    @cached_property
    def _lock(self) -> BaseFileLock:
        """The file lock on `.lock` in this directory, which `lock_directory` acquires."""
        return FileLock(self.path / ".lock")

    def _create_directory(self) -> None:
        """Create the directory. Raise InvalidInput if the path is a file, or has visible files and no manifest."""
        hint = "Set --out to a new or empty directory."
        if self.path.exists() and not self.path.is_dir():
            raise self._create_output_error("is a file", "output_not_a_directory", hint)
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.manifest_path.exists() and any(not file.name.startswith(".") for file in self.path.iterdir()):
            raise self._create_output_error(
                f"is not empty, and has no {self.manifest_path.name}", "output_not_empty", hint
            )

    def _create_output_error(self, problem: str, code: str, hint: str) -> InvalidInput:
        """Return the error "--out PATH `problem`.", where `problem` is a predicate such as "is a file"."""
        message = f"--out {self.path} {problem}."
        return InvalidInput(message, code=code, parameter="--out", value=str(self.path), hint=hint)

    def _read_manifest_fields(self) -> AbstractContextManager[dict[str, Any]]:
        """Return a context that yields the manifest's JSON object, and reports a corrupt file as InvalidInput."""
        hint = "Pass the --out directory of `attack-client run` or `bench`."
        return read_versioned_json(self.manifest_path, hint, version=FORMAT_VERSION)

    def _parse_manifest[Manifest: BaseModel](self, manifest_type: type[Manifest]) -> Manifest:
        """Return the manifest as `manifest_type`. Raise InvalidInput if it is invalid, or holds only a tag."""
        with self._read_manifest_fields() as fields:
            if "started" not in fields:
                raise InvalidInput(
                    f"the {self.noun} in {self.path} stopped before its first query.",
                    code="not_started",
                    value=str(self.path),
                    hint="Run the same command again.",
                )
            try:
                return manifest_type.model_validate(fields)
            except ValidationError as error:
                first_error = error.errors()[0]
                raise ValueError(f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from None

    def _write_manifest_fields(self, fields: dict[str, Any]) -> None:
        """Replace the manifest file with `fields` and the format version, atomically."""
        with write_atomically(self.manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps({"format": FORMAT_VERSION} | fields, indent=1))


class RunDirectory(OutputDirectory):
    """The output directory of a run or of a study's cell. Each execution that has images to run is an attempt."""

    noun = "run"

    def __init__(self, path: Path) -> None:
        """Derive the paths of a run's files in the directory `path`, without touching the disk."""
        super().__init__(path)
        self.journal_path = path / "journal.jsonl"
        self.rows_path = path / "rows.jsonl"
        self.examples_path = path / "examples.npy"
        self.compact_examples_path = path / "examples.sqlite"  # Of a cell.
        self.gallery_path = path / "gallery.npz"
        self.prediction_cache_path = path / "answers.bin"

    def read_manifest(self) -> RunManifest:
        """Read this run's manifest."""
        return self._parse_manifest(RunManifest)

    def list_runs(self) -> list[RunDirectory]:
        """Return a list of only this directory, so that a run and a study can be handled alike."""
        return [self]

    def list_charged_runs(self) -> list[RunDirectory]:
        """Return a list of this directory if it has an attempt or receipts, and else an empty list."""
        return [self] if self.has_attempts() or (self.path / RECEIPTS_FILE).exists() else []

    def find_study(self) -> StudyDirectory | None:
        """Return the study that this run is a cell of, or None if it is not a cell."""
        cells_path = self.path.resolve().parent
        study = StudyDirectory(cells_path.parent)
        is_cell = cells_path.name == "cells" and study.manifest_path.exists()
        return study if is_cell else None

    def has_attempts(self) -> bool:
        """Return whether an attempt has begun, after which the run's settings can no longer change."""
        return self.journal_path.exists()

    def read_revision(self) -> int:
        """Return the revision of the attack's algorithm that began this run."""
        manifest = self.read_manifest()
        if manifest.traits.revision is not None:
            return manifest.traits.revision
        return infer_revision(manifest.identity.attack, self.journal_path)

    def read_rows(self) -> Iterator[SampleRow]:
        """Yield each sample's latest row. A sample that no attempt reached is unfinished, with attempt 0."""
        manifest = self.read_manifest()
        for sample, row in enumerate(read_latest_rows(self.rows_path, manifest.image_count)):
            if row is None:
                yield SampleRow(sample, label=manifest.labels[sample] if manifest.labels else None)
            elif row.source_index is None:  # Version 0.1.0 always used the stored order.
                yield replace(row, source_index=sample)
            else:
                yield row

    def read_final_rows(self) -> Iterator[SampleRow]:
        """Yield the rows that a resumed run skips, in sample order. `SampleRow.is_final` says which those are."""
        if self.has_attempts():
            rows = read_latest_rows(self.rows_path, self.read_manifest().image_count)
            yield from (row for row in rows if row and row.is_final)


class StudyDirectory(OutputDirectory):
    """The output directory of a study, with a run directory in cells/HASH/ for each cell and each clean pass."""

    noun = "study"

    def read_manifest(self) -> StudyManifest:
        """Read this study's manifest."""
        return self._parse_manifest(StudyManifest)

    def list_runs(self) -> list[RunDirectory]:
        """Return the run directory of each cell in the study's manifest, with the models' clean passes first."""
        return [self.get_cell_directory(entry.cell) for entry in self.read_manifest().cells]

    def list_charged_runs(self) -> list[RunDirectory]:
        """Return the cell directories that have an attempt or receipts, including any that the manifest omits."""
        return [run for path in sorted(self.path.glob("cells/*")) for run in RunDirectory(path).list_charged_runs()]

    def get_cell_directory(self, cell: str) -> RunDirectory:
        """Return the run directory of the cell whose hash is `cell`. It need not exist."""
        return RunDirectory(self.path / "cells" / Path(cell).name)

    def get_transfer_cache_path(self, transfer_hash: str) -> Path:
        """Return the path of the file in which the victims of one transfer attack share its examples."""
        return self.path / "transfer" / f"{transfer_hash}.sqlite"


def open_output_directory(path: Path) -> OutputDirectory:
    """Return the study or the run in `path`. Raise InvalidInput if neither has started there."""
    study = StudyDirectory(path)
    directory = study if study.manifest_path.exists() else RunDirectory(path)
    directory.read_manifest()
    return directory
