"""The examples of a study: each cell's examples.sqlite holds their differences from the study's images.sqlite."""

from collections.abc import Iterable
from contextlib import closing

from attack_client.data import Dataset
from attack_client.storage.directories import OutputDirectory, RunDirectory
from attack_client.storage.image_store import ImageStore


def enable_cell_examples(cell: RunDirectory) -> None:
    """Create the cell's examples.sqlite, to which every later attempt adds its examples."""
    ImageStore(cell.compact_examples_path, create=True).close()


def store_clean_images(study: OutputDirectory, selections: Iterable[tuple[Dataset, int]]) -> None:
    """Store the first images of each dataset, up to its count, by digest. Equal images are stored once.

    A dataset that is rounded to 8 bits is also stored unrounded.
    """
    with closing(ImageStore(study.clean_images_path, create=True)) as store:
        for data, image_count in selections:
            for version in (data,) if data.unrounded is None else (data, data.unrounded):
                for sample in range(image_count):
                    if version.get_digest(sample) not in store:
                        store.write_image(version.get_digest(sample), version.read_image(sample))
