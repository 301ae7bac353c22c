"""Operations on per-image columns, whose lengths differ between runs with different `--limit` values."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from zoogate.arrays import Bools, Columns

_EPS_RELATIVE_TOLERANCE = 1e-11


@dataclass(frozen=True)
class CategoricalColumn[Value]:
    """A column with few distinct values. Row i has the value `categories[codes[i]]`."""

    codes: Columns
    categories: list[Value]

    def match_values(self, *values: Value) -> Bools:
        """Return the mask of the rows whose value is one of `values`."""
        is_selected = np.array([category in values for category in self.categories], bool)
        return np.asarray(is_selected[self.codes])


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` grouped by `key`, in order of first occurrence."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def count_true(mask: Bools) -> int:
    return int(np.count_nonzero(mask))


def resize_column(column: Columns, length: int, fill_value: object) -> Columns:
    """Return `column` truncated to `length`, or padded to it with `fill_value`."""
    if len(column) >= length:
        return column[:length]
    return np.concatenate([column, np.full(length - len(column), fill_value, column.dtype)])


def merge_masks(masks: Iterable[Bools], length: int) -> Bools:
    """Return the element-wise OR of `masks`, each truncated or padded with False to `length`."""
    union = np.zeros(length, bool)
    for mask in masks:
        union |= resize_column(mask, length, False)
    return union


def round_eps(eps: float) -> float:
    """Round `eps` to 12 significant digits, so that equal budgets stay equal after normalisation by different sizes."""
    return float(f"{eps:.12g}")


def is_within_eps(distances: Columns | float, eps: float) -> Bools:
    """Return the mask of `distances` <= `eps`, with a tolerance that covers the error of `round_eps`."""
    return np.asarray(distances <= eps * (1 + _EPS_RELATIVE_TOLERANCE))
