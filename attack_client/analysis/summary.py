"""Computes the headline numbers of summary.json."""

from math import isfinite

from attack_client.analysis.columns import count_true
from attack_client.analysis.corruption_accuracy import CorruptionAccuracy, list_corruption_accuracies
from attack_client.analysis.detector import summarize_detector
from attack_client.analysis.diagnostics import find_diagnostics
from attack_client.analysis.intervals import compute_median, compute_proportion_interval
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import NamedTarget, ThreatKey
from attack_client.analysis.threat_cases import list_threat_cases
from attack_client.analysis.threat_profile import ThreatProfile, list_threat_profiles
from attack_client.analysis.worst_case import WorstCase
from attack_client.storage.summary_file import (
    CorruptionSummary,
    GateResult,
    ResultSummary,
    Summary,
    ThreatModelSummary,
    UnionSummary,
)
from zoogate.version import get_version


def build_summary(results: ResultSet, gate: GateResult | None) -> Summary:
    """Return the contents of summary.json for `results`, which are of one directory. `gate` is stored unchanged."""
    manifest = results.studies[0] if results.studies else results.runs[0].manifest
    return Summary(
        version=get_version(),
        kind="study" if results.studies else "run",
        started=manifest.started,
        data=manifest.data_name,
        complete=all(run.is_complete for run in results.runs),
        results=[
            _summarize_case(results, threat, case)
            for threat, _, cases in list_threat_cases(results)
            for case in cases
            if case.image_count
        ],
        corruptions=list(map(_summarize_corruptions, list_corruption_accuracies(results))),
        unions=list(map(_summarize_union, list_threat_profiles(results))),
        unavailable_models=list(results.unavailable_models),
        gate=gate,
    )


def summarize_threat_model(threat: ThreatKey, case: WorstCase) -> ThreatModelSummary:
    """Return the threat model of `case` as summary.json stores it.

    It prefers a run's own eps to `case.eps`, which is rounded, so that it compares equal to a value such as 8 / 255.
    """
    exact_epsilons = (run.identity.eps for run in case.runs if run.eps and not threat.normalised)
    return ThreatModelSummary(
        norm=threat.norm,
        eps=next(exact_epsilons, case.eps),
        normalised=threat.normalised,
        target=threat.target,
        kappa=threat.kappa,
        pixels=threat.pixels,
        variant=threat.variant,
        mask=threat.mask,
        target_name=threat.target.name if isinstance(threat.target, NamedTarget) else "",
    )


def _summarize_corruptions(accuracy: CorruptionAccuracy) -> CorruptionSummary:
    """Return the entry of summary.json for one model's accuracies under corruptions."""
    return CorruptionSummary(
        model=accuracy.run.model_label,
        source=accuracy.source,
        image_count=accuracy.run.image_count,
        mean_accuracy=accuracy.mean,
        mean_accuracy_interval=accuracy.mean_interval,
        accuracy=accuracy.get_kind_accuracies(),
    )


def _summarize_union(profile: ThreatProfile) -> UnionSummary:
    """Return the summary.json entry of the robust accuracy over all threat models of `profile` at once."""
    counts = profile.union_robust_count, profile.image_count
    return UnionSummary(
        model=profile.model_label,
        threat_models=[summarize_threat_model(threat, case) for threat, case in profile.cases.items()],
        omitted_norms=profile.omitted_norms,
        image_count=profile.image_count,
        robust_accuracy=profile.union_robust_count / profile.image_count if profile.has_result else None,
        robust_accuracy_interval=compute_proportion_interval(*counts) if profile.has_result else None,
        weak_attack=profile.depends_on_weak_attacks,
    )


def _summarize_case(results: ResultSet, threat: ThreatKey, case: WorstCase) -> ResultSummary:
    """Return the summary.json entry of one model at one threat model and access level.

    With unfinished images its accuracies are None, because the finished images are not a random sample.
    """
    clean_accuracy = robust_accuracy = interval = median_distance = None
    if case.has_result and case.is_labelled:
        clean_accuracy = count_true(~case.misclassified_mask) / case.image_count
    if case.has_result and case.eps:
        robust_accuracy = case.robust_accuracy
        interval = compute_proportion_interval(case.robust_count, case.image_count)
    # An attack at a fixed eps stops at its first example, whose distance is not a minimum.
    is_min_norm = case.eps is None or case.min_norm_mask.all()
    if case.has_result and is_min_norm and isfinite(compute_median(case.min_norm_distances)):
        median_distance = compute_median(case.min_norm_distances)
    diagnostics = (item for item in find_diagnostics(results) if item.run.model_label == case.model_label)
    return ResultSummary(
        model=case.model_label,
        fingerprint=case.runs[0].identity.fingerprint,
        access=case.access_level,
        threat_model=summarize_threat_model(threat, case),
        attacks=list(dict.fromkeys(run.identity.attack for run in case.runs)),
        image_count=case.image_count,
        clean_accuracy=clean_accuracy,
        robust_accuracy=robust_accuracy,
        robust_accuracy_interval=interval,
        median_distance=median_distance,
        unfinished_count=count_true(case.unfinished_mask),
        inconclusive_count=count_true(case.inconclusive_mask),
        weak_attack=case.depends_on_weak_attacks,
        diagnostics=sorted(diagnostic.code for diagnostic in diagnostics),
        detector=summarize_detector(case.runs),
    )
