"""Image files are read correctly or rejected with the cause, and never dropped."""

import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error

PIXEL_VALUES = np.arange(64).reshape(8, 8) * 4


def read_pixel_values(path, card, sample=0):
    return np.rint(open_dataset(path, card).read_image(sample)[0] * 255)


def write_rgb16_png(path, values):
    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    body = b"".join(struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data)) for data in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def write_heic(path, image, **options):
    pillow_heif.from_pillow(image).save(path, quality=-1, chroma=444, matrix_coefficients=0, **options)


@pytest.mark.parametrize("name", ["dog/raw/1.dng", "cat/1.jxl"])
def test_image_in_an_unsupported_format_is_rejected(tmp_path, card, save_images, name):
    save_images("cat/0.png", "dog/raw/0.png")
    (tmp_path / name).write_bytes(bytes(64))
    with raises_error("unsupported_image_format", match=name):
        open_dataset(tmp_path, card)


@pytest.mark.parametrize("name", ["cat/1.HEIC", "cat/1.jpg", "cat/no-suffix"])
def test_heic_image_is_decoded_under_any_name(tmp_path, card, save_images, name):
    save_images("cat/0.png")
    write_heic(tmp_path / name, Image.fromarray(np.uint8(PIXEL_VALUES)).convert("RGB"))
    np.testing.assert_array_equal(read_pixel_values(tmp_path, card, sample=1), PIXEL_VALUES)


def test_heic_orientation_is_applied_once(tmp_path, card):
    image = Image.fromarray(np.uint8(PIXEL_VALUES)).convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_heic(tmp_path / "a.heic", image, exif=exif.tobytes())
    np.testing.assert_array_equal(read_pixel_values(tmp_path, card), np.rot90(PIXEL_VALUES, -1))


def test_dark_heic_image_with_10_bits_is_scaled_by_its_declared_depth(tmp_path, card):
    write_heic(tmp_path / "a.heic", Image.fromarray((PIXEL_VALUES // 8 * 257).astype(np.uint16)))
    np.testing.assert_allclose(read_pixel_values(tmp_path, card), PIXEL_VALUES // 8, atol=1)


def test_heic_image_without_the_decoder_is_rejected(tmp_path, card, monkeypatch):
    write_heic(tmp_path / "a.heic", Image.new("RGB", (8, 8)))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with raises_error("missing_dependency", match="extra `heic`"):
        open_dataset(tmp_path, card)


def test_truncated_heic_image_is_rejected(tmp_path, card):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with raises_error("unsupported_image_format", match="a.heic"):
        open_dataset(tmp_path, card)


def test_image_with_an_unknown_suffix_is_read_and_other_files_are_noted(tmp_path, card, save_images):
    save_images("cat/0.png", "cat/1.png")
    (tmp_path / "cat/1.png").rename(tmp_path / "cat/1.png_large")
    (tmp_path / "cat/2.npy").write_bytes(b"array")
    dataset = open_dataset(tmp_path, card)
    assert dataset.files == ("cat/0.png", "cat/1.png_large")
    assert "cat/2.npy" in dataset.notes[0]


@pytest.mark.parametrize(("name", "dtype"), [("a.tiff", np.int32), ("a.png", np.uint16)])
def test_8_bit_values_in_wide_integers_are_read(tmp_path, card, name, dtype):
    Image.fromarray(PIXEL_VALUES.astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(read_pixel_values(tmp_path, card), PIXEL_VALUES)


@pytest.mark.parametrize("bit_count", [10, 12, 14])
@pytest.mark.parametrize("is_rgb", [False, True])
def test_partial_range_is_rejected_unless_another_file_has_the_full_range(tmp_path, card, bit_count, is_rgb):
    values = (PIXEL_VALUES << (bit_count - 8)).astype(np.uint16)
    if is_rgb:
        write_rgb16_png(tmp_path / "a.png", values)
    else:
        Image.fromarray(values).save(tmp_path / "a.png")
    with raises_error("ambiguous_bit_depth", match=r"a\.png"):
        read_pixel_values(tmp_path, card)
    Image.fromarray((PIXEL_VALUES * 257).astype(np.uint16)).save(tmp_path / "b.png")
    np.testing.assert_allclose(read_pixel_values(tmp_path, card), values / 257, atol=1)


def test_multipage_tiff_is_rejected(tmp_path, card):
    Image.new("L", (8, 8)).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    with raises_error("multipage_image"):
        open_dataset(tmp_path, card)


def test_binary_integer_array_is_rejected(tmp_path, card):
    np.save(tmp_path / "a.npy", np.uint8([PIXEL_VALUES > 100] * 2))
    with raises_error("ambiguous_pixel_scale"):
        open_dataset(tmp_path / "a.npy", card)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_orientation_is_applied_despite_a_mistyped_exif_tag(tmp_path, card, name):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    Image.fromarray(np.uint8(PIXEL_VALUES)).save(tmp_path / name, exif=exif, quality=100, lossless=True)
    np.testing.assert_allclose(read_pixel_values(tmp_path, card), np.rot90(PIXEL_VALUES, -1), atol=2)
