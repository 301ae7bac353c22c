"""Reads the stored adversarial examples of a run or of a study's cell, with their clean images."""

from contextlib import ExitStack, closing
from functools import cached_property

import numpy as np

from attack_client.engine.result import Status
from attack_client.storage.directories import RunDirectory
from attack_client.storage.examples import ExamplesFile, open_examples_file
from attack_client.storage.image_store import ImageStore
from attack_client.storage.rows import SampleRow
from zoogate.arrays import Floats


class ExampleReader:
    """Reads one run's stored examples and clean images.

    It opens its files on first use. `close` releases them, and a later read opens them again.
    """

    def __init__(self, run: RunDirectory) -> None:
        """Read the manifest of `run`. Its image files are opened on first use."""
        self.manifest = run.read_manifest()
        self._run = run
        study = run.find_study()
        self._is_cell = study is not None
        self._clean_images_path = (study or run).clean_images_path
        self._stack = ExitStack()

    def list_broken_rows(self) -> list[SampleRow]:
        """Return the final rows that have a verified example of a correctly classified image."""
        return [row for row in self._run.read_rows() if row.status == Status.BROKEN]

    def has_example(self, row: SampleRow) -> bool:
        """Return whether the example of the successful `row` is stored.

        It is always True outside a study, even if `row` has no example. A study may have been run without keeping any.
        """
        if not self._is_cell:
            return True
        return self._run.compact_examples_path.exists() and row.sample in self._compact_examples

    def has_clean_image(self, row: SampleRow) -> bool:
        """Return whether the clean image of `row` is stored. A run of version 0.1.0 has none."""
        return self._clean_images_path.exists() and row.digest in self._clean_images

    def read_example(self, row: SampleRow) -> Floats:
        """Return the adversarial example of `row`, as float32 C×H×W in [0,1]."""
        if self._is_cell:
            return self._compact_examples.read_image(row.sample, self.read_clean_image(row))
        return self._examples_file[row.sample]

    def read_clean_image(self, row: SampleRow) -> Floats:
        """Return the image that the attack of `row` started from, as float32 C×H×W in [0,1]."""
        return self.read_image(row.digest)

    def read_image(self, digest: int) -> Floats:
        """Return the clean image for the `digest` or the `unrounded_digest` of a row that has an example."""
        return self._clean_images.read_image(digest, np.zeros(self.manifest.shape, np.float32))

    def close(self) -> None:
        """Close the image files. A later read opens them again."""
        self._stack.close()
        for name in ("_clean_images", "_compact_examples", "_examples_file"):
            vars(self).pop(name, None)

    @cached_property
    def _clean_images(self) -> ImageStore:
        """The clean images by digest, from the images.sqlite of the run or of its study."""
        return self._stack.enter_context(closing(ImageStore(self._clean_images_path)))

    @cached_property
    def _compact_examples(self) -> ImageStore:
        """A cell's examples by sample index, each stored as its difference from the clean image."""
        return self._stack.enter_context(closing(ImageStore(self._run.compact_examples_path)))

    @cached_property
    def _examples_file(self) -> ExamplesFile:
        """The examples.npy of a run that is not a cell."""
        return self._stack.enter_context(closing(open_examples_file(self._run)))
