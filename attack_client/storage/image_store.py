"""An SQLite file of losslessly compressed images, by integer key. The table and column names are stored."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from attack_client.data.dataset import compute_image_digest
from attack_client.storage.image_codec import decode_image, encode_image
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput

_PAGE_BYTES = 512  # A blob wastes half a page on average, and an L∞ example of CIFAR-10 has about two of these.


class ImageStore:
    """An SQLite file of losslessly compressed images, by integer key.

    One process writes at a time, and one thread uses it at a time. As with rows.jsonl, a killed process loses no
    completed write, and no write waits for the disk.
    """

    def __init__(self, path: Path, *, create: bool = False) -> None:
        """Open the SQLite file at `path`, or with `create` also create it. Raise InvalidInput if that fails."""
        self._path = path
        uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"  # A write-protected file is only read.
        with self._convert_errors():
            self._database = sqlite3.connect(uri, uri=True, autocommit=True, check_same_thread=False)
            try:
                self._database.execute("PRAGMA synchronous = OFF")
                if create:
                    self._database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
                    self._database.execute(
                        "CREATE TABLE IF NOT EXISTS images (key INTEGER PRIMARY KEY, digest, content)"
                    )
            except sqlite3.Error:
                self._database.close()
                raise

    def __contains__(self, key: int) -> bool:
        with self._convert_errors():
            return bool(self._database.execute("SELECT 1 FROM images WHERE key = ?", [key]).fetchall())

    def write_image(self, key: int, image: Floats, reference: Floats | None = None) -> None:
        """Store the float32 `image` under `key`, replacing any other, as its difference from `reference` if given."""
        content = encode_image(image, np.zeros_like(image) if reference is None else reference)
        with self._convert_errors():
            values = (key, compute_image_digest(image), content)
            self._database.execute("INSERT OR REPLACE INTO images VALUES (?, ?, ?)", values)

    def read_image(self, key: int, reference: Floats) -> Floats:
        """Return exactly the image under `key`. `reference` is the one it was written with, or zeros of its shape.

        Raise InvalidInput if `key` is missing, or if the image does not match its hash.
        """
        with self._convert_errors():
            ((digest, content),) = self._database.execute("SELECT digest, content FROM images WHERE key = ?", [key])
            image = decode_image(content, reference)
            if compute_image_digest(image) != digest:
                raise ValueError(f"image {key} does not match its hash")
        return image

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Return a context that converts a database or decoding error to an InvalidInput that names the file."""
        try:
            yield
        except (sqlite3.Error, ValueError) as error:
            raise InvalidInput(
                f"cannot use the stored images in {self._path}: {error}.",
                code="image_store_unusable",
                value=str(self._path),
                hint="Free some disk space or restore the file; or run into a new output directory.",
            ) from None
