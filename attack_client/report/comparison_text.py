"""The text of the comparisons with a baseline."""

from attack_client.analysis.run_results import NamedTarget, ThreatKey
from attack_client.engine.norms import format_distance
from attack_client.report.formatting import format_percent, format_threat, replace_unprintable
from attack_client.storage.summary_file import AccuracyChange, Comparison, LostImage, Verdict
from zoogate.formatting import format_count

_MAX_LISTED_IMAGES = 10
_MIN_PRINTED_P_VALUE = 0.0001


def format_comparison(comparison: Comparison) -> str:
    """Return several lines: the verdict, both accuracies and the first lost images."""
    images = format_count(comparison.image_count, "image")
    lines = [f"{format_comparison_subject(comparison)}, {images}: {comparison.verdict}"]
    lines.append(f"  robust accuracy  {format_change(comparison.robust)}")
    if comparison.clean:
        lines.append(f"  clean accuracy   {format_change(comparison.clean)}")
    norm = comparison.threat_model.norm
    lines += [f"  lost {_format_lost_image(image, norm)}" for image in comparison.lost_images[:_MAX_LISTED_IMAGES]]
    if len(comparison.lost_images) > _MAX_LISTED_IMAGES:
        omitted_count = len(comparison.lost_images) - _MAX_LISTED_IMAGES
        lines.append(f"  and {omitted_count:,} more; summary.json or `attack-client compare --json` lists all")
    return "\n".join(map(replace_unprintable, lines))


def format_comparison_subject(comparison: Comparison) -> str:
    """Return text such as "'resnet' at L∞ ≤ 8/255, untargeted, gradient access"."""
    return f"{comparison.model!r} at {format_comparison_context(comparison)}"


def format_comparison_context(comparison: Comparison) -> str:
    """Return text such as "L∞ ≤ 8/255, untargeted, gradient access"."""
    threat = comparison.threat_model
    target = NamedTarget(threat.target, threat.target_name) if threat.target and threat.target_name else threat.target
    key = ThreatKey(
        "", threat.norm, threat.normalised, target, threat.kappa, threat.pixels, threat.variant, threat.mask
    )
    return f"{format_threat(key, threat.eps)}, {comparison.access} access"


def format_change(change: AccuracyChange) -> str:
    """Return both accuracies, their difference in percentage points, its interval and its test."""
    low, high = change.difference_interval
    p_value = f"< {_MIN_PRINTED_P_VALUE}" if change.p_value < _MIN_PRINTED_P_VALUE else f"= {change.p_value:.2g}"
    return (
        f"{format_percent(change.baseline_accuracy)} to {format_percent(change.accuracy)}: "
        f"{100 * change.difference:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f}), "
        f"{change.lost_count:,} lost, {change.gained_count:,} gained, p {p_value}"
    )


def format_failed_comparison(comparison: Comparison) -> str:
    """Return the line of the gate's error message for a comparison that regressed or is unfinished."""
    subject = format_comparison_subject(comparison)
    if comparison.verdict == Verdict.UNFINISHED:
        return f"{subject}: some images are unfinished, or a detector stopped their attack."
    baseline_accuracy = format_percent(comparison.robust.baseline_accuracy)
    return (
        f"{subject}: robust accuracy dropped from {baseline_accuracy} to {format_percent(comparison.robust.accuracy)}."
    )


def _format_lost_image(image: LostImage, norm: str) -> str:
    """Return a line such as "sample 3 (cat.png, label 5): broken at 8/255"."""
    details = []
    if image.file:
        details.append(image.file)
    elif image.source_index not in (None, image.sample):
        details.append(f"source index {image.source_index}")
    if image.label is not None:
        details.append(f"label {image.label} {image.class_name}".rstrip())
    name = f"sample {image.sample} ({', '.join(details)})" if details else f"sample {image.sample}"
    distance = "" if image.distance is None else f" at {format_distance(image.distance, norm)}"
    return f"{name}: {image.cause}{distance}"
