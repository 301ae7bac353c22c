"""Records one attempt at a job: each request before it is sent, each result, and the latest receipts."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice
from threading import Lock

from attack_client.engine.result import SampleResult
from attack_client.jobs.base import Job
from attack_client.jobs.chance_check import MIN_IMAGES_FOR_CHANCE_CHECK, CleanPrediction, check_clean_predictions
from attack_client.jobs.progress import Progress
from attack_client.storage.directories import RunDirectory
from attack_client.storage.rows import Measurement
from attack_client.storage.run_writer import RunWriter
from zoogate.arrays import Floats
from zoogate.errors import ZoogateError
from zoogate.receipts import merge_receipts, save_receipts

_RECEIPT_INTERVAL_SECONDS = 1.0


class Recorder:
    """The engine's `ResultListener`. Queries must go through its `models`, which journal each request."""

    def __init__(self, job: Job, directory: RunDirectory, progress: Progress) -> None:
        """Open `directory` for a new attempt of `job`, and save the gateways' current receipts.

        `models` are the job's models, tagged so that each of their requests is journalled.
        """
        manifest = directory.read_manifest()
        self.directory = directory
        self.models = [
            handle.model.tagged(manifest.tag, partial(self._record_request, model_index))
            for model_index, handle in enumerate(job.models)
        ]
        self._job = job
        self._progress = progress
        self._gateways = list(dict.fromkeys(handle.gateway for handle in job.models))

        # Earlier attempts count, so that repeating a command that the check stopped does not pass the check.
        self._chance_check_size = min(manifest.image_count, MIN_IMAGES_FOR_CHANCE_CHECK) if job.checks_chance else 0
        self._clean_predictions = [
            CleanPrediction(row.clean_correct, row.clean_prediction)
            for row in islice(directory.read_final_rows(), self._chance_check_size)
        ]

        self._audited_gateways = [gateway for gateway in self._gateways if gateway.has_ledger]
        first_receipts = [
            {gateway.public_key: [gateway.receipts.fetch_receipt()]} for gateway in self._audited_gateways
        ]
        self._earlier_receipts = merge_receipts([directory.read_receipts(), *first_receipts])
        self._save_receipts()

        self._writer = RunWriter(directory, job.data, manifest.attempt_count)
        self._lock = Lock()
        self._is_closed = False

    def fetch_remaining_budget(self) -> int:
        """Return the smallest remaining budget among the job's keys."""
        return min(gateway.usage().remaining for gateway in self._gateways)

    def record_clean_check(self, is_correct: bool, prediction: int | None) -> None:
        """Collect a sample's clean prediction, for a job with `checks_chance`.

        The 50th, or the last of a smaller run, runs `check_clean_predictions`, which may raise InvalidInput. Later ones
        are ignored.
        """
        if len(self._clean_predictions) >= self._chance_check_size:
            return
        predictions = [*self._clean_predictions, CleanPrediction(is_correct, prediction)]
        if len(predictions) == self._chance_check_size:
            # A failed check does not keep the last prediction, so it also fails for the other samples in flight.
            check_clean_predictions(self._job, predictions)
        self._clean_predictions = predictions

    def record_result(
        self, result: SampleResult, image: Floats, example: Floats | None, measurement: Measurement | None = None
    ) -> None:
        """Save a sample's row with any `measurement`, and any `example` of its clean `image`; count it in the progress.

        It is thread-safe, and raises ZoogateError once the recorder is closed.
        """
        with self._lock:
            self._require_open()
            self._writer.write_result(result, image, example, measurement)
            self._progress.add_result(result)

    def record_completion(self) -> None:
        """Record that every request of this attempt was answered or rejected, and is counted in a row."""
        self._writer.write_completion()

    def close(self) -> None:
        """Save the latest receipts and close the run's files. Later requests and results raise ZoogateError."""
        with self._lock:
            self._is_closed = True
            self._progress.remaining_budget = self._gateways[0].remaining_budget
            self._save_receipts()
            self._writer.close()

    def _record_request(self, model_index: int, request_id: str, samples: Sequence[int], row_cost: int) -> None:
        """Journal a request before it is sent, and count it in the progress.

        `samples` has the sample of each row, and each row costs `row_cost` queries. `model_index` is 0 for the victim.
        It also saves the receipts at intervals, and raises an error once the recorder is closed.
        """
        queries_by_sample = {sample: row_count * row_cost for sample, row_count in Counter(samples).items()}
        with self._lock:
            self._require_open()
            self._writer.write_request(request_id, model_index, queries_by_sample)
            self._progress.query_count += row_cost * len(samples)
            self._progress.remaining_budget = self._gateways[0].remaining_budget
            if time.monotonic() > self._next_receipt_time:
                self._save_receipts()

    def _require_open(self) -> None:
        """Raise ZoogateError if the recorder is closed."""
        if self._is_closed:  # A driver's thread can outlive an interrupt by one call.
            raise ZoogateError("the run has ended.", code="run_ended")

    def _save_receipts(self) -> None:
        """Verify the signature of each gateway's latest receipt, and save it with the run's earlier receipts."""
        latest_receipts = [
            {gateway.public_key: [gateway.receipt.verify_signature(gateway.public_key)]}
            for gateway in self._audited_gateways
        ]
        save_receipts(self.directory.path, merge_receipts([self._earlier_receipts, *latest_receipts]))
        self._next_receipt_time = time.monotonic() + _RECEIPT_INTERVAL_SECONDS
