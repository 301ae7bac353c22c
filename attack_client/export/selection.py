"""Selects the examples to export, and names their files."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from attack_client.remote.local_server import make_zoo_names
from attack_client.storage.directories import OutputDirectory, StudyDirectory
from attack_client.storage.example_reader import ExampleReader
from attack_client.storage.manifest import JobKind, RunManifest
from attack_client.storage.rows import SampleRow
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.formatting import format_count

LABELS_FILE = "labels.csv"
SKIPPED_FILE = "skipped.csv"
QUERIES_DIRECTORY = "queries"


@dataclass(frozen=True, eq=False)
class SelectedRun:
    """A run, or a cell of a study, that has verified examples."""

    reader: ExampleReader
    rows: list[SampleRow]  # Those whose example is stored.
    unstored_rows: list[SampleRow]
    subdirectory: PurePosixPath  # In the output directory: "." for a run, and MODEL/CELL for a cell.

    @property
    def manifest(self) -> RunManifest:
        return self.reader.manifest

    def iterate_examples(self) -> Iterator[Example]:
        """Yield the stored examples, and then close their files: a study can have thousands of cells."""
        with closing(self.reader):
            yield from (Example(self, row) for row in self.rows)


class Example(NamedTuple):
    """One adversarial example, as the run and the row that locate its pixels."""

    run: SelectedRun
    row: SampleRow

    @property
    def png_path(self) -> PurePosixPath:
        """The PNG's path relative to the output directory. Its name is the image's index in the dataset."""
        return self.run.subdirectory / f"{self.row.source_index:06}.png"


def select_runs(directory: OutputDirectory, models: Sequence[str], attacks: Sequence[str]) -> list[SelectedRun]:
    """Return the attack runs of `directory` that broke an image, with their rows split by whether it is stored.

    A run none of whose examples were stored is included too, with only `unstored_rows`. `models` and `attacks` filter
    the runs unless empty. Raise InvalidInput if a filter names no run, or if no selected run has a stored example.
    """
    is_study = isinstance(directory, StudyDirectory)
    readers = [ExampleReader(run) for run in directory.list_runs()]
    readers = [reader for reader in readers if reader.manifest.kind == JobKind.ATTACK]
    model_names = list(dict.fromkeys(reader.manifest.identity.model for reader in readers))
    _validate_filter("model", models, model_names, directory)
    _validate_filter("attack", attacks, [reader.manifest.identity.attack for reader in readers], directory)
    reserved_names = [LABELS_FILE, SKIPPED_FILE, QUERIES_DIRECTORY]
    safe_names = make_zoo_names([*reserved_names, *model_names])[len(reserved_names) :]
    model_directories = dict(zip(model_names, safe_names, strict=True))

    runs = []
    for reader in readers:
        identity = reader.manifest.identity
        if (models and identity.model not in models) or (attacks and identity.attack not in attacks):
            continue
        with closing(reader):
            rows_by_presence: dict[bool, list[SampleRow]] = {True: [], False: []}
            for row in reader.list_broken_rows():
                rows_by_presence[reader.has_example(row)].append(row)
        names = (model_directories[identity.model], _format_cell_directory_name(reader.manifest)) if is_study else ()
        runs.append(SelectedRun(reader, rows_by_presence[True], rows_by_presence[False], PurePosixPath(*names)))
    _require_examples(runs, directory)
    return [run for run in runs if run.rows or run.unstored_rows]


def match_model_name(directory: OutputDirectory, default_name: str) -> str:
    """Return the name of the only model in `directory`; or `default_name`, if it has several."""
    names = {run.read_manifest().identity.model for run in directory.list_runs()}
    return names.pop() if len(names) == 1 else default_name


def _format_cell_directory_name(manifest: RunManifest) -> str:
    """Return the name of a cell's directory in an export, from its attack, norm, eps and hash."""
    identity = manifest.identity
    radius = "minimum" if identity.eps is None else f"{identity.eps:.4g}"
    return make_zoo_names([f"{identity.attack[:24]}-{identity.norm}-{radius}-{manifest.cell[:8]}"])[0]


def _validate_filter(noun: str, requested: Sequence[str], available: Sequence[str], directory: OutputDirectory) -> None:
    """Raise InvalidInput if a `requested` name is not `available`. `noun` is "model" or "attack"."""
    for name in requested:
        if name not in available:
            raise InvalidInput(
                f"{directory.path} has no attack results for the {noun} {name!r}.",
                code=f"unknown_{noun}",
                parameter=f"--{noun}",
                value=name,
                hint=suggest_choices(name, set(available)),
            )


def _require_examples(runs: Sequence[SelectedRun], directory: OutputDirectory) -> None:
    """Raise InvalidInput unless one of `runs` has a stored example."""
    if any(run.rows for run in runs):
        return
    unstored_count = sum(len(run.unstored_rows) for run in runs)
    if unstored_count:
        raise InvalidInput(
            f"{directory.path} found {format_count(unstored_count, 'example')}, but did not keep them: "
            "it ran with `keep_examples = false`, --no-examples, or version 0.1.0.",
            code="examples_not_kept",
            value=str(directory.path),
            hint="Run the suite again with a new --out.",
        )
    raise InvalidInput(
        f"{directory.path} has no adversarial example to export.",
        code="no_examples",
        value=str(directory.path),
        hint="Only a correctly classified image that an attack broke has one.",
    )
