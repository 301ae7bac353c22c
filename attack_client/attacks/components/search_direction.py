"""A unit search direction, improved by random probes whose distribution adapts to the model."""

from functools import cache
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from attack_client.attacks.components.priors import get_center_window, get_dct_basis
from attack_client.engine.resizing import resize_images
from zoogate.arrays import Floats

REWEIGHTING_PROBE_COUNT = 2  # They are the first probes of each population.
_SPECTRAL_PROBABILITY = 0.4  # That a reweighting probe changes frequencies, and not pixels.
_MAX_FREQUENCY_COUNT = 64  # Per axis.
_SPECTRAL_BAND_COUNT = 4
_MIN_LOG_WEIGHT = np.float32(-5)


class _Reweighting(NamedTuple):
    is_spectral: bool
    log_weight_change: Floats


class SearchDirection:
    """Most probes are Gaussian noise, weighted by DCT frequency and by pixel. The others reweight `direction` itself.

    A reweighting that improves the objective shows where the gradient's energy lies, so the noise adopts it too.
    """

    def __init__(self, image: Floats, start: Floats, rng: Generator) -> None:
        """Start in the direction of `start`, with prior noise weights by frequency and by pixel of `image`."""
        self.direction = _scale_to_unit_norm(start)
        self._rng = rng
        height, width = image.shape[1:]
        row_frequencies, column_frequencies = min(height, _MAX_FREQUENCY_COUNT), min(width, _MAX_FREQUENCY_COUNT)
        self._row_basis = get_dct_basis(height, row_frequencies)
        self._column_basis = get_dct_basis(width, column_frequencies)
        self._spectral_log_weights, self._spectral_modes = _get_spectral_prior(row_frequencies, column_frequencies)
        self._spatial_log_weights = np.log(get_center_window(height, width))
        self._spatial_modes = _compute_spatial_modes(image)
        self._probe_count = 0
        # Those of the last call of `sample_probes`.
        self._probes: Floats = np.empty(0, np.float32)
        self._reweightings: list[_Reweighting] = []

    def sample_probes(self, count: int) -> Floats:
        """Return `count`×C×H×W unit vectors, orthogonal to `direction`, and keep them for `update_direction`.

        The first `REWEIGHTING_PROBE_COUNT` are the reweightings, so `count` must be at least that.
        """
        direction = self.direction
        probes = self._sample_weighted_noise(count)
        reweightings = [self._sample_reweighting() for _ in range(REWEIGHTING_PROBE_COUNT)]
        for row, (is_spectral, change) in enumerate(reweightings):
            if is_spectral:
                coefficients = self._row_basis.T @ direction @ self._column_basis
                probes[row] = self._compute_inverse_dct(coefficients, change)
            else:
                probes[row] = change * direction
        flat_probes = _flatten_rows(probes)
        flat_probes -= (flat_probes @ direction.ravel())[:, None] * direction.ravel()
        lengths = np.sqrt(np.einsum("ij,ij->i", flat_probes, flat_probes)).clip(min=1e-3)
        flat_probes /= lengths[:, None]
        self._probes = probes
        self._reweightings = [
            _Reweighting(is_spectral, change / length)
            for (is_spectral, change), length in zip(reweightings, lengths, strict=False)
        ]
        return probes

    def update_direction(self, steps: Floats) -> None:
        """Move `direction` by `steps[i]` along probe i, and the noise's weights by the same reweightings."""
        update = (steps @ _flatten_rows(self._probes)).reshape(self.direction.shape)
        self.direction = _scale_to_unit_norm(self.direction + update)
        for (is_spectral, change), step in zip(self._reweightings, steps, strict=False):
            if is_spectral:
                self._spectral_log_weights = _clamp_log_weights(self._spectral_log_weights + step * change)
            else:
                self._spatial_log_weights = _clamp_log_weights(self._spatial_log_weights + step * change)

    def _sample_weighted_noise(self, count: int) -> Floats:
        """Return `count`×C×H×W Gaussian noise, weighted by frequency and by pixel.

        Each probe drawn weakens the weighting of later ones.
        """
        # The prior decays: once its directions are explored, the remaining information lies in the others.
        prior_strength = 1 / (1 + self._probe_count / self.direction.size) ** 2
        self._probe_count += count
        shape = (count, len(self.direction), *self._spectral_log_weights.shape[1:])
        coefficients = self._rng.standard_normal(shape, np.float32)
        noise = self._compute_inverse_dct(coefficients, np.exp(prior_strength * self._spectral_log_weights))
        noise *= np.exp(prior_strength * self._spatial_log_weights)
        return noise

    def _sample_reweighting(self) -> _Reweighting:
        """Return a Gaussian combination of either the spectral or the spatial modes."""
        is_spectral = self._rng.random() < _SPECTRAL_PROBABILITY
        modes = self._spectral_modes if is_spectral else self._spatial_modes
        change = self._rng.standard_normal(len(modes), np.float32) @ _flatten_rows(modes)
        return _Reweighting(is_spectral, change.reshape(modes.shape[1:]))

    def _compute_inverse_dct(self, coefficients: Floats, weights: Floats) -> Floats:
        """Return the pixels of `coefficients`, with luminance scaled by `weights[0]` and chroma by `weights[1]`."""
        luminance_weights, chroma_weights = weights
        weighted = chroma_weights * coefficients
        weighted += (luminance_weights - chroma_weights) * coefficients.mean(axis=-3, keepdims=True)
        pixels: Floats = self._row_basis @ weighted @ self._column_basis.T
        return pixels


@cache
def _get_spectral_prior(height: int, width: int) -> tuple[Floats, Floats]:
    """Return the initial log-weights of luminance and chroma by frequency, and the smooth modes that may change them.

    High-frequency chroma has the lowest weight.
    """
    frequency = np.sqrt(np.hypot(*np.ogrid[:height, :width]) / np.hypot(height, width))
    zeros = np.zeros_like(frequency)
    bands = [np.cos(np.pi * band * frequency) for band in range(_SPECTRAL_BAND_COUNT)]
    luminance_modes = [(band, zeros) for band in bands[1:]]
    chroma_modes = [(zeros, band) for band in bands[:2]]
    log_weights = np.array([zeros, -0.5 - 2 * frequency], np.float32)
    return log_weights, np.array(luminance_modes + chroma_modes, np.float32)


def _compute_spatial_modes(image: Floats) -> Floats:
    """Return the modes that may change the pixels' log-weights: local contrast, centrality and low DCT frequencies."""
    height, width = image.shape[1:]
    contrast_mode = 2 * compute_log_contrast(image)
    center_mode = _standardize_values(np.log(get_center_window(height, width)))
    row_waves, column_waves = (sqrt(size) * get_dct_basis(size, min(size, 3)).T for size in (height, width))
    dct_modes = [np.outer(row_wave, column_wave) for row_wave in row_waves for column_wave in column_waves]
    return np.array([contrast_mode, center_mode, *dct_modes[1:]], np.float32)  # A constant mode has no effect.


def compute_log_contrast(image: Floats) -> Floats:
    """Return H×W: the log of the local contrast of the C×H×W `image`, with mean 0 and a deviation of about 1."""
    luminance = image.mean(axis=0)
    blur_size = 2 if max(luminance.shape) < 96 else 4
    contrast = np.sqrt(_blur_image((luminance - _blur_image(luminance, blur_size)) ** 2, 3 * blur_size // 2))
    return _standardize_values(np.log(contrast / (contrast.mean() + 1e-9) + 0.3))


def _blur_image(values: Floats, factor: int) -> Floats:
    """Blur H×W `values` by downsampling them by `factor`, and upsampling them again."""
    height, width = values.shape
    return resize_images(resize_images(values, ceil(height / factor), ceil(width / factor)), height, width)


def _standardize_values(values: Floats) -> Floats:
    """Shift and scale `values` to a mean of 0 and a standard deviation of about 1."""
    standardized: Floats = (values - values.mean()) / (values.std() + 1e-3)
    return standardized


def _clamp_log_weights(log_weights: Floats) -> Floats:
    """Shift the maximum to 0, and raise each value to at least `_MIN_LOG_WEIGHT`."""
    clamped: Floats = np.maximum(log_weights - log_weights.max(), _MIN_LOG_WEIGHT)
    return clamped


def _flatten_rows(batch: Floats) -> Floats:
    return batch.reshape(len(batch), -1)


def _scale_to_unit_norm(vector: Floats) -> Floats:
    """Return `vector` divided by its L2 norm; zero for zero."""
    return vector / np.float32(sqrt(np.vdot(vector, vector)) + 1e-20)
