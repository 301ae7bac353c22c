"""The requests of a challenge key: which images pay for each, and the verification of submitted examples."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from threading import Lock

from model_server.challenges.distances import compute_distance
from model_server.challenges.predictions import find_adversarial_rows, predict_draws
from model_server.challenges.store import ChallengeData, ChallengeStore
from model_server.gateway.catalog import ServedModel
from model_server.gateway.validation import ValidatedRequest
from model_server.ledger.sample_budgets import fetch_sample_usage
from model_server.ledger.store import Key, Ledger
from model_server.request_context import current_request
from model_server.runtime.model_runner import SeedFunction
from zoogate.challenge import NO_USAGE, ChallengeRules
from zoogate.errors import AccessDenied, InvalidInput, NotFound, ZoogateError
from zoogate.receipts import encode_canonical_json
from zoogate.v1 import gateway_pb2 as pb

log = logging.getLogger(__name__)


class ChallengeCatalog:
    """The challenges of a running server. The images of each are loaded at its first request, and stay in memory."""

    def __init__(self, store: ChallengeStore, ledger: Ledger) -> None:
        """Serve the challenges of `store`. The images of each are loaded on first use."""
        self._store = store
        self._ledger = ledger
        self._data_by_rules: dict[ChallengeRules, ChallengeData] = {}
        self._load_lock = Lock()

    def describe_challenge(self, key: Key) -> pb.Challenge:
        """Return the rules of the key's challenge and, for each image, its digest, its label and the key's usage.

        Raise AccessDenied if `key` is not in a challenge.
        """
        rules = require_challenge(key)
        data = self._load_data(rules)
        with self._ledger.database.connect() as connection:
            usage_by_sample = fetch_sample_usage(connection, key.name)
        challenge = pb.Challenge(
            name=rules.name,
            model=rules.model,
            norm=rules.norm,
            eps=rules.eps,
            queries_per_sample=rules.queries_per_sample,
            submissions_per_sample=rules.submissions_per_sample,
            copy_radius=rules.copy_radius,
        )
        rows = zip(data.digests.tolist(), data.labels.tolist(), data.scored_mask.tolist(), strict=True)
        for sample, (digest, label, is_scored) in enumerate(rows):
            usage = usage_by_sample.get(sample, NO_USAGE)
            challenge.samples.add(digest=digest, label=label, scored=is_scored, **usage._asdict())
        return challenge

    def attribute_request(self, request: ValidatedRequest, samples: Sequence[int], model: ServedModel) -> None:
        """Set `request.charge` so that a near copy of another challenge image is also charged to that image's budget.

        `samples` has the index of the challenge image that each image is for; raise InvalidInput if it is empty or out
        of range. Raise NotFound if `model` has changed since the challenge was created.
        """
        charge = request.charge
        rules = require_challenge(charge.key)
        _check_samples(samples, rules)
        if model.fingerprint != rules.fingerprint:
            raise NotFound(
                f"the model {rules.model!r} was changed after the challenge {rules.name!r} was created.",
                code="challenge_model_replaced",
                hint="The operator must restore the model, or create a new challenge.",
            )
        copies = self._load_data(rules).near_copy_index.find_copies(request.images, list(samples))
        if copies:
            cost_per_image = charge.query_count // len(samples)
            costs = {sample: count * cost_per_image for sample, count in sorted(Counter(copies.values()).items())}
            charge.detail = encode_canonical_json({"copies": costs}).decode()
            charge.copying_samples = {copied_sample: samples[row] for row, copied_sample in copies.items()}

    def verify_examples(
        self, request: ValidatedRequest, samples: Sequence[int], model: ServedModel, get_seeds: SeedFunction
    ) -> pb.SubmitResponse:
        """Run `model` on the request's examples, and return the verdict and the distance of each, without a receipt.

        `samples` has each example's challenge image. An example is accepted if that image is scored, the distance is
        within any eps, and most draws of the model predict another class than the label.
        """
        rules = require_challenge(request.charge.key)
        data = self._load_data(rules)
        predictions = predict_draws(model.runner, request.images, get_seeds, current_request.get())
        adversarial_mask = find_adversarial_rows(predictions, data.labels[list(samples)])
        response = pb.SubmitResponse()
        for example, sample, is_adversarial in zip(request.images, samples, adversarial_mask, strict=True):
            distance = compute_distance(example, data.images[sample], rules.norm)
            if not data.scored_mask[sample]:
                verdict = response.VERDICT_NOT_SCORED
            elif rules.eps is not None and distance > rules.eps:
                verdict = response.VERDICT_TOO_FAR
            else:
                verdict = response.VERDICT_ACCEPTED if is_adversarial else response.VERDICT_NOT_ADVERSARIAL
            response.verdicts.append(verdict)
            response.distances.append(distance)
        return response

    def _load_data(self, rules: ChallengeRules) -> ChallengeData:
        """Return the challenge's images, loading them on first use.

        Raise ZoogateError if they are missing or changed.
        """
        if rules not in self._data_by_rules:
            with self._load_lock:
                try:
                    if rules not in self._data_by_rules:
                        self._data_by_rules[rules] = self._store.load_data(rules)
                except InvalidInput as error:  # Its message has a path, which only the operator may see.
                    log.error("%s", error)
                    raise ZoogateError(
                        f"the server cannot load the challenge {rules.name!r}; its log has the cause.",
                        code="challenge_load_failed",
                    ) from None
        return self._data_by_rules[rules]


def get_accepted_distances(response: pb.SubmitResponse, samples: Sequence[int]) -> dict[int, float]:
    """Return the distance of each accepted example, by challenge image. `samples` has each example's image index."""
    rows = zip(samples, response.distances, response.verdicts, strict=True)
    return {sample: distance for sample, distance, verdict in rows if verdict == response.VERDICT_ACCEPTED}


def restore_recorded_verdicts(response: pb.SubmitResponse, samples: Sequence[int], detail: str) -> None:
    """Edit `response` so that it accepts exactly the examples that the ledger entry's JSON `detail` has accepted.

    A retry then gets the original verdicts, although a prediction on a GPU can differ by batch.
    """
    recorded_distances = json.loads(detail)["distances"]
    for row, sample in enumerate(samples):
        if str(sample) in recorded_distances:
            response.verdicts[row] = response.VERDICT_ACCEPTED
        elif response.verdicts[row] == response.VERDICT_ACCEPTED:
            response.verdicts[row] = response.VERDICT_NOT_ADVERSARIAL


def require_challenge(key: Key) -> ChallengeRules:
    """Return the rules of the key's challenge, or raise AccessDenied."""
    if key.challenge is None:
        raise AccessDenied(
            f"the key {key.name!r} is not in a challenge.",
            code="not_a_challenge_key",
            hint="The operator creates such a key with `model-server keys create --challenge`.",
        )
    return key.challenge


def _check_samples(samples: Sequence[int], rules: ChallengeRules) -> None:
    """Raise InvalidInput if `samples` is empty, or has an index beyond the challenge's images."""
    if not samples:
        raise InvalidInput(
            f"a query in the challenge {rules.name!r} must name the challenge image that each of its images is for.",
            code="samples_required",
            parameter="samples",
            hint="Set `samples` to one index for each image.",
        )
    if max(samples) >= rules.sample_count:
        raise InvalidInput(
            f"samples must be from 0 to {rules.sample_count - 1} in the challenge {rules.name!r}; got {max(samples)}.",
            code="sample_out_of_range",
            parameter="samples",
            value=max(samples),
        )
