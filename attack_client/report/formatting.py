"""Formats the numbers, threat models and run names that the report and the terminal share."""

from collections.abc import Sequence
from math import inf, isnan

from attack_client.analysis.run_results import NamedTarget, RunResults, ThreatKey
from attack_client.engine.norms import format_distance, format_norm
from zoogate.formatting import format_count

MIN_SHOWN_P_VALUE = 0.001
_MAX_LISTED_NAMES = 4


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage, or an empty string for NaN."""
    return "" if isnan(fraction) else f"{fraction:.1%}"


def format_number(value: float) -> str:
    """Return `value` to three significant digits, or an empty string for NaN."""
    if isnan(value):
        return ""
    sign = "−" if value < 0 else ""
    return f"{sign}{abs(value):.3g}"


def format_list(names: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    """Return text such as "a, b and c", or "a, b and 7 more" if there are more than `max_count` names."""
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def quote_name(name: str) -> str:
    """Quote a model's name for a sentence, where a name such as "standard" would read as an ordinary word."""
    return f"“{name}”"


def format_p_value(p_value: float) -> str:
    """Return text such as "p = 0.031" or "p < 0.001"."""
    return f"p < {MIN_SHOWN_P_VALUE}" if p_value < MIN_SHOWN_P_VALUE else f"p = {p_value:.2g}"


def format_points(difference: float) -> str:
    """Return the absolute value of `difference` in percentage points: "8.0 points" for −0.08."""
    return f"{100 * abs(difference):.1f} points"


def format_image_fraction(count: int, total: int) -> str:
    """Return text such as "3 of 40 images"."""
    return f"{count:,} of {format_count(total, 'image')}"


def format_proportion(count: int, total: int) -> str:
    """Return text such as "45.0% (45 of 100)", or "no images" if `total` is 0."""
    return f"{count / total:.1%} ({count:,} of {total:,})" if total else "no images"


def format_median_distance(distance: float, norm: str) -> str:
    """Return `distance` in the notation of `norm`, such as "8/255", or "not reached" if it is infinite.

    A median is infinite if the attack failed on at least half of the images.
    """
    return "not reached" if distance == inf else format_distance(distance, norm)


def format_threat_norm(threat: ThreatKey) -> str:
    """Return the norm's display name, such as "L∞" or "normalised L2"."""
    return f"normalised {format_norm(threat.norm)}" if threat.normalised else format_norm(threat.norm)


def format_threat_constraint(threat: ThreatKey, eps: float | None) -> str:
    """Return text such as "L∞ ≤ 8/255", or "rotation ≤ 30°, translation ≤ 3 pixels"."""
    constraint = format_threat_norm(threat)
    if eps is not None:
        constraint += f" ≤ {format_distance(eps, threat.norm)}"
    return f"{constraint}, {threat.variant}" if threat.variant else constraint


def format_threat(threat: ThreatKey, eps: float | None = None) -> str:
    """Return text such as "L∞ ≤ 8/255, untargeted", or "L∞, untargeted" without `eps`.

    Any mask, kappa, 8-bit pixel format and dataset label are appended.
    """
    parts = [format_threat_constraint(threat, eps), _format_target(threat.target)]
    if threat.mask:
        parts.append(f"within mask {threat.mask}")
    if threat.kappa:
        parts.append(f"κ = {threat.kappa:g}")
    if threat.pixels == "uint8":
        parts.append("8-bit pixels")
    if threat.dataset_label:
        parts.append(f"on {threat.dataset_label}")
    return ", ".join(parts)


def _format_target(target: str | None) -> str:
    """Return "untargeted", or such as "target random" or "target 3 (cat)"."""
    if isinstance(target, NamedTarget):
        return f"target {target} ({replace_unprintable(target.name)})"
    return "untargeted" if target is None else f"target {target}"


def format_objective(threat: ThreatKey, eps: float | None) -> str:
    """Return text such as "L∞ ≤ 8/255, untargeted", or "minimum-norm L∞, untargeted" without `eps`."""
    return format_threat(threat, eps) if eps else f"minimum-norm {format_threat(threat)}"


def format_threat_model(
    norm: str, eps: float | None, target: str | None = None, kappa: float = 0, mask: str = ""
) -> str:
    """Return the description of a threat model from a job's options. Without `eps`, it says "minimum-norm"."""
    return format_objective(ThreatKey("", norm, False, target, kappa, "float", mask=mask), eps)


def format_run_threat(run: RunResults) -> str:
    """Return the run's threat model as text, with a transfer attack's kappa on the surrogate."""
    text = format_objective(run.threat, run.eps)
    if run.is_transfer and run.identity.kappa:
        text += f", κ = {run.identity.kappa:g} on the surrogate"
    return text


def format_attack(run: RunResults) -> str:
    """Return text such as "pgd", or "dim from vgg" for a run with surrogates."""
    return f"{run.attack_label} from {run.surrogate_label}" if run.surrogate_label else run.attack_label


def format_run_title(run: RunResults) -> str:
    """Return text such as "pgd on resnet", or "dim from vgg on resnet"."""
    return f"{format_attack(run)} on {run.model_label}"


def replace_unprintable(text: str) -> str:
    """Replace control characters with "?". They would corrupt a figure's XML, a table row or the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)
