"""gallery.npz: the first few adversarial examples of a run, which the report shows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attack_client.engine.quantization import to_uint8
from attack_client.engine.result import SampleResult, Status
from zoogate.arrays import Floats, Pixels
from zoogate.files import write_atomically


@dataclass(frozen=True, eq=False)
class GalleryItem:
    """Field names are stored keys."""

    pictures: Pixels  # 3×C×H×W uint8: the clean image, the perturbation times `gain`, and the example.
    file: str
    gain: float
    label: str
    prediction: str
    distance: float
    queries: int
    transform: str | None = None


class Gallery:
    """Keeps the examples of the `max_size` lowest sample indices, whatever the order in which they finish."""

    def __init__(self, path: Path, class_names: Sequence[str], max_size: int) -> None:
        """Load the items that are stored at `path`. The gallery keeps at most `max_size`."""
        self._path = path
        self._class_names = class_names
        self._max_size = max_size
        self._items = load_gallery(path)
        self._is_modified = False

    def add_example(self, result: SampleResult, file_name: str, image: Floats, example: Floats) -> None:
        """Keep the clean `image`, the amplified perturbation and `example` in memory, until `write_file`.

        A sample that is not broken, or not among the `max_size` lowest indices, is ignored.
        """
        if result.status != Status.BROKEN or result.distance is None:
            return
        if len(self._items) >= self._max_size and result.sample > max(self._items):
            return
        perturbation = example - image
        gain = 0.5 / max(float(abs(perturbation).max()), 1e-9)
        self._items[result.sample] = GalleryItem(
            pictures=to_uint8(np.stack([image, 0.5 + gain * perturbation, example]).clip(0, 1)),
            file=file_name,
            gain=gain,
            label=self._get_class_name(result.label),
            prediction=self._get_class_name(result.example_prediction),
            distance=result.distance,
            queries=result.queries,
            transform=result.transform,
        )
        self._is_modified = True
        if len(self._items) > self._max_size:
            del self._items[max(self._items)]

    def write_file(self) -> None:
        """Write the gallery's file atomically, if an example was added."""
        if not self._is_modified:
            return
        metadata = {sample: dict(vars(self._items[sample])) for sample in sorted(self._items)}
        pictures = [fields.pop("pictures") for fields in metadata.values()]
        with write_atomically(self._path) as temporary_path:
            np.savez(temporary_path, facts=json.dumps(metadata), pictures=pictures)

    def _get_class_name(self, class_index: int | None) -> str:
        """Return the first synonym of the class's name, or "class N" if it has no name."""
        if class_index is not None and 0 <= class_index < len(self._class_names):
            return self._class_names[class_index].split(",")[0]
        return f"class {class_index}"


def load_gallery(path: Path) -> dict[int, GalleryItem]:
    """Return the items by sample index. A run without examples has no file, and gives none."""
    if not path.exists():
        return {}
    with np.load(path) as archive:
        metadata = json.loads(archive["facts"].item())
        return {
            int(sample): GalleryItem(pictures, **fields)
            for (sample, fields), pictures in zip(metadata.items(), archive["pictures"], strict=True)
        }
