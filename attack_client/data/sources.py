"""Selects the reader for a data path."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from attack_client.data.arrays import open_npz_images, read_npy, read_npz
from attack_client.data.cifar import (
    CIFAR_SHAPE,
    find_cifar_test_batch,
    list_cifar_test_batches,
    read_cifar_batch,
    reject_pickled_cifar,
)
from attack_client.data.corruptions.published import find_corruption_paths
from attack_client.data.dataset import Dataset
from attack_client.data.directories import check_images_are_readable, read_image_directory, read_single_image
from attack_client.data.idx import is_idx_name, open_idx_images, read_idx, select_idx_file
from attack_client.data.image_files import open_image
from attack_client.data.image_formats import is_image_name
from attack_client.data.labels.parser import parse_table
from attack_client.data.labels.path_resolver import ImagePathResolver
from attack_client.data.labels.reader import read_labels_file, resolve_files
from attack_client.data.labels.rows import LABELS_FILE_SUFFIXES
from attack_client.data.listing import list_directory
from attack_client.data.npy import LazyArray, open_npy
from attack_client.data.shapes import ImageShape, infer_array_shape, read_file_shape, select_common_shape
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_INSPECTED_FILE_COUNT = 100
_MAX_LISTED_DATASETS = 10
_MIN_CORRUPTION_KINDS = 4  # Up to three names, such as fog, frost and snow, may be classes.
_LABELS_FILE_NAMES = ("labels.csv", "labels.tsv")
_SOURCES_HINT = (
    "Pass an image directory, a labels .csv, an .npz, .npy or .parquet file, a CIFAR .bin batch, "
    "an MNIST idx file, or one image."
)


class _Source(NamedTuple):
    """Data whose format is known."""

    create_dataset: Callable[[ModelCard, bool], Dataset]  # Takes the parameters of `open_dataset`.
    infer_image_shape: Callable[[], ImageShape]


def open_dataset(path: Path, card: ModelCard, *, discover_labels: bool = True) -> Dataset:
    """Return the data at `path` in stored order, as a dataset that reads images lazily for the model of `card`.

    With `discover_labels`, labels under a non-standard name next to the images are read if they are unambiguous, and
    are an error otherwise. Without it they are ignored. Raise InvalidInput for unreadable or invalid data.
    """
    with _open_source(path) as source:
        return source.create_dataset(card, discover_labels)


def infer_image_shape(path: Path) -> ImageShape:
    """Return C×H×W of the images at `path`. Raise InvalidInput if the first image files differ in size."""
    with _open_source(path) as source:
        return source.infer_image_shape()


@contextmanager
def _open_source(path: Path) -> Iterator[_Source]:
    """Yield the reader for the format of `path`. An OSError, also in the `with` block, becomes InvalidInput."""
    try:
        reject_pickled_cifar(path)
        yield _open_directory(path) if path.is_dir() else _open_file(path)
    except OSError as error:
        raise InvalidInput(
            f"cannot read {error.filename or path}: {error.strerror or error}.",
            code="data_unreadable",
            hint="Check the path and its permissions.",
        ) from error


def _open_file(path: Path) -> _Source:
    """Return the reader for the file `path`, by its suffix or name. Raise InvalidInput if there is none."""
    if not path.exists():
        raise InvalidInput(f"{path} does not exist.", code="data_not_found", hint=_SOURCES_HINT)
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix == ".npz":
            return _Source(partial(read_npz, path), partial(_infer_from_array, open_npz_images, path))
        if suffix == ".npy":
            return _Source(partial(read_npy, path), partial(_infer_from_array, open_npy, path))
        if suffix == ".bin":
            return _Source(lambda card, _: read_cifar_batch(path, card), lambda: CIFAR_SHAPE)
        if suffix == ".parquet":
            from attack_client.data.parquet.reader import open_parquet_file  # It imports pyarrow.

            split = open_parquet_file(path)
            return _Source(split.create_dataset, split.infer_image_shape)
        if is_idx_name(path.name):
            return _Source(lambda card, _: read_idx(path, card), partial(_infer_from_array, open_idx_images, path))
        if suffix in LABELS_FILE_SUFFIXES:
            return _Source(lambda card, _: read_labels_file(path, card), partial(_infer_from_labels_file, path))
        if is_image_name(path.name):
            infer_shape = partial(_infer_from_files, path.parent, [path.name])
            return _Source(lambda card, _: read_single_image(path, card), infer_shape)
    raise InvalidInput(
        f"{path} is not in a supported data format.",
        code="unsupported_data_format",
        hint=f"{_SOURCES_HINT} Extract an archive first.",
    )


def _open_directory(directory: Path) -> _Source:
    """Return the reader for `directory`.

    The first that applies is used: a labels file, a CIFAR test batch, Parquet shards, IDX files, or image files. Raise
    InvalidInput for a directory of corruptions.
    """
    if len(find_corruption_paths(directory)) >= _MIN_CORRUPTION_KINDS:
        raise InvalidInput(
            f"{directory} contains corruptions in the layout of CIFAR-10-C or ImageNet-C, and no clean images.",
            code="corruptions_as_data",
            parameter="--data",
            value=str(directory),
            hint="Run `corruptions` with the clean test set as --data, and this directory as `--set files=DIRECTORY`.",
        )
    labels_files = sorted(path for path in directory.iterdir() if path.name.lower() in _LABELS_FILE_NAMES)
    if len(labels_files) > 1:
        raise InvalidInput(
            f"{directory} contains both {' and '.join(path.name for path in labels_files)}.",
            code="ambiguous_labels",
            hint="Pass the path of the labels file to use.",
        )
    data_file = labels_files[0] if labels_files else find_cifar_test_batch(directory)
    if data_file:
        return _open_file(data_file)
    listing = list_directory(directory)
    parquet_files = [file for file in listing.unknown_files if file.lower().endswith(".parquet")]
    if parquet_files:
        from attack_client.data.parquet.reader import count_embedded_images, open_parquet_directory

        # A dataset repository may have a few illustrations, and an image directory may have a table of metadata.
        if not listing.images or count_embedded_images(directory, parquet_files) > len(listing.images):
            split = open_parquet_directory(directory, parquet_files)
            return _Source(split.create_dataset, split.infer_image_shape)
    binary_file = None if listing.images else _select_binary_file(directory, listing.unknown_files)
    if binary_file:
        return _open_file(binary_file)
    check_images_are_readable(directory, listing)
    infer_shape = partial(_infer_from_files, directory, listing.images)
    return _Source(partial(read_image_directory, directory, listing), infer_shape)


def _select_binary_file(directory: Path, files: Sequence[str]) -> Path | None:
    """Return the only CIFAR or IDX test set among `files`, which are relative to `directory` and at any depth.

    Return None without one. Raise InvalidInput if there are several, or only a pickled CIFAR batch.
    """
    idx_path = select_idx_file(directory, files)
    paths = [directory / file for file in list_cifar_test_batches(files)] + ([idx_path] if idx_path else [])
    if len(paths) > 1:
        names = ", ".join(str(path.relative_to(directory)) for path in paths[:_MAX_LISTED_DATASETS])
        message = f"{directory} contains several datasets: {names}."
        raise InvalidInput(message, code="ambiguous_dataset", hint="Pass the path of one of them.")
    if paths:
        return paths[0]
    for file in files:
        reject_pickled_cifar(directory / file)
    return None


def _infer_from_array(open_array: Callable[[Path], LazyArray], path: Path) -> ImageShape:
    """Return the C×H×W of one image of the array that `open_array` opens at `path`."""
    return infer_array_shape(open_array(path).shape[1:], str(path))


def _infer_from_files(directory: Path, files: Sequence[str]) -> ImageShape:
    """Return the C×H×W that the first of the image `files` share. Raise InvalidInput if their sizes differ."""
    paths = [directory / file for file in files[:_INSPECTED_FILE_COUNT]]
    return select_common_shape({read_file_shape(open_image(path, str(path))) for path in paths}, str(directory))


def _infer_from_labels_file(path: Path) -> ImageShape:
    """Return the C×H×W that the first images listed in the labels file `path` share."""
    resolver = ImagePathResolver(path.parent)
    return _infer_from_files(path.parent, resolve_files(parse_table(path, resolver), resolver, path))
