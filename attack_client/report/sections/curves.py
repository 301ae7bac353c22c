"""The worst-case curves of each threat model and access level, and the points at which two curves cross."""

from collections.abc import Iterator
from itertools import combinations

from attack_client.analysis.curves import find_crossings
from attack_client.analysis.ranking import is_significant_gap
from attack_client.analysis.result_grids import ResultGrid, build_result_grids
from attack_client.analysis.result_set import ResultSet
from attack_client.report.blocks import Block, Cell, Table
from attack_client.report.curve_panels import build_grid_chart, list_grid_curves
from attack_client.report.formatting import format_threat
from attack_client.report.quantities import build_distance, build_points
from zoogate.formatting import format_count

_MAX_CROSSING_ROWS = 6


def build_curves_section(results: ResultSet) -> Iterator[Block]:
    """Yield each grid's chart of accuracy against eps, and then the tables of curves that cross."""
    grids = build_result_grids(results)
    yield from filter(None, map(build_grid_chart, grids))
    yield from filter(None, map(_build_crossings_table, grids))


def _build_crossings_table(grid: ResultGrid) -> Table | None:
    """Return a table of the eps at which two models' curves cross, with a significant gap on both sides.

    It has the 6 crossings with the largest gaps. Return None if there are none.
    """
    if grid.distance_ranking is None:
        return None
    crossings = []
    for first, second in combinations(list_grid_curves(grid), 2):
        first_case, second_case = map(grid.distance_ranking.get_case, (first.name, second.name))
        for crossing in find_crossings(first.curve, second.curve):
            if all(is_significant_gap(first_case, second_case, gap.x) for gap in (crossing.before, crossing.after)):
                names = [first.name, second.name] if crossing.is_first_higher_before else [second.name, first.name]
                crossings.append((crossing, names))
    if not crossings:
        return None

    crossings.sort(key=lambda pair: -min(pair[0].before.size, pair[0].after.size))
    rows: list[list[Cell]] = []
    for crossing, names in crossings[:_MAX_CROSSING_ROWS]:
        gaps = map(build_points, (crossing.before.size, crossing.after.size))
        rows.append([*names, build_distance(crossing.x, grid.threat.norm), *gaps])
    caption = (
        f"Curves that cross on these {format_count(grid.image_count, 'image')}: {format_threat(grid.threat)}, with "
        f"{grid.access_level} access. Gaps are in percentage points, and both are significant."
    )
    if len(crossings) > len(rows):
        caption += f" The table has the {len(rows)} largest of {len(crossings)} crossings."
    columns = ["higher at smaller ε", "higher at larger ε", "crossing at ε", "largest gap before", "largest gap after"]
    return Table(caption, columns, rows)
