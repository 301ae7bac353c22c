"""The job that rounds examples to 8 bits, and writes a PNG for each one that a fresh query shows to be adversarial.

It is stored as a run of the kind `clean`, so it is journalled, resumed and reconciled as any other run is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.config import compute_min_margin
from attack_client.engine.mask import Mask
from attack_client.engine.norms import NORMS, TransformNorm
from attack_client.engine.quantization import to_uint8
from attack_client.engine.result import SampleResult, Status, StopReason
from attack_client.engine.threat_model import AttackCriterion, ThreatModel, evaluate_predictions, stack_criteria
from attack_client.engine.verification import Vote, get_verification_draw_count, vote_on_example
from attack_client.export.clean_images import CleanImages
from attack_client.export.files import SkipReason, write_png
from attack_client.export.rounding import MAX_CANDIDATES, RoundedExample, generate_candidates
from attack_client.export.selection import Example
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.measurement import MeasuredSample, QueryMeter, measure_samples
from attack_client.jobs.recorder import Recorder
from attack_client.remote.backends.protocol import LABELS, SCORES
from attack_client.storage.example_reader import ExampleReader
from attack_client.storage.manifest import JobKind, RunIdentity
from zoogate.arrays import Floats, to_unit_range
from zoogate.tensors import REJECTED_LABEL

_MAX_BATCH_BYTES = 16 * 2**20  # Of the float32 examples. Each needs about ten times its size while it is rounded.


@dataclass
class _Attempt:
    """The search for one example's PNG."""

    sample: int
    criterion: AttackCriterion
    candidates: Iterator[RoundedExample]
    candidate: RoundedExample | None = None  # The one being verified.
    passed_vote_count: int = 0
    query_count: int = 0
    vote: Vote | None = None
    stop: str = SkipReason.NO_CANDIDATE


class _Verifier:
    """Rounds each example of one model to 8 bits, verifies it with fresh queries, and writes its PNG under `root`.

    A vote is one check of a candidate: one query, or several on a stochastic model, where two votes must pass.
    """

    def __init__(self, handle: ModelHandle, examples: Sequence[Example], clean_images: CleanImages, root: Path) -> None:
        """Derive the votes, the query kind and the maximum cost of a check from `examples` and `handle`."""
        self._examples = examples
        self._clean_images = clean_images
        self._root = root
        self._resolves_ties = handle.metadata.resolves_ties
        self._draw_count = get_verification_draw_count(handle.metadata.random)
        # Among many candidates, one could pass a single vote by chance.
        self._required_vote_count = 2 if handle.metadata.random else 1
        self.max_cost = MAX_CANDIDATES * self._draw_count * self._required_vote_count
        self.needs_scores = any(self._create_criterion(example).kappa for example in examples)
        self._spec = SCORES if self.needs_scores else LABELS
        self._open_reader: ExampleReader | None = None

    def read_example(self, sample: int) -> Floats:
        """Return the stored float example of `examples[sample]`, C×H×W."""
        run, row = self._select_example(sample)
        return run.reader.read_example(row)

    def run_samples(self, data: Dataset, samples: Sequence[int], recorder: Recorder) -> None:
        """Verify and export the examples `samples` in batches, and record a row for each."""
        batch_size = max(_MAX_BATCH_BYTES // (self.read_example(0).nbytes * self._draw_count), 1)
        measure_samples(self._verify_batch, data, samples, recorder, max_cost=self.max_cost, batch_size=batch_size)

    def _select_example(self, sample: int) -> Example:
        """Return `examples[sample]`. If it is of another run than the last one selected, close that run's files."""
        example = self._examples[sample]
        if self._open_reader not in (None, example.run.reader):
            self._open_reader.close()
        self._open_reader = example.run.reader
        return example

    def _create_criterion(self, example: Example) -> AttackCriterion:
        """Return the success criterion of the run that found `example`: its label, target and margin."""
        manifest, row = example.run.manifest, example.row
        assert row.label is not None
        kappa = compute_min_margin(manifest.identity.kappa, manifest.traits.is_transfer, self._resolves_ties)
        return AttackCriterion(row.label, row.target, kappa)

    def _verify_batch(self, meter: QueryMeter, samples: Sequence[int], points: list[Floats]) -> list[MeasuredSample]:
        """Query the candidates of the float examples `points` until each has one that passes, or none is left.

        Write a PNG for each that passes, and return a (row, None) pair for each of `samples`.
        """
        attempts = [self._start_attempt(sample, point) for sample, point in zip(samples, points, strict=True)]
        active_attempts = [attempt for attempt in attempts if attempt.candidate]
        while active_attempts:
            pixels = [to_unit_range(attempt.candidate.pixels) for attempt in active_attempts if attempt.candidate]
            row_samples = np.repeat([attempt.sample for attempt in active_attempts], self._draw_count).tolist()
            output = meter.run_query(self._spec, np.repeat(pixels, self._draw_count, axis=0), row_samples)
            all_predictions = np.split(output.predictions, len(active_attempts))
            active_attempts = [
                attempt
                for attempt, predictions in zip(active_attempts, all_predictions, strict=True)
                if self._record_vote(attempt, predictions)
            ]
        return [(self._finish_attempt(attempt), None) for attempt in attempts]

    def _start_attempt(self, sample: int, point: Floats) -> _Attempt:
        """Return the search for an 8-bit version of the example `point`, positioned at its first candidate."""
        example = self._select_example(sample)
        identity = example.run.manifest.identity
        threat = ThreatModel(NORMS[str(identity.norm)], identity.eps)
        if isinstance(threat.norm, TransformNorm):  # Any other rounding would no longer be the transform.
            candidates = iter([RoundedExample(to_uint8(point), example.row.distance or 0)])
        else:
            image = self._clean_images.read_image(example)
            if identity.mask:  # The pixels that a verified example changes are inside its run's mask.
                threat = replace(threat, mask=Mask((point != image).any(axis=0)))
            candidates = generate_candidates(point, image, threat)
        return _Attempt(sample, self._create_criterion(example), candidates, next(candidates, None))

    def _record_vote(self, attempt: _Attempt, predictions: Floats) -> bool:
        """Update `attempt` with the model's `predictions` for its candidate, and return whether it needs another query.

        After a failed vote it moves to the next candidate. It ends once enough votes have passed, no candidate is left,
        or a detector rejects a query.
        """
        criterion = attempt.criterion
        result = evaluate_predictions(predictions, *stack_criteria([criterion] * len(predictions)), criterion.kappa)
        attempt.query_count += len(predictions)
        attempt.vote = vote_on_example(criterion, result)
        if REJECTED_LABEL in result.labels:  # The other candidates are near-duplicates too.
            attempt.stop = SkipReason.REFUSED
            return False
        if attempt.vote.passed:
            attempt.passed_vote_count += 1
            attempt.stop = StopReason.EXAMPLE
            return attempt.passed_vote_count < self._required_vote_count
        attempt.passed_vote_count = 0
        attempt.stop = SkipReason.NOT_ADVERSARIAL
        attempt.candidate = next(attempt.candidates, None)
        return attempt.candidate is not None

    def _finish_attempt(self, attempt: _Attempt) -> SampleResult:
        """Write the PNG if a candidate passed, and return the row: a success, or one whose `stop` is a SkipReason."""
        result = SampleResult(
            attempt.sample, Status.MEASURED, attempt.stop, attempt.criterion.label, check_queries=attempt.query_count
        )
        if attempt.stop != StopReason.EXAMPLE:
            return result
        assert attempt.candidate and attempt.vote
        write_png(self._root / self._examples[attempt.sample].png_path, attempt.candidate.pixels)
        return replace(
            result,
            success=True,
            distance=attempt.candidate.distance,
            example_prediction=attempt.vote.prediction,
            trace_queries=(attempt.query_count,),
            trace_distances=(attempt.candidate.distance,),
        )


def create_verification_job(
    handle: ModelHandle, examples: Sequence[Example], clean_images: CleanImages, root: Path
) -> Job:
    """Return the job whose sample `i` is `examples[i]`. It writes the PNG files under `root`."""
    verifier = _Verifier(handle, examples, clean_images, root)
    data = Dataset(len(examples), verifier.read_example, np.array([example.row.label for example in examples]))
    return Job(
        kind=JobKind.CLEAN,
        identity=RunIdentity(
            model=handle.name,
            fingerprint=handle.metadata.fingerprint,
            attack="export",
            has_scores=verifier.needs_scores,
        ),
        models=[handle],
        data=data,
        data_name="adversarial examples",
        image_count=len(examples),
        max_costs=[verifier.max_cost],
        run_samples=partial(verifier.run_samples, data),
    )
