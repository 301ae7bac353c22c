"""The coroutines that run a score or decision attack on one sample, within its budget."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np

from attack_client.data import Dataset
from attack_client.engine.contract import Fallback, RejectionFallback, Search, SurrogateGradientRequest, Task
from attack_client.engine.drivers.coroutines import SampleCoroutine
from attack_client.engine.drivers.masked_search import search_within_mask
from attack_client.engine.drivers.rejections import RejectionHandler
from attack_client.engine.norms import add_tolerance
from attack_client.engine.radius_search import iterate_radii
from attack_client.engine.result import StopReason
from attack_client.engine.sample_state import SampleState, create_sample_rng
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats

_REPEAT_COUNT = 3
_SWITCHED_TO_UINT8 = "switched to 8-bit queries"  # The attack then restarts, with probes that survive rounding.
_REJECTED = "rejected by a detector"  # The attack is then replaced by its rejection fallback.


def search_every_radius(sample: SampleState, data: Dataset) -> Generator[Any, Any, str]:
    """Run the configured attack at each radius of `iterate_radii`, and return the stop reason.

    It is the budget's once no query remains, or else one that a run returned. Otherwise it is END, even after a
    success.
    """
    config = sample.config
    attack = partial(config.attack.search, **config.settings)
    for radius in iterate_radii(sample):
        stop = yield from run_search(sample, data, attack, radius, config.max_queries_per_radius)
        if sample.budget.remaining_queries < 1:
            return sample.budget.get_stop_reason(1)
        if stop:
            return stop
    return StopReason.END


def run_search(
    sample: SampleState, data: Dataset, attack: Callable[[Task], Search], radius: float, max_queries: int
) -> Generator[Any, Any, str | None]:
    """Run `attack` on `sample` at `radius`, and any fallback, until it succeeds, ends or has spent `max_queries`.

    Return a stop reason of the attack or of the surrogates' limit, or else None; examples are recorded in `sample`. In
    a radius search, a fallback gets an infinite radius and the rest of the query cap.
    """
    config, budget, rng = sample.config, sample.budget, sample.create_rng()
    last_query = budget.counts.attack + max_queries
    rejections = RejectionHandler(sample)
    while True:
        query_budget = max(min(last_query - budget.counts.attack, rejections.max_query_budget), 1)
        task = _create_task(sample, data, radius, query_budget, rng, rejections.set_fallback)
        search = search_within_mask(attack, task, config.threat.mask) if config.threat.mask else attack(task)
        outcome = yield from _relay_queries(sample, search, radius, last_query, rejections)
        if outcome == _REJECTED:
            attack = rejections.start_fallback()
        elif isinstance(outcome, Fallback):
            # With the first random stream, it repeats the queries that it would make on its own.
            attack, rng = outcome.attack, create_sample_rng(config.seed, sample.index, 1)
        elif outcome == _SWITCHED_TO_UINT8:
            continue
        else:
            rejections.finish_run(has_succeeded=sample.has_succeeded_within(radius))
            return outcome
        if config.searches_radius:  # Either kind of fallback finds the minimum norm on its own.
            radius, last_query = inf, config.max_queries


def _relay_queries(
    sample: SampleState, search: SampleCoroutine, radius: float, last_query: int, rejections: RejectionHandler
) -> Generator[Any, Any, str | Fallback | None]:
    """Run `search` until it ends, succeeds within `radius`, or the sample's query count reaches `last_query`.

    Its queries are counted, recorded and verified. Return None after a success or at the query limit. Otherwise return
    the search's own outcome, the stop reason of the surrogates' limit, `_SWITCHED_TO_UINT8`, or `_REJECTED` if the
    rejection fallback is due.
    """
    config, budget, was_uint8 = sample.config, sample.budget, sample.threat.is_uint8
    result, max_rows = None, config.max_rows_per_query
    # In a region of a few pixels a score search soon turns to labels, whose margins outside the ball mean nothing.
    is_sparse_and_masked = bool(config.threat.mask) and config.threat.norm.is_sparse
    repeats_candidates = config.model.random and config.searches_radius
    while True:
        try:
            yielded = search.send(result)
        except StopIteration as end:
            reason: str | Fallback | None = end.value
            return reason
        if isinstance(yielded, SurrogateGradientRequest):
            cost = config.get_draw_count(config.surrogates[yielded.surrogate_index])
            if budget.remaining_surrogate_queries < cost:
                return budget.get_surrogate_stop_reason(cost)
            result = yield yielded
            budget.counts.surrogate += cost
            continue
        results = []
        for start in range(0, len(yielded), max_rows):
            allowed_rows = min(budget.remaining_queries, last_query - budget.counts.attack, max_rows)
            if allowed_rows < 1:
                return None
            points = sample.quantize_points(yielded[start : start + allowed_rows], radius)
            result = yield points
            results.append(result)
            max_margin, refused_count = sample.max_margin, budget.counts.refused
            if repeats_candidates and result.adversarial.any():
                yield from _repeat_candidate(sample, points, result)
            else:
                sample.record_query(points, result)
            if budget.counts.refused > refused_count:
                rejections.record_rejections(points, result, budget.counts.refused - refused_count)
            if rejections.has_started_fallback or is_sparse_and_masked:
                sample.max_margin = max(max_margin, _get_max_margin_in_ball(sample, points, result, radius))
            if sample.is_verification_due():
                yield from sample.verify_candidates(attack_ended=False)
            if sample.has_succeeded_within(radius) or len(points) < min(max_rows, len(yielded) - start):
                return None
            if sample.threat.is_uint8 and not was_uint8:
                return _SWITCHED_TO_UINT8
            if rejections.is_fallback_due:
                return _REJECTED
        result = QueryResult.concatenate_results(results)


def _get_max_margin_in_ball(sample: SampleState, points: Floats, result: QueryResult, radius: float) -> float:
    """Return the highest margin in `result` among the `points` within `radius` of the image, or -inf if none is."""
    is_inside = sample.threat.norm.compute_norm(points - sample.image).ravel() <= add_tolerance(radius)
    return float(result.loss.max(where=is_inside, initial=-inf))


def _repeat_candidate(sample: SampleState, points: Floats, result: QueryResult) -> SampleCoroutine:
    """Record `result`, and query its best point again up to `_REPEAT_COUNT` times.

    Count a success on a stochastic model only if it repeats, or a radius search would follow false positives.
    """
    sample.record_query(points, replace(result, adversarial=np.zeros(len(points), bool)))
    repeat_count = min(_REPEAT_COUNT, sample.config.max_rows_per_query)
    if sample.budget.remaining_queries >= repeat_count:
        copies = points[[result.loss.argmax()] * repeat_count]
        repeated = yield copies
        sample.record_query(copies, replace(repeated, adversarial=repeated.adversarial & repeated.adversarial.all()))


def _create_task(
    sample: SampleState,
    data: Dataset,
    radius: float,
    max_queries: int,
    rng: np.random.Generator,
    set_rejection_fallback: Callable[[RejectionFallback], None],
) -> Task:
    """Return the `Task` of one run on `sample` at `radius`, whose schedules assume `max_queries`."""
    config = sample.config
    return Task(
        image=sample.image,
        norm=config.threat.norm,
        eps=radius,
        criterion=sample.criterion,
        rng=rng,
        query_budget=max_queries,
        max_batch_size=config.max_rows_per_query,
        iterate_other_images=lambda: iterate_other_images(sample, data, rng),
        clean_logits=sample.clean_logits,
        is_stochastic=config.model.random,
        quantization_step=sample.threat.is_uint8 / 255,
        class_count=config.model.card.classes,
        surrogate_count=len(config.surrogates),
        can_query_surrogate=lambda index: (
            sample.budget.remaining_surrogate_queries >= config.get_draw_count(config.surrogates[index])
        ),
        set_stage=partial(setattr, sample, "stage"),
        record_diagnosis=sample.record_diagnosis,
        output_policy=config.model.output_policy,
        set_rejection_fallback=set_rejection_fallback,
    )


def iterate_other_images(sample: SampleState, data: Dataset, rng: np.random.Generator) -> Iterator[Floats]:
    """Return the other images of `data` in random order, those whose label meets the criterion first.

    In an untargeted challenge, each is inverted and rotated by 180°.
    """
    order = rng.permutation(len(data))
    if data.labels is not None:
        labels, criterion = data.labels[order], sample.criterion
        is_unlikely = labels == criterion.label if criterion.target is None else labels != criterion.target
        order = order[np.argsort(is_unlikely, kind="stable")]
    images = (data.read_image(int(index)) for index in order if index != sample.index)
    if sample.config.model.challenge and sample.criterion.target is None:
        # The server would charge a near copy to the other image too. A rotated negative is far from all of them.
        return (1 - image[:, ::-1, ::-1] for image in images)
    return images
