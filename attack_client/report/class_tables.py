"""Per-class results as tables. A class's accuracy is shown only if the classes have enough images to estimate it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from attack_client.analysis.columns import count_true
from attack_client.analysis.intervals import compute_proportion_interval
from attack_client.analysis.per_class import ClassResults, count_by_class
from attack_client.analysis.ranking import Ranking
from attack_client.report.blocks import Cell, Quantity, Table
from attack_client.report.formatting import format_list, format_threat
from attack_client.report.quantities import MIN_IMAGES_FOR_INTERVAL, build_count, build_count_fraction, build_proportion
from zoogate.formatting import format_count

_WEAK_CLASS_MARK = "▼"


@dataclass(frozen=True)
class ClassComparison:
    """The per-class results of some models of `ranking`. They all have the same classes and images."""

    ranking: Ranking
    models: list[ClassResults]
    class_names: list[str]

    @property
    def median_class_size(self) -> float:
        """The median number of images in a class."""
        return float(np.median(self.models[0].image_counts))

    @property
    def has_estimable_classes(self) -> bool:
        """Whether the median class has enough images for its accuracy to be shown as a percentage."""
        return self.median_class_size >= MIN_IMAGES_FOR_INTERVAL


def compare_classes(ranking: Ranking, max_model_count: int | None = None) -> ClassComparison | None:
    """Return the per-class counts of the best `max_model_count` ranked models, or of all for None.

    Return None without an eps, a ranked model, labels or two classes.
    """
    cases = [entry.case for entry in ranking.ranked_entries[:max_model_count]]
    if not ranking.eps or not cases or not cases[0].is_labelled:
        return None
    models = [count_by_class(case) for case in cases]
    if len(models[0].labels) < 2:
        return None
    # ImageNet's names list synonyms after a comma.
    names = {label: name.split(",")[0] for run in cases[0].runs for label, name in run.manifest.class_names.items()}
    return ClassComparison(ranking, models, [names.get(label) or str(label) for label in models[0].labels])


def build_class_table(comparison: ClassComparison, max_row_count: int, show_intervals: bool) -> Table:
    """Return the robust accuracy by class and model; of more than `max_row_count` classes, only the least robust.

    If there are that many and they are not `has_estimable_classes`, the table instead has each model's number of
    classes with no, some or only robust images.
    """
    class_count = len(comparison.class_names)
    if class_count > max_row_count and not comparison.has_estimable_classes:
        return _build_distribution_table(comparison)
    subject = "Robust accuracy" if comparison.has_estimable_classes else "Robust images"
    caption = f"{subject} by class, at {_format_context(comparison.ranking)}."
    class_indices: Sequence[int] = range(class_count)
    if class_count > max_row_count:
        class_indices = _sort_by_upper_limit(comparison.models)[:max_row_count]
        caption += f" The lowest {max_row_count} of {class_count:,} classes; selecting them biases their values down."

    if len(comparison.models) < len(comparison.ranking.ranked_entries):
        caption += f" {len(comparison.models)} of {len(comparison.ranking.ranked_entries)} models."

    first_model = comparison.models[0]
    is_single_model = len(comparison.ranking.entries) == 1
    rows = []
    for index in class_indices:
        row: list[Cell] = [comparison.class_names[index], build_count(first_model.image_counts[index])]
        if is_single_model:
            row.append(_build_class_cell(comparison, int(first_model.correct_counts[index]), index, False))
        for model in comparison.models:
            cell = _build_class_cell(comparison, int(model.robust_counts[index]), index, show_intervals)
            row.append(replace(cell, text=f"{_WEAK_CLASS_MARK} {cell.text}") if model.weak_class_mask[index] else cell)
        rows.append(row)
    value_columns = ["clean", "robust"] if is_single_model else [model.model_label for model in comparison.models]
    return Table(caption, ["class", "images", *value_columns], rows)


def format_class_finding(comparison: ClassComparison) -> str:
    """Return the sentences that say which classes are significantly less robust, or that they are too small to tell."""
    weak_mask = np.any([model.weak_class_mask for model in comparison.models], axis=0)
    weak_names = [comparison.class_names[index] for index in np.flatnonzero(weak_mask)]
    sentences = []
    if not comparison.has_estimable_classes:
        class_size = f"{comparison.median_class_size:g}"
        sentences.append(f"The median class size is {class_size}: too few images to estimate a class's accuracy.")
    if weak_names:
        sentences.append(
            f"{_WEAK_CLASS_MARK} Significantly below the model's other classes: {format_list(weak_names)}."
        )
    elif comparison.has_estimable_classes:
        sentences.append("No class is significantly below the others. This does not show that they are equal.")
    return " ".join(sentences)


def _build_class_cell(comparison: ClassComparison, count: int, class_index: int, show_interval: bool) -> Quantity:
    """Return the cell for `count` of a class's images: a percentage, or "1 of 3" if the classes are too small."""
    image_count = int(comparison.models[0].image_counts[class_index])
    if comparison.has_estimable_classes:
        return build_proportion(count, image_count, digits=0, show_interval=show_interval)
    return build_count_fraction(count, image_count)


def _sort_by_upper_limit(models: Sequence[ClassResults]) -> list[int]:
    """Return the class indices by increasing upper confidence limit of the robust accuracy, averaged over `models`.

    Unlike the accuracy itself, that limit does not put a tiny class first.
    """
    upper_limits = [
        [
            compute_proportion_interval(*counts)[1]
            for counts in zip(model.robust_counts, model.image_counts, strict=True)
        ]
        for model in models
    ]
    return [int(index) for index in np.argsort(np.mean(upper_limits, axis=0), kind="stable")]


def _build_distribution_table(comparison: ClassComparison) -> Table:
    """Return a table with each model's number of classes in which no, some or all images are robust."""
    rows: list[list[Cell]] = []
    for model in comparison.models:
        none_mask, all_mask = model.robust_counts == 0, model.robust_counts == model.image_counts
        counts = map(count_true, (none_mask, ~none_mask & ~all_mask, all_mask))
        rows.append([model.model_label, *map(build_count, counts)])
    classes = format_count(len(comparison.class_names), "class", "classes")
    caption = f"The {classes}, by how many of their images are robust at {_format_context(comparison.ranking)}."
    return Table(caption, ["model", "none", "some", "all"], rows)


def _format_context(ranking: Ranking) -> str:
    """Return text such as "L∞ ≤ 8/255, untargeted, with gradient access"."""
    return f"{format_threat(ranking.threat, ranking.eps)}, with {ranking.access_level} access"
