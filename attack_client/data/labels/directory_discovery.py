"""Finds the labels of an image directory in a file that is not named labels.csv."""

from dataclasses import replace
from pathlib import Path, PurePath

from attack_client.data.labels.array_discovery import is_labels_file_name
from attack_client.data.labels.path_resolver import ImagePathResolver
from attack_client.data.labels.reader import LabelsFile, parse_labels_file
from attack_client.data.labels.rows import LABELS_FILE_SUFFIXES
from attack_client.data.listing import DirectoryListing
from zoogate.arrays import Ints
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_UNLABELLED_HINT = "If it does not contain the labels, move it out of the directory."


def discover_labels_file(directory: Path, listing: DirectoryListing, card: ModelCard) -> LabelsFile | None:
    """Return the one top-level file that labels every image of `listing`, or None if no file may contain labels.

    Raise InvalidInput if several have labels, or if a likely one is unreadable, omits an image, or has a header that
    names no label column.
    """
    labels_files, errors = _parse_candidates(directory, listing, card)
    if len(labels_files) > 1:
        raise InvalidInput(
            f"{directory} contains several labels files: {', '.join(file.path.name for file in labels_files)}.",
            code="ambiguous_labels",
            hint="Pass the path of the labels file to use.",
        )
    if labels_files:
        _check_labels_are_complete(labels_files[0], listing)
        return labels_files[0]
    for path, error in errors.items():
        if path.suffix.lower() != ".txt" or is_labels_file_name(path):  # Most .txt files are documentation.
            raise InvalidInput(
                f"{path.name} may contain the labels of {directory}, but cannot be read as a labels file: "
                f"{error.message}",
                code="unreadable_labels",
                value=path.name,
                hint=f"{error.hint} {_UNLABELLED_HINT}",
            ) from error
    for file in listing.unknown_files:
        if "/" not in file and is_labels_file_name(Path(file)):
            raise InvalidInput(
                f"{directory / file} may contain the labels, but an array does not say which file each belongs to.",
                code="unreadable_labels",
                value=file,
                hint=f"Write a labels.csv with the columns file and label. {_UNLABELLED_HINT}",
            )
    return None


def check_labels_files_agree(
    directory: Path, listing: DirectoryListing, labels: Ints, class_names: tuple[str, ...], card: ModelCard
) -> None:
    """Raise if a top-level labels file contradicts `labels`, which come from the names of the subdirectories."""
    directory_labels = dict(zip(listing.images, labels.tolist(), strict=True))
    labels_files, _ = _parse_candidates(directory, listing, replace(card, class_names=class_names))
    for labels_file in labels_files:
        if labels_file.labels is None or labels_file.is_label_column_inferred:
            continue
        for file, label in zip(labels_file.files, labels_file.labels.tolist(), strict=True):
            if directory_labels.get(file, label) != label:
                raise InvalidInput(
                    f"{file} has class {label} in {labels_file.path}, and class {directory_labels[file]} "
                    "by the name of its directory.",
                    code="conflicting_labels",
                    value=file,
                    hint=f"To use the labels file, pass its path. {_UNLABELLED_HINT}",
                )


def _parse_candidates(
    directory: Path, listing: DirectoryListing, card: ModelCard
) -> tuple[list[LabelsFile], dict[Path, InvalidInput]]:
    """Parse the top-level text files. Return those that have labels, and the error of each that is invalid."""
    resolver = ImagePathResolver(directory, listing.images)
    candidates = [
        file for file in listing.metadata_files if "/" not in file and file.lower().endswith(LABELS_FILE_SUFFIXES)
    ]
    # A text file with the name of an image is that image's caption or annotation.
    image_stems = {PurePath(file).stem for file in listing.images} if candidates else set()
    labels_files = []
    errors = {}
    for path in (directory / file for file in candidates):
        if path.stem in image_stems or not path.is_file() or not path.stat().st_size:
            continue
        try:
            labels_file = parse_labels_file(path, card, resolver)
        except InvalidInput as error:
            errors[path] = error
            continue
        if labels_file.labels is not None:
            labels_files.append(labels_file)
    return labels_files, errors


def _check_labels_are_complete(labels_file: LabelsFile, listing: DirectoryListing) -> None:
    """Raise InvalidInput unless a discovered `labels_file` names its label column, and labels every listed image."""
    hint = f"To use it as the labels file, pass its path. {_UNLABELLED_HINT}"
    if labels_file.is_label_column_inferred:
        raise InvalidInput(
            f"{labels_file.path} lists the images, but has no column named 'label'.",
            code="ambiguous_labels",
            value=labels_file.path.name,
            hint=hint,
        )
    labelled_count = len(set(labels_file.files).intersection(listing.images))
    if labelled_count < len(listing.images):
        raise InvalidInput(
            f"{labels_file.path} has labels for only {labelled_count:,} of the {len(listing.images):,} images.",
            code="ambiguous_labels",
            value=labels_file.path.name,
            hint=hint,
        )
