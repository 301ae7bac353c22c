"""Says over which range of eps the first model of a ranking stays first, from the models' curves."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

from attack_client.analysis.curves import LeadingRange, find_leading_range
from attack_client.analysis.ranking import Ranking, is_significant_gap
from attack_client.analysis.result_grids import ResultGrid
from attack_client.engine.norms import is_whole_pixel_level
from attack_client.report.curve_panels import list_grid_curves
from attack_client.report.formatting import format_points, quote_name

_SIGNIFICANT_DIGITS = 3
_END_MARGIN = 1e-9  # The end of a range is not part of it.


class CurveComparison(NamedTuple):
    evidence: str = "The order may differ at any other ε."
    reversal: str = ""  # A clause for the headline, if another model is significantly ahead at another eps.


def compare_curves(ranking: Ranking, curve_grid: ResultGrid, other_images_text: str) -> CurveComparison:
    """Return text on the range of eps in which no model's curve in `curve_grid` is above that of `ranking`'s first.

    Return the default text if a ranked model has no curve, or the first does not lead at the ranking's eps.
    `other_images_text` is such as " on the first 50 images", and is empty if both have the same images.
    """
    curves = {curve.name: curve for curve in list_grid_curves(curve_grid)}
    labels = [entry.case.model_label for entry in ranking.ranked_entries]
    distance_ranking = curve_grid.distance_ranking
    if distance_ranking is None or not curves.keys() >= set(labels) or ranking.entries[0].case.robust_count == 0:
        return CurveComparison()
    leader, *others = (curves[label] for label in labels)
    leading_range = find_leading_range(leader.curve, [other.curve for other in others], ranking.eps or 0)
    if leading_range is None:
        return CurveComparison()

    start, end = _format_limits(leading_range, ranking)
    if leading_range.below:
        epsilons = f"any ε from {start} to {end}" if leading_range.above else f"any ε ≥ {start}"
    else:
        epsilons = f"any ε ≤ {end}" if leading_range.above else "any ε"
    evidence = f"No model is ahead of {quote_name(leader.name)}{other_images_text or ' on these images'} at {epsilons}"
    reversals = []
    for side, limit, overtaking in (("below", start, leading_range.below), ("above", end, leading_range.above)):
        if overtaking:
            name = others[overtaking.curve_index].name
            evidence += f"; {side} that, {quote_name(name)} leads it by up to {format_points(overtaking.max_gap.size)}"
            leader_case, other_case = map(distance_ranking.get_case, (leader.name, name))
            if is_significant_gap(leader_case, other_case, overtaking.max_gap.x):
                reversals.append(f"{quote_name(name)} overtakes it {side} ε = {limit}")
    return CurveComparison(f"{evidence}.", f", but {' and '.join(reversals)}" if reversals else "")


def _format_limits(leading_range: LeadingRange, ranking: Ranking) -> tuple[str, str]:
    """Return the start and the end of `leading_range` as text.

    Both are rounded inwards, so that the statement holds throughout, but never past the ranking's eps.
    """
    eps = ranking.eps or 0
    scale, suffix = (255, "/255") if ranking.threat.norm == "linf" and is_whole_pixel_level(eps) else (1, "")

    def round_limit(limit: float, rounding: str) -> float:
        """Return `limit` in the displayed unit, with three significant digits in the `decimal` mode `rounding`."""
        return float(Context(_SIGNIFICANT_DIGITS, rounding).create_decimal(repr(scale * limit)))

    start = min(round_limit(leading_range.start, ROUND_CEILING), scale * eps)
    end = max(round_limit(leading_range.end * (1 - _END_MARGIN), ROUND_FLOOR), scale * eps)
    return f"{start:.6g}{suffix}", f"{end:.6g}{suffix}"
