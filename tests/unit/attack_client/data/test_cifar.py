import numpy as np
import pytest

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error
from zoogate.model_card import ModelCard

CARD = ModelCard((3, 32, 32), 10)
CLASS_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def encode_record(label, red=0, green=0, blue=0):
    return bytes([label] + [red] * 1024 + [green] * 1024 + [blue] * 1024)


def test_directory_gives_its_test_batch_and_class_names(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(encode_record(1))
    (tmp_path / "test_batch.bin").write_bytes(encode_record(3) + encode_record(9, 255, 51, 0))
    (tmp_path / "batches.meta.txt").write_text("\n".join(CLASS_NAMES) + "\n\n")
    dataset = open_dataset(tmp_path, CARD)
    assert (dataset.labels.tolist(), dataset.class_names) == ([3, 9], CLASS_NAMES)
    np.testing.assert_allclose(dataset.read_image(1).mean((1, 2)), [1, 0.2, 0], atol=1e-6)
    assert open_dataset(tmp_path / "data_batch_1.bin", CARD).labels.tolist() == [1]


@pytest.mark.parametrize(
    "content", [b"", encode_record(3)[:-1], bytes(2) + encode_record(3)], ids=["empty", "truncated", "too long"]
)
def test_other_binary_files_are_rejected(tmp_path, content):
    (tmp_path / "test.bin").write_bytes(content)
    with raises_error("invalid_cifar_batch"):
        open_dataset(tmp_path / "test.bin", CARD)


@pytest.mark.parametrize("name", ["", "test_batch", "data_batch_1"])
def test_pickled_version_is_rejected(tmp_path, name):
    (tmp_path / "test_batch").touch()
    (tmp_path / "data_batch_1").touch()
    with raises_error("pickled_data"):
        open_dataset(tmp_path / name, CARD)


@pytest.mark.parametrize("image_count", [3, 3073])  # 3,073 records are also a whole number of CIFAR-10 records.
def test_cifar100_gives_the_fine_labels(image_count, tmp_path):
    # As specified: <1 x coarse label><1 x fine label><3072 x pixel>, with 1,024 row-major bytes for each of R, G, B.
    pixels = np.random.default_rng(0).integers(0, 256, (image_count, 3072), np.uint8)
    fine_labels = (np.arange(image_count) + 49) % 100
    records = [bytes([label // 5, label]) + row.tobytes() for label, row in zip(fine_labels, pixels, strict=True)]
    (tmp_path / "test.bin").write_bytes(b"".join(records))
    (tmp_path / "fine_label_names.txt").write_text("".join(f"name_{index}\n" for index in range(100)))
    dataset = open_dataset(tmp_path, ModelCard((3, 32, 32), 100))
    assert np.array_equal(dataset.labels, fine_labels)
    assert dataset.class_names[49] == "name_49"
    assert dataset.read_image(2)[1, 5, 7] == pixels[2, 1024 + 5 * 32 + 7] / np.float32(255)


def test_pickled_cifar100_is_rejected(tmp_path):
    for name in ("test", "train", "meta"):
        (tmp_path / name).write_bytes(b"\x80\x02}")
    for path in (tmp_path, tmp_path / "test"):
        with raises_error("pickled_data"):
            open_dataset(path, ModelCard((3, 32, 32), 100))


@pytest.mark.parametrize(
    ("file", "record", "class_count"),
    [
        ("cifar-10-batches-bin/test_batch.bin", encode_record(7), 10),
        ("cifar-100-binary/test.bin", bytes([1]) + encode_record(7), 100),
    ],
    ids=["CIFAR-10", "CIFAR-100"],
)
def test_the_test_batch_is_found_from_the_directory_that_has_the_archive(tmp_path, file, record, class_count):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_bytes(record)
    (tmp_path / file).with_name("train.bin").write_bytes(2 * record)
    (tmp_path / "cifar-binary.tar.gz").write_bytes(b"\x1f\x8b")
    assert open_dataset(tmp_path, ModelCard((3, 32, 32), class_count)).labels.tolist() == [7]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        (["cifar-10-batches-bin/test_batch.bin", "cifar-100-binary/test.bin"], "ambiguous_dataset"),
        (["MNIST/raw/t10k-images-idx3-ubyte", "cifar-100-binary/test.bin"], "ambiguous_dataset"),
        (["cifar-10-batches-py/test_batch"], "pickled_data"),
    ],
)
def test_a_parent_directory_without_exactly_one_readable_dataset_is_rejected(tmp_path, files, code):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_bytes(encode_record(7))
    with raises_error(code, files[0]):
        open_dataset(tmp_path, CARD)
