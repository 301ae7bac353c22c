"""Builds the table cells that hold numbers."""

from math import inf, isnan, nan

from attack_client.analysis.intervals import compute_median, compute_median_interval, compute_proportion_interval
from attack_client.engine.norms import format_distance
from attack_client.report.blocks import Quantity
from attack_client.report.formatting import MIN_SHOWN_P_VALUE, format_median_distance, format_number, format_percent
from zoogate.arrays import Columns

UNFINISHED = "unfinished"
# With 5 images, no exact interval is narrower than 52 points. With fewer, an accuracy says next to nothing.
MIN_IMAGES_FOR_INTERVAL = 5


def build_missing_estimate(reason: str = "", detail: str = "") -> Quantity:
    """Return a cell that shows `reason` and `detail` in place of a number. Its value and its interval are NaN."""
    return Quantity(reason, nan, (nan, nan), detail)


def build_count(count: float) -> Quantity:
    """Return a table cell for `count`, rounded to an integer, with thousands separators."""
    return Quantity(f"{count:,.0f}", round(count))


def build_number(value: float) -> Quantity:
    """Return a table cell that shows `value` to three significant digits; an empty one for NaN."""
    return Quantity(format_number(value), value)


def build_percent(fraction: float) -> Quantity:
    """Return a table cell that shows `fraction` as a percentage."""
    return Quantity(format_percent(fraction), fraction)


def build_distance(distance: float, norm: str) -> Quantity:
    """Return a table cell for `distance` in the notation of `norm`, such as "8/255"; "not reached" if infinite."""
    return Quantity(format_median_distance(distance, norm), distance)


def build_points(difference: float) -> Quantity:
    """Return a table cell that shows a difference of two fractions in percentage points: "8.0" for 0.08."""
    return Quantity(f"{100 * difference:.1f}", difference)


def build_p_value(p_value: float) -> Quantity:
    """Return a table cell for `p_value`, with two significant digits, or as a bound if it is tiny."""
    return Quantity(f"< {MIN_SHOWN_P_VALUE}" if p_value < MIN_SHOWN_P_VALUE else f"{p_value:.2g}", p_value)


def build_proportion(count: int, total: int, digits: int = 1, show_interval: bool = True) -> Quantity:
    """Return a cell for `count / total` and its Clopper–Pearson interval, as percentages with `digits` decimals.

    Without `show_interval`, only a CSV file has the interval. For a `total` of 0, the cell says "no images".
    """
    if total == 0:
        return build_missing_estimate("no images")
    low, high = compute_proportion_interval(count, total)
    detail = f"{100 * low:.{digits}f}–{100 * high:.{digits}f}" if show_interval else ""
    return Quantity(f"{count / total:.{digits}%}", count / total, (low, high), detail)


def build_count_fraction(count: int, total: int) -> Quantity:
    """Return a cell such as "1 of 3", for too few images for a percentage. Only a CSV file has its interval."""
    return Quantity(f"{count:,} of {total:,}", count / total, compute_proportion_interval(count, total))


def build_median(distances: Columns, norm: str) -> Quantity:
    """Return a cell with the median of `distances` and its 95% interval, in the notation of `norm`.

    Without a finite upper limit the interval reads "at least X", or is omitted if the lower limit is 0 or infinite.
    """
    median = compute_median(distances)
    low, high = compute_median_interval(distances)
    if high < inf:
        detail = f"{format_distance(low, norm)}–{format_distance(high, norm)}"
    else:
        detail = f"at least {format_distance(low, norm)}" if 0 < low < inf else ""
    interval = (nan, nan) if (low, high) == (0, inf) else (low, high)
    return Quantity(format_median_distance(median, norm), median, interval, detail)


def build_difference(difference: float, interval: tuple[float, float]) -> Quantity:
    """Return a cell for a difference of two fractions, in signed percentage points: "+1.5 (−0.5 to +3.5)"."""
    value, low, high = (_format_signed_points(part) for part in (difference, *interval))
    return Quantity(value, difference, interval, f"{low} to {high}")


def format_estimate(quantity: Quantity) -> str:
    """Return `quantity` for a sentence, such as "46.0% (95% CI 36.0–56.3)"."""
    has_interval = quantity.detail and not isnan(quantity.value)
    return f"{quantity.text} (95% CI {quantity.detail})" if has_interval else str(quantity)


def _format_signed_points(difference: float) -> str:
    """Return a difference of two fractions in percentage points with its sign, such as "−1.5"."""
    return f"{100 * difference:+.1f}".replace("-", "−") if difference else "0.0"
