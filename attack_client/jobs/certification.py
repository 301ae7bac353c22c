"""The certified L2 radius of a model under randomized smoothing (Cohen et al. 2019)."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil
from typing import Annotated, Any

import numpy as np

from attack_client.data import Dataset
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.measurement import (
    MeasuredSample,
    QueryMeter,
    create_measured_result,
    measure_samples,
    require_gradient_access,
)
from attack_client.jobs.options import RunOptions, UnsupportedCombinationError
from attack_client.remote.backends.protocol import SCORES
from attack_client.storage.manifest import JobKind, RunIdentity
from attack_client.storage.rows import Certificate
from zoogate.arrays import Floats, Ints
from zoogate.settings import Between, Count, parse_setting_pairs, resolve_settings

_SELECTION_DRAWS = 100  # n0 in the paper.
_MAX_ROWS_PER_QUERY = 4096  # Bounds the logits in memory.


def _declare_settings(*, draws: Count = 10_000, alpha: Annotated[float, Between(1e-9, 0.5)] = 0.001) -> None:
    """Declare the settings of `certify` through this signature; calling it does nothing.

    `draws` noisy copies of an image vote, and a certificate is wrong with probability at most `alpha`.
    """


def compute_certified_radius(vote_count: int, draw_count: int, sigma: float, alpha: float) -> float | None:
    """Return the certified L2 radius σ·Φ⁻¹(p) for noise of standard deviation `sigma`; None, to abstain, if p ≤ 1/2.

    p is the Clopper–Pearson lower bound, at confidence 1 − `alpha`, on the probability of the top class, which got
    `vote_count` of `draw_count` votes.
    """
    from scipy.special import betaincinv, ndtri

    lower_bound = betaincinv(vote_count, draw_count - vote_count + 1, alpha) if vote_count else 0
    return float(sigma * ndtri(lower_bound)) if lower_bound > 0.5 else None


def validate_certification_options(options: RunOptions) -> dict[str, Any]:
    """Return the settings `draws` and `alpha`, with defaults filled in. Raise InvalidInput for an invalid setting."""
    return resolve_settings(_declare_settings, options.settings, JobKind.CERTIFY)


def create_certification_job(options: RunOptions, models: Sequence[ModelHandle], data: Dataset) -> Job:
    """Return the job that certifies an L2 radius around each correctly classified image of a smoothed model."""
    (handle,) = models
    settings = validate_certification_options(options)
    sigma, draws_per_query = _read_smoothing_parameters(handle)
    selection_queries = ceil(_SELECTION_DRAWS / draws_per_query)
    estimation_queries = ceil(settings["draws"] / draws_per_query)

    def certify_batch(meter: QueryMeter, samples: Sequence[int], images: list[Floats]) -> Iterator[MeasuredSample]:
        """Yield each sample's result, with a certificate unless it is misclassified."""
        for sample, image in zip(samples, images, strict=True):
            prediction = int(_count_votes(meter, sample, image, selection_queries, draws_per_query).argmax())
            result = create_measured_result(data, sample, prediction, selection_queries)
            if not result.clean_correct:
                yield result, None
                continue
            vote_count = int(_count_votes(meter, sample, image, estimation_queries, draws_per_query)[prediction])
            draw_count = estimation_queries * draws_per_query
            radius = compute_certified_radius(vote_count, draw_count, sigma, settings["alpha"])
            yield result, Certificate(radius, vote_count, draw_count)

    identity = RunIdentity(
        model=handle.name, fingerprint=handle.metadata.fingerprint, attack=JobKind.CERTIFY, norm="l2", settings=settings
    )
    max_cost = selection_queries + estimation_queries
    run_samples = partial(measure_samples, certify_batch, data, max_cost=max_cost)
    image_count = options.get_image_count(data)
    return Job(JobKind.CERTIFY, identity, models, data, options.data_name, image_count, [max_cost], run_samples)


def _read_smoothing_parameters(handle: ModelHandle) -> tuple[float, int]:
    """Return the noise's standard deviation, and the Monte Carlo samples in one query.

    Raise an error unless the key has gradient access, and `smooth` is the model's outermost defense.
    """
    require_gradient_access(handle, "certify")  # Only such a key is told a model's defenses.
    defense_name, _, setting_pairs = handle.metadata.outermost.partition(":")
    if defense_name != "smooth":
        raise UnsupportedCombinationError(
            f"{handle.name!r} cannot be certified, because `smooth` is not its outermost defense.",
            code="model_not_smoothed",
            parameter="--model",
            value=handle.name,
            hint="Add the model with --defense smooth:sigma=0.25 as its first defense.",
        )
    settings = parse_setting_pairs(setting_pairs.split(","), defense_name)
    return float(settings["sigma"]), int(settings["passes"])


def _count_votes(meter: QueryMeter, sample: int, image: Floats, query_count: int, draws_per_query: int) -> Ints:
    """Query the smoothed model `query_count` times on `image`, and return each class's total votes.

    Each query has `draws_per_query` votes, and is charged to `sample`. `smooth` returns log((votes + t) /
    (draws_per_query + 0.5)), with a tie-break 0 ≤ t < 0.5, which this inverts.
    """
    batch_votes = []
    for start in range(0, query_count, _MAX_ROWS_PER_QUERY):
        row_count = min(_MAX_ROWS_PER_QUERY, query_count - start)
        images = np.broadcast_to(image, (row_count, *image.shape))
        logits = meter.run_query(SCORES, images, [sample] * row_count).predictions
        votes = np.exp(logits.astype(float)) * (draws_per_query + 0.5) + 0.25
        batch_votes.append(np.nan_to_num(votes).astype(np.int64).sum(axis=0))
    return np.asarray(np.sum(batch_votes, axis=0))
