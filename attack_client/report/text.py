"""One run's metrics and warnings as text, for the terminal and the report."""

from collections.abc import Iterator, Sequence

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.adaptive_attacks import count_stage_successes
from attack_client.analysis.attack_strength import AttackWeaknesses
from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.corruption_accuracy import compute_corruption_accuracy
from attack_client.analysis.detector import summarize_detector
from attack_client.analysis.intervals import compute_median
from attack_client.analysis.run_results import RunResults
from attack_client.engine.norms import CORRUPTIONS_NORM, format_distance
from attack_client.engine.result import INCONCLUSIVE_STOPS, StopReason
from attack_client.jobs.chance_check import CHANCE_LEVEL_HINT, is_at_chance
from attack_client.report.formatting import (
    format_image_fraction,
    format_median_distance,
    format_proportion,
    format_run_threat,
    format_run_title,
)
from attack_client.storage.manifest import JobKind
from zoogate.access import Access
from zoogate.formatting import format_count

# A copy of each attack's `norms`, since loading `auto` would import torch.
ADAPTIVE_ATTACK_NORMS = {
    "auto": ("linf", "l2", "l1", "l0", "patch"),
    "auto-score": ("linf", "l2", "l1", "l0", "patch"),
    "auto-label": ("linf", "l2", "l1", "l0"),
}
_ADAPTIVE_ATTACK_BY_LEVEL = {
    AccessLevel.GRADIENT: "auto",
    AccessLevel.GUIDED: "auto-score",
    AccessLevel.SCORES: "auto-score",
    AccessLevel.GUIDED_LABEL: "auto-label",
    AccessLevel.LABEL: "auto-label",
}
_MAX_LISTED_RUNS = 2
_MIN_IMAGES_FOR_CHANCE_WARNING = 10


def format_metrics(run: RunResults) -> dict[str, str]:
    """Return the run's metrics as text by display name, in display order.

    They are the image count, the clean accuracy if labelled, the results of the attack or the bound, and the queries.
    """
    rows = run.rows
    completed_count = count_true(rows.completed)
    metrics = {"images": f"{completed_count:,}"}
    if not run.is_complete:
        metrics["images"] += f" finished of {run.image_count:,}"
    if run.manifest.is_labelled:
        predicted_count = count_true(rows.has_clean_prediction)
        metrics["clean accuracy"] = format_proportion(count_true(rows.clean_correct), predicted_count)
    metrics |= _format_attack_metrics(run) if run.manifest.kind == JobKind.ATTACK else _format_bound_metrics(run)
    query_count = int(rows.queries.sum())
    check_count = int(rows.check_queries.sum())
    metrics["queries"] = f"{query_count + check_count:,} ({query_count:,} {run.manifest.kind}, {check_count:,} check)"
    detector = summarize_detector([run])
    if detector:
        rejected_queries = format_count(detector.rejected_query_count, "query", "queries")
        text = f"{rejected_queries} ({detector.rejected_query_count / detector.query_count:.1%})"
        if detector.median_success_rejections is not None:
            text += f", median {detector.median_success_rejections:,g} per success"
        metrics["rejected by a detector"] = text
    if run.surrogate_label:
        metrics["surrogate queries"] = f"{rows.surrogate_queries.sum():,}"
    return metrics


def _format_attack_metrics(run: RunResults) -> dict[str, str]:
    """Return an attack's metrics as text by name, such as its robust accuracy, success rate and queries.

    A minimum-norm run has a median distance instead of an accuracy. If a detector stopped an image, the only metric
    says that the robustness is unknown.
    """
    rows = run.rows
    if run.rejected_mask.any():
        stopped_images = format_image_fraction(count_true(run.rejected_mask), run.image_count)
        text = f"unknown: a detector stopped the attack on {stopped_images}"
        if run.has_example_mask.any():
            text += f"; at least {count_true(run.has_example_mask):,} broken"
        return {"robustness": text}

    metrics = {}
    corruptions = compute_corruption_accuracy(run)
    if corruptions:
        metrics["mean corruption accuracy"] = f"{corruptions.mean:.1%}"
    if run.eps is not None:
        accuracy = format_proportion(count_true(run.survived_mask), count_true(run.evaluated_mask))
        metrics[_get_accuracy_name(run)] = accuracy
    elif run.conclusive_mask.any():
        median = compute_median(run.distances[run.conclusive_mask])
        metrics["median distance (attacked images)"] = format_median_distance(median, run.norm)
    if run.inconclusive_mask.any():
        metrics["inconclusive"] = f"{count_true(run.inconclusive_mask):,}, not counted as robust"

    broken_count = count_true(run.broken_mask)
    metrics["attack success rate"] = format_proportion(broken_count, count_true(run.attacked_mask))
    if broken_count and run.eps is not None and not run.is_external and run.norm != CORRUPTIONS_NORM.name:
        queries = rows.queries[run.broken_mask]
        metrics["queries per success"] = f"mean {queries.mean():,.1f}, median {compute_median(queries):,g}"
    capped_count = count_true(run.attacked_mask & rows.stop.match_values(StopReason.CAP))
    if capped_count:
        cap = format_count(run.identity.max_queries, "query", "queries")
        metrics["stopped at the query cap"] = f"{capped_count:,}, at {cap}"
    stages = count_stage_successes(run)
    if any(count.stage for count in stages):
        metrics["broken by stage"] = ", ".join(f"{count.stage or 'unnamed'} {count.broken_count:,}" for count in stages)
    if run.identity.check_rounding:
        rounded_count = count_true(rows.survives_rounding[run.broken_mask])
        metrics["adversarial after 8-bit rounding"] = format_proportion(rounded_count, broken_count)
    return metrics


def _get_accuracy_name(run: RunResults) -> str:
    """Return the name of the run's accuracy metric, such as "targeted robust accuracy at margin κ"."""
    name = "robust accuracy" if run.identity.target is None else "targeted robust accuracy"
    return f"{name} at margin κ" if run.threat.kappa and run.manifest.traits.access != Access.LABEL else name


def _format_bound_metrics(run: RunResults) -> dict[str, str]:
    """Return the metrics of a CLEVER or certification run as text by name; none if no image was measured."""
    bounds = run.rows.lower_bound[run.attacked_mask]
    if len(bounds) == 0:
        return {}
    median = format_distance(compute_median(bounds), run.norm)
    if run.manifest.kind == JobKind.CLEVER:
        return {"CLEVER score": f"mean {format_distance(bounds.mean(), run.norm)}, median {median}"}
    return {
        "correct and certified": format_proportion(count_true(bounds > 0), count_true(run.evaluated_mask)),
        "median radius (correct images)": median,
    }


def list_warnings(run: RunResults) -> list[str]:
    """Return a message for each reason to doubt the run's metrics, such as unfinished images or a weak attack."""
    warnings = list(_generate_data_warnings(run))
    if run.manifest.kind == JobKind.CLEVER:
        warnings += _generate_clever_warnings(run)
    elif run.manifest.kind == JobKind.ATTACK:
        warnings += _generate_attack_warnings(run)
    return warnings


def group_warnings(runs: Sequence[RunResults]) -> Iterator[tuple[str, str]]:
    """Yield (subject, warning) for each distinct warning of `runs`. Runs of the kind `clean` are skipped.

    The subject is text that names the first two runs with that warning, and counts the others.
    """
    pairs = [(run, warning) for run in runs if run.manifest.kind != JobKind.CLEAN for warning in list_warnings(run)]
    for warning, warning_pairs in group_by(pairs, lambda pair: pair[1]).items():
        titles = list(dict.fromkeys(f"{format_run_title(run)} ({format_run_threat(run)})" for run, _ in warning_pairs))
        subject = "; ".join(titles[:_MAX_LISTED_RUNS])
        if len(titles) > _MAX_LISTED_RUNS:
            subject += f", and {len(titles) - _MAX_LISTED_RUNS:,} more"
        yield subject, warning


def format_changed_options(weaknesses: AttackWeaknesses) -> str:
    """Return text such as "steps=2 (default 20), queries=100 (default 5,000)"."""
    reduced_options = (f"{name}={value:,} (default {default:,})" for name, value, default in weaknesses.reduced_options)
    return ", ".join([*weaknesses.changed_settings, *reduced_options])


def select_adaptive_attack(run: RunResults) -> str | None:
    """Return "auto", "auto-score" or "auto-label", whichever has the run's access level.

    Return None for transfer access, or if that attack does not support the run's norm.
    """
    name = _ADAPTIVE_ATTACK_BY_LEVEL.get(run.access_level)
    return name if name and run.norm in ADAPTIVE_ATTACK_NORMS[name] else None


def has_chance_level_accuracy(run: RunResults) -> bool:
    """Return whether the run has enough labelled images to show a clean accuracy that is no better than chance."""
    predicted_count = count_true(run.rows.has_clean_prediction)
    if not run.manifest.is_labelled or predicted_count < _MIN_IMAGES_FOR_CHANCE_WARNING:
        return False
    return is_at_chance(count_true(run.rows.clean_correct), predicted_count, run.manifest.class_count)


def _generate_data_warnings(run: RunResults) -> Iterator[str]:
    """Yield a warning for unfinished images, for unlabelled images, and for clean accuracy at chance, if any."""
    if run.pending_mask.any():
        yield (
            f"Unfinished: {format_image_fraction(count_true(run.pending_mask), run.image_count)}. The run's robustness "
            "metrics cover only the finished images. Repeat the command to resume."
        )
    if not run.manifest.is_labelled:
        yield "The images are unlabelled, so the model's clean prediction is used as each image's label."
    if has_chance_level_accuracy(run):
        yield f"The model's clean accuracy is no better than chance. {CHANCE_LEVEL_HINT}"


def _generate_clever_warnings(run: RunResults) -> Iterator[str]:
    """Yield a warning for zero gradients, for poor Weibull fits, and for BPDA gradients, if any."""
    if run.rows.zero_gradient.any():
        images = format_count(count_true(run.rows.zero_gradient), "image")
        yield f"Every sampled gradient was zero on {images}. The score there is the sampling radius, not an estimate."
    if run.rows.has_poor_fit.any():
        images = format_count(count_true(run.rows.has_poor_fit), "image")
        yield f"The reverse Weibull distribution fits poorly on {images}, so the score there is unreliable."
    if run.manifest.stand_ins:
        yield "Some gradients are BPDA approximations, so the scores describe the approximation, not the served model."


def _generate_attack_warnings(run: RunResults) -> Iterator[str]:
    """Yield a warning for each limit of an attack's result, such as inconclusive images or weak settings."""
    unbroken_mask = run.correct_mask & np.isinf(run.rows.distance)

    def count_unbroken(stop: StopReason) -> int:
        """Return the number of correctly classified images that have no example, and ended with `stop`."""
        return count_true(unbroken_mask & run.rows.stop.match_values(stop))

    for stop in filter(count_unbroken, INCONCLUSIVE_STOPS):
        cause, hint = _explain_inconclusive_stop(stop, run)
        images = format_count(count_unbroken(stop), "image")
        yield f"Inconclusive, and not counted as robust by this run: {images}. {cause} {hint}".rstrip()
    if count_unbroken(StopReason.MASKED):
        images = format_count(count_unbroken(StopReason.MASKED), "surviving image")
        yield f"The gradients were masked on {images}, so the robust accuracy is a looser upper bound than usual."
    if count_unbroken(StopReason.IS_TARGET):
        images = format_count(count_unbroken(StopReason.IS_TARGET), "image")
        yield f"The attack's metrics exclude {images} whose label is the target class."

    attack = run.identity.attack
    is_improvable = run.eps is None or unbroken_mask.any()
    if is_improvable and run.weaknesses.is_below_defaults:
        warning = f"{attack} ran with {format_changed_options(run.weaknesses)}, so robustness may be overestimated."
        if count_unbroken(StopReason.CAP):
            warning += (
                f" It reached the query cap on {format_count(count_unbroken(StopReason.CAP), 'surviving image')}."
            )
        yield warning
    if is_improvable and run.weaknesses.is_noise_sensitive:
        yield (
            f"{attack} is unreliable on stochastic models, so robustness may be overestimated. "
            "Use auto with gradient access, auto-score with score access, or a transfer attack."
        )
    if is_improvable and run.rows.refused_queries.any() and not run.rejected_mask.any():
        yield (
            "The result is that of the model with its detector, against one key. An attacker with several keys "
            "may break more images, so attack the model without the detector too."
        )
    if run.norm == CORRUPTIONS_NORM.name and run.rows.refused_queries.any():
        yield (
            "The accuracies by kind and severity, and their mean, are unknown, because a detector rejected corrupted "
            "images. Evaluate the model without the detector."
        )
    if run.identity.check_rounding and run.rows.refused_queries.any():
        yield "A rounded example that the detector rejected does not count as adversarial after 8-bit rounding."
    if run.norm == "linf" and run.identity.eps == 1 and not run.identity.mask:
        yield "--eps 1 in L∞ allows any image. One 8-bit level is 1/255."


def _explain_inconclusive_stop(stop: StopReason, run: RunResults) -> tuple[str, str]:
    """Return the cause of `stop`, and a hint about an option that the run has not used yet (possibly empty)."""
    identity = run.identity
    match stop:
        case StopReason.UNUSABLE:
            hint = "If it accepts only 8-bit images, use --pixels uint8." if identity.pixels != "uint8" else ""
            return "The model returned NaN or infinite values for some queries.", hint
        case StopReason.FLAT_SCORES:
            hint = f"Check that the model is not constant. {_recommend_stronger_attack(run)}"
            return "The scores were constant or nearly constant.", hint
        case StopReason.NO_START:
            required_class = "other classes" if identity.target is None else "each target class"
            hint = f"Check that the model is not constant, and that the data has images of {required_class}."
            hint += " The mask may also be too small for any example." if identity.mask else ""
            return "The attack found no adversarial starting point.", hint
        case StopReason.ZERO_GRADIENT:
            hint = "Use another surrogate." if run.is_transfer else _recommend_stronger_attack(run)
            return "Every gradient was zero.", hint
        case StopReason.SURROGATE_HELD:
            hint = "Lower --kappa." if identity.kappa else "Use another surrogate or a stronger attack."
            return "The attack failed on the surrogate, so it sent nothing to the victim.", hint
        case StopReason.SAMPLE_BUDGET:
            return "The challenge's budget for the image was spent before the attack ended.", "Use a new key."
        case StopReason.OUTSIDE:
            hint = "Check --eps, --norm and the order of the examples."
            return "The adversarial example violates the threat model.", hint
    return f"The stop reason is {stop.value!r}.", ""


def _recommend_stronger_attack(run: RunResults) -> str:
    """Return a sentence that recommends the adaptive attack at its defaults; "" if there is none or it has run."""
    adaptive_attack = select_adaptive_attack(run)
    if adaptive_attack is None:
        return ""
    if adaptive_attack != run.identity.attack:
        return f"Use {adaptive_attack}."
    return f"Run {adaptive_attack} with its default settings." if run.weaknesses.is_below_defaults else ""
