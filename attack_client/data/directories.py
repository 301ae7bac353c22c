"""Reads a directory with a subdirectory per class, a flat directory of images, or one image."""

from pathlib import Path

import numpy as np

from attack_client.data.classes import ClassMapper
from attack_client.data.dataset import Dataset
from attack_client.data.image_files import create_file_dataset
from attack_client.data.image_formats import IMAGE_SUFFIXES
from attack_client.data.labels.directory_discovery import check_labels_files_agree, discover_labels_file
from attack_client.data.listing import DirectoryListing
from zoogate.arrays import Ints
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.model_card import ModelCard


def read_single_image(path: Path, card: ModelCard) -> Dataset:
    """Return an unlabelled dataset of the one image file at `path`."""
    return create_file_dataset(path.parent, [path.name], card, ClassMapper(card))


def read_image_directory(directory: Path, listing: DirectoryListing, card: ModelCard, discover_labels: bool) -> Dataset:
    """Read the images under `directory`, which has no labels.csv.

    The labels are the names of the subdirectories if those are classes. Otherwise, with `discover_labels`, they come
    from the one file in `directory` that labels every image.
    """
    dataset = _read_images(directory, listing, card, discover_labels)
    if listing.unknown_files:
        count = format_count(len(listing.unknown_files), "non-image file")
        return dataset.copy_with_notes(f"{count} ignored, such as {listing.unknown_files[0]}")
    return dataset


def _read_images(directory: Path, listing: DirectoryListing, card: ModelCard, discover_labels: bool) -> Dataset:
    """Return the listed images, labelled by their subdirectories or else by a discovered labels file, if any.

    Raise InvalidInput if the subdirectories are not classes and no labels file is found, or if the two disagree.
    """
    class_mapper = ClassMapper(card)
    labels = layout_error = None
    try:
        labels = _map_subdirectories(directory, listing.images, class_mapper)
    except InvalidInput as error:
        layout_error = error
    if discover_labels and labels is None:
        labels_file = discover_labels_file(directory, listing, card)
        if labels_file is not None:
            return labels_file.create_dataset(card).copy_with_notes(f"labels read from {labels_file.path.name}")
    if layout_error:
        raise layout_error
    if discover_labels and labels is not None:
        check_labels_files_agree(directory, listing, labels, class_mapper.names, card)
    return create_file_dataset(directory, listing.images, card, class_mapper, labels)


def check_images_are_readable(directory: Path, listing: DirectoryListing) -> None:
    """Raise InvalidInput if `listing` has no image, or one with an unsupported suffix. No file is opened."""
    if listing.unsupported_images:
        suffixes = " ".join(sorted({Path(file).suffix.lower() for file in listing.unsupported_images}))
        raise InvalidInput(
            f"{directory} contains {format_count(len(listing.unsupported_images), 'image')} "
            f"in an unsupported format ({suffixes}), such as {listing.unsupported_images[0]}.",
            code="unsupported_image_format",
            hint="Convert them to PNG or JPEG, or list the images to use in a labels.csv.",
        )
    if not listing.images:
        raise InvalidInput(
            f"{directory} contains no images ({' '.join(IMAGE_SUFFIXES)}).",
            code="images_not_found",
            hint="For an .npz or .bin file, pass the path of the file.",
        )


def _map_subdirectories(directory: Path, files: list[str], class_mapper: ClassMapper) -> Ints | None:
    """Return the class index of each file's top-level subdirectory, or None if no file is in a subdirectory.

    Raise InvalidInput if only some files are in subdirectories, or if a subdirectory is not a class.
    """
    nested_files = [file for file in files if "/" in file]
    if not nested_files:
        return None
    if len(nested_files) < len(files):
        top_level_file = next(file for file in files if "/" not in file)
        raise InvalidInput(
            f"{directory} has images both in subdirectories ({nested_files[0]}) and at the top level "
            f"({top_level_file}).",
            code="mixed_directory_layout",
            hint="Move each image into the directory of its class, or list the images in a labels.csv.",
        )
    names = [file.partition("/")[0] for file in files]
    try:
        indices = class_mapper.map_directory_names({name: str(directory / name) for name in dict.fromkeys(names)})
    except InvalidInput as error:
        raise InvalidInput(
            error.message,
            code=error.code,
            value=error.value,
            hint=f"{error.hint} If the subdirectories are not classes, pass one of them, or a labels file.",
        ) from error
    return np.array([indices[name] for name in names], np.int64)
