"""Finds the clean image of an example: in the run's own files, or in the data that the run used."""

from pathlib import Path

from attack_client.data import open_dataset
from attack_client.data.dataset import Dataset, compute_image_digest
from attack_client.export.selection import Example
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard


def require_clean_image(example: Example, data_path: Path | None) -> None:
    """Raise InvalidInput if the run did not store the clean image of `example`, and there is no `data_path`."""
    if data_path is None and not example.run.reader.has_clean_image(example.row):
        raise InvalidInput(
            "the run has not stored its clean images, which rounding inside the threat model needs.",
            code="data_required",
            parameter="--data",
            hint=f"Pass the run's --data ({example.run.manifest.data_name}), or use --format npz.",
        )


class CleanImages:
    """Reads the clean images of examples: from their run's files, or else from the data at `data_path`."""

    def __init__(self, data_path: Path | None, card: ModelCard) -> None:
        self._data_path = data_path
        self._data: Dataset | None = None if data_path is None else open_dataset(data_path, card)

    def read_image(self, example: Example) -> Floats:
        """Return the image that the attack perturbed. Raise InvalidInput if the data has another in its position."""
        reader, row = example.run.reader, example.row
        if self._data is None or reader.has_clean_image(row):
            return reader.read_clean_image(row)
        if row.source_index is not None and row.source_index < len(self._data):
            image = self._data.read_image(row.source_index)
            if compute_image_digest(image) == row.digest:
                return image
        raise InvalidInput(
            f"image {row.source_index} of --data {self._data_path} is not the one that the run attacked.",
            code="data_mismatch",
            parameter="--data",
            value=str(self._data_path),
            hint=f"Pass the run's --data ({example.run.manifest.data_name}).",
        )
