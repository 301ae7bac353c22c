"""What limits the report's claims. Each kind of limit is one item, however many models it affects."""

from collections.abc import Iterable, Iterator, Sequence

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.adaptive_attacks import ADAPTIVE_ATTACKS
from attack_client.analysis.columns import group_by
from attack_client.analysis.diagnostics import find_diagnostics
from attack_client.analysis.result_grids import ResultGrid, build_result_grids, select_main_grids
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.worst_case import WorstCase
from attack_client.report.blocks import BulletList
from attack_client.report.diagnostic_text import DIAGNOSTIC_TITLES
from attack_client.report.formatting import format_list, quote_name
from attack_client.report.quantities import MIN_IMAGES_FOR_INTERVAL
from attack_client.report.text import has_chance_level_accuracy
from attack_client.storage.reconciliation_file import load_reconciliation
from zoogate.formatting import format_count

_MAX_LISTED_DIAGNOSTICS = 2

type _Limit = tuple[str, str]  # A label and its text.


def build_limits(results: ResultSet) -> BulletList:
    """Return the list of caveats on the report's claims: those of these results, then those of every evaluation.

    The former include unfinished runs and weak attacks; the latter are the upper bound, sampling error and scope.
    """
    grids = build_result_grids(results)
    limits = [*_generate_missing_results(results), *_generate_data_limits(results)]
    if grids:
        limits += _generate_attack_limits(results, [case for grid in grids for case in grid.cases])
        limits += _generate_general_limits(select_main_grids(results))
    elif not results.attack_runs:
        limits.append(("No attack:", "Nothing here bounds the robustness from above."))
    return BulletList(limits)


def _format_models(labels: Iterable[str]) -> str:
    """Return the distinct model `labels`, quoted, as a list in prose."""
    return format_list([quote_name(label) for label in dict.fromkeys(labels)])


def _generate_missing_results(results: ResultSet) -> Iterator[_Limit]:
    """Yield a label and a text for unfinished runs, for unavailable models, and for a ledger mismatch, if any."""
    unfinished_count = sum(not run.is_complete for run in results.runs)
    if unfinished_count:
        text = f"{unfinished_count:,} of {format_count(len(results.runs), 'run')}. "
        text += "A model with unfinished images has no rank."
        if any(run.pending_mask.any() for run in results.runs):
            text += " Repeat the command to resume."
        yield "Unfinished:", text
    if results.unavailable_models:
        yield "Unavailable:", f"{_format_models(results.unavailable_models)} could not be loaded (see Method)."
    reconciliations = map(load_reconciliation, results.directories)
    if any(reconciliation and reconciliation.problems for reconciliation in reconciliations):
        yield "Ledger mismatch:", "The query counts contradict the server's ledger (see Query reconciliation)."


def _generate_data_limits(results: ResultSet) -> Iterator[_Limit]:
    """Yield a label and a text for unlabelled images, and for clean accuracy at chance level, if any."""
    if not all(run.manifest.is_labelled for run in results.runs):
        yield "Unlabelled images:", "A model's clean prediction is used as the label, so it may be wrong yet robust."
    chance_models = _format_models(run.model_label for run in results.runs if has_chance_level_accuracy(run))
    if chance_models:
        yield "Chance level:", f"The clean accuracy of {chance_models} is no better than chance (see Warnings)."


def _generate_attack_limits(results: ResultSet, cases: Sequence[WorstCase]) -> Iterator[_Limit]:
    """Yield a label and a text for each reason to doubt the attacks: flagged, weak, inconclusive, or no gradients."""
    diagnostics_by_code = group_by(find_diagnostics(results), lambda diagnostic: diagnostic.code)
    findings = [
        f"{DIAGNOSTIC_TITLES[code]} ({_format_models(diagnostic.run.model_label for diagnostic in diagnostics)})"
        for code, diagnostics in diagnostics_by_code.items()
    ]
    if findings:
        listed_findings = format_list(findings, _MAX_LISTED_DIAGNOSTICS + 1)
        yield "Flagged:", f"Robustness may be overestimated, because {listed_findings}. See Warnings."

    weak_cases = [case for case in cases if case.depends_on_weak_attacks]
    if weak_cases:
        levels = format_list(list(dict.fromkeys(str(case.access_level) for case in weak_cases)), len(AccessLevel))
        models = _format_models(case.model_label for case in weak_cases)
        yield (
            "Weak attack:",
            f"With {levels} access, the attacks on {models} were weak, and may overestimate robustness.",
        )

    inconclusive_cases = (case for case in cases if case.has_result and case.inconclusive_mask.any())
    inconclusive_models = _format_models(case.model_label for case in inconclusive_cases)
    if inconclusive_models:
        yield "Inconclusive:", f"No attack could test some images of {inconclusive_models}. They count as not robust."

    white_box_models = {case.model_label for case in cases if case.access_level == AccessLevel.GRADIENT}
    attacked_models = (case.model_label for case in cases if not case.runs[0].uses_transforms)
    black_box_models = _format_models(label for label in attacked_models if label not in white_box_models)
    if black_box_models:
        yield "No white-box attack:", f"An attacker with the weights of {black_box_models} may break more images."


def _generate_general_limits(main_grids: Sequence[ResultGrid]) -> Iterator[_Limit]:
    """Yield a label and a text for each limit of every evaluation: an upper bound, sampling error, and scope."""
    main_cases = [entry.case for entry in main_grids[0].main_ranking.entries]
    attack_sets = {frozenset(run.identity.attack for run in case.runs) for case in main_cases}
    text = "A stronger attack could lower any robust accuracy here."
    if len(attack_sets) > 1:
        text += " The models were evaluated with different attacks, which may affect their order."
    if main_cases[0].runs[0].uses_transforms:
        text = "Transforms between or beyond those that were queried could lower any robust accuracy here."
    elif not any(attacks.intersection(ADAPTIVE_ATTACKS) for attacks in attack_sets):
        text += " The main result includes none of the adaptive attacks, such as auto."
    yield "Upper bound:", text
    if main_grids[0].image_count < MIN_IMAGES_FOR_INTERVAL:
        yield "Sampling:", "There are too few images to estimate an accuracy on other images."
    else:
        yield "Sampling:", "The intervals assume a random sample of images, and do not cover retraining or other data."
    text = "Nothing follows for any other threat model."
    if not all(grid.distance_ranking for grid in main_grids):
        text += " A run with a fixed ε does not show how fast the accuracy falls beyond it."
    yield "Scope:", text
