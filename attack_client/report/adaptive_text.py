"""Describes what `auto`, `auto-score` and `auto-label` diagnosed, and how far they converged."""

from typing import NamedTuple

from attack_client.analysis.adaptive_attacks import AdaptiveAttackSummary
from attack_client.engine.result import Diagnosis
from zoogate.formatting import format_count

NOT_RECORDED = "not recorded"


class DiagnosisDescription(NamedTuple):
    meaning: str
    response: str  # What the attack does about it.


# The keys are stored values, which may come from another version of zoogate.
DIAGNOSIS_DESCRIPTIONS: dict[str, DiagnosisDescription] = {
    Diagnosis.ZERO_GRADIENT: DiagnosisDescription("A gradient was zero.", "Used smoothed gradients and random search."),
    Diagnosis.UNRELIABLE_GRADIENT: DiagnosisDescription(
        "Gradients did not predict the loss change of their own steps.", "Used smoothed gradients and random search."
    ),
    Diagnosis.NOT_CONVERGED: DiagnosisDescription("The loss was still increasing at the last step.", "Ran more steps."),
    Diagnosis.RESTARTS_DISAGREE: DiagnosisDescription(
        "Restarts from different points ended at different losses.", "Ran more restarts."
    ),
    Diagnosis.BPDA_STRONGER: DiagnosisDescription(
        "BPDA gradients increased the loss more than the model's own gradients.", "Continued with BPDA gradients."
    ),
    Diagnosis.UNDEFENDED_STRONGER: DiagnosisDescription(
        "Gradients of the undefended base model increased the loss more than the model's own gradients.",
        "Continued with the base model's gradients.",
    ),
    Diagnosis.BLACK_BOX_STRONGER: DiagnosisDescription(
        "A gradient-free search increased the loss as much as gradients did.",
        "Gave the black-box search its full query budget.",
    ),
    Diagnosis.COARSE_SCORES: DiagnosisDescription(
        "The scores had too few distinct values to guide a search.",
        "Searched near the decision boundary, or by labels.",
    ),
    Diagnosis.MARGIN_JUMP: DiagnosisDescription(
        "The margin stayed large right up to the decision boundary.", "Switched to a label-only attack."
    ),
    Diagnosis.MANIPULATED_SCORES: DiagnosisDescription(
        "The top score appeared to be post-processed to mislead attacks.",
        "Also optimized objectives that ignore the top score.",
    ),
    Diagnosis.REJECTED_QUERIES: DiagnosisDescription(
        "A detector rejected a query.", "Learned how far apart queries must be, and kept them that far apart."
    ),
    Diagnosis.STALLED: DiagnosisDescription(
        "The search stopped improving.", "Restarted from new points, or switched to a label-only attack."
    ),
}


def describe_diagnosis(diagnosis: str) -> DiagnosisDescription:
    """Return what `diagnosis` means and how the attack responded; a placeholder for an unknown one."""
    return DIAGNOSIS_DESCRIPTIONS.get(diagnosis, DiagnosisDescription("Unknown to this version of zoogate.", ""))


def format_effort(summary: AdaptiveAttackSummary) -> str:
    """Return the run's `--effort`, such as "thorough", plus " (limited)" if an option like `--queries` is reduced."""
    effort = summary.effort or NOT_RECORDED
    return f"{effort} (limited)" if summary.run.weaknesses.reduced_options else effort


def format_convergence(summary: AdaptiveAttackSummary) -> str:
    """Return a clause on the last queries: how many images they broke or, without an eps, their distance reduction."""
    if summary.late_successes:
        midpoint_query, broken_count = summary.late_successes
        images = format_count(broken_count, "image")
        return f"{images} broken in the last half of the survivors' queries (after query {midpoint_query:,})"
    if summary.late_distance_reduction == 1:
        return "most images had no adversarial example before the last quarter of their queries"
    if summary.late_distance_reduction is not None:
        reduction = summary.late_distance_reduction
        return f"the last quarter of the queries reduced the distance by a median of {reduction:.1%}"
    return "no survivors" if summary.run.eps else "no adversarial examples"


def format_adaptive_summary(summary: AdaptiveAttackSummary) -> str:
    """Return the effort, the diagnostics and the convergence in one line."""
    findings = []
    if summary.run.manifest.masking_operators:
        findings.append("gradient masking was found")
    if summary.effort is None:
        return "; ".join([f"effort and diagnostics {NOT_RECORDED}", *findings, format_convergence(summary)])
    if summary.diagnoses:
        counts = [f"{count.diagnosis} on {format_count(count.image_count, 'image')}" for count in summary.diagnoses]
        findings.append(", ".join(counts))
    diagnostics = "; ".join(findings) or "no diagnostics fired"
    return f"effort {format_effort(summary)}; {diagnostics}; {format_convergence(summary)}"
