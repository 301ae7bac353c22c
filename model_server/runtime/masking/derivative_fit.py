"""Fits a smooth function y = g(x) to the values that enter and leave a block, and tabulates its derivative."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

# The smoothing bandwidth, in standard deviations of x. On [0,1] it is 0.1, which flattens a staircase of 4 steps.
_RELATIVE_BANDWIDTH = 0.35
_BANDWIDTH_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)
_BIN_COUNT = 512
_MAX_RANGE_BANDWIDTHS = 24  # On each side of the mean. Outliers share the outermost bins.
_AFFINE_R_SQUARED = 0.99
_AFFINE_WEIGHT = 0.05  # Of the affine fit in a tabulated derivative, so that no flat region has a zero gradient.


@dataclass(frozen=True)
class DerivativeTable:
    """A function's derivative in equal bins of its input, the first of which begins at `start`."""

    derivatives: Tensor  # One for each bin. A single one for an affine function.
    start: float = 0
    bin_width: float = 1

    def get_bin_indices(self, x: Tensor) -> Tensor:
        """Return the bin of each value of `x`. Values outside the range get the outermost bins."""
        return ((x - self.start) / self.bin_width).nan_to_num().clamp(0, len(self.derivatives) - 1).long()

    def get_derivatives(self, x: Tensor) -> Tensor:
        """Return the tabulated derivative at each value of `x`; a scalar for an affine function."""
        return self.derivatives[0] if len(self.derivatives) == 1 else self.derivatives[self.get_bin_indices(x)]


def compute_bandwidth(x: Tensor) -> float:
    """Return the smoothing bandwidth for the values `x`: `_RELATIVE_BANDWIDTH` standard deviations.

    The standard deviation is estimated from the mean absolute deviation, which outliers affect less.
    """
    return _RELATIVE_BANDWIDTH * 1.25 * float((x - x.mean()).abs().mean())


def compute_cosine(a: Tensor, b: Tensor) -> float:
    """Return the cosine similarity of the flattened tensors; 0 if either is zero."""
    a, b = a.double().flatten(), b.double().flatten()
    norm_product = float(a.norm() * b.norm())
    return float(a @ b) / norm_product if norm_product else 0


def fit_line(x: Tensor, y: Tensor) -> tuple[float, float]:
    """Return the slope of the least-squares line of `y` on `x`, over all their elements, and its R²."""
    x, y = x.double() - x.double().mean(), y.double() - y.double().mean()
    return float((x * y).sum() / x.square().sum()), compute_cosine(x, y) ** 2


def fit_derivatives(x: Tensor, y: Tensor) -> tuple[DerivativeTable, float]:
    """Return the derivative of a local linear regression of `y` on `x`, element by element, and its R².

    If `y` is nearly affine in `x`, or a coarse staircase, the table has only the slope of the least-squares line.
    """
    line_slope, line_r_squared = fit_line(x, y)
    line = DerivativeTable(x.new_tensor([line_slope]))
    if line_r_squared >= _AFFINE_R_SQUARED:
        return line, line_r_squared
    bandwidth, mean = compute_bandwidth(x), float(x.mean())
    start = max(float(x.min()), mean - _MAX_RANGE_BANDWIDTHS * bandwidth)
    end = min(float(x.max()), mean + _MAX_RANGE_BANDWIDTHS * bandwidth)
    bins = DerivativeTable(torch.zeros(_BIN_COUNT), start, (end - start) / _BIN_COUNT)
    indices, y = bins.get_bin_indices(x.cpu().flatten()), y.cpu().flatten().double()
    counts = torch.bincount(indices, minlength=_BIN_COUNT).double()
    sums = torch.bincount(indices, y - y.mean(), minlength=_BIN_COUNT)
    fits = [_regress_locally(counts, sums, fraction * bandwidth / bins.bin_width) for fraction in _BANDWIDTH_FRACTIONS]
    fitted_values, _ = fits[0]
    r_squared = min(1.0, float(counts @ fitted_values.square() / (y - y.mean()).square().sum().clamp_min(1e-30)))
    derivatives = _select_derivatives([derivatives for _, derivatives in fits], counts.sqrt())
    if line_r_squared >= 0.9 and compute_cosine(derivatives * counts.sqrt(), counts.sqrt()) >= 0.9:
        return line, r_squared  # A coarse staircase.
    derivatives = (1 - _AFFINE_WEIGHT) * derivatives / bins.bin_width + _AFFINE_WEIGHT * line_slope
    return DerivativeTable(derivatives.to(x), bins.start, bins.bin_width), r_squared


def _regress_locally(counts: Tensor, sums: Tensor, bandwidth: float) -> tuple[Tensor, Tensor]:
    """Return the value, and the derivative per bin width, of a Gaussian-weighted linear fit around each bin.

    `counts` has each bin's number of samples, and `sums` the sum of their y values. `bandwidth` is in bins.
    """
    positions = torch.arange(len(counts), dtype=torch.float64)
    offsets = positions[None] - positions[:, None]
    # The floor turns the fit into the global line where no sample is near.
    kernel = (-0.5 * (offsets / bandwidth).square()).exp() + 1e-12
    total = kernel @ counts
    mean_offset, mean_value = (kernel * offsets) @ counts / total, kernel @ sums / total
    variance = (kernel * offsets.square()) @ counts / total - mean_offset.square()
    derivatives = ((kernel * offsets) @ sums / total - mean_offset * mean_value) / variance.clamp_min(1e-3)
    return mean_value - derivatives * mean_offset, derivatives


def _select_derivatives(candidates: list[Tensor], weights: Tensor) -> Tensor:
    """Return the first of `candidates` that is nearly parallel to the next and to the last, or else the last.

    They are derivatives by bin, for increasing bandwidths, and `weights` weights the bins. The narrowest stable one
    keeps a ReLU's kink sharp.
    """
    for derivatives, wider_derivatives in pairwise(candidates):
        is_stable = compute_cosine(derivatives * weights, wider_derivatives * weights) >= 0.98
        if is_stable and compute_cosine(derivatives * weights, candidates[-1] * weights) >= 0.9:
            return derivatives
    return candidates[-1]
