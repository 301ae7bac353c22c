"""Priors over perturbations: the patterns that image classifiers are typically most sensitive to."""

from bisect import bisect
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.random import Generator

from attack_client.engine.resizing import resize_images
from zoogate.arrays import Floats

_CHROMA_WEIGHT = 0.2  # Relative to luminance, which has most of a gradient's energy.
_MIN_ARM_TRIALS = 2
_REWARD_WINDOW = 10  # An arm's mean reward becomes an exponential moving average after this many trials.


def sample_signs(rng: Generator, *shape: int) -> Floats:
    """Return Rademacher noise: -1 or 1 with equal probability."""
    return np.where(rng.random(shape, np.float32) < 0.5, np.float32(-1), np.float32(1))


def get_grid_shape(image: Floats, max_side: int) -> tuple[int, int, int]:
    """Return the shape of `image`, with its height and width limited to `max_side`."""
    channels, height, width = image.shape
    return channels, min(height, max_side), min(width, max_side)


def sample_gray_patterns(rng: Generator, shape: tuple[int, ...]) -> list[Floats]:
    """Return four ±1 patterns, equal in all channels: a checkerboard, two kinds of stripes, and 2×2 blocks."""
    _, height, width = shape
    rows, columns = np.ogrid[:height, :width]
    checkerboard = 1 - 2 * ((rows + columns) % 2)
    blocks = sample_signs(rng, height, width)[rows // 2, columns // 2]
    horizontal_stripes = sample_signs(rng, height, 1)
    vertical_stripes = sample_signs(rng, 1, width)
    patterns = (checkerboard, horizontal_stripes, vertical_stripes, blocks)
    return [np.broadcast_to(pattern, shape).astype(np.float32, order="C") for pattern in patterns]


def sample_prior_directions(
    rng: Generator, count: int, shape: tuple[int, ...], max_side: int, prior_strength: float = 1
) -> Floats:
    """Return `count` Gaussian directions, drawn on a grid of at most `max_side` and upsampled to `shape`.

    At `prior_strength` 1 they favour luminance and the centre of the image; at 0 they favour neither.
    """
    channels, height, width = shape
    noise = rng.standard_normal((count, channels, min(height, max_side), min(width, max_side)), np.float32)
    noise += (_CHROMA_WEIGHT**-prior_strength - 1) * noise.mean(axis=1, keepdims=True)
    directions: Floats = resize_images(noise, height, width) * get_center_window(height, width) ** prior_strength
    return directions


@cache
def get_center_window(height: int, width: int) -> Floats:
    """Return a cached `height`×`width` array of weights that fall from 1 at the centre to 0.2 at the border."""
    row_weights, column_weights = (np.sin(np.pi * (np.arange(size) + 0.5) / size) for size in (height, width))
    return np.asarray(0.2 + 0.8 * np.outer(row_weights, column_weights), np.float32)


@cache
def get_dct_basis(size: int, frequency_count: int) -> Floats:
    """Return the `size`×`frequency_count` matrix of the lowest orthonormal DCT basis vectors."""
    basis = np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(frequency_count)) / size)
    return np.asarray(basis / np.linalg.norm(basis, axis=0), np.float32)


class BanditSampler:
    """A multi-armed bandit that samples each arm in proportion to its recent mean reward, plus `exploration`."""

    def __init__(self, rng: Generator, arm_count: int, exploration: float) -> None:
        """Start `arm_count` arms without rewards. `exploration` is a constant weight that every arm gets."""
        self._rng = rng
        self._exploration = exploration
        self._mean_rewards = [0.0] * arm_count
        self._trial_counts = [0] * arm_count

    def sample_arm(self) -> int:
        """Return the index of a random arm. An arm with few trials gets a higher weight."""
        total_reward = sum(self._mean_rewards) or 1
        weights = [
            reward / total_reward + self._exploration + (trial_count < _MIN_ARM_TRIALS)
            for reward, trial_count in zip(self._mean_rewards, self._trial_counts, strict=True)
        ]
        cumulative_weights = list(accumulate(weights))
        return bisect(cumulative_weights, self._rng.random() * cumulative_weights[-1])

    def record_reward(self, arm: int, reward: float) -> None:
        """Update the mean reward of `arm` with the non-negative `reward` of one trial."""
        self._trial_counts[arm] += 1
        self._mean_rewards[arm] += (reward - self._mean_rewards[arm]) / min(self._trial_counts[arm], _REWARD_WINDOW)
