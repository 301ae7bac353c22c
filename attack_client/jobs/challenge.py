"""Fits a run to the challenge of its key: the challenge's images in its order, within each image's query budget."""

from dataclasses import replace

import numpy as np

from attack_client.data import Dataset
from attack_client.data.ordering import select_samples
from attack_client.engine.candidates import MAX_VERIFICATIONS
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import get_verification_draw_count
from attack_client.jobs.options import RunOptions, UnsupportedCombinationError
from attack_client.remote.gateway import Gateway
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count

_MAX_MARGIN_FRACTION = 0.01  # Of an image's budget.


def select_challenge_samples(data: Dataset, gateway: Gateway, model: ModelMetadata) -> Dataset:
    """Return the images of the key's challenge from `data`, in the challenge's order and with its labels.

    Return `data` itself if `model` has no challenge. The images are matched by digest, so `data` may have more of them,
    in any order. Raise InvalidInput if it lacks one.
    """
    if not model.challenge:
        return data
    samples = gateway.receipts.fetch_challenge().samples
    missing_digests = {sample.digest for sample in samples}
    indices_by_digest = {}
    for index in range(len(data)):
        indices_by_digest[data.get_digest(index)] = index
        missing_digests.discard(data.get_digest(index))
        if not missing_digests:
            break
    if missing_digests:
        raise InvalidInput(
            f"--data lacks {len(missing_digests):,} of the {format_count(len(samples), 'image')} "
            f"of the challenge {model.challenge!r}.",
            code="challenge_data_mismatch",
            parameter="--data",
            hint="The pixels must be identical. Ask the operator for the challenge's images.npz.",
        )
    selected = select_samples(data, np.array([indices_by_digest[sample.digest] for sample in samples]))
    return replace(selected, labels=np.array([sample.label for sample in samples], np.int64))


def limit_to_challenge_budget(options: RunOptions, gateway: Gateway, model: ModelMetadata) -> tuple[RunOptions, str]:
    """Return `options` with `queries` capped to fit the challenge's budget for an image, and a note that says so.

    The cap leaves room for the clean check and the verification, and is also the default. Raise InvalidInput if those
    alone exceed the budget.
    """
    budget = gateway.receipts.fetch_challenge().queries_per_sample
    draw_count = get_verification_draw_count(model.random)
    check_cost = (2 + options.check_rounding) * draw_count
    # Failed verifications, and near copies in other images' attacks, must not use up the last verification's query.
    margin = min((MAX_VERIFICATIONS - 1) * draw_count, int(_MAX_MARGIN_FRACTION * budget))
    max_queries = budget - check_cost - margin
    allowance = f"the challenge {model.challenge!r} allows {format_count(budget, 'query', 'queries')} for each image"
    if max_queries < 1:
        raise InvalidInput(
            f"{allowance}, and the clean check and the verification alone need {check_cost}.",
            code="challenge_budget_too_small",
            parameter="--model",
            value=model.name,
            hint="Attack a model of your own with --local, and pass that run to `attack-client submit`.",
        )
    queries = min(options.queries or max_queries, max_queries)
    return replace(options, queries=queries), f"{allowance}, checks included, so the attack's cap is {queries:,}"


def validate_challenge_threat_model(threat: ThreatModel, gateway: Gateway) -> None:
    """Raise UnsupportedCombinationError if `threat` has another norm than the key's challenge, or a larger eps.

    Such a run would spend the images' budgets, which are never restored, on examples that cannot be submitted.
    """
    challenge = gateway.receipts.fetch_challenge()
    if threat.norm.name != challenge.norm:
        parameter, value, expected_value = "--norm", threat.norm.name, challenge.norm
    elif threat.eps is not None and challenge.HasField("eps") and threat.eps > challenge.eps:
        parameter, value, expected_value = "--eps", str(threat.eps), str(challenge.eps)
    else:
        return
    raise UnsupportedCombinationError(
        f"the challenge {challenge.name!r} has {parameter} {expected_value}, so a run with {parameter} {value} "
        "would spend the images' budgets on examples that cannot be submitted.",
        code="challenge_threat_model_mismatch",
        parameter=parameter,
        value=value,
        hint=f"Pass {parameter} {expected_value}.",
    )


def fetch_remaining_sample_budgets(gateway: Gateway) -> list[int]:
    """Return the queries that the key has left for each image of its challenge."""
    challenge = gateway.receipts.fetch_challenge()
    return [challenge.queries_per_sample - sample.queries for sample in challenge.samples]
