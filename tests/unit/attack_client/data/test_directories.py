import pytest

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error
from zoogate.model_card import ModelCard

UNNAMED_IMAGENET_CARD = ModelCard((3, 8, 8), 1000)


def get_labels_by_directory(dataset):
    return {dataset.get_file_name(sample).partition("/")[0]: label for sample, label in enumerate(dataset.labels)}


def test_directories_match_by_name_or_index_in_path_order(tmp_path, card, save_images):
    save_images("3/z.png", "Sea_Lion/deep/a.PNG", "cat/10.png", "cat/2.png")
    dataset = open_dataset(tmp_path, card)
    assert dataset.labels.tolist() == [3, 1, 2, 2]
    assert [round(dataset.read_image(sample).mean() * 255) for sample in range(4)] == [0, 1, 2, 3]
    assert dataset.get_file_name(1) == "Sea_Lion/deep/a.PNG"


def test_system_files_and_link_cycles_are_ignored(tmp_path, card, save_images):
    save_images("cat/a.png", "cat/._a.png", "__MACOSX/cat/a.png", ".ipynb_checkpoints/a.png")
    (tmp_path / "cat/Thumbs.db").touch()
    (tmp_path / "README.md").touch()
    (tmp_path / "cat/again").symlink_to(tmp_path)
    assert open_dataset(tmp_path, card).files == ("cat/a.png",)


def test_subset_of_the_classes_is_not_indexed_by_sort_order(tmp_path, save_images):
    save_images("dog/a.png", "cat/a.png")
    with raises_error("class_names_unavailable"):
        open_dataset(tmp_path, ModelCard((3, 8, 8), 3))
    with raises_error("unknown_class"):
        open_dataset(tmp_path, ModelCard((3, 8, 8), 2, ("dog", "emu")))


def test_one_directory_per_class_provides_the_class_names(tmp_path, save_images):
    save_images("dog/a.png", "cat/a.png")
    dataset = open_dataset(tmp_path, ModelCard((3, 8, 8), 2))
    assert (get_labels_by_directory(dataset), dataset.class_names) == ({"cat": 0, "dog": 1}, ("cat", "dog"))
    assert dataset.notes == ("class indices follow the sorted names of the 2 directories",)


def test_numeric_directories_are_indices_unless_they_are_the_class_names(tmp_path, save_images):
    names = sorted(map(str, range(11)))
    save_images(*(f"{name}/a.png" for name in names))
    assert get_labels_by_directory(open_dataset(tmp_path, ModelCard((3, 8, 8), 11)))["10"] == 10
    assert get_labels_by_directory(open_dataset(tmp_path, ModelCard((3, 8, 8), 11, tuple(names))))["10"] == 2


def test_one_based_directories_are_rejected(tmp_path, save_images):
    save_images("1/a.png", "2/a.png")
    with raises_error("class_out_of_range", match="1-based"):
        open_dataset(tmp_path, ModelCard((3, 8, 8), 2))


@pytest.mark.parametrize("naming", ["none", "torchvision", "reversed"])
def test_imagenet_directories_match_by_synset_synonym_or_full_name(tmp_path, save_images, naming):
    from torchvision.models import ResNet18_Weights

    torchvision_names = tuple(ResNet18_Weights.DEFAULT.meta["categories"])
    names = {"none": (), "torchvision": torchvision_names, "reversed": torchvision_names[::-1]}[naming]
    expected = {"n01440764": 0, "n03888257_parachute": 701, "golf-ball": 574}
    if naming == "reversed":
        expected = {name: 999 - index for name, index in expected.items()}
    else:
        expected |= {"Carassius_auratus": 1, "goldfish, Carassius auratus": 1, "n03126707": 517, "n02012849": 134}
    save_images(*(f"{name}/a.png" for name in expected))
    dataset = open_dataset(tmp_path, ModelCard((3, 8, 8), 1000, names))
    assert get_labels_by_directory(dataset) == expected
    assert dataset.class_names[expected["n01440764"]].startswith("tench")


@pytest.mark.parametrize(("name", "candidates_pattern"), [("crane", "134.* or 517"), ("maillot", "638.* or 639")])
def test_name_of_two_imagenet_classes_is_rejected(tmp_path, save_images, name, candidates_pattern):
    save_images(f"{name}/a.png")
    with raises_error("ambiguous_class", match=candidates_pattern):
        open_dataset(tmp_path, UNNAMED_IMAGENET_CARD)


def test_flat_directory_and_single_image_are_unlabelled(tmp_path, card, save_images):
    save_images("b.png", "a.jpg")
    directory_dataset, single_dataset = open_dataset(tmp_path, card), open_dataset(tmp_path / "b.png", card)
    assert (directory_dataset.files, directory_dataset.labels, single_dataset.files, single_dataset.labels) == (
        ("a.jpg", "b.png"),
        None,
        ("b.png",),
        None,
    )


@pytest.mark.parametrize(
    ("images", "path", "code"),
    [
        ([], "", "images_not_found"),
        ([], "absent", "data_not_found"),
        (["a.pdf"], "a.pdf", "unsupported_data_format"),
        (["a.png", "cat/b.png"], "", "mixed_directory_layout"),
        (["cats/a.png"], "", "unknown_class"),
    ],
)
def test_unusable_paths_are_rejected(tmp_path, card, save_images, images, path, code):
    save_images(*images)
    with raises_error(code):
        open_dataset(tmp_path / path, card)


def test_misspelled_class_directory_gets_the_closest_class(tmp_path, card, save_images):
    save_images("cats/a.png")
    with raises_error("unknown_class", match="Did you mean 'cat'"):
        open_dataset(tmp_path, card)
