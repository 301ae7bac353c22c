"""The generated corruptions, against scikit-image and SciPy where they have the operation."""

import numpy as np
import pytest
from scipy import signal
from skimage import color, data, morphology, transform

from attack_client.data.corruptions import filters
from attack_client.data.corruptions.generated import GENERATED_KINDS, generate_corruption

PHOTOGRAPH = data.astronaut()[:384:4, :384:4].transpose(2, 0, 1) / np.float32(255)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("kind", GENERATED_KINDS)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 70, 96), (3, 1, 2)])
def test_a_corruption_is_a_reproducible_8_bit_image(kind, shape):
    image = PHOTOGRAPH[: shape[0], : shape[1], : shape[2]].copy()
    corrupted = generate_corruption(image, kind, 5, (0, 1))
    assert (corrupted.shape, corrupted.dtype) == (shape, np.float32)
    np.testing.assert_array_equal(corrupted, np.rint(corrupted * 255).clip(0, 255) / np.float32(255))
    np.testing.assert_array_equal(corrupted, generate_corruption(image, kind, 5, (0, 1)))
    np.testing.assert_array_equal(image, PHOTOGRAPH[: shape[0], : shape[1], : shape[2]])


@pytest.mark.parametrize("kind", GENERATED_KINDS)
def test_the_highest_severity_changes_more_than_the_lowest(kind):
    lowest, highest = (
        np.mean([abs(generate_corruption(PHOTOGRAPH, kind, severity, [seed]) - PHOTOGRAPH) for seed in range(3)])
        for severity in (1, 5)
    )
    assert 0.005 < lowest < highest


def test_brightness_adds_to_the_value_in_hsv():
    hsv = color.rgb2hsv(PHOTOGRAPH, channel_axis=0)
    hsv[2] = np.minimum(hsv[2] + 0.3, 1)
    expected = color.hsv2rgb(hsv, channel_axis=0)
    np.testing.assert_allclose(filters.raise_brightness(PHOTOGRAPH, RNG, 0.3), expected, atol=1e-5)


def test_defocus_averages_over_a_disk():
    disk = morphology.disk(4)
    expected = signal.convolve(PHOTOGRAPH, disk[None] / disk.sum(), "valid")
    np.testing.assert_allclose(filters.apply_defocus_blur(PHOTOGRAPH, RNG, 4, 0.1)[:, 4:-4, 4:-4], expected, atol=1e-5)


def test_zoom_blur_averages_magnifications_about_the_center():
    magnified = transform.rescale(PHOTOGRAPH, 1.25, order=1, channel_axis=0)[:, 12:-12, 12:-12]
    expected = (2 * PHOTOGRAPH + magnified) / 3
    np.testing.assert_allclose(filters.apply_zoom_blur(PHOTOGRAPH, RNG, 1.25, 2), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "side", "deviation"),
    [
        ("gaussian_noise", 64, 0.04),
        ("gaussian_noise", 65, 0.08),
        ("shot_noise", 65, (0.4 / 60) ** 0.5),
        ("impulse_noise", 200, (0.03 * (0.4**2 + 0.6**2) / 2) ** 0.5),
    ],
)
def test_noise_has_the_published_deviation_for_its_image_size(kind, side, deviation):
    corrupted = generate_corruption(np.full((3, side, side), 0.4, np.float32), kind, 1, [0])
    assert corrupted.std() == pytest.approx(deviation, rel=0.03)
