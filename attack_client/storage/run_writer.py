"""Writes the files of one attempt at a run."""

from attack_client.data import Dataset
from attack_client.data.dataset import compute_image_digest
from attack_client.engine.result import SampleResult
from attack_client.storage.directories import RunDirectory
from attack_client.storage.examples import ExamplesFile
from attack_client.storage.gallery import Gallery
from attack_client.storage.image_store import ImageStore
from attack_client.storage.journal import CompletionEntry, RequestEntry
from attack_client.storage.jsonl import JsonLinesWriter
from attack_client.storage.rows import Measurement
from zoogate.arrays import Floats

_RUN_GALLERY_SIZE = 12
_CELL_GALLERY_SIZE = 2  # A study's report shows many cells.


class RunWriter:
    """Appends to the journal and the rows, and stores examples. It is not thread-safe."""

    def __init__(self, directory: RunDirectory, data: Dataset, attempt: int) -> None:
        """Open the journal, rows, gallery and existing example files of `directory`, for writing `attempt`."""
        self._data = data
        self._attempt = attempt
        self._journal = JsonLinesWriter(directory.journal_path)
        self._rows = JsonLinesWriter(directory.rows_path)
        self._examples = ExamplesFile(directory.examples_path) if directory.examples_path.exists() else None
        # A run stores the clean images that examples.npy loses. A cell's are in its study's store.
        self._clean_images = ImageStore(directory.clean_images_path, create=True) if self._examples else None
        has_compact_examples = directory.compact_examples_path.exists()
        self._compact_examples = (
            ImageStore(directory.compact_examples_path, create=True) if has_compact_examples else None
        )
        gallery_size = _RUN_GALLERY_SIZE if self._examples else _CELL_GALLERY_SIZE
        self._gallery = Gallery(directory.gallery_path, data.class_names, gallery_size)

    def write_request(self, request_id: str, model_index: int, queries_by_sample: dict[int, int]) -> None:
        """Journal a request before it is sent. `model_index` is 0 for the victim, and counts surrogates from 1."""
        self._journal.append_record(vars(RequestEntry(self._attempt, request_id, model_index, queries_by_sample)))

    def write_completion(self) -> None:
        """Journal that every request of this attempt was answered or rejected, and is counted in a row."""
        self._journal.append_record(vars(CompletionEntry(self._attempt, settled=True)))

    def write_result(
        self, result: SampleResult, image: Floats, example: Floats | None, measurement: Measurement | None
    ) -> None:
        """Store `example` and then the row, so that no row refers to an example that a crash lost.

        An example also goes to the gallery, and its clean `image` to the image store.
        """
        file_name = self._data.get_file_name(result.sample)
        digest = compute_image_digest(image)
        if example is not None:
            self._gallery.add_example(result, file_name, image, example)
            if self._examples:
                self._examples[result.sample] = example
            if self._clean_images:
                self._clean_images.write_image(digest, image)
            if self._compact_examples:
                self._compact_examples.write_image(result.sample, example, image)
        row = vars(result) | {
            "attempt": self._attempt,
            "file": file_name,
            "digest": digest,
            "source_index": self._data.get_source_index(result.sample),
        }
        unrounded_data = self._data.unrounded  # A challenge identifies an image, and measures distances, unrounded.
        if unrounded_data is not None and unrounded_data.get_digest(result.sample) != digest:
            unrounded_digest = unrounded_data.get_digest(result.sample)
            row["unrounded_digest"] = unrounded_digest
            if self._clean_images and example is not None:
                self._clean_images.write_image(unrounded_digest, unrounded_data.read_image(result.sample))
        self._rows.append_record(row | measurement._asdict() if measurement else row)

    def close(self) -> None:
        """Write the gallery, and close every file."""
        self._gallery.write_file()
        self._journal.close()
        self._rows.close()
        for file in (self._examples, self._clean_images, self._compact_examples):
            if file:
                file.close()
