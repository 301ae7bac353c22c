"""The near-duplicate detector."""

import numpy as np
import pytest

from model_server.detection.near_duplicates import NearDuplicateDetector


@pytest.mark.parametrize("image_size", [32, 224])
def test_near_duplicates_are_found_per_caller_and_exact_repeats_are_not(image_size):
    detector = NearDuplicateDetector(secret=bytes(32))
    image, unrelated_image = np.random.default_rng(0).random((2, 3, image_size, image_size), np.float32)
    near_duplicate = image.copy()
    near_duplicate[:, :3, :3] = 0
    images = np.stack([image, unrelated_image, image, near_duplicate, near_duplicate])
    assert detector.find_duplicate_rows("a", images) == [3, 4]
    assert detector.find_duplicate_rows("b", np.stack([near_duplicate, unrelated_image])) == []
