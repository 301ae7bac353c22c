"""Reads corruptions in the layouts of CIFAR-10-C and ImageNet-C, and pairs them with the clean images."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np
from blake3 import blake3

from attack_client.data.corruptions import BENCHMARK_KINDS, MAX_SEVERITY, VALIDATION_KINDS, CorruptionSource
from attack_client.data.dataset import Dataset
from attack_client.data.image_arrays import ImageArray, open_image_array
from attack_client.data.image_files import check_channel_count, open_image, read_opened_image
from attack_client.data.listing import list_directory
from attack_client.data.npy import open_npy
from zoogate.arrays import Floats, Ints
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing, ModelCard

_KINDS = (*BENCHMARK_KINDS, *VALIDATION_KINDS)
_ARCHIVE_NAMES = ("", "noise", "blur", "weather", "digital", "extra")  # ImageNet-C is often unpacked into these.
_MIN_IMAGES_FOR_RENUMBERING = 500  # With fewer, unrelated labels could pass as a renumbering of the classes.
_LAYOUT_HINT = "It must have KIND.npy and labels.npy, as CIFAR-10-C, or KIND/SEVERITY/CLASS/FILE, as ImageNet-C."

type _Reader = Callable[[int, str, int], Floats]  # From a sample, a kind and a severity.


def find_corruption_paths(directory: Path) -> dict[str, Path]:
    """Return the .npy file of each corruption kind in `directory` or, if there are none, its directory; by kind.

    The result is empty if `directory` has the layout of neither CIFAR-10-C nor ImageNet-C.
    """
    arrays = {kind: path for kind in _KINDS if (path := directory / f"{kind}.npy").is_file()}
    paths = ((kind, directory / archive / kind) for kind in _KINDS for archive in _ARCHIVE_NAMES)
    return arrays or {kind: path for kind, path in paths if (path / "1").is_dir()}


def open_published_corruptions(directory: Path, data: Dataset, card: ModelCard) -> CorruptionSource:
    """Open the corruptions of `data` in `directory`. Raise InvalidInput unless they belong to its images."""
    directory = directory.expanduser().absolute()
    paths = find_corruption_paths(directory)
    if not paths:
        problem = "has no corruptions" if directory.is_dir() else "is not a directory"
        message = f"corruptions: files={directory} {problem}."
        raise InvalidInput(
            message, code="corruptions_not_found", parameter="files", value=str(directory), hint=_LAYOUT_HINT
        )
    if next(iter(paths.values())).is_file():
        name = "CIFAR-100-C" if card.classes == 100 else "CIFAR-10-C"
        read_image = _open_arrays(directory, paths, data, card)
    else:
        name, read_image = "ImageNet-C", _open_directories(paths, data, card)
    return CorruptionSource(
        name,
        tuple(paths),
        BENCHMARK_KINDS,
        lambda sample, _, kind, severity: read_image(sample, kind, severity),
        partial(_compute_digest, read_image),
    )


def _compute_digest(read_image: _Reader, kinds: Sequence[str], severities: Sequence[int], image_count: int) -> str:
    """Hash the first sample's corruptions. The last sample's are read too, to detect incomplete files early."""
    digest = blake3()
    for kind in kinds:
        for severity in severities:
            digest.update(read_image(0, kind, severity).tobytes())
            read_image(image_count - 1, kind, severity)
    return digest.hexdigest(6)


def _open_arrays(directory: Path, paths: dict[str, Path], data: Dataset, card: ModelCard) -> _Reader:
    """Return the reader of a directory in the layout of CIFAR-10-C, after checking its labels against `data`.

    Each array has the whole test set at severity 1, then at severity 2, and so on. Rows pair by stored index. Raise
    InvalidInput if labels.npy is missing or does not match.
    """
    labels_path = directory / "labels.npy"
    labels = open_npy(labels_path) if labels_path.is_file() else None
    if labels is None or len(labels.shape) != 1 or labels.shape[0] % MAX_SEVERITY:
        raise _create_incomplete_error(f"{labels_path} must have a label for each image at each of 5 severities.")
    test_size = labels.shape[0] // MAX_SEVERITY
    _require_same_labels(data, labels[:test_size], directory)
    if not np.array_equal(labels[:], np.tile(labels[:test_size], MAX_SEVERITY)):
        raise _create_incomplete_error(f"{labels_path} must have the same labels, in one order, at each severity.")

    @cache
    def open_kind(kind: str) -> ImageArray:
        """Open the array of `kind`. Raise InvalidInput unless it has one image for each label."""
        images = open_image_array(open_npy(paths[kind]), card, str(paths[kind]))
        if len(images) != labels.shape[0]:
            raise _create_incomplete_error(f"{paths[kind]} has {len(images):,} images for {labels.shape[0]:,} labels.")
        return images

    def read_image(sample: int, kind: str, severity: int) -> Floats:
        """Return the C×H×W image of `sample` with the corruption `kind` at `severity`, from 1 to 5."""
        return open_kind(kind).read_image((severity - 1) * test_size + data.get_source_index(sample))

    return read_image


def _require_same_labels(data: Dataset, stored_labels: Ints, directory: Path) -> None:
    """Raise InvalidInput unless each label of `data` equals `stored_labels` at the sample's stored index.

    From `_MIN_IMAGES_FOR_RENUMBERING` samples, a one-to-one renumbering of the classes passes too.
    """
    indices = np.arange(len(data)) if data.source_indices is None else data.source_indices
    if data.labels is None:
        problem = "--data has no labels"
    elif indices.max() >= len(stored_labels):
        problem = f"--data has {indices.max() + 1:,} images, and each severity has {len(stored_labels):,}"
    else:
        expected_labels = stored_labels[indices]
        pair_count = len(set(zip(data.labels.tolist(), expected_labels.tolist(), strict=True)))
        is_bijection = pair_count == len(np.unique(data.labels)) == len(np.unique(expected_labels))
        if np.array_equal(data.labels, expected_labels) or (is_bijection and len(data) >= _MIN_IMAGES_FOR_RENUMBERING):
            return
        problem = "the labels of --data differ from labels.npy"
    raise _create_mismatch_error(directory, problem, "the labelled test set in its official order, or its first images")


def _open_directories(paths: dict[str, Path], data: Dataset, card: ModelCard) -> _Reader:
    """Return the reader of a directory in the layout of ImageNet-C.

    Files pair with those of `data` by their name without the suffix. They are cropped already, so they are not cropped
    again. Raise InvalidInput if `data` has no file names.
    """
    first_directory = next(iter(paths.values())) / "1"
    check_channel_count(card, str(first_directory))
    expected_data = "the validation images as files, under their original names"
    if not data.files:
        raise _create_mismatch_error(first_directory, "--data has no file names", expected_data)
    files_by_stem = defaultdict(list)
    for file in map(PurePosixPath, list_directory(first_directory).images):
        files_by_stem[file.stem].append(file)
    uncropped_card = replace(card, framing=Framing())

    def read_image(sample: int, kind: str, severity: int) -> Floats:
        """Return the C×H×W image of `sample` with `kind` at `severity`. Raise InvalidInput unless one file matches."""
        clean_file = PurePosixPath(data.files[sample])
        files = files_by_stem.get(clean_file.stem, [])
        if len(files) > 1:
            files = [file for file in files if file.parent.name == clean_file.parent.name]
        if len(files) != 1:
            raise _create_mismatch_error(first_directory, f"no single file matches {clean_file}", expected_data)
        path = paths[kind] / str(severity) / files[0]
        if not path.is_file():
            raise _create_incomplete_error(f"{path} does not exist.")
        with open_image(path, str(path), uncropped_card) as image:
            return read_opened_image(image, uncropped_card, 0, str(path))

    return read_image


def _create_incomplete_error(message: str) -> InvalidInput:
    """Return the error for a published corruption set that lacks files."""
    hint = "Extract the published archive again."
    return InvalidInput(message, code="corruptions_incomplete", parameter="files", hint=hint)


def _create_mismatch_error(directory: Path, problem: str, expected_data: str) -> InvalidInput:
    """Return the error for corruptions that do not match --data. `expected_data` names the data that would."""
    message = f"the corruptions in {directory} cannot be paired with --data: {problem}."
    return InvalidInput(message, code="corruptions_mismatch", parameter="--data", hint=f"Pass {expected_data}.")
