"""Masks as users save them. Each must give the same region."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFilter

from attack_client.data.image_files import preprocess_image
from attack_client.data.masks import fit_mask, read_mask
from tests.support.input_errors import raises_error
from zoogate.model_card import Framing, ModelCard

CARD = ModelCard((3, 12, 16), 4)
REGION = np.zeros((12, 16), bool)
REGION[2:7, 5:] = True
LEVELS = REGION * np.uint8(255)


def create_image(inside, outside):
    return Image.fromarray(np.where(REGION[..., None], np.uint8(inside), np.uint8(outside)))


def create_palette_image(indices, colors, **info):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colors)
    image.info |= info
    return image


IMAGES = {
    "1-bit": Image.fromarray(REGION),
    "gray": Image.fromarray(LEVELS),
    "0 and 1": Image.fromarray(REGION.astype(np.uint8)),
    "class labels": Image.fromarray((REGION * np.arange(1, 17)).astype(np.uint8)),
    "16-bit": Image.fromarray(REGION * np.uint16(65535)),
    "16-bit 0 and 1": Image.fromarray(REGION.astype(np.uint16)),
    "RGB": create_image([255] * 3, [0] * 3),
    "blue": create_image([0, 0, 255], [0] * 3),
    "nearly black": create_image([250] * 3, [12] * 3),
    "colormap": create_image([253, 231, 36, 255], [68, 1, 84, 255]),
    "palette with white first": create_palette_image(~REGION, [255, 255, 255, 0, 0, 0]),
    "transparent palette": create_palette_image(REGION, [255, 255, 255, 0, 0, 0], transparency=0),
    "opaque alpha": create_image([255] * 4, [0, 0, 0, 255]),
    "white on transparent white": create_image([255] * 4, [255, 255, 255, 0]),
    "black on transparent": create_image([0, 0, 0, 255], [0] * 4),
    "translucent overlay": create_image([255, 0, 0, 80], [0] * 4),
    "gray and alpha": create_image([255, 255], [255, 0]),
    "anti-aliased": Image.fromarray(LEVELS).filter(ImageFilter.GaussianBlur(0.5)),
    "larger": Image.fromarray(LEVELS).resize((160, 120), Image.Resampling.NEAREST),
    "larger 0 and 1": Image.fromarray(REGION.astype(np.uint8)).resize((64, 48), Image.Resampling.NEAREST),
}
ARRAYS = {
    "bool": REGION,
    "list": REGION.astype(int).tolist(),
    "H×W×C": np.stack([LEVELS] * 3, axis=2),
    "C×H×W tensor": torch.tensor(np.stack([REGION] * 3), dtype=torch.float32, requires_grad=True),
    "batch tensor": torch.from_numpy(REGION)[None, None].to(torch.bfloat16),
    "red H×W×C": np.dstack([LEVELS, 0 * LEVELS, 0 * LEVELS]),
    "red batch of one": np.stack([LEVELS, 0 * LEVELS, 0 * LEVELS])[None],
    "probabilities": np.where(REGION, 0.9, 0.2),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_gives_its_region_as_a_file_and_in_memory(tmp_path, name):
    IMAGES[name].save(tmp_path / "mask.png")
    for source in (tmp_path / "mask.png", IMAGES[name]):
        assert np.array_equal(fit_mask(read_mask(source), CARD), REGION)


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_gives_its_region(name):
    assert np.array_equal(fit_mask(read_mask(ARRAYS[name]), CARD), REGION)


def test_a_cut_out_of_a_photograph_is_its_opaque_part():
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    assert np.array_equal(fit_mask(read_mask(Image.fromarray(np.dstack([pixels, LEVELS]))), CARD), REGION)


def test_black_stays_outside_a_mask_with_a_transparent_margin():
    pixels = np.array(IMAGES["opaque alpha"])
    pixels[-1] = 0
    assert np.array_equal(fit_mask(read_mask(Image.fromarray(pixels)), CARD), REGION)


def test_a_jpeg_file_is_read_in_its_displayed_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(LEVELS)).save(tmp_path / "mask.jpg", exif=exif)
    assert np.array_equal(fit_mask(read_mask(str(tmp_path / "mask.jpg")), CARD), REGION)


@pytest.mark.parametrize("framing", [Framing(0.5), Framing(squash=True), Framing(border_color=(0, 0, 0))])
def test_a_mask_of_a_photograph_covers_the_same_object_after_preprocessing(framing):
    card, photograph = ModelCard((3, 16, 16), 4, framing=framing), np.zeros((64, 128), np.uint8)
    photograph[24:40, 48:72] = 255
    expected = preprocess_image(Image.fromarray(photograph), card)[0] > 0.5
    assert np.array_equal(fit_mask(read_mask(photograph), card), expected)


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("missing.png", "mask_not_found"),
        (__file__, "unsupported_image_format"),
        (np.zeros((8, 8)), "empty_mask"),
        (Image.new("RGBA", (8, 8), (255, 255, 255, 0)), "empty_mask"),
        (np.pad([[1]], 200), "empty_mask"),
        (np.full((8, 8), np.nan), "invalid_mask"),
        (-np.ones((8, 8)), "invalid_mask"),
        (np.ones((5, 3, 8, 8)), "invalid_mask_shape"),
        (True, "invalid_mask_shape"),
        (REGION.T, "transposed_mask"),
        (REGION.T.repeat(2, axis=0).repeat(2, axis=1), "transposed_mask"),
    ],
)
def test_an_unusable_mask_is_rejected(source, code):
    with raises_error(code):
        fit_mask(read_mask(source), CARD)


@pytest.mark.parametrize("scale", [True, np.uint8(1), np.uint8(255), 1.0])
def test_the_masks_of_three_images_are_not_read_as_one_color_mask(scale):
    masks = np.stack([REGION, REGION, ~REGION]) * scale
    for source in (masks, torch.from_numpy(masks), list(masks)):
        with raises_error("ambiguous_mask", "each image in a separate call"):
            read_mask(source)


@pytest.mark.parametrize("mask_count", [2, 3, 4])
def test_boolean_masks_along_the_last_axis_are_not_read_as_channels(mask_count):
    with raises_error("ambiguous_mask", f"{mask_count} masks"):
        read_mask(np.dstack([REGION, *[~REGION] * (mask_count - 1)]))
