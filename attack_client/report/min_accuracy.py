"""`--fail-under` and a suite's `fail_under`: reports why results do not establish a minimum robust accuracy."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

from attack_client.analysis.columns import round_eps
from attack_client.analysis.min_accuracy import (
    AccuracyBounds,
    MissingModel,
    MissingReason,
    ThreatMinimum,
    find_untested_models,
    is_below_minimum,
    list_accuracy_bounds,
    select_threat_bounds,
)
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.engine.norms import NORMS
from attack_client.jobs.registry import MEASUREMENT_NAMES
from attack_client.report.formatting import format_proportion, format_threat, replace_unprintable
from attack_client.report.text import format_changed_options
from attack_client.storage.summary_file import GateFailure
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count

if TYPE_CHECKING:
    from attack_client.suite.planner import StudyPlan


def list_threat_minimums(plan: StudyPlan) -> list[ThreatMinimum]:
    """Return the `fail_under` value of each threat and eps of the suite, with the models that it applies to.

    A threat that applies to the input shape of none of its models is skipped.
    """
    minimums = []
    for index, threat in enumerate(plan.source.suite.threats):
        identities = [cell.job.identity for cell in plan.cells if cell.spec.threat_index == index]
        # A job has the index of a target that the suite names by its class name.
        targets = dict.fromkeys([*threat.target_modes, *(identity.target for identity in identities)])
        # A mask has one label for each input size. Without a cell, its file name matches no result.
        masks = dict.fromkeys(identity.mask for identity in identities) or [threat.mask or ""]
        keys = tuple(
            ThreatKey("", threat.norm, threat.normalised, target, kappa, threat.pixels, mask=mask)
            for target, kappa, mask in product(targets, threat.kappa, masks)
        )
        model_names = dict.fromkeys(
            spec.model
            for spec in plan.source.job_specs
            if spec.threat_index == index
            and spec.options.attack not in MEASUREMENT_NAMES
            and spec.model not in plan.unavailable_models
        )
        shapes = {name: plan.job_factory.get_model(name).metadata.card.shape for name in model_names}
        applicable_names = tuple(name for name, shape in shapes.items() if threat.applies_to(shape))
        if model_names and not applicable_names:
            continue
        for eps, min_accuracy in threat.list_min_accuracies():
            minimums.append(
                ThreatMinimum(keys, round_eps(NORMS[threat.norm].parse_eps(eps)), min_accuracy, applicable_names)
            )
    return minimums


def find_accuracy_failures(
    results: ResultSet, min_accuracy: float | None, threat_minimums: Sequence[ThreatMinimum], allow_weak_attack: bool
) -> list[GateFailure]:
    """Return a failure for each threshold that some model's confirmed robust accuracy does not reach.

    `min_accuracy` is a fraction for every threat model, which a model without a result at an eps also fails. An
    unavailable model fails every threshold. With `allow_weak_attack`, surviving a weak attack counts as robust.
    """
    all_bounds = list_accuracy_bounds(results, allow_weak_attack)
    unavailable_lines = [f"{name!r} is unavailable: {reason}." for name, reason in results.unavailable_models.items()]
    failures = []

    def check_threshold(parameter: str, threshold: float, bounds: list[AccuracyBounds], other_lines: list[str]) -> None:
        """Append one failure to `failures` if any of `bounds` is below `threshold`, or if anything is missing.

        `other_lines` are further reasons to fail, and an unavailable model is one too.
        """
        shortfalls = (item for item in bounds if is_below_minimum(item.confirmed_accuracy, threshold))
        lines = [*(_format_failed_threshold(item, threshold) for item in shortfalls), *other_lines, *unavailable_lines]
        if lines:
            message = "\n  ".join([f"{parameter} {100 * threshold:.4g}% is not met:", *map(replace_unprintable, lines)])
            failures.append(GateFailure(code="robust_accuracy_below_minimum", parameter=parameter, message=message))

    if min_accuracy is not None:
        untested_models = find_untested_models(results, all_bounds, allow_weak_attack)
        check_threshold("--fail-under", min_accuracy, all_bounds, list(map(_format_untested_model, untested_models)))
    for minimum in threat_minimums:
        check_threshold("fail_under", minimum.min_accuracy, select_threat_bounds(minimum, all_bounds), [])
    return failures


def require_threat_results(results: ResultSet, threat_minimums: Sequence[ThreatMinimum]) -> None:
    """Raise InvalidInput if a threshold has no attack run at its threat model and eps, for one of its models.

    The runs need not have started.
    """
    all_bounds = list_accuracy_bounds(results, allow_weak_attack=True)
    for minimum in threat_minimums:
        attacked_names = {bounds.model_label for bounds in select_threat_bounds(minimum, all_bounds)}
        skipped_names = [name for name in minimum.model_names if name not in attacked_names]
        if skipped_names or not attacked_names:
            threat = format_threat(minimum.threats[0], minimum.eps)
            subject = repr(skipped_names[0]) if skipped_names else "any model"
            raise InvalidInput(
                f"the suite sets `fail_under` for {threat}, and no attack on {subject} runs there.",
                code="fail_under_without_attack",
                parameter="fail_under",
                hint="Add an attack that supports this threat model, or remove the --attack or --model filter.",
            )


def _format_failed_threshold(bounds: AccuracyBounds, min_accuracy: float) -> str:
    """Return the line that says why `bounds` does not establish `min_accuracy`.

    It states a robust accuracy only where that was measured. With unconfirmed images, it is a bound or unknown.
    """
    subject = f"{bounds.model_label!r} at {format_threat(bounds.threat, bounds.eps)}"
    if bounds.unconfirmed_count == 0:
        return f"{subject}: robust accuracy is {format_proportion(bounds.confirmed_count, bounds.image_count)}."
    if is_below_minimum(bounds.max_accuracy, min_accuracy):
        upper_bound = format_proportion(bounds.confirmed_count + bounds.unconfirmed_count, bounds.image_count)
        return f"{subject}: robust accuracy is at most {upper_bound}, even if every unconfirmed image is robust."

    sentences = [
        f"{subject}: robust accuracy is undetermined.",
        f"Confirmed robust: {bounds.confirmed_count:,} of {format_count(bounds.image_count, 'image')}.",
    ]
    if bounds.pending_count:
        sentences.append(f"Unfinished: {bounds.pending_count:,}; repeat the command to resume.")
    if bounds.rejected_count:
        sentences.append(f"Unknown because a detector stopped the attack: {bounds.rejected_count:,}.")
    if bounds.inconclusive_count:
        sentences.append(f"Inconclusive: {bounds.inconclusive_count:,}; the report gives the cause.")
    if bounds.weakly_attacked_count:
        attacks = "; ".join(dict.fromkeys(map(_format_weak_attack, bounds.weak_runs)))
        sentences.append(f"Survived only a weak attack: {bounds.weakly_attacked_count:,} ({attacks}).")
        sentences.append("Run a stronger attack with its default settings, or pass --allow-weak-attack.")
    return " ".join(sentences)


def _format_weak_attack(run: RunResults) -> str:
    """Return the attack's name with what makes it weak, such as "fgsm with a single step"."""
    attack = run.identity.attack
    if run.weaknesses.is_noise_sensitive:
        return f"{attack}, which unlike auto and auto-score is unreliable on stochastic models"
    return f"{attack} with {format_changed_options(run.weaknesses) or 'a single step'}"


def _format_untested_model(model: MissingModel) -> str:
    """Return the sentence that says why `model` has no robust accuracy that `--fail-under` accepts."""
    if model.reason == MissingReason.NO_FIXED_EPS:
        return f"{model.model_label!r} has no attack result at any eps."
    return (
        f"{model.model_label!r} was attacked only with kappa above 0, which ignores adversarial examples with "
        "a smaller margin. Run an attack with kappa 0, or pass --allow-weak-attack."
    )
