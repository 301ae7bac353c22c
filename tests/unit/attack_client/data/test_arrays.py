import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing, ModelCard

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
EXPECTED_IMAGES = IMAGES.transpose(0, 3, 1, 2).astype(np.float32) / 255
LABELS = np.array([2, 0, 1, 3, 2])


@pytest.fixture
def open_npz(tmp_path, card):
    def open_npz(model=card, save=np.savez, **arrays):
        save(tmp_path / "data.npz", **arrays)
        return open_dataset(tmp_path / "data.npz", model)

    return open_npz


def read_all_images(dataset):
    images = [dataset.read_image(sample) for sample in range(len(dataset))]
    assert all(image.dtype == np.float32 and image.flags.c_contiguous and image.flags.writeable for image in images)
    return np.stack(images)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES.astype(np.int64),
        IMAGES / 255,
        EXPECTED_IMAGES.astype(">f4"),
        np.asfortranarray(IMAGES),
    ],
    ids=["nhwc", "nchw", "int64", "float64", "big-endian", "fortran"],
)
def test_every_layout_gives_the_same_pixels(open_npz, save, images):
    dataset = open_npz(save=save, labels=LABELS, images=images)
    np.testing.assert_array_equal(read_all_images(dataset), EXPECTED_IMAGES)
    assert (dataset.get_file_name(0), dataset.targets, dataset.notes) == ("", None, ())


@pytest.mark.parametrize(
    "keys", [("x", "y"), ("X_test", "Y_test"), ("data", "Labels"), ("test_images", "test_labels"), ("imgs", "gt")]
)
def test_common_array_names_are_recognized(open_npz, keys):
    assert open_npz(**dict(zip(keys, (IMAGES, LABELS), strict=True))).labels.tolist() == LABELS.tolist()


def test_test_split_is_read_with_its_own_labels(open_npz):
    dataset = open_npz(x_train=IMAGES[:2], y_train=LABELS[:2], x_test=IMAGES, y_test=LABELS)
    assert dataset.labels.tolist() == LABELS.tolist()
    assert "test split" in dataset.notes[0]


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        LABELS.astype(np.float32),
        np.eye(4)[LABELS],
        np.array(["cat", "Dog", "sea_lion", "ant", "cat"]),
        np.array([b"cat", b"dog", b"sea lion", b"ant", b"cat"]),
    ],
)
def test_every_label_format_gives_the_same_indices(open_npz, labels):
    dataset = open_npz(images=IMAGES, labels=labels)
    assert dataset.labels.dtype == np.int64
    assert dataset.labels.tolist() == LABELS.tolist()


def test_classes_in_another_order_are_mapped_by_name(open_npz):
    dataset = open_npz(images=IMAGES, y=LABELS, target=[0, 1, -1, 2, 3], classes=["ant", "cat", "dog", "sea lion"])
    assert dataset.labels.tolist() == [0, 3, 2, 1, 0]
    assert dataset.targets.tolist() == [3, 2, -1, 0, 1]
    assert dataset.notes == ("the data's classes are mapped to the model's by name",)


def test_classes_with_other_names_in_the_same_order_keep_their_indices(open_npz):
    dataset = open_npz(images=IMAGES, labels=LABELS, classes=["dog", "seal", "cat", "ant"])
    assert dataset.labels.tolist() == LABELS.tolist()
    assert "indices are used unchanged" in dataset.notes[0]


@pytest.mark.parametrize(("class_count", "names"), [(4, ("w", "x", "y", "z")), (5, ())])
def test_data_provides_class_names_only_if_it_names_every_class(open_npz, class_count, names):
    assert (
        open_npz(ModelCard((3, 8, 8), class_count), images=IMAGES, labels=LABELS, classes=list("wxyz")).class_names
        == names
    )


def test_channel_count_is_converted_for_the_model(open_npz):
    grayscale_images = read_all_images(open_npz(images=IMAGES[..., 0]))
    np.testing.assert_array_equal(grayscale_images, EXPECTED_IMAGES[:, [0, 0, 0]])
    luminance = open_npz(ModelCard((1, 8, 8), 4), images=IMAGES).read_image(0)
    np.testing.assert_allclose(luminance[0] * 255, Image.fromarray(IMAGES[0]).convert("L"), atol=0.51)


def test_array_of_another_size_is_preprocessed_like_an_image_file(open_npz, tmp_path):
    card = ModelCard((3, 20, 20), 4, framing=Framing(0.875))
    Image.fromarray(IMAGES[0]).save(tmp_path / "one.png")
    dataset = open_npz(card, images=IMAGES)
    np.testing.assert_array_equal(dataset.read_image(0), open_dataset(tmp_path / "one.png", card).read_image(0))
    assert dataset.notes == ("images resized from 8×8 to 22×22 and cropped to the central 20×20",)


def test_resized_floats_stay_in_range(open_npz):
    images = read_all_images(open_npz(ModelCard((3, 20, 20), 4), images=EXPECTED_IMAGES.round()))
    assert (images.min(), images.max()) == (0, 1)


def test_npy_file_without_a_labels_file_is_unlabelled(tmp_path, card):
    np.save(tmp_path / "examples.npy", EXPECTED_IMAGES)
    dataset = open_dataset(tmp_path / "examples.npy", card)
    assert dataset.labels is None
    np.testing.assert_array_equal(read_all_images(dataset), EXPECTED_IMAGES)


@pytest.mark.parametrize(
    ("arrays", "code", "pattern"),
    [
        ({"images": np.where(IMAGES > 9, 1.0, -2.0)}, "pixels_out_of_range", "from -2 to 1.*--mean and --std"),
        ({"images": IMAGES.astype(np.float32)}, "pixels_out_of_range", "Divide them by 255"),
        ({"images": np.where(IMAGES > 9, 1.0, np.nan)}, "nan_pixels", ""),
        ({"images": IMAGES.astype(np.uint16) * 257}, "pixels_out_of_range", r"outside \[0,255\]"),
        ({"images": IMAGES.reshape(5, -1)}, "invalid_image_shape", "5×192"),
        ({"images": IMAGES[0]}, "invalid_image_shape", "even for one image"),
        ({"images": IMAGES[:0]}, "empty_array", ""),
        ({"images": np.array([None])}, "pickled_data", ""),
        ({"x": IMAGES, "data": IMAGES}, "ambiguous_names", "'x' and 'data'"),
        ({"stuff": IMAGES}, "images_not_found", "stuff"),
        ({"data": IMAGES, "target": LABELS}, "ambiguous_target", ""),
        ({"images": IMAGES, "labels": LABELS[:4]}, "label_count_mismatch", ""),
        ({"images": IMAGES, "labels": LABELS + 1}, "class_out_of_range", r"labels\[3\].*1-based"),
        ({"images": IMAGES, "labels": LABELS - 1}, "class_out_of_range", "class -1"),
        ({"images": IMAGES, "labels": LABELS / 2}, "invalid_labels", "is 0.5"),
        ({"images": IMAGES, "labels": np.full((5, 4), 0.25)}, "invalid_labels", "not one-hot"),
        ({"images": IMAGES, "labels": LABELS, "classes": ["ant", "cat", "dog", "emu"]}, "unknown_class", "'emu'"),
    ],
)
def test_invalid_arrays_are_rejected_on_open(open_npz, arrays, code, pattern):
    with raises_error(code, match=f"data.npz.*{pattern}"):
        open_npz(**arrays)


def test_invalid_image_after_the_initial_check_is_rejected_on_read(open_npz, monkeypatch):
    monkeypatch.setattr("attack_client.data.image_arrays.BYTES_CHECKED_ON_OPEN", 1)
    dataset = open_npz(images=np.concatenate([EXPECTED_IMAGES, EXPECTED_IMAGES[:1] * np.nan]))
    with raises_error("nan_pixels", match="image 5"):
        dataset.read_image(5)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_threads_read_in_any_order_without_loading_the_array(tmp_path, save):
    images = np.broadcast_to(np.arange(250, dtype=np.uint8)[:, None, None, None], (250, 3, 128, 128))
    save(tmp_path / "big.npz", images=images)
    order = np.random.default_rng(0).permutation(250).tolist()
    tracemalloc.start()
    dataset = open_dataset(tmp_path / "big.npz", ModelCard((3, 128, 128), 4))
    with ThreadPoolExecutor(4) as pool:
        pixel_values = list(pool.map(lambda sample: round(dataset.read_image(sample).mean() * 255), order))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pixel_values == order
    assert peak_bytes < images.size / 3


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(compressed=st.booleans(), offset=st.integers(0, 1500), byte=st.none() | st.integers(0, 255))
def test_corrupt_archive_gives_an_error_or_the_correct_data(tmp_path_factory, compressed, offset, byte):
    path = tmp_path_factory.mktemp("damaged") / "data.npz"
    (np.savez_compressed if compressed else np.savez)(path, images=IMAGES)
    content = path.read_bytes()
    offset %= len(content)
    path.write_bytes(content[:offset] + (b"" if byte is None else bytes([byte]) + content[offset + 1 :]))
    try:
        images = read_all_images(open_dataset(path, ModelCard((3, 8, 8), 4)))
    except InvalidInput as error:
        assert "data.npz" in str(error)
    else:
        np.testing.assert_array_equal(images, EXPECTED_IMAGES)


def test_reference_cifar_images_match_numpy(test_data):
    dataset = open_dataset(test_data / "cifar10/test.npz", ModelCard((3, 32, 32), 10))
    with np.load(test_data / "cifar10/test.npz") as arrays:
        np.testing.assert_array_equal(dataset.labels, arrays["labels"])
        np.testing.assert_array_equal(
            dataset.read_image(7999), arrays["images"][7999].transpose(2, 0, 1) / np.float32(255)
        )
    assert dataset.class_names[3] == "cat"
