"""The first page of one model's evaluation under many threat models, or under corruptions alone."""

from attack_client.analysis.corruption_accuracy import CorruptionAccuracy, list_corruption_accuracies
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.threat_profile import ThreatProfile, list_threat_profiles
from attack_client.report.blocks import Block, Paragraph, ParagraphStyle
from attack_client.report.formatting import format_percent, format_threat_constraint, quote_name
from attack_client.report.quantities import build_proportion, format_estimate
from attack_client.report.sections.corruptions import build_corruption_blocks, build_mean_accuracy
from attack_client.report.sections.profile import build_profile_table, build_union_accuracy, format_omitted_norms
from zoogate.formatting import format_count

_MIN_NORMS_FOR_FIRST_PAGE = 3


def select_main_profile(results: ResultSet) -> ThreatProfile | None:
    """Return the profile for the first page if only one model was attacked, on one dataset, in at least 3 norms.

    Otherwise return None.
    """
    profiles = list_threat_profiles(results)
    is_sole_profile = len(profiles) == 1 and len({run.model_label for run in results.attack_runs}) == 1
    return profiles[0] if is_sole_profile and profiles[0].norm_count >= _MIN_NORMS_FOR_FIRST_PAGE else None


def select_main_corruptions(results: ResultSet) -> CorruptionAccuracy | None:
    """Return the corruptions that the first page shows: those of a sole run, or the only ones of the main profile.

    Otherwise return None.
    """
    accuracies = list_corruption_accuracies(results)
    is_prominent = len(results.attack_runs) == 1 or select_main_profile(results)
    return accuracies[0] if is_prominent and len(accuracies) == 1 else None


def build_profile_blocks(results: ResultSet) -> list[Block]:
    """Return the tables of the main profile and the main corruptions; none if `results` has neither."""
    profile, corruptions = select_main_profile(results), select_main_corruptions(results)
    return [
        *([build_profile_table(profile)] if profile else []),
        *(build_corruption_blocks(corruptions) if corruptions else []),
    ]


def build_profile_headline(profile: ThreatProfile, corruptions: CorruptionAccuracy | None) -> list[Paragraph]:
    """Return a headline with the robust accuracy under all threat models at once, and a paragraph of evidence.

    That names the threat models with the lowest accuracy, and has the mean of any `corruptions`. An unfinished profile
    gets only a headline that says so.
    """
    model, threat_count = quote_name(profile.model_label), len(profile.cases)
    if not profile.has_result:
        return [
            Paragraph(f"{model} has no complete result under {threat_count} threat models.", ParagraphStyle.HEADLINE)
        ]
    accuracy = format_estimate(build_union_accuracy(profile))
    min_count = min(case.robust_count for case in profile.cases.values())
    min_accuracy = format_percent(min_count / profile.image_count)
    worst_threats = [
        format_threat_constraint(threat, case.eps)
        for threat, case in profile.cases.items()
        if case.robust_count == min_count
    ]
    other_threats = f"; and at {len(worst_threats) - 2} more" if len(worst_threats) > 2 else ""
    sentences = [
        f"Per-image worst case on {format_count(profile.image_count, 'image')}.",
        f"The lowest single result is {min_accuracy}, at {'; and at '.join(worst_threats[:2])}{other_threats}.",
    ]
    if corruptions:
        sentences.append(f"The mean accuracy under corruptions is {build_mean_accuracy(corruptions)}.")
    if profile.depends_on_weak_attacks:
        sentences.append("Some attacks were weak, so robustness may be overestimated.")
    if any(case.inconclusive_mask.any() for case in profile.cases.values()):
        sentences.append("Some images were inconclusive, and count as not robust.")
    headline = f"{model} has a robust accuracy of {accuracy} under the union of {threat_count} threat models"
    if profile.omitted_norms:
        headline += f", without {format_omitted_norms(profile)}"
        sentences.append(f"No attack ran under {format_omitted_norms(profile)}, which could lower the union.")
    return [Paragraph(f"{headline}.", ParagraphStyle.HEADLINE), Paragraph(" ".join(sentences))]


def build_corruptions_headline(accuracy: CorruptionAccuracy) -> list[Paragraph]:
    """Return a headline with the mean accuracy under corruptions, and a paragraph of evidence.

    That has the worst kind, and the fraction of images that are correct under every kind and severity.
    """
    run, kind_means = accuracy.run, accuracy.accuracies.mean(axis=1)
    mean, worst_kind = format_estimate(build_mean_accuracy(accuracy)), accuracy.kinds[kind_means.argmin()]
    worst_case = build_proportion(int(run.survived_mask.sum()), run.image_count)
    headline = f"{quote_name(run.model_label)} has a mean accuracy of {mean} under corruptions: {run.threat.variant}."
    evidence = (
        f"The worst kind is {worst_kind.replace('_', ' ')}, at {format_percent(kind_means.min())}. The robust "
        f"accuracy, for which an image must be correct under every kind and severity, is {worst_case}."
    )
    return [Paragraph(headline, ParagraphStyle.HEADLINE), Paragraph(evidence)]
