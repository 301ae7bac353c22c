import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error
from zoogate.model_card import INTERPOLATIONS, Framing, ModelCard


def create_noise_image(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def preprocess_with_timm(image, card):
    from timm.data import create_transform

    transform = create_transform(
        card.shape,
        crop_pct=card.framing.crop_fraction,
        interpolation=card.framing.interpolation,
        crop_mode="squash" if card.framing.squash else "center",
        mean=(0,),
        std=(1,),
    )
    return transform(image.convert("RGB" if card.shape[0] == 3 else "L")).numpy()


def read_pixel_values(path, card):
    return np.rint(open_dataset(path, card).read_image(0) * 255).transpose(1, 2, 0)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    size=st.tuples(st.integers(5, 120), st.integers(5, 120)),
    shape=st.sampled_from([(3, 32, 32), (3, 33, 33), (1, 28, 28), (3, 24, 41), (3, 40, 17)]),
    framing=st.builds(Framing, st.floats(0.6, 1.15), st.sampled_from(INTERPOLATIONS), st.booleans()),
)
@example((375, 500), (3, 224, 224), Framing(0.875))
@example((500, 333), (3, 224, 224), Framing(224 / 232, "bilinear"))
@example((224, 224), (3, 224, 224), Framing(0.95))
def test_preprocessing_equals_timm_pixel_for_pixel(tmp_path_factory, size, shape, framing):
    path, card = tmp_path_factory.mktemp("framing") / "a.bmp", ModelCard(shape, 2, framing=framing)
    create_noise_image(*size).save(path)
    np.testing.assert_array_equal(
        open_dataset(path, card).read_image(0), preprocess_with_timm(create_noise_image(*size), card)
    )


@pytest.mark.parametrize(
    ("side", "resized_side"), [(224, 256), (224, 232), (224, 236), (288, 320), (480, 482), (240, 255)]
)
def test_crop_fraction_of_two_sizes_resizes_to_the_larger_size(tmp_path, side, resized_side):
    create_noise_image(8, 8).save(tmp_path / "a.png")
    dataset = open_dataset(tmp_path, ModelCard((3, side, side), 2, framing=Framing(side / resized_side)))
    assert f"to {resized_side}×{resized_side} " in dataset.notes[0]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(100, 67), (19, 23)])
def test_torch_resampling_equals_torchvision(tmp_path, interpolation, size):
    from torchvision.transforms.v2 import InterpolationMode, functional

    image = create_noise_image(*size)
    image.save(tmp_path / "a.png")
    card = ModelCard((3, 32, 32), 2, framing=Framing(1, interpolation, squash=True, torch_resampling=True))
    expected = functional.resize(functional.pil_to_tensor(image), [32, 32], InterpolationMode(interpolation))
    np.testing.assert_array_equal(read_pixel_values(tmp_path, card), expected.permute(1, 2, 0))


def test_reference_images_equal_timm(test_data):
    card = ModelCard((3, 224, 224), 1000, framing=Framing(0.95))
    dataset = open_dataset(test_data / "imagenet", card)
    assert (len(dataset), dataset.labels[0], dataset.targets[0]) == (200, 305, 778)
    with Image.open(test_data / "imagenet/images/0c7ac4a8c9dfa802.png") as image:
        np.testing.assert_array_equal(dataset.read_image(0), preprocess_with_timm(image, card))


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected_colour"),
    [
        ("L", 70, "a.png", {}, (70, 70, 70)),
        ("1", 1, "a.png", {}, (255, 255, 255)),
        ("LA", (0, 0), "a.png", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "a.png", {}, (255, 204, 204)),
        ("RGB", (1, 2, 3), "a.png", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", (10, 20, 30), "a.png", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "a.png", {"transparency": 0}, (255, 255, 255)),
        ("P", (10, 20, 30), "a.gif", {"transparency": 0}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "a.jpg", {"quality": 100}, (0, 255, 255)),
        ("I;16", 100 * 257, "a.png", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "a.pgm", {}, (100, 100, 100)),
        ("F", 0.2, "a.tif", {}, (51, 51, 51)),
        ("RGB", (10, 20, 30), "a.webp", {"lossless": True}, (10, 20, 30)),
    ],
)
def test_decoded_colours_equal_those_of_a_viewer(tmp_path, card, mode, colour, name, options, expected_colour):
    Image.new(mode, (8, 8), colour).save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_pixel_values(tmp_path, card), np.broadcast_to(expected_colour, (8, 8, 3)))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied(tmp_path, card, name, orientation, quarter_turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = create_noise_image(8, 8).convert("L")
    options = {"quality": 100} if name == "a.jpg" else {}
    stored_image.save(tmp_path / name, exif=exif, **options)
    np.testing.assert_allclose(
        read_pixel_values(tmp_path, card)[..., 0], np.rot90(np.asarray(stored_image), quarter_turns), atol=2
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_truncated_file_is_rejected_with_its_name(tmp_path, card, name):
    create_noise_image(64, 64).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1500])
    with raises_error("corrupt_image", match=f"{name}.*truncated"):
        open_dataset(tmp_path, card).read_image(0)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty_image_file"),
        (b"<html>404</html>", "unsupported_image_format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "unsupported_image_format"),
        (b"P6 9000 9000 255 ", "image_too_large"),
        (b"P6 90000 90000 255 ", "image_too_large"),
        (b"P6 1 9000000 255 ", "image_too_large"),
    ],
)
def test_invalid_and_oversized_images_are_rejected_on_open(tmp_path, card, content, code):
    (tmp_path / "a.png").write_bytes(content)
    with raises_error(code, match="a.png"):
        open_dataset(tmp_path, card)
