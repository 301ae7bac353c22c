"""Pairs each result of a baseline with a result of a candidate, or finds out why they are not comparable.

The candidate's rows are not needed, so this also works on an initialized directory before its first query.
"""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from attack_client.analysis.attack_comparison import is_at_least_as_strong
from attack_client.analysis.columns import group_by, round_eps
from attack_client.analysis.image_matching import ImageKey, UnmatchedImage, list_image_keys, match_images
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.analysis.threat_cases import compute_threat_cases, list_threat_cases
from attack_client.analysis.worst_case import WorstCase, compute_worst_case
from attack_client.data import Dataset
from zoogate.arrays import Ints

type _KeyReader = Callable[[RunResults], list[ImageKey | None]]


class BaselineCase(NamedTuple):
    """One result of the baseline: a model's worst case at one threat model, eps and access level."""

    threat: ThreatKey
    case: WorstCase
    has_derived_eps: bool  # The threat model has no eps, and `case` is at the median distance.
    other_levels: frozenset[str]  # The access levels of the model's other cases at the same eps.


class MismatchReason(StrEnum):
    """Why a baseline's result has no comparable result in the candidate. The values are error codes."""

    MISSING_MODEL = "baseline_model_missing"
    MISSING_THREAT_MODEL = "baseline_threat_model_missing"
    MISSING_ACCESS_LEVEL = "baseline_access_level_missing"
    DIFFERENT_IMAGES = "baseline_images_differ"
    DIFFERENT_CORRUPTIONS = "baseline_corruptions_differ"


class Mismatch(NamedTuple):
    reason: MismatchReason
    baseline: BaselineCase
    image: UnmatchedImage | None = None  # For DIFFERENT_IMAGES.


@dataclass(frozen=True)
class CasePair:
    """A baseline's case, and the candidate's case that it is compared with."""

    baseline: BaselineCase
    candidate: WorstCase
    # The compared images, as indices of the two cases. A case omits the images whose label is their target.
    baseline_indices: Ints
    candidate_indices: Ints
    stronger_runs: list[RunResults]  # The baseline's runs that no run of the candidate replaces.


def list_baseline_cases(baseline: ResultSet) -> list[BaselineCase]:
    """Return the worst case of each model, threat model, eps and access level of `baseline` that has images.

    A threat model without an eps is evaluated at the median of the case's finite distances, if it has any.
    """
    baseline_cases = []
    for threat, eps, cases in list_threat_cases(baseline):
        for case in cases:
            other_cases = (other for other in cases if other.model_label == case.model_label and other is not case)
            other_levels = frozenset(other.access_level for other in other_cases)
            distances = case.distances[~case.misclassified_mask & np.isfinite(case.distances)]
            median_case = None
            if eps is None and len(distances):
                median_case = compute_worst_case(case.runs, case.access_level, round_eps(float(np.median(distances))))
            if case.image_count:
                baseline_cases.append(BaselineCase(threat, median_case or case, bool(median_case), other_levels))
    return baseline_cases


def pair_cases(baseline: ResultSet, candidate: ResultSet, datasets: Mapping[str, Dataset]) -> list[CasePair | Mismatch]:
    """Return a pair or a mismatch for each case of `baseline`.

    `datasets` maps a cell hash to its data, to identify the images of the candidate's runs that have no rows yet.
    """

    @cache
    def read_candidate_keys(run: RunResults) -> list[ImageKey | None]:
        """Return the image keys of a candidate's run, from its dataset if `datasets` has it.

        An image that cannot be identified has the key None.
        """
        return list_image_keys(run, datasets.get(run.manifest.cell))

    runs_by_model = _group_by_baseline_model(baseline, candidate)
    outcomes: list[CasePair | Mismatch] = []
    for baseline_case in list_baseline_cases(baseline):
        model_runs = runs_by_model.get(baseline_case.case.model_label)
        if model_runs:
            outcomes.append(_pair_case(baseline_case, model_runs, read_candidate_keys))
        else:
            outcomes.append(Mismatch(MismatchReason.MISSING_MODEL, baseline_case))
    return outcomes


def get_largest_run(case: WorstCase) -> RunResults:
    """Return the run with the most images among those at exactly the access level of `case`."""
    level_runs = (run for run in case.runs if run.access_level == case.access_level)
    return max(level_runs, key=lambda run: run.image_count)


def _group_by_baseline_model(baseline: ResultSet, candidate: ResultSet) -> dict[str, list[RunResults]]:
    """Group the candidate's attack runs by the label of the baseline's model that they are compared with.

    Labels must be equal, but if each side has one model, the two are paired whatever their labels. The exception is two
    suites that both name their model, since those names do not come from a checkpoint's file.
    """
    runs_by_model = group_by(candidate.attack_runs, lambda run: run.model_label)
    baseline_labels = {run.model_label for run in baseline.attack_runs}
    has_sole_models = len(runs_by_model) == len(baseline_labels) == 1
    if has_sole_models and not (_has_suite_models(baseline) and _has_suite_models(candidate)):
        return {baseline_labels.pop(): candidate.attack_runs}
    return runs_by_model


def _has_suite_models(results: ResultSet) -> bool:
    """Return whether the suite file of any study in `results` has a `models` key."""
    return any(key.strip().lower() == "models" for study in results.studies for key in tomllib.loads(study.suite_text))


def _pair_case(baseline: BaselineCase, model_runs: list[RunResults], read_keys: _KeyReader) -> CasePair | Mismatch:
    """Pair `baseline` with a case of the candidate's `model_runs` at the same threat model and eps.

    The first case in the order of `_sort_by_access_level` with the same images and attacks as strong is used. Without
    one, return the outcome for the first case: a Mismatch, or a pair with `stronger_runs`.
    """
    threat = baseline.threat._replace(dataset_label="")
    threat_runs = [run for run in model_runs if run.threat._replace(dataset_label="") == threat]
    level_cases = compute_threat_cases(threat, baseline.case.eps, threat_runs).cases
    if not level_cases:
        return Mismatch(MismatchReason.MISSING_THREAT_MODEL, baseline)

    baseline_keys = list_image_keys(get_largest_run(baseline.case))
    outcomes = []
    for case in _sort_by_access_level(baseline, level_cases):
        outcome = _pair_images(baseline, case, match_images(baseline_keys, read_keys(get_largest_run(case))))
        if isinstance(outcome, CasePair) and not outcome.stronger_runs:
            return outcome
        outcomes.append(outcome)
    return outcomes[0] if outcomes else Mismatch(MismatchReason.MISSING_ACCESS_LEVEL, baseline)


def _sort_by_access_level(baseline: BaselineCase, level_cases: list[WorstCase]) -> list[WorstCase]:
    """Return the case at the baseline's access level, then those above it, then those below it.

    A higher level at which the baseline has a case of its own is omitted: an unchanged model would regress at it.
    """
    level = baseline.case.access_level
    higher_cases = [
        case
        for case in reversed(level_cases)
        if case.access_level.is_at_least(level) and case.access_level not in baseline.other_levels
    ]
    return higher_cases + [case for case in level_cases if not case.access_level.is_at_least(level)]


def _pair_images(baseline: BaselineCase, candidate: WorstCase, samples: Ints | UnmatchedImage) -> CasePair | Mismatch:
    """Pair the images that two cases share, or return the mismatch.

    `samples` has the candidate's sample for each sample of the baseline, or is the image that the candidate lacks. The
    baseline's inconclusive images are excluded, because they would count as gained and offset lost images.
    """
    if isinstance(samples, UnmatchedImage):
        return Mismatch(MismatchReason.DIFFERENT_IMAGES, baseline, samples)
    baseline_digests = {run.identity.corruption_digest for run in baseline.case.runs}
    if baseline_digests != {run.identity.corruption_digest for run in candidate.runs}:
        return Mismatch(MismatchReason.DIFFERENT_CORRUPTIONS, baseline)
    index_by_sample = np.full(get_largest_run(candidate).image_count, -1)
    index_by_sample[candidate.sample_indices] = np.arange(candidate.image_count)
    candidate_indices = index_by_sample[samples[baseline.case.sample_indices]]
    baseline_indices = np.flatnonzero((candidate_indices >= 0) & ~baseline.case.inconclusive_mask)
    if len(baseline_indices) == 0:
        return Mismatch(MismatchReason.MISSING_THREAT_MODEL, baseline)
    stronger_runs = _find_stronger_runs(baseline.case, candidate, samples)
    return CasePair(baseline, candidate, baseline_indices, candidate_indices[baseline_indices], stronger_runs)


def _find_stronger_runs(baseline: WorstCase, candidate: WorstCase, candidate_samples: Ints) -> list[RunResults]:
    """Return the baseline's runs for which the candidate has no attack as strong, on all of the same images.

    `candidate_samples[i]` is the candidate's sample index of the baseline's sample i.
    """
    stronger_runs = []
    for baseline_run in baseline.runs:
        last_sample = candidate_samples[: baseline_run.image_count].max()
        covering_runs = (run for run in candidate.runs if run.image_count > last_sample)
        if not any(is_at_least_as_strong(run, baseline_run) for run in covering_runs):
            stronger_runs.append(baseline_run)
    return stronger_runs
