"""examples.npy, which is written one image at a time."""

import os
from contextlib import ExitStack, closing
from math import prod
from pathlib import Path

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.result import Status
from attack_client.storage.directories import RunDirectory
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput
from zoogate.files import write_atomically


class ExamplesFile:
    """Random access by sample. It avoids a memory map, with which resident memory would grow with the file."""

    def __init__(self, path: Path) -> None:
        """Open the existing .npy file at `path`, also for writing if its permissions allow."""
        array = np.load(path, mmap_mode="r")
        self._header_bytes: int = array.offset
        self._image_shape = array.shape[1:]
        self._image_bytes: int = array.itemsize * prod(self._image_shape)
        self._file = path.open("rb+" if os.access(path, os.W_OK) else "rb", buffering=0)

    def __getitem__(self, sample: int) -> Floats:
        """Return the read-only float32 C×H×W example of `sample`, which is its clean image if it has none."""
        content = os.pread(self._file.fileno(), self._image_bytes, self._get_offset(sample))
        return np.frombuffer(content, np.float32).reshape(self._image_shape)

    def __setitem__(self, sample: int, image: Floats) -> None:
        """Overwrite the image of `sample`. `image` must be float32 with the file's C×H×W, which is not checked."""
        os.pwrite(self._file.fileno(), image.tobytes(), self._get_offset(sample))

    def close(self) -> None:
        self._file.close()

    def _get_offset(self, sample: int) -> int:
        """Return the byte offset of the image of `sample` in the file."""
        return int(self._header_bytes + self._image_bytes * sample)


def initialize_examples_file(directory: RunDirectory, data: Dataset, image_count: int) -> None:
    """Write examples.npy with `image_count` images: those of finished samples, and the clean image of every other.

    This reads every pending image, so that an unreadable file stops the run before it spends a query.
    """
    with ExitStack() as stack:
        stored_examples = (
            stack.enter_context(closing(open_examples_file(directory))) if directory.has_attempts() else None
        )
        finished_samples = {row.sample for row in directory.read_final_rows() if row.status != Status.UNFINISHED}
        temporary_path = stack.enter_context(write_atomically(directory.examples_path))
        file = stack.enter_context(temporary_path.open("wb"))
        header = {"descr": "<f4", "fortran_order": False, "shape": (image_count, *data.read_image(0).shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for sample in range(image_count):
            if stored_examples and sample in finished_samples:
                file.write(stored_examples[sample].tobytes())
            else:
                file.write(data.read_image(sample).tobytes())


def open_examples_file(directory: RunDirectory) -> ExamplesFile:
    """Open the run's examples.npy. Raise InvalidInput if it is missing or corrupt."""
    if not directory.examples_path.exists():
        raise InvalidInput(
            f"{directory.examples_path} is missing.",
            code="examples_missing",
            value=str(directory.examples_path),
            hint="Restore the file, or run into a new output directory.",
        )
    try:
        return ExamplesFile(directory.examples_path)
    except (ValueError, EOFError) as error:
        raise InvalidInput(
            f"{directory.examples_path} is corrupt ({error}).",
            code="examples_corrupt",
            value=str(directory.examples_path),
            hint="Restore the file, or run into a new output directory.",
        ) from None
