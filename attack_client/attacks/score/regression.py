"""A Bayesian linear regression of scores on pixels, whose mean is the direction of a search.

The constants were tuned on three small CIFAR-10 networks, one of them naturally trained.
"""

from functools import cache
from math import sqrt

import numpy as np
from numpy.random import Generator

from attack_client.attacks.components.priors import get_center_window, get_dct_basis
from zoogate.arrays import Floats, Ints

_BAND_EDGES = (3, 6, 10, 16, 24, 32, 48)  # In DCT frequencies.
_WINDOW_SIZE = 64  # The most recent observations, which every update fits again.
_NOISE_FRACTION = 0.1  # Of an observation's variance, due to the model's nonlinearity.
_DECAY = 0.0003  # Per observation, since the gradient changes as the search moves.
_SPECTRUM_INTERVAL = 8  # The fewest observations between two estimates of the spectrum.
# The prior standard deviation of the factor that corrects a band's variance, and the bounds of that factor.
_BAND_FACTOR_DEVIATION, _BAND_FACTOR_BOUNDS = 4, (0.15, 30)
_INDEPENDENT_OUTPUT_COUNT = 4
_NORM_PRIOR_WEIGHT = 8  # The observations that the prior of equal gradient norms counts for.
_FLATTENING_RATE = 2
_WINDOW_EXPONENT = 0.7
_MIN_CHANGE_LENGTH = 1e-3


class GradientRegression:
    """Estimates the gradients of several objectives from the changes that perturbations of one image cause.

    The prior is Gaussian, with independent DCT coefficients under a window that favors the image's center. The
    objectives share one design matrix, so each further one costs no query.
    """

    def __init__(self, start: Floats, start_weight: float, objective_count: int, rng: Generator) -> None:
        """Start the gradient estimates of `objective_count` objectives in the direction `start`, C×H×W.

        `start` counts for `start_weight` observations.
        """
        channel_count, height, width = start.shape
        self._rng, self._pixel_weights = rng, get_center_window(height, width) ** _WINDOW_EXPONENT
        self._channel_basis = get_dct_basis(channel_count, channel_count)  # Luminance, and then chroma.
        self._row_basis, self._column_basis = get_dct_basis(height, height), get_dct_basis(width, width)
        self._shape = (channel_count, height, width)
        self._spectrum = _SpectrumEstimator(self._shape)
        self._variances = self._spectrum.prior_variances
        self._start, self._start_weight = start * self._pixel_weights, start_weight
        # Each objective's mean is `_start`, plus these weights times the variances as coefficients.
        self._dual_weights = np.zeros((objective_count, self._variances.size), np.float32)
        # Ring buffers of the observations: unit vectors of coefficients, and the changes that `_start` leaves open.
        self._features = np.empty((_WINDOW_SIZE, self._variances.size), np.float32)
        self._targets = np.empty((_WINDOW_SIZE, objective_count), np.float32)
        self._energies = np.zeros(objective_count, np.float32)
        self.objective_index = 0  # The objective whose gradient `sample_directions` follows.
        self.observation_count = 0

    def sample_directions(self, count: int, spread: float) -> Floats:
        """Return `count`×C×H×W directions: the mean gradient, plus noise from the prior, `spread` times as long."""
        mean = self._start + self._convert_to_pixels(self._variances * self._dual_weights[self.objective_index])[0]
        coefficients = self._rng.standard_normal((count, self._variances.size), np.float32)
        noise = self._convert_to_pixels(coefficients * np.sqrt(self._variances))
        noise *= (spread * np.linalg.norm(mean) / _compute_row_norms(noise)).reshape(-1, 1, 1, 1)
        noise += mean
        return noise

    def estimate_gradient_norms(self) -> Floats:
        """Return each objective's gradient norm, up to a common factor. With few observations they are alike."""
        confidence = self.observation_count / (self.observation_count + _NORM_PRIOR_WEIGHT)
        norms: Floats = (self._energies + 1e-20) ** (confidence / 2)
        return norms

    def record_changes(self, pixel_changes: Floats, objective_changes: Floats, logit_changes: Floats) -> None:
        """Add N×C×H×W `pixel_changes`, with the N rows of changes that they caused. N is at most `_WINDOW_SIZE`.

        `logit_changes` serve only to estimate the spectrum, which the gradients of all logits share.
        """
        features = self._convert_to_coefficients(pixel_changes)
        lengths = _compute_row_norms(features).clip(min=_MIN_CHANGE_LENGTH)[:, None]
        features, objective_changes = features / lengths, objective_changes / lengths
        if not self.observation_count:
            self._scale_start(features[0], float(objective_changes[0, self.objective_index]))
        rows = (self.observation_count + np.arange(len(features))) % _WINDOW_SIZE
        start_changes = pixel_changes.reshape(len(features), -1) @ self._start.reshape(-1, 1) / lengths
        self._features[rows], self._targets[rows] = features, objective_changes - start_changes
        self.observation_count += len(features)
        self._energies += np.square(objective_changes).sum(axis=0)
        self._spectrum.record_changes(features, logit_changes / lengths)
        if self._spectrum.pending_count >= _SPECTRUM_INTERVAL:
            self._set_variances(self._spectrum.estimate_variances())
        self._dual_weights *= (1 - _DECAY) ** len(features)
        self._fit_window()

    def _scale_start(self, feature: Floats, objective_change: float) -> None:
        """Rescale `_start` to √`start_weight` times the length of the update that the first observation gives.

        That observation is the unit vector of coefficients `feature`, and the `objective_change` that it caused.
        """
        weighted = self._variances * feature
        update_length = abs(objective_change) * np.linalg.norm(self._convert_to_pixels(weighted))
        length = sqrt(self._start_weight) * update_length / (weighted @ feature + 1e-12) + 1e-9
        self._start = self._start * np.float32(length / (np.linalg.norm(self._start) + 1e-20))

    def _set_variances(self, variances: Floats) -> None:
        """Replace the variances, and rescale the means so that their length under the prior is unchanged."""
        squares = np.square(self._dual_weights[self.objective_index])
        self._dual_weights *= (squares @ self._variances + 1e-30) / (squares @ variances + 1e-30)
        self._variances = variances

    def _fit_window(self) -> None:
        """Update each objective's gradient estimate by the posterior correction for the last `_WINDOW_SIZE` changes."""
        features, targets = (values[: self.observation_count] for values in (self._features, self._targets))
        weighted = features * self._variances
        gram = weighted @ features.T
        np.fill_diagonal(gram, (1 + _NOISE_FRACTION) * gram.diagonal() + 1e-6)
        self._dual_weights += np.linalg.solve(gram, targets - weighted @ self._dual_weights.T).T @ features

    def _convert_to_coefficients(self, images: Floats) -> Floats:
        """Return the flat coefficients of N×C×H×W `images`. It is the transpose of `_convert_to_pixels`."""
        spatial = self._row_basis.T @ (self._pixel_weights * images) @ self._column_basis
        coefficients: Floats = self._channel_basis.T @ spatial.reshape(len(images), self._shape[0], -1)
        return coefficients.reshape(len(images), -1)

    def _convert_to_pixels(self, coefficients: Floats) -> Floats:
        """Return the N×C×H×W images of one or more rows of flat `coefficients`."""
        channel_count, row_count, column_count = self._shape
        spatial = self._channel_basis @ coefficients.reshape(-1, channel_count, row_count * column_count)
        images: Floats = self._row_basis @ spatial.reshape(-1, *self._shape) @ self._column_basis.T
        images *= self._pixel_weights
        return images


class _SpectrumEstimator:
    """Estimates the gradients' variance in each frequency band, by the method of moments.

    An output's correlation with a coefficient has an expected square that is a known noise floor, plus a multiple of
    that coefficient's variance.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        """Start from the prior spectrum of images of `shape`, C×H×W, with no observations."""
        self.prior_variances, self._bands = _get_spectral_prior(*shape)
        self._correlations: Floats | float = 0.0  # Outputs × coefficients.
        # Per coefficient, the sums of its square, of its fourth power, and of its square times the outputs' energy.
        self._squares, self._fourth_powers, self._noise_floors = np.zeros((3, self._bands.size), np.float32)
        self.pending_count = 0  # The observations since the last estimate.

    def record_changes(self, features: Floats, output_changes: Floats) -> None:
        """Add N unit vectors of coefficients, and the N×M changes of the outputs that they caused."""
        squares = np.square(features)
        self._correlations += output_changes.T @ features
        self._noise_floors += np.square(output_changes).sum(axis=1) @ squares
        self._squares += squares.sum(axis=0)
        self._fourth_powers += np.einsum("ij,ij->j", squares, squares)
        self.pending_count += len(features)

    def estimate_variances(self) -> Floats:
        """Return each coefficient's variance: the prior's, times a factor per band that is shrunk towards 1.

        The prior flattens as observations accumulate, since what remains unknown lies in the other coefficients.

        It resets `pending_count`.
        """
        self.pending_count = 0
        prior_variances = self.prior_variances ** (1 + self._squares.sum() / self._bands.size) ** -_FLATTENING_RATE
        floors = self._noise_floors.astype(np.float64)
        scale = floors.sum() / (prior_variances @ self._squares + 1e-30)
        expected, observed, error_variances = (
            np.bincount(self._bands, values)
            for values in (
                scale * prior_variances * (np.square(self._squares) - self._fourth_powers),
                np.square(self._correlations).sum(axis=0) - floors,
                2 / _INDEPENDENT_OUTPUT_COUNT * np.square(floors),
            )
        )
        prior_spreads = _BAND_FACTOR_DEVIATION**2 * expected
        factors = 1 + (observed - expected) * prior_spreads / (prior_spreads * expected + error_variances + 1e-60)
        variances: Floats = prior_variances * factors.clip(*_BAND_FACTOR_BOUNDS).astype(np.float32)[self._bands]
        return variances


@cache
def _get_spectral_prior(channel_count: int, row_count: int, column_count: int) -> tuple[Floats, Ints]:
    """Return each flat coefficient's prior variance and band index. High frequencies and chroma have less variance."""
    rows, columns = np.ogrid[:row_count, :column_count]
    frequencies = np.hypot(rows / row_count, columns / column_count)
    is_chroma = (np.arange(channel_count) > 0).reshape(-1, 1, 1)
    variances = np.exp(-3 * frequencies - is_chroma * (1 + 3.4 * np.sqrt(frequencies)))
    row_bands, column_bands = (np.searchsorted(_BAND_EDGES, indices, "right") for indices in (rows, columns))
    band_count = len(_BAND_EDGES) + 1
    bands = (is_chroma * band_count + np.maximum(row_bands, column_bands)) * band_count
    bands += np.minimum(row_bands, column_bands)
    return (variances / variances.mean()).astype(np.float32).ravel(), bands.ravel()


def _compute_row_norms(batch: Floats) -> Floats:
    """Return the L2 norm of each element of `batch`, as a vector."""
    rows = batch.reshape(len(batch), -1)
    norms: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms
