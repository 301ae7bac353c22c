"""Labels under a non-standard name are read if they are unambiguous, and are an error otherwise."""

import numpy as np
import pytest

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
LABELS = [2, 0, 1, 3, 2]


@pytest.fixture
def write_files(tmp_path):
    """Return a function that writes strings as text files, dictionaries as .npz files, and the rest as .npy files."""

    def write_files(contents_by_name):
        for name, content in contents_by_name.items():
            if isinstance(content, str):
                (tmp_path / name).write_text(content)
            elif isinstance(content, dict):
                np.savez(tmp_path / name, **content)
            else:
                np.save(tmp_path / name, content)

    return write_files


@pytest.mark.parametrize("subdirectory", ["", "images/"])
@pytest.mark.parametrize(
    "files",
    [
        {"truth.csv": "file,label\nb.png,cat\na.png,3\n"},
        {"val.txt": "b.png 2\na.png 3\n", "README.txt": "Two images.", "a.txt": "a.png 0"},
        {"train.csv": "id,label\nb,2\na,3\n", "metrics.csv": "epoch,loss\n1,0.5\n"},
    ],
)
def test_only_complete_labels_file_in_a_directory_is_read(
    tmp_path, card, save_images, write_files, subdirectory, files
):
    save_images(f"{subdirectory}a.png", f"{subdirectory}b.png")
    write_files(files)
    dataset = open_dataset(tmp_path, card)
    assert dict(zip(dataset.files, dataset.labels, strict=True)) == {
        f"{subdirectory}a.png": 3,
        f"{subdirectory}b.png": 2,
    }
    assert f"labels read from {next(iter(files))}" in dataset.notes


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"v1.csv": "a.png,1\nb.png,2", "v2.csv": "a.png,1\nb.png,3"}, "ambiguous_labels"),
        ({"truth.csv": "file,label\na.png,1"}, "ambiguous_labels"),
        ({"ratings.csv": "file,stars\na.png,1\nb.png,2"}, "ambiguous_labels"),
        ({"truth.csv": "file,label\na.png,1\nb.png,emu"}, "unreadable_labels"),
        ({"truth.csv": "label\n1\n2"}, "unreadable_labels"),
        ({"labels.txt": "1\n2"}, "unreadable_labels"),
        ({"labels.npy": [1, 2]}, "unreadable_labels"),
    ],
)
def test_possible_labels_in_a_directory_are_rejected_with_the_file_name(
    tmp_path, card, save_images, write_files, files, code
):
    save_images("a.png", "b.png")
    write_files(files)
    with raises_error(code, match=next(iter(files))):
        open_dataset(tmp_path, card)
    assert open_dataset(tmp_path, card, discover_labels=False).labels is None


@pytest.mark.parametrize("files", [{"empty.csv": ""}, {"notes.txt": "Two images."}, {"list.csv": "file\na.png\nb.png"}])
def test_file_without_labels_leaves_a_directory_unlabelled(tmp_path, card, save_images, write_files, files):
    save_images("a.png", "b.png")
    write_files(files)
    assert open_dataset(tmp_path, card).labels is None


def test_labels_file_must_agree_with_class_directories(tmp_path, card, save_images, write_files):
    save_images("cat/a.png", "dog/b.png")
    write_files({"truth.csv": "file,label\nb.png,dog\na.png,2", "sizes.csv": "file,width\na.png,1\nb.png,1"})
    assert open_dataset(tmp_path, card).labels.tolist() == [2, 0]
    write_files({"truth.csv": "file,label\nb.png,ant"})
    with raises_error("conflicting_labels", match="dog/b.png has class 3"):
        open_dataset(tmp_path, card)


@pytest.mark.parametrize(
    "files",
    [
        {"images.npy": IMAGES, "labels.npy": LABELS},
        {"X_test.npy": IMAGES, "y_test.npy": LABELS, "y_train.npy": LABELS[::-1]},
        {"cifar10.1_v6_data.npy": IMAGES, "cifar10.1_v6_labels.npy": LABELS},
        {"fog.npy": IMAGES, "labels.npy": LABELS, "snow.npy": IMAGES},
        {"val.npz": {"images": IMAGES}, "val_labels.npy": LABELS},
        {"images.npy": IMAGES, "labels.csv": "label\ncat\n0\n1\n3\n2\n"},
    ],
    ids=lambda files: "+".join(files),
)
def test_labels_next_to_an_array_are_read(tmp_path, card, write_files, files):
    write_files(files)
    assert open_dataset(tmp_path / next(iter(files)), card).labels.tolist() == LABELS
    assert open_dataset(tmp_path / next(iter(files)), card, discover_labels=False).labels is None


@pytest.mark.parametrize(
    "files",
    [
        {"x_test.npy": IMAGES, "y_train.npy": LABELS},
        {"noise.npy": IMAGES, "images.npy": IMAGES, "labels.npy": LABELS},
        {"fog.npy": IMAGES, "labels.npy": LABELS[:3]},
        {"a.npz": {"images": IMAGES, "weights": np.linspace(0, 1, 5), "ids": np.arange(100, 105), "mean": [0, 1, 2]}},
        {"a.npz": {"x_test": IMAGES, "x_train": IMAGES, "y_train": LABELS}},
    ],
    ids=lambda files: "+".join(files),
)
def test_labels_of_other_data_are_not_read(tmp_path, card, write_files, files):
    write_files(files)
    assert open_dataset(tmp_path / next(iter(files)), card).labels is None


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"images.npy": IMAGES, "labels.npy": LABELS[:4]}, "label_count_mismatch"),
        ({"images.npy": IMAGES, "labels.txt": "1\n2\n"}, "label_count_mismatch"),
        ({"images.npy": IMAGES, "labels.npy": LABELS, "y.npy": LABELS}, "ambiguous_labels"),
        ({"a.npz": {"images": IMAGES, "species": LABELS}}, "ambiguous_labels"),
        ({"a.npz": {"images": IMAGES, "classes": LABELS}}, "ambiguous_labels"),
        ({"a.npz": {"images": IMAGES, "fine_labels": np.arange(10, 15)}}, "ambiguous_labels"),
        ({"a.npz": {"x_test": IMAGES, "y_train": LABELS}}, "ambiguous_labels"),
    ],
)
def test_possible_labels_of_an_array_are_rejected(tmp_path, card, write_files, files, code):
    write_files(files)
    with raises_error(code):
        open_dataset(tmp_path / next(iter(files)), card)
