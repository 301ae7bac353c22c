"""The report's main finding. Each statement names the eps values at which it holds."""

from collections.abc import Sequence, Set
from math import inf, isnan

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.ranking import Ranking, compute_ranking_score
from attack_client.analysis.result_grids import ResultGrid
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.worst_case import WorstCase
from attack_client.engine.norms import format_distance
from attack_client.report.blocks import Paragraph, ParagraphStyle
from attack_client.report.formatting import (
    format_image_fraction,
    format_list,
    format_p_value,
    format_percent,
    format_threat,
    format_threat_norm,
    quote_name,
)
from attack_client.report.quantities import MIN_IMAGES_FOR_INTERVAL, format_estimate
from attack_client.report.ranking_table import build_clean_accuracy, build_score, find_flagged_models
from attack_client.report.summary.leading_range import compare_curves
from zoogate.formatting import format_count


def build_headline(results: ResultSet, grid: ResultGrid, curve_grid: ResultGrid) -> list[Paragraph]:
    """Return the finding of `grid` in one sentence, and then its evidence.

    `curve_grid` has the minimum-norm results of the same threat model and access level, or else is `grid`.
    """
    context = f"{format_threat(grid.threat)}, {grid.access_level} access, {format_count(grid.image_count, 'image')}"
    ranking = grid.main_ranking
    if not ranking.ranked_entries:
        return [Paragraph(f"No model has a complete result ({context}).", ParagraphStyle.HEADLINE)]
    is_comparison = len(ranking.ranked_entries) > 1
    if not ranking.eps:
        headline, evidence = _describe_distance(ranking), []
    elif is_comparison:
        curves = compare_curves(ranking, curve_grid, _format_other_images(grid, curve_grid))
        headline = _describe_best_models(grid, curves.reversal)
        evidence = [_describe_top_two(ranking), curves.evidence]
    elif grid.has_default_epsilons and grid.distance_ranking and grid.distance_ranking.ranked_entries:
        # An eps at the median distance would make the robust accuracy 50% by construction.
        headline, evidence = _describe_distance(grid.distance_ranking), [_describe_clean_accuracy(ranking)]
    else:
        headline = _describe_accuracy(ranking)
        evidence = [_describe_clean_accuracy(ranking), _describe_median_or_scope(grid, curve_grid)]
    sentences = [
        f"Per-image worst case: {context}.",
        *evidence,
        _describe_caveats(ranking, find_flagged_models(results)),
    ]
    return [
        Paragraph(f"{headline}{_format_restrictions(grid)}.", ParagraphStyle.HEADLINE),
        Paragraph(" ".join(filter(None, sentences))),
    ]


def _format_restrictions(grid: ResultGrid) -> str:
    """Return a suffix such as " (targeted, label access only)", or "" for an untargeted white-box attacker.

    A headline is quoted alone, so it must name what makes the attacker weaker.
    """
    restrictions = []
    if grid.threat.target is not None:
        restrictions.append("targeted")
    if grid.threat.kappa:
        restrictions.append(f"κ = {grid.threat.kappa:g}")
    if grid.threat.variant:
        restrictions.append(grid.threat.variant)
    if grid.threat.mask:
        restrictions.append("within a mask")
    if grid.access_level != AccessLevel.GRADIENT and not grid.cases[0].runs[0].uses_transforms:
        restrictions.append(f"{grid.access_level} access only")
    return f" ({', '.join(restrictions)})" if restrictions else ""


def _format_epsilons(rankings: Sequence[Ranking]) -> str:
    """Return text such as "ε = 4/255 and 8/255", with the eps of each of `rankings`."""
    return f"ε = {format_list([format_distance(ranking.eps or 0, ranking.threat.norm) for ranking in rankings])}"


def _format_first_score(ranking: Ranking) -> str:
    """Return the robust accuracy or median distance of the ranking's first model, with its interval."""
    return format_estimate(build_score(ranking.entries[0].case, ranking.threat.norm))


def _describe_distance(ranking: Ranking) -> str:
    """Return the headline clause with the median distance of the first model of a ranking without an eps.

    If the median is infinite or 0, it says instead that the attacks failed, or that most images are misclassified.
    """
    case = ranking.entries[0].case
    norm = format_threat_norm(ranking.threat)
    median = compute_ranking_score(case)
    if median == inf:
        return f"The {norm} attacks on {quote_name(case.model_label)} failed on at least half of the images"
    if median == 0:
        return (
            f"Most images are misclassified by {quote_name(case.model_label)} without an attack, or could not be tested"
        )
    distance = f"{'median ' if case.image_count > 1 else ''}{norm} distance of {_format_first_score(ranking)}"
    return f"{quote_name(case.model_label)} is fooled at {'a' if case.image_count > 1 else 'an'} {distance}"


def _describe_accuracy(ranking: Ranking) -> str:
    """Return the clause with the first model's robust accuracy, the threat model, and any inconclusive images."""
    clause = f"{_describe_first_model(ranking)} at {format_threat_norm(ranking.threat)} {_format_epsilons([ranking])}"
    case = ranking.entries[0].case
    return f"{clause}, counting {_format_inconclusive(case)} as not robust" if case.inconclusive_mask.any() else clause


def _format_inconclusive(case: WorstCase) -> str:
    """Return text such as "5 inconclusive images"."""
    return format_count(count_true(case.inconclusive_mask), "inconclusive image")


def _describe_first_model(ranking: Ranking) -> str:
    """Return the clause that states the first model's robust accuracy; with very few images, their count."""
    case = ranking.entries[0].case
    if case.image_count < MIN_IMAGES_FOR_INTERVAL:
        return (
            f"{quote_name(case.model_label)} is robust on {format_image_fraction(case.robust_count, case.image_count)}"
        )
    return f"{quote_name(case.model_label)} has a robust accuracy of {_format_first_score(ranking)}"


def _describe_clean_accuracy(ranking: Ranking) -> str:
    """Return the sentence with the first model's clean accuracy, or "" if that is unknown."""
    clean_accuracy = build_clean_accuracy(ranking.entries[0].case)
    return "" if isnan(clean_accuracy.value) else f"The clean accuracy is {clean_accuracy}."


def _describe_median_or_scope(grid: ResultGrid, curve_grid: ResultGrid) -> str:
    """Return a sentence with the first model's median distance or, without one, the largest eps that was evaluated."""
    model_label = grid.main_ranking.entries[0].case.model_label
    for entry in curve_grid.distance_ranking.ranked_entries if curve_grid.distance_ranking else []:
        if entry.case.model_label == model_label:
            median = format_estimate(build_score(entry.case, grid.threat.norm))
            return f"The median adversarial distance is {median}{_format_other_images(grid, curve_grid)}."
    return f"Nothing above {_format_epsilons(grid.eps_rankings[-1:])} was evaluated."


def _describe_best_models(grid: ResultGrid, reversal: str) -> str:
    """Return the headline that names the model that is significantly ahead at each summary eps, or says none is.

    `reversal`, such as ", but “b” overtakes it above ε = 0.5", is inserted only if exactly one model is named.
    """
    norm = format_threat_norm(grid.threat)
    rankings = [ranking for ranking in grid.summary_rankings if len(ranking.ranked_entries) > 1]
    rankings_by_best_model = group_by(
        rankings, lambda ranking: ranking.best_model.model_label if ranking.best_model else ""
    )
    undecided_rankings = rankings_by_best_model.pop("", [])
    if not rankings_by_best_model:
        return f"No model is significantly more robust than all others at {norm} {_format_epsilons(rankings)}"
    if len(rankings_by_best_model) > 1:
        parts = [f"{quote_name(label)} at {_format_epsilons(wins)}" for label, wins in rankings_by_best_model.items()]
        sentence = f"The most robust model depends on the {norm} budget: {'; '.join(parts)}"
    else:
        ((label, wins),) = rankings_by_best_model.items()
        sentence = f"{quote_name(label)} is the most robust model at {norm} {_format_epsilons(wins)}{reversal}"
    if undecided_rankings:
        sentence += f"; at {_format_epsilons(undecided_rankings)}, no model is significantly ahead"
    return sentence


def _describe_top_two(ranking: Ranking) -> str:
    """Return the sentence that compares the robust accuracies of the first two models, with its p-value.

    `ranking` must have an eps and two ranked models. If no model has a robust image, the sentence says only that.
    """
    first, second, *_ = ranking.entries
    prefix = f"At {_format_epsilons([ranking])},"
    if first.case.robust_count == 0:
        return f"{prefix} no model has a robust image."
    assert second.test_against_first
    second_score = build_score(second.case, ranking.threat.norm).text
    test = "paired test" if len(ranking.ranked_entries) == 2 else "adjusted paired test"
    comparison = f"against {second_score} for {quote_name(second.case.model_label)}"
    p_value = format_p_value(second.test_against_first.p_value)
    return f"{prefix} {_describe_first_model(ranking)}, {comparison} ({test}, {p_value})."


def _format_other_images(grid: ResultGrid, curve_grid: ResultGrid) -> str:
    """Return " on the first N images" if `curve_grid` is another grid than `grid`, and otherwise ""."""
    return "" if curve_grid is grid else f" on the first {format_count(curve_grid.image_count, 'image')}"


def _describe_caveats(ranking: Ranking, flagged_models: Set[str]) -> str:
    """Return sentences on whether the first model was weakly attacked or is flagged, and which are unfinished.

    A model with inconclusive images gets one too, with its accuracy if those are robust. Return "" if nothing applies.
    """
    case = ranking.entries[0].case
    sentences = []
    if case.depends_on_weak_attacks:
        sentences.append(
            f"The attacks on {quote_name(case.model_label)} were weak, so its robustness may be overestimated."
        )
    elif case.model_label in flagged_models:
        sentences.append(f"{quote_name(case.model_label)} is flagged, so its robustness may be overestimated.")
    if ranking.eps:
        sentences += [
            f"With its {_format_inconclusive(entry.case)}, {quote_name(entry.case.model_label)} could reach "
            f"{format_percent(entry.case.unbroken_mask.mean())}."
            for entry in ranking.ranked_entries
            if entry.case.inconclusive_mask.any()
        ]
    unranked_labels = [quote_name(entry.case.model_label) for entry in ranking.entries if not entry.rank]
    if unranked_labels:
        sentences.append(f"Unfinished, and not compared: {format_list(unranked_labels)}.")
    return " ".join(sentences)
