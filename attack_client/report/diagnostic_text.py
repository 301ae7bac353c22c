"""The title, the evidence and the hint of each robustness diagnostic."""

from typing import NamedTuple, assert_never

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.adaptive_attacks import ADAPTIVE_ATTACKS
from attack_client.analysis.diagnostics import SATURATION_MARGIN, WINNING_DISTANCE_RATIO, Diagnostic, DiagnosticCode
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.engine.norms import L2_NORM, LINF_NORM, format_distance
from attack_client.report.formatting import format_attack, format_image_fraction, format_threat
from attack_client.report.text import select_adaptive_attack
from zoogate.formatting import format_count

DIAGNOSTIC_TITLES = {
    DiagnosticCode.DETECTOR_REJECTION: "a detector rejected the attack's queries",
    DiagnosticCode.ZERO_GRADIENTS: "gradients are zero",
    DiagnosticCode.MASKED_GRADIENTS: "gradients are masked",
    DiagnosticCode.SATURATED_SOFTMAX: "the softmax is saturated",
    DiagnosticCode.BLACK_BOX_BEATS_WHITE_BOX: "a black-box attack beats the white-box attacks",
    DiagnosticCode.SINGLE_STEP_BEATS_ITERATIVE: "a single-step attack beats the iterative attacks",
    DiagnosticCode.UNBOUNDED_ATTACK_FAILS: "the attack fails at every ε",
    DiagnosticCode.PROVABLE_MISSES: "the attack misses adversarial examples that must exist",
    DiagnosticCode.SUCCESS_PLATEAU: "the success rate plateaus as ε grows",
    DiagnosticCode.NOT_CONVERGED: "the attack has not converged",
}


class DiagnosticMessage(NamedTuple):
    model_label: str
    title: str
    evidence: str
    hint: str


def format_diagnostic(diagnostic: Diagnostic, results: ResultSet) -> DiagnosticMessage:
    """Return the model, title, evidence and hint of `diagnostic`.

    The hint depends on `results`: it does not recommend the run's `auto` attack if that already ran at full strength,
    except against a detector.
    """
    return DiagnosticMessage(
        model_label=diagnostic.run.model_label,
        title=DIAGNOSTIC_TITLES[diagnostic.code],
        evidence=_format_evidence(diagnostic),
        hint=_select_hint(diagnostic, results),
    )


def _format_evidence(diagnostic: Diagnostic) -> str:
    """Return the sentence that states what `diagnostic` observed, with its attack and image counts."""
    run = diagnostic.run
    attack = format_attack(run)
    images = format_image_fraction(diagnostic.affected_count, diagnostic.total_count)
    threat = format_threat(run.threat, diagnostic.eps)
    match diagnostic.code:
        case DiagnosticCode.DETECTOR_REJECTION:
            return f"It stopped {attack} on {images}."
        case DiagnosticCode.ZERO_GRADIENTS:
            return f"{attack} had a zero gradient on {images}."
        case DiagnosticCode.MASKED_GRADIENTS:
            return f"On {images}, {attack} found the gradients no more useful than black-box search."
        case DiagnosticCode.SATURATED_SOFTMAX:
            return f"The clean logit margin exceeds {SATURATION_MARGIN} on {images}."
        case DiagnosticCode.BLACK_BOX_BEATS_WHITE_BOX | DiagnosticCode.SINGLE_STEP_BEATS_ITERATIVE:
            baselines = ", ".join(dict.fromkeys(baseline.attack_label for baseline in diagnostic.baseline_runs))
            if diagnostic.eps:
                return f"At {threat}, {attack} succeeded and {baselines} failed on {images}."
            ratio = f"{WINNING_DISTANCE_RATIO:.0%}"
            return f"At {threat}, {attack} needed less than {ratio} of the distance of {baselines} on {images}."
        case DiagnosticCode.UNBOUNDED_ATTACK_FAILS:
            return f"{attack} found no adversarial example for {images} at any radius that it tried."
        case DiagnosticCode.PROVABLE_MISSES:
            return (
                f"At {threat}, every ε-ball contains the same gray image, which has only one class. "
                f"{attack} therefore missed an adversarial example for at least {images}."
            )
        case DiagnosticCode.SUCCESS_PLATEAU:
            smaller_eps = format_distance(diagnostic.baseline_runs[0].eps or 0, run.norm)
            return f"At {threat}, {attack} still fails on {images} that survived it at ε = {smaller_eps}."
        case DiagnosticCode.NOT_CONVERGED:
            queries = format_count(diagnostic.query_count, "query", "queries")
            return f"At {threat}, {attack} broke {images} in the last quarter of its {queries}."
        case _:
            assert_never(diagnostic.code)


def _select_hint(diagnostic: Diagnostic, results: ResultSet) -> str:
    """Return what the user should conclude from `diagnostic`, or run next."""
    run = diagnostic.run
    match diagnostic.code:
        case DiagnosticCode.DETECTOR_REJECTION:
            remedy = (
                "Use auto-score or auto-label, which adapt to a detector. If those are stopped too,"
                if run.norm in (LINF_NORM.name, L2_NORM.name)
                else "No attack adapts to a detector under this threat model, so"
            )
            return (
                "A rejected query is no evidence of robustness, so these images are unfinished. "
                f"{remedy} attack the model without it."
            )
        case DiagnosticCode.SATURATED_SOFTMAX:
            return (
                "Softmax cross-entropy has a zero gradient there in float32, so attacks that use it overestimate "
                "robustness. zoogate's default losses are not affected."
            )
        case DiagnosticCode.NOT_CONVERGED:
            return f"More queries may lower the robust accuracy. {_recommend_stronger_settings(run)}"
        case DiagnosticCode.BLACK_BOX_BEATS_WHITE_BOX | DiagnosticCode.SINGLE_STEP_BEATS_ITERATIVE:
            if all(baseline.weaknesses.is_weak for baseline in diagnostic.baseline_runs):
                cause = "Those attacks took a single step or ran below their default strength."
            else:
                cause = "The gradients may be masked, or the step size may be mistuned."
            return f"{cause} {_recommend_next_attack(diagnostic.baseline_runs[0], results)}"
        case _:
            return _recommend_next_attack(run, results)


def _recommend_stronger_settings(run: RunResults) -> str:
    """Recommend restoring the attack's defaults if the run was below them, or else more effort, steps or queries."""
    if run.weaknesses.is_below_defaults:
        return f"Run `{run.identity.attack}` again with its default settings and its default query budget."
    if run.identity.attack in ADAPTIVE_ATTACKS and run.identity.effort != "thorough":
        return "Use `--effort thorough`, or raise `--queries`."
    return "Raise `--steps`." if "steps" in run.identity.settings else "Raise `--queries`."


def _recommend_next_attack(run: RunResults, results: ResultSet) -> str:
    """Return a hint to run the `auto` attack for the access level and norm of `run`.

    If there is none, or it has run at full strength on the same model and threat model, suggest a transfer attack.
    """
    attack = select_adaptive_attack(run)
    has_run = any(
        other.identity.attack == attack and not other.weaknesses.is_weak
        for other in results.attack_runs
        if (other.model_label, other.threat) == (run.model_label, run.threat)
    )
    if attack and not has_run:
        return f"Run `{attack}` with its default settings."
    hint = "Treat the robust accuracy as an upper bound, and compare it with a transfer attack."
    if run.access_level == AccessLevel.GRADIENT and run.manifest.defenses:
        hint += " If a custom defense is not differentiable, give it a BPDA approximation (`stand_in`)."
    return hint
