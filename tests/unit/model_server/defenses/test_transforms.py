"""The transformation of each defense, observed through a model that returns its input."""

from io import BytesIO

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import norm
from skimage import data
from torch.nn import functional

from model_server.defenses import DefenseSpec
from model_server.defenses.contract import Draws

IMAGE = data.astronaut()[100:133, 200:240]


def apply_defense(spec, model, images, seeds=None):
    spec = DefenseSpec.parse_text(spec)
    draws = Draws(list(range(len(images))) if seeds is None else seeds)
    return spec.defense.apply(model, torch.as_tensor(images), draws, **spec.settings)


def transform_images(spec, images):
    return apply_defense(spec, lambda batch: batch.flatten(1), images).view(images.shape).numpy()


def to_batch(pixels):
    return (np.atleast_3d(pixels).transpose(2, 0, 1)[None] / np.float32(255)).astype(np.float32)


@pytest.mark.parametrize("pixels", [IMAGE, IMAGE[..., 0]], ids=["colour", "grey"])
@pytest.mark.parametrize("quality", [10, 75, 95])
def test_jpeg_matches_pillow(pixels, quality):
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    expected = to_batch(np.asarray(Image.open(buffer)))
    assert np.array_equal(transform_images(f"jpeg:quality={quality}", to_batch(pixels)), expected)
    assert np.array_equal(transform_images(f"jpeg:quality={quality}", to_batch(pixels - 0.1).clip(0, 1)), expected)


def test_bit_depth_rounds_to_the_nearest_level():
    images = np.float32([0, 0.16, 0.17, 0.49, 0.51, 0.84, 1]).reshape(1, 1, 1, -1)
    assert (transform_images("bit-depth:bits=2", images) * 3).ravel().tolist() == pytest.approx([0, 0, 1, 1, 2, 3, 3])
    assert transform_images("bit-depth:bits=8", np.full((1, 1, 1, 1), 127.9 / 255, np.float32)) * 255 == pytest.approx(
        128
    )


def test_resize_pad_is_a_nearest_neighbour_shrink_at_every_offset():
    image = torch.rand(1, 3, 16, 24, generator=torch.Generator().manual_seed(0)) + 0.01
    placements = set()
    for output in transform_images("resize-pad:smallest=0.75", image.repeat(400, 1, 1, 1)):
        rows, columns = (np.flatnonzero(output.any(axis=axes)) for axes in ((0, 2), (0, 1)))
        resized = functional.interpolate(image, (len(rows), len(columns)), mode="nearest-exact")[0]
        assert np.array_equal(output[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], resized)
        placements.add((len(rows), rows[0]))
    assert placements == {(size, top) for size in range(12, 16) for top in range(17 - size)}


def test_randmix_quantises_to_colours_of_the_image():
    image = np.zeros((1, 3, 8, 8), np.float32)
    image[:, 0, :4], image[:, 2, 4:] = 1, 1
    np.testing.assert_allclose(transform_images("randmix:sigma=0,colours=32,passes=1", image), image, atol=1e-6)
    quantized = transform_images("randmix:sigma=0,colours=2,passes=1", to_batch(IMAGE))[0].reshape(3, -1)
    assert np.linalg.matrix_rank(quantized - quantized[:, :1], tol=1e-3) == 1  # Blends of two colours lie on a line.


def test_noise_has_its_deviation_and_is_not_clipped():
    noise = transform_images("noise:sigma=0.05", np.zeros((8, 3, 32, 32), np.float32))
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.05), abs=1e-3)


@given(st.integers(0, 2**32), st.sampled_from(["sine", "linear"]), st.sampled_from([0.01, 3, 1000]))
def test_aaa_changes_only_the_top_logit_and_never_the_label(seed, curve, scale):
    logits = torch.tensor(np.random.default_rng(seed).normal(0, scale, (50, 5)), dtype=torch.float32)
    output = apply_defense(f"aaa:curve={curve}", torch.nn.Identity(), logits)
    assert torch.equal(output.argmax(dim=1), logits.argmax(dim=1))
    assert torch.equal(output.sort().values[:, :-1], logits.sort().values[:, :-1])


def test_aaa_reverses_the_margin_within_each_period():
    logits = torch.tensor([[1.0, 0], [2, 0], [5, 0], [7, 0]])
    assert apply_defense("aaa:curve=linear", torch.nn.Identity(), logits)[:, 0].tolist() == pytest.approx([5, 4, 1, 11])
    assert apply_defense("aaa", torch.nn.Identity(), logits)[0, 0] == pytest.approx(1 + 0.7 * 6 * np.sin(np.pi / 3))


def test_smooth_returns_the_fraction_of_samples_that_each_class_wins():
    def classify_pixel(images):
        return torch.cat([images.flatten(1) - 0.4, 0.4 - images.flatten(1)], dim=1)

    fractions = apply_defense(
        "smooth:sigma=0.25,passes=1000", classify_pixel, np.full((20, 1, 1, 1), 0.5, np.float32)
    ).exp()
    assert fractions.mean(dim=0).tolist() == pytest.approx([norm.cdf(0.4), norm.sf(0.4)], abs=0.01)
