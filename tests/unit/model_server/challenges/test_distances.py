"""The search for near copies and the distances of examples, against SciPy's brute-force distances."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from model_server.challenges.distances import NearCopyIndex, compute_copy_radius, compute_distance


def flatten_images(images):
    return images.reshape(len(images), -1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 3), (3, 8, 8), (3, 33, 19), (3, 96, 96)])
def test_the_pruned_search_equals_a_brute_force_search(shape):
    rng = np.random.default_rng(0)
    brightness = rng.integers(0, 200, (40, 1, 1, 1))
    levels = (brightness + rng.integers(0, 56, (40, *shape))).astype(np.uint8)
    levels[1] = levels[0]
    images = levels / np.float32(255)
    noise = rng.normal(size=(200, *shape)) * np.geomspace(1e-4, 0.3, 200)[:, None, None, None]
    queries = (images[rng.integers(40, size=200)] + noise).clip(0, 1).astype(np.float32)
    named_samples = rng.integers(40, size=200).tolist()
    radius = compute_copy_radius(levels, "l2", None)
    distances = cdist(flatten_images(queries), flatten_images(images))
    nearest_distances = distances.min(axis=1)
    expected_rows = (nearest_distances <= radius) & (nearest_distances < distances[range(200), named_samples])

    copies = NearCopyIndex(levels, radius).find_copies(queries, named_samples)

    assert 20 < len(copies) < 200
    assert list(copies) == np.flatnonzero(expected_rows).tolist()
    assert (distances[list(copies), list(copies.values())] == nearest_distances[expected_rows]).all()


def test_a_query_that_names_either_of_two_identical_images_is_no_copy():
    images = np.zeros((2, 1, 4, 4), np.uint8)
    assert NearCopyIndex(images, 1).find_copies(images, [1, 0]) == {}


def test_the_default_radius_is_half_the_median_distance_between_neighbours():
    images = np.random.default_rng(0).random((30, 3, 8, 8), np.float32)
    distances = cdist(flatten_images(images), flatten_images(images)) + np.diag([np.inf] * 30)
    assert compute_copy_radius(images, "linf", 0.01) == pytest.approx(np.median(distances.min(axis=1)) / 2)
    assert compute_copy_radius(images[:1], "l2", None) == 0


@pytest.mark.parametrize(("norm", "eps", "changed_count"), [("linf", 0.3, 192), ("l2", 2, 4), ("l1", 9, 9)])
def test_the_radius_covers_the_whole_threat_model(norm, eps, changed_count):
    images = np.zeros((2, 3, 8, 8), np.float32)
    images[1, -1, -1, -1] = 0.01
    extreme_point = np.zeros(192, np.float32)
    extreme_point[:changed_count] = min(eps, 1)
    assert np.linalg.norm(extreme_point) <= compute_copy_radius(images, norm, eps)


def test_a_distance_of_whole_levels_is_exact():
    image = np.arange(247, dtype=np.uint8).reshape(1, 13, 19)
    example = (image + 8) / np.float32(255)
    assert np.abs(example - image / np.float32(255)).max() > np.float64(8 / 255)
    assert compute_distance(example, image, "linf") == 8 / 255
    assert compute_distance(example + np.float32(1e-5), image, "linf") > 8 / 255
