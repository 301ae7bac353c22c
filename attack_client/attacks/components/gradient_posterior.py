"""A Gaussian posterior over the victim's gradient, which one bit per probe refines."""

from collections.abc import Iterable
from functools import cache, reduce
from math import pi, sqrt
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from attack_client.attacks.components.priors import get_center_window, get_dct_basis, sample_signs
from attack_client.attacks.components.search_direction import compute_log_contrast
from zoogate.arrays import Floats

# These were tuned on `cnn_a_pgd_linf2`, `resnet2b_pgd_linf2`, `resnet20_natural` and a small natural CNN.
_MAX_HADAMARD_ORDER = 5  # A round has 2**5 coefficients, and as many probes.
_MIN_BLOCK_SIDE, _MAX_BLOCKS_PER_AXIS = 8, 8
_FREQUENCY_BANDWIDTH, _POSITION_BANDWIDTH = 0.125, 0.1  # Of the smoothing kernels, as fractions of an axis.
_FREQUENCY_PSEUDO_COUNT, _POSITION_PSEUDO_COUNT = 10, 15
_SMOOTHED_ENERGY_WEIGHT, _ENERGY_EXPONENT = 0.3, 0.7
_UNIFORM_PRIOR_WEIGHT = 0.02  # No coefficient is excluded, whatever the surrogates ignore.
_DECAY_RATE, _DECAY_DELAY = 0.3, 4  # Round t decays the posterior by the fraction 0.3 / (4 + t).
_SELECTION_NOISE = 0.1
_GENERIC_PRIOR_WEIGHT = 0.3  # Beside the surrogates' energies.
_LUMINANCE_DECAY, _CHROMA_DECAY, _CHROMA_VARIANCE = 2, 4, 0.3  # Of the generic prior, by frequency.
_LOW_FREQUENCY_GAIN, _LOW_FREQUENCY_WIDTH = 5, 0.1

# The mean and the variance of a standard normal variable, given its sign.
_SIGN_MEAN, _SIGN_VARIANCE = sqrt(2 / pi), 1 - 2 / pi


class _AxisTransform(NamedTuple):
    basis: Floats  # Its columns are the orthonormal block-DCT vectors.
    frequencies: Floats  # Of those vectors, in [0,1).
    frequency_kernel: Floats
    position_kernel: Floats


class GradientPosterior:
    """The gradient's block-DCT coefficients, as independent Gaussians whose prior variances sum to 1.

    Each round mixes the most uncertain coefficients into orthogonal probes with a Hadamard matrix, so no two probes
    repeat information. The prior variances start as the energies of `surrogate_gradients`, and are fitted to the
    answers by frequency and by position, which corrects a poor surrogate. With `image`, a generic prior for that image
    is mixed in. A `coverage_exponent` above 0 moves probes towards regions of low energy, which L∞ perturbs as much as
    any other.
    """

    def __init__(
        self,
        prior_mean: Floats,
        surrogate_gradients: Iterable[Floats],
        rng: Generator,
        image: Floats | None = None,
        coverage_exponent: float = 0,
    ) -> None:
        """Start from the prior and prepare the first round of probes.

        `prior_mean` is the expected gradient, and the coefficients of `surrogate_gradients` give the initial variances.
        Each is C×H×W. With `image`, a generic prior is mixed in.
        """
        channel_count, height, width = prior_mean.shape
        self._rng, self._coverage_exponent = rng, coverage_exponent
        self._color_basis = get_dct_basis(channel_count, channel_count)
        self._rows, self._columns = _get_axis_transform(height), _get_axis_transform(width)
        self._hadamard = _get_hadamard_matrix(min(_MAX_HADAMARD_ORDER, prior_mean.size.bit_length() - 1))
        energy = sum((self._compute_coefficients(gradient) ** 2 for gradient in surrogate_gradients), 0 * prior_mean)
        variance = self._compute_initial_variance(energy)
        if image is not None:
            variance += (_GENERIC_PRIOR_WEIGHT if energy.any() else 1) * (_compute_generic_variance(image) - variance)
        self._initial_variance = self._prior_variance = variance
        self._prior_mean = self._compute_coefficients(prior_mean)
        # The answers, in natural parameters. They concern the gradient minus `prior_mean`.
        self._precision, self._weighted_mean = np.zeros_like(energy), np.zeros_like(energy)
        self._round_count = 0
        self._mixing_rows: Floats  # Those of this round that have no answer yet.
        self._start_round()

    @property
    def probe_deviation(self) -> float:
        """The standard deviation of the gradient's inner product with each probe of this round."""
        return float(np.mean(self._deviations**-2) ** -0.5)

    def compute_mean(self) -> Floats:
        """Return the posterior mean, C×H×W."""
        coefficients = self._prior_mean + self._mean
        colors = np.tensordot(self._color_basis, coefficients, 1)
        mean: Floats = self._rows.basis @ colors @ self._columns.basis.T
        return mean

    def get_next_probes(self, max_count: int) -> Floats:
        """Return up to `max_count` of this round's unanswered probes, as unit rows of C·H·W values.

        It returns the same ones until `record_signs` has received their answers.
        """
        weights = self._mixing_rows[:max_count] * (self.probe_deviation / self._deviations)
        probes: Floats = weights @ self._basis_images
        return probes

    def record_signs(self, signs: Floats) -> None:
        """Condition on the sign of each probe's inner product with the gradient minus the posterior mean.

        The last signs of a round also start the next round.
        """
        rows, self._mixing_rows = np.split(self._mixing_rows, [len(signs)])
        self._mean.flat[self._indices] += _SIGN_MEAN * self._deviations * (signs @ rows)
        if not len(self._mixing_rows):
            variances = _SIGN_VARIANCE * self._deviations**2
            self._weighted_mean.flat[self._indices] = self._mean.flat[self._indices] / variances
            self._precision.flat[self._indices] = 1 / variances - 1 / self._prior_variance.flat[self._indices]
            self._start_round()

    def _start_round(self) -> None:
        """Decay the evidence, refit the prior, and build this round's probes from the most uncertain coefficients."""
        self._decay_posterior(_DECAY_RATE / (_DECAY_DELAY + self._round_count))
        self._round_count += 1
        self._prior_variance = self._fit_prior_variance()
        variance = self._compute_variance()
        self._mean = self._weighted_mean * variance

        size = len(self._hadamard)
        priority = variance * np.exp(_SELECTION_NOISE * self._rng.standard_normal(variance.shape, np.float32))
        if self._coverage_exponent:
            priority /= self._sum_by_position(self._prior_variance) ** self._coverage_exponent
        self._indices = np.argpartition(priority.ravel(), -size)[-size:]
        self._deviations = np.sqrt(variance.flat[self._indices])
        self._mixing_rows = self._hadamard * sample_signs(self._rng, size)
        channels, rows, columns = np.unravel_index(self._indices, variance.shape)
        planes = self._rows.basis.T[rows][:, :, None] * self._columns.basis.T[columns][:, None, :]
        self._basis_images = (self._color_basis.T[channels][:, :, None] * planes.reshape(size, 1, -1)).reshape(size, -1)

    def _decay_posterior(self, fraction: float) -> None:
        """Move the posterior towards the prior by `fraction`: the gradient changes as the search point moves."""
        variance = self._compute_variance()
        mean = (1 - fraction / 2) * self._weighted_mean * variance
        variance += fraction * (self._prior_variance - variance)
        self._prior_mean *= 1 - fraction / 2
        self._precision, self._weighted_mean = (1 / variance - 1 / self._prior_variance).clip(min=0), mean / variance

    def _fit_prior_variance(self) -> Floats:
        """Return the initial variances, times a factor by frequency and one by position (empirical Bayes).

        The expected square of a posterior mean is its prior variance times the fraction that the answers explain.
        """
        variance = self._compute_variance()
        explained = self._precision * variance
        observed = explained * (self._weighted_mean * variance) ** 2 / self._initial_variance
        expected = explained**2
        frequency_factor = (self._sum_by_frequency(observed) + _FREQUENCY_PSEUDO_COUNT) / (
            self._sum_by_frequency(expected) + _FREQUENCY_PSEUDO_COUNT
        )
        position_factor = (self._sum_by_position(observed / frequency_factor) + _POSITION_PSEUDO_COUNT) / (
            self._sum_by_position(expected) + _POSITION_PSEUDO_COUNT
        )
        prior_variance: Floats = self._initial_variance * frequency_factor * position_factor
        return prior_variance

    def _compute_initial_variance(self, energy: Floats) -> Floats:
        """Return the coefficients' `energy`, smoothed, flattened by an exponent, and scaled to a sum of 1."""
        ones = np.ones_like(energy)
        frequency_mean = self._sum_by_frequency(energy) / self._sum_by_frequency(ones)
        smoothed = frequency_mean * self._sum_by_position(energy) / self._sum_by_position(ones)
        variance = (smoothed**_SMOOTHED_ENERGY_WEIGHT * energy ** (1 - _SMOOTHED_ENERGY_WEIGHT)) ** _ENERGY_EXPONENT
        variance += _UNIFORM_PRIOR_WEIGHT * variance.mean() or 1
        normalized: Floats = variance / variance.sum()
        return normalized

    def _compute_variance(self) -> Floats:
        """Return the posterior variance of each coefficient."""
        return 1 / (self._precision + 1 / self._prior_variance)

    def _compute_coefficients(self, image: Floats) -> Floats:
        """Return the block-DCT coefficients of a C×H×W `image`, in the same shape."""
        coefficients: Floats = self._rows.basis.T @ np.tensordot(self._color_basis.T, image, 1) @ self._columns.basis
        return coefficients

    def _sum_by_frequency(self, values: Floats) -> Floats:
        """Return, for each coefficient, the sum of `values` over similar frequencies of its colour in all blocks."""
        sums: Floats = self._rows.frequency_kernel @ values @ self._columns.frequency_kernel
        return sums

    def _sum_by_position(self, values: Floats) -> Floats:
        """Return, for each coefficient, the sum of `values` over all frequencies and colours of nearby blocks."""
        sums: Floats = self._rows.position_kernel @ values.sum(axis=0) @ self._columns.position_kernel
        return sums


def _compute_generic_variance(image: Floats) -> Floats:
    """Return variances with a sum of 1 that favour luminance, low frequencies, and the centre and edges of `image`."""
    channel_count, height, width = image.shape
    rows, columns = _get_axis_transform(height), _get_axis_transform(width)
    frequency = np.hypot.outer(rows.frequencies, columns.frequencies)
    chroma = _CHROMA_VARIANCE * np.exp(-_CHROMA_DECAY * frequency)
    variance = np.stack([np.exp(-_LUMINANCE_DECAY * frequency), *[chroma] * (channel_count - 1)])
    variance *= 1 + _LOW_FREQUENCY_GAIN * np.exp(-frequency / _LOW_FREQUENCY_WIDTH)
    pixel_variance = get_center_window(height, width) ** 2 * np.exp(compute_log_contrast(image))
    variance *= rows.basis.T**2 @ pixel_variance @ columns.basis**2
    variance += _UNIFORM_PRIOR_WEIGHT * variance.mean()
    normalized: Floats = variance / variance.sum()
    return normalized


@cache
def _get_axis_transform(size: int) -> _AxisTransform:
    """Return the block DCT of an axis of `size`, and Gaussian kernels over its coefficients."""
    block_count = min(max(size // _MIN_BLOCK_SIDE, 1), _MAX_BLOCKS_PER_AXIS)
    basis, frequencies, positions = np.zeros((size, size), np.float32), np.zeros(size), np.zeros(size)
    for block in np.array_split(np.arange(size), block_count):
        basis[np.ix_(block, block)] = get_dct_basis(len(block), len(block))
        frequencies[block], positions[block] = np.arange(len(block)) / len(block), block.mean() / size
    frequency_kernel = _compute_gaussian_kernel(frequencies / _FREQUENCY_BANDWIDTH)
    return _AxisTransform(
        basis,
        frequencies.astype(np.float32),
        frequency_kernel,
        _compute_gaussian_kernel(positions / _POSITION_BANDWIDTH),
    )


def _compute_gaussian_kernel(coordinates: Floats) -> Floats:
    """Return exp(-d² / 2) for each pair of `coordinates`, with 0 for values that would become slow denormals."""
    kernel = np.exp(-0.5 * np.subtract.outer(coordinates, coordinates) ** 2)
    truncated: Floats = np.where(kernel > 1e-6, kernel, 0).astype(np.float32)
    return truncated


@cache
def _get_hadamard_matrix(order: int) -> Floats:
    """Return the orthonormal Hadamard matrix with 2**`order` rows."""
    factor = np.array([[1, 1], [1, -1]], np.float32) / sqrt(2)
    return reduce(np.kron, [factor] * order, np.ones((1, 1), np.float32))
