"""CLEVER (Weng et al. 2018): an estimated lower bound on the minimum adversarial distance, from sampled gradients."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.norms import Norm
from attack_client.engine.result import StopReason
from attack_client.engine.sample_state import create_sample_rng
from attack_client.engine.targets import parse_targets
from attack_client.jobs.base import Job, ModelHandle
from attack_client.jobs.measurement import (
    MeasuredSample,
    QueryMeter,
    create_measured_result,
    measure_samples,
    require_gradient_access,
)
from attack_client.jobs.options import RunOptions, UnsupportedCombinationError, parse_norm, parse_pixel_norm
from attack_client.remote.backends.protocol import SCORES, QuerySpec, RowInputs
from attack_client.storage.manifest import JobKind, RunIdentity
from attack_client.storage.rows import CleverEstimate
from zoogate.access import Access
from zoogate.arrays import Floats, Ints
from zoogate.settings import Between, Count, resolve_settings
from zoogate.tensors import compute_labels

MIN_FIT_P_VALUE = 0.001
_DEFAULT_RADII = {"linf": 0.1, "l2": 3.0, "l1": 30.0}
_INITIAL_WEIBULL_SHAPES = (1, 10, 100)
_MAX_ENDPOINT_OFFSET = 1  # Beyond the largest maximum, in units of the range of the maxima.
_MAX_BATCH_SIZE = 256


def sample_gradient_maxima(
    meter: QueryMeter,
    sample: int,
    image: Floats,
    cotangents: Floats,
    norm: Norm,
    rng: np.random.Generator,
    *,
    batch_count: int,
    batch_size: int,
    radius: float,
) -> Floats:
    """Query gradients at `batch_count` × `batch_size` random points within `radius` of `image`, charged to `sample`.

    Each row of `cotangents` weights the logits into one margin. Return a `batch_count` × len(`cotangents`) array: the
    largest dual norm of each margin's gradient in each batch.
    """
    spec = QuerySpec(Access.GRADIENT, gradient_count=len(cotangents))
    request_size = min(meter.get_batch_size(spec), _MAX_BATCH_SIZE)
    point_count = batch_count * batch_size
    maxima = np.zeros((batch_count, len(cotangents)))
    for start in range(0, point_count, request_size):
        indices = np.arange(start, min(start + request_size, point_count))
        offsets = np.array([norm.sample_unit_ball(rng, image.shape) for _ in indices])
        points = (image + radius * offsets).clip(0, 1)
        inputs = RowInputs(cotangents=np.broadcast_to(cotangents, (len(points), *cotangents.shape)))
        gradients = meter.run_query(spec, points, [sample] * len(points), inputs).gradients
        gradient_norms = np.nan_to_num(norm.dual.compute_norm(gradients).reshape(len(points), -1))
        np.maximum.at(maxima, indices // batch_size, gradient_norms)
    return maxima


def estimate_clever_score(margins: Floats, maxima: Floats, radius: float) -> CleverEstimate:
    """Return the smallest ratio of a logit margin to its estimated Lipschitz constant, capped at `radius`.

    `maxima` is from `sample_gradient_maxima`, with a column for each of `margins`. The result also has that constant
    and the p-value of its fit.
    """
    estimates = []
    for margin, class_maxima in zip(margins, maxima.T, strict=True):
        lipschitz_constant, p_value = estimate_upper_endpoint(class_maxima)
        score = min(margin / lipschitz_constant, radius) if lipschitz_constant else radius
        estimates.append(CleverEstimate(float(score), lipschitz_constant, p_value))
    return min(estimates, key=lambda estimate: estimate.clever)


def estimate_upper_endpoint(maxima: Floats) -> tuple[float, float]:
    """Fit a reverse Weibull distribution to `maxima`. Return its upper endpoint and the Kolmogorov–Smirnov p-value.

    The endpoint is at least the largest of `maxima`. If they are nearly equal, return that largest value and 1.
    """
    from scipy.stats import kstest, weibull_min

    largest, spread = float(maxima.max()), float(np.ptp(maxima))
    if spread <= 1e-5 * largest:  # A linear model's gradients differ only by rounding.
        return largest, 1.0
    reflected = (largest - maxima) / spread
    with warnings.catch_warnings(action="ignore"):
        fits = [weibull_min.fit(reflected, shape) for shape in _INITIAL_WEIBULL_SHAPES]
        # If the maxima look unbounded, the maximum-likelihood endpoint diverges, and the score would go to zero.
        fits = [(shape, location, scale) for shape, location, scale in fits if location >= -_MAX_ENDPOINT_OFFSET]
        if not fits:
            fits = [weibull_min.fit(reflected, floc=-_MAX_ENDPOINT_OFFSET)]
        p_values = [float(np.nan_to_num(kstest(reflected, weibull_min(*fit).cdf).pvalue)) for fit in fits]
    p_value, location = max(zip(p_values, (location for _, location, _ in fits), strict=True))
    return largest - spread * min(float(location), 0), p_value


def _declare_settings(
    *,
    batches: Annotated[int, Between(5)] = 50,
    samples: Count = 100,
    radius: Annotated[float, Between(0)] = 0.0,
    rivals: Annotated[int, Between(1, 1000)] = 9,
) -> None:
    """Declare the settings of `clever` through this signature; calling it does nothing.

    An image costs `batches` × `samples` gradients for its target, or for each of the `rivals` likeliest other classes.
    They are sampled within `radius` of the image, and 0 selects the norm's default.
    """


def validate_clever_options(options: RunOptions) -> dict[str, Any]:
    """Return the settings of `clever` with defaults filled in. Raise InvalidInput for an invalid setting or norm."""
    norm = parse_pixel_norm(options.norm or "l2", JobKind.CLEVER)
    if norm.is_discrete:
        raise UnsupportedCombinationError(
            f"clever does not support the norm {norm.name}.", code="unsupported_combination", parameter="--norm"
        )
    return resolve_settings(_declare_settings, options.settings, JobKind.CLEVER)


def create_clever_job(options: RunOptions, models: Sequence[ModelHandle], data: Dataset) -> Job:
    """Return the job that estimates the CLEVER score of each correctly classified image."""
    (handle,) = models
    settings = validate_clever_options(options)
    norm = parse_norm(options.norm or "l2")
    radius = settings["radius"] or _DEFAULT_RADII[norm.name]
    require_gradient_access(handle, "clever")
    _require_deterministic(handle)
    model, image_count = handle.metadata, options.get_image_count(data)
    targets = None if options.target is None else parse_targets(str(options.target), model, data, image_count, False)

    def score_sample(meter: QueryMeter, sample: int, image: Floats) -> MeasuredSample:
        """Return the sample's result, with an estimate unless it is misclassified or its label is the target."""
        (logits,) = meter.run_query(SCORES, image[None], [sample]).predictions
        result = create_measured_result(data, sample, int(compute_labels(logits[None])[0]), check_queries=1)
        label = result.label
        assert label is not None
        rng = create_sample_rng(options.seed, sample, 0)  # An attack's generator, so that both draw the same target.
        if targets:
            result = replace(result, target=targets.select_target(sample, label, logits, rng))
        if not result.clean_correct:
            return result, None
        if result.target == label:
            return replace(result, stop=StopReason.IS_TARGET), None
        if result.target is None:
            ranked_classes = np.argsort(-logits, kind="stable")
            other_classes = ranked_classes[ranked_classes != label][: settings["rivals"]]
        else:
            other_classes = np.array([result.target])
        cotangents = _build_margin_cotangents(label, other_classes, model.card.classes)
        maxima = sample_gradient_maxima(
            meter,
            sample,
            image,
            cotangents,
            norm,
            rng,
            batch_count=settings["batches"],
            batch_size=settings["samples"],
            radius=radius,
        )
        estimate = estimate_clever_score(cotangents @ logits, maxima, radius)
        return replace(result, zero_gradient=not maxima.any()), estimate

    def score_batch(meter: QueryMeter, samples: Sequence[int], images: list[Floats]) -> Iterator[MeasuredSample]:
        """Yield the CLEVER measurement of each of `samples`, one at a time, with its queries counted by `meter`."""
        return map(partial(score_sample, meter), samples, images, strict=True)

    identity = RunIdentity(
        model=handle.name,
        fingerprint=model.fingerprint,
        attack=JobKind.CLEVER,
        norm=norm.name,
        target=targets.mode if targets else None,
        settings=settings,
        seed=options.seed,
    )
    margin_count = 1 if targets else min(settings["rivals"], model.card.classes - 1)
    max_cost = 1 + margin_count * settings["batches"] * settings["samples"]
    run_samples = partial(measure_samples, score_batch, data, max_cost=max_cost)
    return Job(JobKind.CLEVER, identity, models, data, options.data_name, image_count, [max_cost], run_samples)


def _require_deterministic(handle: ModelHandle) -> None:
    """Raise UnsupportedCombinationError if the model is stochastic."""
    if handle.metadata.random:
        raise UnsupportedCombinationError(
            f"{handle.name!r} is stochastic, so it has no Lipschitz constant for CLEVER to estimate.",
            code="model_is_stochastic",
            parameter="--model",
            value=handle.name,
            hint="Attack it, or use `certify`.",
        )


def _build_margin_cotangents(label: int, other_classes: Ints, class_count: int) -> Floats:
    """Return a row of `class_count` logit weights for each of `other_classes`: 1 at `label`, and −1 at that class."""
    cotangents = np.zeros((len(other_classes), class_count), np.float32)
    cotangents[:, label] = 1
    cotangents[np.arange(len(other_classes)), other_classes] = -1
    return cotangents
