import gzip
import struct

import numpy as np
import pytest

from attack_client.data import infer_image_shape, open_dataset
from tests.support.input_errors import raises_error
from zoogate.model_card import ModelCard

CARD = ModelCard((1, 28, 28), 10)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)
LABELS = np.array([7, 2, 1, 0, 4], np.uint8)
# The magic numbers that the MNIST page specifies.
IMAGES_FILE = struct.pack(">4I", 2051, 5, 28, 28) + PIXELS.tobytes()
LABELS_FILE = struct.pack(">2I", 2049, 5) + LABELS.tobytes()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def assert_is_test_split(dataset):
    assert np.array_equal([dataset.read_image(sample)[0] for sample in range(5)], PIXELS / np.float32(255))
    assert np.array_equal(dataset.labels, LABELS)


def test_files_are_read_as_torchvision_reads_them(tmp_path):
    from torchvision.datasets import MNIST

    for split in ("t10k", "train"):
        files = {f"{split}-images-idx3-ubyte": IMAGES_FILE, f"{split}-labels-idx1-ubyte": LABELS_FILE}
        write_files(tmp_path / "MNIST/raw", files | {f"{name}.gz": gzip.compress(files[name]) for name in files})
    dataset = open_dataset(tmp_path, CARD)
    assert len(dataset) == 5
    for sample, (image, label) in enumerate(MNIST(tmp_path, train=False)):
        assert np.array_equal(dataset.read_image(sample)[0], np.asarray(image) / np.float32(255))
        assert dataset.get_label(sample) == label


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("pattern", ["{}-idx{}-ubyte", "{}.idx{}-ubyte", "{}-idx{}-ubyte.gz"])
def test_either_file_or_their_directory_gives_the_test_split(pattern, encode, tmp_path):
    images_name, labels_name = pattern.format("t10k-images", 3), pattern.format("t10k-labels", 1)
    other_files = {pattern.format("train-images", 3): b"", pattern.format("train-labels", 1): b""}
    write_files(tmp_path, {images_name: encode(IMAGES_FILE), labels_name: encode(LABELS_FILE)} | other_files)
    for path in (tmp_path, tmp_path / images_name, tmp_path / labels_name):
        assert_is_test_split(open_dataset(path, CARD))
        assert infer_image_shape(path) == CARD.shape


def test_copies_in_subdirectories_are_ignored(tmp_path):
    files = {"t10k-images.idx3-ubyte": IMAGES_FILE, "t10k-labels.idx1-ubyte": LABELS_FILE}
    write_files(tmp_path, files | {f"{name.replace('.', '-')}/{name}": files[name] for name in files})
    assert_is_test_split(open_dataset(tmp_path, CARD))


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("t10k-images-idx3-ubyte", IMAGES_FILE[:-1], "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", IMAGES_FILE + b"\0", "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", b"", "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", b"<html>403 Forbidden</html>", "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", gzip.compress(IMAGES_FILE)[:-20], "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", gzip.compress(IMAGES_FILE)[:-8] + bytes(8), "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", gzip.compress(struct.pack(">4I", 2051, 2**31, 28, 28)), "invalid_idx_file"),
        ("t10k-images-idx3-ubyte", LABELS_FILE, "invalid_image_shape"),
        ("t10k-labels-idx1-ubyte", struct.pack(">2I", 2049, 4) + bytes(4), "label_count_mismatch"),
        ("other-test-images-idx3-ubyte", IMAGES_FILE, "ambiguous_dataset"),
    ],
    ids=range(10),
)
def test_invalid_files_are_rejected(name, content, code, tmp_path):
    write_files(tmp_path, {"t10k-images-idx3-ubyte": IMAGES_FILE, "t10k-labels-idx1-ubyte": LABELS_FILE, name: content})
    with raises_error(code):
        open_dataset(tmp_path, CARD)
