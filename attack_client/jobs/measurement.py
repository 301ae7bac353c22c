"""What the jobs that measure, and do not attack, have in common: batching, the budget and query counts."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.jobs.attack_config import RAISE_ACCESS_HINT
from attack_client.jobs.base import ModelHandle
from attack_client.jobs.recorder import Recorder
from attack_client.remote.backends.protocol import NO_INPUTS, ModelOutput, QuerySpec, RowInputs
from attack_client.remote.model import RemoteModel
from attack_client.remote.query import Query
from attack_client.storage.rows import Measurement
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.errors import AccessDenied, BudgetSpent


class QueryMeter:
    """Runs queries on one model, and counts in `queries_by_sample` what each sample index is charged."""

    def __init__(self, model: RemoteModel) -> None:
        """Create an executor for `model`, with no queries counted."""
        self._backend = model.backend
        self._executor = model.create_executor()
        self.queries_by_sample = Counter[int]()

    def get_batch_size(self, spec: QuerySpec) -> int:
        """Return the most images in one request of the kind `spec`."""
        return self._executor.get_max_request_rows(self._backend.metadata, spec)

    def run_query(
        self, spec: QuerySpec, images: Floats, samples: Sequence[int], inputs: RowInputs = NO_INPUTS
    ) -> ModelOutput:
        """Return the model's output of the kind `spec` for `images`, and charge each row to its entry of `samples`.

        If the budget runs out, it raises BudgetSpent, and the rows that were answered are still counted.
        """
        query = Query(self._backend, spec, images, list(samples), inputs)
        try:
            return self._executor.run_query(query)
        finally:
            charged_samples = np.array(samples)[query.get_charged_mask()].tolist()
            for sample, row_count in Counter(charged_samples).items():
                self.queries_by_sample[sample] += row_count * spec.cost


type MeasuredSample = tuple[SampleResult, Measurement | None]
type BatchFunction = Callable[[QueryMeter, Sequence[int], list[Floats]], Iterable[MeasuredSample]]


def measure_samples(
    measure_batch: BatchFunction,
    data: Dataset,
    samples: Sequence[int],
    recorder: Recorder,
    *,
    max_cost: int,
    batch_size: int = 1,
) -> None:
    """Call `measure_batch(meter, batch, images)` on `samples` in batches, and pass each result to `recorder`.

    It returns early once the budget does not cover `max_cost`, the most queries for one sample. A row's `queries` are
    set to all of its charges that are not `check_queries`.
    """
    start = 0
    has_budget = True
    while has_budget and start < len(samples):
        affordable_count = min(batch_size, recorder.fetch_remaining_budget() // max_cost)
        if affordable_count <= 0:
            return
        batch = samples[start : start + affordable_count]
        start += len(batch)
        meter = QueryMeter(recorder.models[0])
        images = [data.read_image(sample) for sample in batch]
        try:
            results = list(measure_batch(meter, batch, images))
        except BudgetSpent:  # Another client is spending the same key.
            has_budget = False
            results = [
                (SampleResult(sample, stop=StopReason.BUDGET, label=data.get_label(sample)), None) for sample in batch
            ]
        for image, (result, measurement) in zip(images, results, strict=True):
            queries = meter.queries_by_sample[result.sample] - result.check_queries
            recorder.record_result(replace(result, queries=queries), image, None, measurement)


def create_measured_result(data: Dataset, sample: int, prediction: int, check_queries: int) -> SampleResult:
    """Return the result of `sample`: `measured` if its clean `prediction` is its label, and else `misclassified`.

    An unlabelled image takes `prediction` as its label. A negative `prediction` is always misclassified.
    `check_queries` is what the prediction cost.
    """
    label = prediction if data.labels is None else int(data.labels[sample])
    is_correct = prediction == label and prediction >= 0  # A negative prediction is an unusable or rejected answer.
    return SampleResult(
        sample,
        status=Status.MEASURED if is_correct else Status.MISCLASSIFIED,
        stop=StopReason.END if is_correct else StopReason.MISCLASSIFIED,
        label=label,
        clean_correct=is_correct,
        clean_prediction=prediction,
        check_queries=check_queries,
    )


def require_gradient_access(handle: ModelHandle, command: str) -> None:
    """Raise AccessDenied, naming `command`, unless the key has gradient access to the model."""
    access = handle.metadata.access
    if access != Access.GRADIENT:
        raise AccessDenied(
            f"{command} needs gradient access, and has only {access} access to {handle.name!r}.",
            code="insufficient_access",
            parameter="--model",
            value=handle.name,
            hint=f"Choose another model. {RAISE_ACCESS_HINT}",
        )
