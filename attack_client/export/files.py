"""The files of an export: PNG images, NPZ archives, labels.csv and skipped.csv."""

import csv
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from attack_client.data.image_files import PREPROCESSED_KEY
from attack_client.export.selection import LABELS_FILE, SKIPPED_FILE, Example, SelectedRun
from attack_client.storage.parquet import escape_undecodable_bytes
from zoogate.arrays import Pixels
from zoogate.csv_export import escape_formula

NPZ_FILE = "examples.npz"


class SkipReason(StrEnum):
    NOT_KEPT = "not kept by the study"
    NO_CANDIDATE = "no 8-bit image in the threat model"
    NOT_ADVERSARIAL = "not adversarial in 8 bits"
    REFUSED = "refused by a detector"


class ExportedExample(NamedTuple):
    """An example with the results of the exported pixels, which rounding may have changed."""

    example: Example
    prediction: int | None
    distance: float | None


class SkippedExample(NamedTuple):
    example: Example
    reason: SkipReason


def write_png(path: Path, pixels: Pixels) -> None:
    """Write uint8 C×H×W `pixels`, marked so that `--data` does not crop them."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(PREPROCESSED_KEY, "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(path, "PNG", pnginfo=metadata)


def write_npz(root: Path, run: SelectedRun) -> None:
    """Write the run's unrounded float32 examples to examples.npz in its subdirectory of `root`. It must have some.

    Beside `images`, the arrays are `labels`, `prediction`, `distance`, `source_index`, and any `targets` or
    `transform`.
    """
    rows = run.rows
    columns: dict[str, list[object]] = {
        "labels": [row.label for row in rows],
        "prediction": [row.example_prediction for row in rows],
        "distance": [row.distance for row in rows],
        "source_index": [row.source_index for row in rows],
    }
    if run.manifest.identity.target is not None:
        columns["targets"] = [row.target for row in rows]
    if rows[0].transform:
        columns["transform"] = [row.transform for row in rows]
    (root / run.subdirectory).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(root / run.subdirectory / NPZ_FILE, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), *run.manifest.shape)}
            np.lib.format.write_array_header_1_0(member, header)
            for example in run.iterate_examples():
                member.write(run.reader.read_example(example.row).tobytes())
        for name, values in columns.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.array(values), allow_pickle=False)


def write_labels_files(root: Path, examples: Sequence[ExportedExample]) -> None:
    """Write a labels.csv into `root` and each subdirectory with `examples`, listing all PNG files below it."""
    records_by_directory: dict[PurePosixPath, list[dict[str, object]]] = defaultdict(list)
    for example, prediction, distance in examples:
        record = _describe_example(example) | {"prediction": prediction, "distance": distance}
        for directory in example.png_path.parents:
            records_by_directory[directory].append({"file": str(example.png_path.relative_to(directory))} | record)
    for directory, records in records_by_directory.items():
        _write_csv(root / directory / LABELS_FILE, records)


def write_skipped_file(root: Path, examples: Sequence[SkippedExample]) -> None:
    """Write skipped.csv into `root`, with each example's reason. `examples` must not be empty."""
    _write_csv(root / SKIPPED_FILE, [{"reason": reason} | _describe_example(example) for example, reason in examples])


def _describe_example(example: Example) -> dict[str, object]:
    """Return the CSV columns that identify `example`: its classes, its source image, and its model and attack."""
    manifest, row = example.run.manifest, example.row
    return {
        "label": row.label,
        "class_name": manifest.class_names.get(-1 if row.label is None else row.label),
        "target": row.target,
        "source_index": row.source_index,
        "source_file": row.file,
        "model": manifest.identity.model,
        "attack": manifest.identity.attack,
        "norm": manifest.identity.norm,
        "eps": manifest.identity.eps,
        "transform": row.transform,
        "cell": manifest.cell,
    }


def _write_csv(path: Path, records: Sequence[dict[str, object]]) -> None:
    """Write `records`, which all have the same keys, with a header. Text that a spreadsheet would run is escaped."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(records[0])
        for record in records:
            values = (escape_undecodable_bytes(value) if isinstance(value, str) else value for value in record.values())
            writer.writerow(map(escape_formula, values))
