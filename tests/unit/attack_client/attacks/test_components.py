"""The shared components of attacks, compared with torch's implementations."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from attack_client.attacks.components.optimizers import Adam
from attack_client.attacks.transfer.bsr import sample_block_warp
from attack_client.attacks.transfer.input_transforms import create_resize_and_pad_warp


def test_adam_matches_torch():
    expected = torch.ones(5, requires_grad=True)
    optimizer = torch.optim.Adam([expected], lr=0.1)
    actual, adam = np.ones(5), Adam()
    for gradient in np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32):
        expected.grad = torch.tensor(gradient)
        optimizer.step()
        actual -= 0.1 * adam.compute_update(gradient)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_dim_warp_has_the_coordinates_of_a_bilinear_downscaling(seed):
    rows, _ = create_resize_and_pad_warp(0.5, probability=1)(np.random.default_rng(seed), 20, 14)
    image_rows = rows[rows >= 0]
    assert 10 <= len(image_rows) < 20
    expected = interpolate(torch.arange(20.0)[None, None], len(image_rows), mode="linear")[0, 0]
    np.testing.assert_allclose(image_rows, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_bsr_shuffle_is_a_permutation_and_its_rotation_preserves_lengths(seed):
    sample_warp = partial(sample_block_warp, height=20, width=14)
    rows, columns = sample_warp(strip_count=3, max_degrees=0, rng=np.random.default_rng(seed))
    source_indices = (rows * 14 + columns).ravel().tolist()
    assert sorted(source_indices) == list(range(280)) != source_indices
    rows, columns = sample_warp(strip_count=1, max_degrees=24, rng=np.random.default_rng(seed))
    assert np.hypot(rows[10, 8] - rows[7, 4], columns[10, 8] - columns[7, 4]) == pytest.approx(5)
    assert rows[10, 8] != rows[10, 7]
