"""The adaptive attack for label access."""

from dataclasses import replace
from itertools import count
from math import inf, log, sqrt

from attack_client.attacks.components.priors import sample_prior_directions
from attack_client.attacks.components.relay import relay_queries
from attack_client.attacks.components.stall_detector import StallDetector
from attack_client.attacks.decision.boundary_search import (
    DirectionSampler,
    find_starting_point,
)
from attack_client.attacks.decision.boundary_tracking import track_boundary
from attack_client.attacks.decision.cgba import run_cgba
from attack_client.attacks.decision.hopskipjump import run_hopskipjump
from attack_client.attacks.decision.sign_search import search_signs
from attack_client.attacks.decision.start_direction import find_start_direction
from attack_client.attacks.decision.surrogate_search import search_with_surrogates
from attack_client.attacks.effort import BLACK_BOX_QUERIES, Effort
from attack_client.attacks.spaced.label_search import search_labels_with_spacing
from attack_client.attacks.sparse import SPARSE_NORMS
from attack_client.attacks.sparse.label_search import search_sparse_labels
from attack_client.engine.contract import Attack, Search, Surrogates, Task
from attack_client.engine.norms import LINF_NORM
from attack_client.engine.result import Diagnosis, StopReason
from attack_client.engine.threat_model import QueryResult
from zoogate.access import Access
from zoogate.arrays import Floats

_PROBE_COUNT, _PROBE_SPREAD, _MOMENTUM = 30, 0.2, 0.5  # Of a targeted search.
_MIN_PRIOR_SIDE = 56
# Block flips gain at some block sizes only, so they have stalled only after a whole sweep over the sizes.
_SWEEP_QUERIES_PER_VALUE = 8


def auto_label(task: Task, *, effort: Effort = Effort.STANDARD) -> Search:
    """Start from the nearest of a few textures, and search among the changes that models are most sensitive to.

    For L2 it tracks the boundary, and learns which changes those are. For L∞ it flips blocks as `rays` does, and
    estimates the gradient where the model is sensitive to smooth changes. With a target it runs as `cgba` or
    `hopskipjump` does. A search that stalls is restarted from new textures. For L0 and L1 it restores and moves changed
    pixels. For L2 and L∞ with surrogates, a search with their gradients as priors runs first, until it stalls. `effort`
    sets the default query cap.
    """
    task.set_stage("auto-label")
    if task.norm not in SPARSE_NORMS:
        task.set_rejection_fallback(search_labels_with_spacing)
    if task.surrogate_count:
        # With its own random stream, surrogates without a gradient leave the queries below unchanged.
        search = search_with_surrogates(replace(task, rng=task.rng.spawn(1)[0]), _search_from_start)
        outcome = yield from _run_until_stalled(task, search)
        if outcome == Diagnosis.STALLED:
            _record_restart(task)
        elif outcome:
            return outcome
    is_flipping = task.norm is LINF_NORM and task.criterion.target is None
    min_window_queries = _SWEEP_QUERIES_PER_VALUE * task.image.size if is_flipping else 0
    for restart in count():
        start = yield from find_starting_point(task)
        if start is None:
            return None if restart else StopReason.NO_START
        outcome = yield from _run_until_stalled(task, _search_from_start(task, start), min_window_queries)
        if outcome != Diagnosis.STALLED:
            return outcome
        _record_restart(task)
    return None


def _record_restart(task: Task) -> None:
    """Record the diagnosis that the search stalled, and attribute the following queries to the restart stage."""
    task.record_diagnosis(Diagnosis.STALLED)
    task.set_stage("auto-label-restart")


def _run_until_stalled(task: Task, search: Search, min_window_queries: int = 0) -> Search:
    """Relay the queries of `search`, and return its outcome, or `Diagnosis.STALLED` if its distance stops falling.

    A stall is judged over windows of at least `min_window_queries`.
    """
    stalls = StallDetector(task, min_window_queries)

    def detect_stall(candidates: Floats, result: QueryResult) -> Diagnosis | None:
        """Record the distance of the last adversarial candidate. Return STALLED after a stall, and otherwise None."""
        is_adversarial, distance = result.adversarial.tolist(), inf
        if True in is_adversarial:  # The last is the nearest, where they differ.
            last_index = len(is_adversarial) - 1 - is_adversarial[::-1].index(True)
            distance = task.norm.compute_norm(candidates[last_index] - task.image).item()
        return Diagnosis.STALLED if stalls.detect_stall(log(max(distance, 1e-30)), len(candidates)) else None

    return relay_queries(search, detect_stall)


def _search_from_start(task: Task, start: Floats) -> Search:
    """Run the search for the task's norm and target, which moves the adversarial `start` towards the clean image.

    The driver records the examples. The search runs until it is stopped, or returns None.
    """
    if task.norm in SPARSE_NORMS:
        return (yield from search_sparse_labels(task, start))
    if task.criterion.target is not None:
        run_search = run_hopskipjump if task.norm is LINF_NORM else run_cgba
        return (
            yield from run_search(task, start, _create_decaying_prior(task), _PROBE_COUNT, _PROBE_SPREAD, _MOMENTUM)
        )
    start, direction = yield from find_start_direction(task, start)
    if task.norm is not LINF_NORM:
        return (yield from track_boundary(task, start))
    radius = LINF_NORM.compute_norm(start - task.image).item()
    return (yield from search_signs(task, direction, radius))


def _create_decaying_prior(task: Task) -> DirectionSampler:
    """Return a sampler of probe directions whose prior, of low frequencies and luminance, weakens with each draw.

    Once the likely directions are known, the remaining information lies in the others.
    """
    drawn_count = 0

    def sample_directions(direction_count: int) -> Floats:
        """Return `direction_count` random directions of the image's shape, and count them as drawn."""
        nonlocal drawn_count
        drawn_count += direction_count
        side = max(_MIN_PRIOR_SIDE, int(sqrt(drawn_count)))
        prior_strength = 1 / (1 + drawn_count / task.image.size) ** 2
        return sample_prior_directions(task.rng, direction_count, task.image.shape, side, prior_strength=prior_strength)

    return sample_directions


ATTACK = Attack(
    auto_label,
    Access.LABEL,
    ("linf", "l2", "l1", "l0"),
    lambda settings: BLACK_BOX_QUERIES[settings["effort"]],
    finds_smallest=True,
    surrogates=Surrogates.OPTIONAL,
    norms_without_surrogates=("l1", "l0"),
    images_per_sample=72,
    revision=3,
)
