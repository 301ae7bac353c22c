"""Submits a run's or a study's adversarial examples to the challenge of a key."""

from collections import Counter
from contextlib import ExitStack, closing
from enum import StrEnum
from itertools import batched
from math import prod
from typing import NamedTuple

import numpy as np

from attack_client.engine.norms import NORMS, project_to_feasible_set
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance
from attack_client.remote.gateway import Gateway
from attack_client.storage.directories import OutputDirectory, RunDirectory
from attack_client.storage.example_reader import ExampleReader
from attack_client.storage.rejected_examples import RejectedExamples
from attack_client.storage.rows import SampleRow
from zoogate.arrays import Floats
from zoogate.challenge import SUBMISSION_LIMIT_REACHED
from zoogate.errors import BudgetSpent, InvalidInput
from zoogate.limits import MAX_IMAGES
from zoogate.receipts import merge_receipts, save_receipts
from zoogate.request_ids import new_request_id
from zoogate.tensors import pack_tensor
from zoogate.v1 import gateway_pb2 as pb

_MAX_REQUEST_BYTES = 16 * 2**20
_DISTANCE_RTOL = 1e-5  # The server's distance of the same example can differ by float32 rounding.


class SubmissionOutcome(StrEnum):
    """What became of one example. Only the first two use a submission."""

    ACCEPTED = "accepted"
    REJECTED = "rejected by the server"
    NOT_IMPROVED = "not sent: no nearer than an accepted example"
    ALREADY_REJECTED = "not sent: the server rejected it before"
    TOO_FAR = "not sent: outside the challenge's eps"
    LIMIT_REACHED = "not sent: the image has no submission left"
    NOT_SCORED = "not sent: the challenge does not score the image"


class SubmissionResult(NamedTuple):
    outcome_counts: Counter[SubmissionOutcome]
    challenge: pb.Challenge  # With the key's usage after the submission.


class _StoredExample(NamedTuple):
    reader: ExampleReader
    row: SampleRow


def submit_run(gateway: Gateway, directory: OutputDirectory) -> SubmissionResult:
    """Submit the nearest example of each challenge image from a run or a study, if it would improve the key's result.

    Images are matched by digest. Examples that the server rejects are recorded in `directory`, and not sent again.
    Return the count of each outcome, and the challenge's updated state.
    """
    challenge = gateway.receipts.fetch_challenge()
    runs = _list_submittable_runs(directory, challenge)
    outcome_counts = Counter[SubmissionOutcome]()
    with directory.lock_directory(), ExitStack() as stack:
        readers = {run: stack.enter_context(closing(ExampleReader(run))) for run in runs}
        rejected = RejectedExamples(directory.rejected_examples_path, gateway.public_key, gateway.receipt.key)
        max_image_size = max(prod(reader.manifest.shape) for reader in readers.values())
        batch_size = min(max(_MAX_REQUEST_BYTES // (4 * max_image_size), 1), MAX_IMAGES)
        for samples in batched(_match_examples(directory, readers, challenge).items(), batch_size, strict=False):
            examples = {}
            for sample, stored_examples in samples:
                for reader, row in stored_examples:
                    example, distance = _read_example(reader, row, challenge, challenge.samples[sample].digest)
                    skip_reason = _find_skip_reason(challenge, sample, distance, rejected.has_example(sample, example))
                    if skip_reason != SubmissionOutcome.ALREADY_REJECTED:
                        break
                if skip_reason:
                    outcome_counts[skip_reason] += 1
                else:
                    examples[sample] = example
            for sample, outcome in _submit_examples(gateway, challenge.model, examples).items():
                outcome_counts[outcome] += 1
                if outcome == SubmissionOutcome.REJECTED:
                    rejected.add_example(sample, examples[sample])
        for run in runs:
            _save_receipt(gateway, run)
    return SubmissionResult(outcome_counts, gateway.receipts.fetch_challenge())


def _list_submittable_runs(directory: OutputDirectory, challenge: pb.Challenge) -> list[RunDirectory]:
    """Return the runs of `directory` that keep examples in the norm of `challenge`. Raise InvalidInput if none does."""
    runs = [
        run
        for run in directory.list_runs()
        if run.has_started()
        and (run.examples_path.exists() or run.compact_examples_path.exists())
        and run.read_manifest().identity.norm == challenge.norm
    ]
    if not runs:
        raise InvalidInput(
            f"{directory.path} has no examples in {challenge.norm}, the norm of the challenge {challenge.name!r}.",
            code="run_not_submittable",
            parameter="RUN_DIR",
            value=str(directory.path),
            hint="Pass the --out directory of `attack-client run`, `check` or `bench`, with that norm.",
        )
    return runs


def _match_examples(
    directory: OutputDirectory, readers: dict[RunDirectory, ExampleReader], challenge: pb.Challenge
) -> dict[int, list[_StoredExample]]:
    """Return the stored examples by the challenge's sample index, the nearest first. A sample without one is omitted.

    Raise InvalidInput if the runs of `readers` have no row for any image of `challenge`.
    """
    examples_by_digest = dict[int, list[_StoredExample]]()
    for run, reader in readers.items():
        for row in run.read_rows():
            # At distance 0, the example is the clean image, which the run's model misclassifies.
            has_example = row.success and row.distance and reader.has_example(row)
            row_examples = [_StoredExample(reader, row)] if has_example else []
            for digest in (row.digest, row.unrounded_digest):
                if digest is not None:
                    examples_by_digest.setdefault(digest, []).extend(row_examples)
    if examples_by_digest.keys().isdisjoint(sample.digest for sample in challenge.samples):
        raise InvalidInput(
            f"{directory.path} has no result for any image of the challenge {challenge.name!r}.",
            code="challenge_data_mismatch",
            parameter="RUN_DIR",
            value=str(directory.path),
            hint="Run the attack with the challenge's images.npz as --data.",
        )
    return {
        index: sorted(examples_by_digest[sample.digest], key=lambda example: example.row.distance or 0)
        for index, sample in enumerate(challenge.samples)
        if examples_by_digest.get(sample.digest)
    }


def _read_example(reader: ExampleReader, row: SampleRow, challenge: pb.Challenge, digest: int) -> tuple[Floats, float]:
    """Return the example to submit for `row`, and its distance from the challenge's image, which has `digest`.

    A uint8 run perturbs the rounded image. If only that rounding puts the example outside the challenge's eps, the
    same perturbation is applied to the unrounded image.
    """
    example = reader.read_example(row)
    assert row.distance is not None
    if digest == row.digest:
        return example, row.distance
    image, threat = reader.read_image(digest), ThreatModel(NORMS[challenge.norm], eps=None)
    distance = compute_allowed_distance(example, image, threat)
    assert distance is not None
    if challenge.HasField("eps") and row.distance <= challenge.eps < distance:
        translated_example = (example - reader.read_clean_image(row) + image).clip(0, 1)
        radius = threat.get_attack_radius(challenge.eps)
        example = project_to_feasible_set(threat.norm, translated_example, image, radius)
        distance = compute_allowed_distance(example, image, threat)
        assert distance is not None
    return example, distance


def _find_skip_reason(
    challenge: pb.Challenge, index: int, distance: float, was_rejected: bool
) -> SubmissionOutcome | None:
    """Return why an example at `distance` from the challenge's sample `index` is not sent, or None to send it."""
    sample = challenge.samples[index]
    if not sample.scored:
        return SubmissionOutcome.NOT_SCORED
    if challenge.HasField("eps") and distance > challenge.eps:
        return SubmissionOutcome.TOO_FAR
    if sample.HasField("distance") and distance >= sample.distance * (1 - _DISTANCE_RTOL):
        return SubmissionOutcome.NOT_IMPROVED
    if was_rejected:
        return SubmissionOutcome.ALREADY_REJECTED
    if sample.submissions >= challenge.submissions_per_sample:
        return SubmissionOutcome.LIMIT_REACHED
    return None


def _submit_examples(gateway: Gateway, model_name: str, examples: dict[int, Floats]) -> dict[int, SubmissionOutcome]:
    """Submit `examples`, and return their outcomes.

    Both dicts are keyed by the challenge's sample index. An example that the server refuses for the submission limit is
    dropped, and the others are sent again.
    """
    outcomes, pending_examples = dict.fromkeys(examples, SubmissionOutcome.LIMIT_REACHED), dict(examples)
    while pending_examples:
        query = pb.Query(model=model_name, request_id=new_request_id(), samples=pending_examples)
        pack_tensor(np.stack(list(pending_examples.values())), query.images)
        try:
            response = gateway.receipts.submit_examples(query)
        except BudgetSpent as error:
            if error.code != SUBMISSION_LIMIT_REACHED:
                raise
            del pending_examples[error.value]
            continue
        for sample, verdict in zip(pending_examples, response.verdicts, strict=True):
            outcomes[sample] = (
                SubmissionOutcome.ACCEPTED if verdict == response.VERDICT_ACCEPTED else SubmissionOutcome.REJECTED
            )
        break
    return outcomes


def _save_receipt(gateway: Gateway, directory: RunDirectory) -> None:
    """Add the gateway's latest receipt, which proves the submission, to those in `directory`, if it used this key."""
    receipt = gateway.receipt.verify_signature(gateway.public_key)
    receipts = directory.read_receipts()
    if any(stored.key == receipt.key for stored in receipts.get(gateway.public_key, [])):
        save_receipts(directory.path, merge_receipts([receipts, {gateway.public_key: [receipt]}]))
