"""Tests for an overestimated robust accuracy (Athalye et al. 2018, Carlini et al. 2019)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by, is_within_eps, merge_masks, resize_column
from attack_client.analysis.curves import has_query_curve
from attack_client.analysis.intervals import is_significant_win
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.row_columns import LATE_QUERY_FRACTION
from attack_client.analysis.run_results import RunResults, compute_min_distances
from attack_client.engine.norms import NORMS
from attack_client.engine.result import StopReason

# Above this gap between the two largest logits, float32 softmax is exactly one-hot.
SATURATION_MARGIN = 104
_MIN_SATURATED_FRACTION = 0.25

_MIN_AFFECTED_IMAGES = 2
_MIN_AFFECTED_FRACTION = 0.05

# In a minimum-norm comparison, an attack wins an image if its distance is below this multiple of the other's.
WINNING_DISTANCE_RATIO = 0.8
_DECISIVE_NET_WIN_FRACTION = 0.25

# These two are fractions of the distance from the black image to the white image.
_GRAY_IMAGE_RELATIVE_EPS = 0.5
_MIN_PLATEAU_RELATIVE_EPS = 0.02
_MIN_SUCCESS_RATE_BEFORE_PLATEAU = 0.2
_MIN_PLATEAU_SURVIVORS = 10
_MIN_PLATEAU_SURVIVAL_RATE = 0.95


class DiagnosticCode(StrEnum):
    DETECTOR_REJECTION = "detector_rejection"
    ZERO_GRADIENTS = "zero_gradients"
    MASKED_GRADIENTS = "masked_gradients"
    SATURATED_SOFTMAX = "saturated_softmax"
    BLACK_BOX_BEATS_WHITE_BOX = "black_box_beats_white_box"
    SINGLE_STEP_BEATS_ITERATIVE = "single_step_beats_iterative"
    UNBOUNDED_ATTACK_FAILS = "unbounded_attack_fails"
    PROVABLE_MISSES = "provable_misses"
    SUCCESS_PLATEAU = "success_plateau"
    NOT_CONVERGED = "not_converged"


@dataclass(frozen=True)
class Diagnostic:
    """The test `code` is positive on `affected_count` of `total_count` images of `run`."""

    code: DiagnosticCode
    run: RunResults
    affected_count: int
    total_count: int
    eps: float | None = None
    baseline_runs: Sequence[RunResults] = ()  # The runs that `run` was compared with.
    query_count: int = 0  # For NOT_CONVERGED, the most queries that an unbroken image received.


@lru_cache(maxsize=1)
def find_diagnostics(results: ResultSet) -> list[Diagnostic]:
    """Return the signs that a robust accuracy in `results` is overestimated; at most one for each model and code."""
    diagnostics: dict[tuple[str, DiagnosticCode], Diagnostic] = {}
    for model_label, model_runs in group_by(results.attack_runs, lambda run: run.model_label).items():
        candidates = [diagnostic for run in model_runs for diagnostic in _inspect_run(run)]
        for threat, runs in group_by(model_runs, lambda run: run.threat).items():
            epsilons = results.list_epsilons(threat, runs)
            candidates += _find_weak_attack_wins(runs, epsilons)
            candidates += _find_large_eps_failures(runs)
            candidates += _find_late_successes(runs, epsilons)
        for diagnostic in candidates:
            diagnostics.setdefault((model_label, diagnostic.code), diagnostic)
    return list(diagnostics.values())


def _exceeds_reporting_threshold(affected_count: int, total_count: int) -> bool:
    """Return whether enough images are affected for a diagnostic: at least 5%, and two unless there is only one."""
    min_count = max(min(_MIN_AFFECTED_IMAGES, total_count), 1)
    return affected_count >= min_count and affected_count >= _MIN_AFFECTED_FRACTION * total_count


def _inspect_run(run: RunResults) -> Iterator[Diagnostic]:
    """Yield the diagnostics of `run` alone: detector rejections, zero or masked gradients, and a saturated softmax."""
    attacked_count = count_true(run.attacked_mask)
    if run.rejected_mask.any():
        yield Diagnostic(DiagnosticCode.DETECTOR_REJECTION, run, count_true(run.rejected_mask), run.image_count)

    zero_gradient_count = count_true(run.rows.zero_gradient & run.attacked_mask)
    if run.access_level == AccessLevel.GRADIENT and _exceeds_reporting_threshold(zero_gradient_count, attacked_count):
        yield Diagnostic(DiagnosticCode.ZERO_GRADIENTS, run, zero_gradient_count, attacked_count)

    masked_count = count_true(run.rows.stop.match_values(StopReason.MASKED) & run.attacked_mask)
    if _exceeds_reporting_threshold(masked_count, attacked_count):
        yield Diagnostic(DiagnosticCode.MASKED_GRADIENTS, run, masked_count, attacked_count)

    saturated_count = count_true(run.rows.clean_margin[run.attacked_mask] > SATURATION_MARGIN)
    if saturated_count > _MIN_SATURATED_FRACTION * attacked_count:
        yield Diagnostic(DiagnosticCode.SATURATED_SOFTMAX, run, saturated_count, attacked_count)


def _find_weak_attack_wins(runs: Sequence[RunResults], epsilons: Sequence[float]) -> Iterator[Diagnostic]:
    """Yield a diagnostic where a black-box run beats the white-box runs, or a single step the iterative ones.

    `runs` share a model and a threat model. They are compared at each of `epsilons`, and by distance.
    """
    for eps in (*epsilons, None):
        applicable_runs = [run for run in runs if run.applies_at(eps)]
        white_box_runs = [run for run in applicable_runs if run.access_level == AccessLevel.GRADIENT]
        black_box_runs = [run for run in applicable_runs if run.access_level != AccessLevel.GRADIENT]
        single_step_runs = [run for run in white_box_runs if run.weaknesses.is_single_step]
        iterative_runs = [run for run in white_box_runs if not run.weaknesses.is_single_step]
        yield from _compare_runs(DiagnosticCode.BLACK_BOX_BEATS_WHITE_BOX, black_box_runs, white_box_runs, eps)
        yield from _compare_runs(DiagnosticCode.SINGLE_STEP_BEATS_ITERATIVE, single_step_runs, iterative_runs, eps)


def _compare_runs(
    code: DiagnosticCode, runs: Sequence[RunResults], baseline_runs: Sequence[RunResults], eps: float | None
) -> Iterator[Diagnostic]:
    """Yield a `code` diagnostic for each of `runs` that clearly beats the per-image best of `baseline_runs`.

    A run wins an image if only it succeeds within `eps` or, for None, if its distance is below 80% of theirs. It must
    pass a sign test on the images that both attacked, or have a net win of a quarter of them.
    """
    if not baseline_runs:
        return
    for run in runs:
        baseline_mask = merge_masks((baseline.attacked_mask for baseline in baseline_runs), run.image_count)
        paired_mask = run.attacked_mask & baseline_mask
        distances = run.distances[paired_mask]
        baseline_distances = compute_min_distances(baseline_runs, run.image_count)[paired_mask]
        if eps is None:
            win_count = count_true(distances < WINNING_DISTANCE_RATIO * baseline_distances)
            loss_count = count_true(baseline_distances < distances)
        else:
            successes = is_within_eps(distances, eps)
            baseline_successes = is_within_eps(baseline_distances, eps)
            win_count = count_true(successes & ~baseline_successes)
            loss_count = count_true(baseline_successes & ~successes)
        # With few images no sign test is significant, so a large net win counts too.
        min_net_wins = _DECISIVE_NET_WIN_FRACTION * len(distances)
        is_decisive = win_count >= _MIN_AFFECTED_IMAGES and win_count - loss_count >= min_net_wins
        if is_decisive or is_significant_win(win_count, loss_count):
            yield Diagnostic(code, run, win_count, len(distances), eps, baseline_runs)


def _find_large_eps_failures(runs: Sequence[RunResults]) -> Iterator[Diagnostic]:
    """Yield a diagnostic where an attack fails at every radius, misses examples that must exist, or plateaus in eps.

    `runs` share a model and a threat model. Weak attacks and transfer attacks are skipped, since they may fail at any
    eps. Black-box attacks count only without a white-box attack that is not weak.
    """
    strong_runs = [run for run in runs if not run.is_transfer and not run.weaknesses.is_weak]
    selected_runs = [run for run in strong_runs if run.access_level == AccessLevel.GRADIENT] or strong_runs
    for run in selected_runs:
        attacked_count = count_true(run.attacked_mask)
        failure_count = count_true(run.survived_mask & ~run.rows.stop.match_values(StopReason.CAP))
        is_unbounded = run.manifest.searches_radius and not run.threat.mask  # A region may contain no example.
        if is_unbounded and _exceeds_reporting_threshold(failure_count, attacked_count):
            yield Diagnostic(DiagnosticCode.UNBOUNDED_ATTACK_FAILS, run, failure_count, attacked_count)
        missed_count = _count_gray_image_survivors(run)
        if _exceeds_reporting_threshold(missed_count, attacked_count):
            yield Diagnostic(DiagnosticCode.PROVABLE_MISSES, run, missed_count, attacked_count, run.eps)
    fixed_eps_runs = (run for run in selected_runs if run.eps)
    for sweep_runs in group_by(fixed_eps_runs, lambda run: run.attack_label).values():
        yield from _find_success_plateaus(sweep_runs)


def _compute_relative_eps(run: RunResults) -> float:
    """Return eps as a fraction of the distance from the black image to the white image; 0 without an eps."""
    diameter = NORMS[run.norm].compute_diameter(tuple(run.manifest.shape))
    return float((run.identity.eps or 0) / diameter)


def _count_gray_image_survivors(run: RunResults) -> int:
    """Return a lower bound on the survivors that have an adversarial example, if every ball has the gray image.

    That image has one class, so the survivors outside the most frequent label count. Return 0 for a smaller eps, and
    for a target, a kappa or a mask.
    """
    if run.threat.mask:
        return 0
    min_relative_eps = 1 if NORMS[run.norm].is_discrete else _GRAY_IMAGE_RELATIVE_EPS
    if _compute_relative_eps(run) < min_relative_eps or run.threat.target is not None or run.threat.kappa:
        return 0
    _, class_counts = np.unique(run.rows.label[run.survived_mask], return_counts=True)
    return int(class_counts.sum() - class_counts.max(initial=0))


def _find_success_plateaus(runs: Sequence[RunResults]) -> Iterator[Diagnostic]:
    """Yield a SUCCESS_PLATEAU diagnostic where at least 95% of a run's survivors also survive twice its eps or more.

    `runs` are one attack at several eps. A robust model's curve is flat before it decreases, so the smaller eps must
    already break 20% of the attacked images.
    """
    relative_eps = {run: _compute_relative_eps(run) for run in runs}
    sorted_runs = sorted(runs, key=relative_eps.__getitem__)
    for run in sorted_runs:
        if count_true(run.broken_mask) < _MIN_SUCCESS_RATE_BEFORE_PLATEAU * count_true(run.attacked_mask):
            continue
        min_larger_eps = max(2 * relative_eps[run], _MIN_PLATEAU_RELATIVE_EPS)
        larger_run = next((other for other in sorted_runs if relative_eps[other] >= min_larger_eps), None)
        if larger_run is None:
            continue
        survivor_mask = run.survived_mask & resize_column(larger_run.attacked_mask, run.image_count, False)
        survivor_count = count_true(survivor_mask)
        remaining_count = count_true(survivor_mask & resize_column(larger_run.survived_mask, run.image_count, False))
        if survivor_count >= _MIN_PLATEAU_SURVIVORS and remaining_count >= _MIN_PLATEAU_SURVIVAL_RATE * survivor_count:
            code = DiagnosticCode.SUCCESS_PLATEAU
            yield Diagnostic(code, larger_run, remaining_count, survivor_count, larger_run.eps, [run])


def _find_late_successes(runs: Sequence[RunResults], epsilons: Sequence[float]) -> Iterator[Diagnostic]:
    """Yield a NOT_CONVERGED diagnostic for each run and eps at which several images were broken late.

    Late means in the last quarter of the most queries that the run spent on an image that stayed unbroken.
    """
    for eps in epsilons:
        applicable_runs = [run for run in runs if run.applies_at(eps)]
        for run in filter(has_query_curve, applicable_runs):
            if run.uses_transforms and not run.rows.stop.match_values(StopReason.CAP).any():
                continue  # It has queried its whole set.
            if run.identity.attack == "auto" and not run.rows.stop.match_values(StopReason.CAP).any():
                continue  # It ended by its own schedule. `summarize_adaptive_attacks` counts its late successes.
            peer_runs = [peer for peer in applicable_runs if run.access_level.is_at_least(peer.access_level)]
            unbroken_mask = run.attacked_mask & ~is_within_eps(compute_min_distances(peer_runs, run.image_count), eps)
            if not unbroken_mask.any():
                continue
            query_count = int(run.rows.queries[unbroken_mask].max())
            success_queries = run.compute_queries_to_success(eps)
            is_late = (success_queries > LATE_QUERY_FRACTION * query_count) & (success_queries <= query_count)
            late_count = count_true(run.attacked_mask & is_late)
            attacked_count = count_true(run.attacked_mask)
            if late_count >= _MIN_AFFECTED_IMAGES and _exceeds_reporting_threshold(late_count, attacked_count):
                code = DiagnosticCode.NOT_CONVERGED
                yield Diagnostic(code, run, late_count, attacked_count, eps, query_count=query_count)
