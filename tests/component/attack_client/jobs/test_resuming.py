"""What a later attempt at a run may change, and the checks of the clean predictions."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from attack_client import run_attack, wrap
from attack_client.data.dataset import SampleOrder
from tests.support import toys
from tests.support.deployment import read_results
from tests.support.input_errors import raises_error
from tests.support.stored_runs import convert_to_revision_zero, remove_manifest_keys, set_attack_revision


@pytest.fixture
def run_label_attack(tmp_path):
    def run_label_attack(data, predict=toys.compute_logits, attack="auto-label", out="out", **options):
        gateway = wrap(predict, size=toys.SHAPE[1], classes=4)
        return run_attack(gateway, attack, model="victim", data=data, out=tmp_path / out, queries=5, **options)

    return run_label_attack


@pytest.mark.parametrize(
    ("changes", "expected_difference"),
    [
        ({"seed": 1}, "seed was 0, is 1"),
        ({"eps": "4/255"}, "eps was 2/255, is 4/255"),
        ({"settings": {"area": 0.1}}, "the setting area was 0.05, is 0.1"),
        ({"eps": None}, "eps was 2/255, is not set"),
        ({"attack": "nes"}, "attack was square, is nes"),
    ],
)
def test_changed_option_is_rejected_and_named(run_label_attack, write_toy_data, changes, expected_difference):
    data, options = write_toy_data(toys.make_images(2)), {"attack": "square", "eps": "2/255"}
    rows = run_label_attack(data, **options)
    with raises_error("run_settings_mismatch") as error_info:
        run_label_attack(data, **options | changes)
    assert error_info.value.value == expected_difference
    assert run_label_attack(data, **options) == rows


def test_changed_data_is_rejected(run_label_attack, write_toy_data):
    images, labels = toys.make_images(3), np.array([0, 1, 2])
    run_label_attack(write_toy_data(images, labels))
    with raises_error("run_settings_mismatch", match="the image of sample 0 differs"):
        run_label_attack(write_toy_data(toys.make_images(3, seed=8), labels))
    with raises_error("run_settings_mismatch", match="labels differ"):
        run_label_attack(write_toy_data(images, labels + 1))
    with raises_error("data_smaller_than_run"):
        run_label_attack(write_toy_data(images[:2], labels[:2]))


@pytest.mark.parametrize(("norm", "is_revised"), [("linf", False), ("l2", True)])
def test_a_revision_of_one_norm_lets_runs_of_another_resume(
    run_label_attack, write_toy_data, monkeypatch, norm, is_revised
):
    data = write_toy_data(toys.make_images(2))
    set_attack_revision(monkeypatch, 1)
    run_label_attack(data, norm=norm, limit=1)
    set_attack_revision(monkeypatch, {"l2": 2})
    with raises_error("attack_revision_mismatch") if is_revised else nullcontext():
        assert len(run_label_attack(data, norm=norm)) == 2


def test_unrecorded_revision_is_inferred_from_the_journal(run_label_attack, write_toy_data, tmp_path, monkeypatch):
    set_attack_revision(monkeypatch, 1)
    data = write_toy_data(toys.make_images(3))
    run_label_attack(data, limit=1)
    remove_manifest_keys(tmp_path / "out", "revision")
    assert len(run_label_attack(data, limit=2)) == 2
    convert_to_revision_zero(tmp_path / "out")
    assert len(run_label_attack(data, limit=2)) == 2
    with raises_error("attack_revision_mismatch") as error_info:
        run_label_attack(data, limit=3)
    assert error_info.value.value == 0


@pytest.mark.parametrize(("began_in_stored_order", "expected_indices"), [(False, [0, 4, 1, 5]), (True, [0, 1, 2, 3])])
def test_larger_limit_extends_the_order_that_the_run_began_with(
    run_label_attack, write_toy_data, tmp_path, monkeypatch, began_in_stored_order, expected_indices
):
    images = toys.make_images(8)
    data = write_toy_data(images, np.repeat([0, 1], 4))
    with monkeypatch.context() as patch:
        if began_in_stored_order:
            patch.setattr("attack_client.api.runs.DEFAULT_SAMPLE_ORDER", SampleOrder.STORED)
        run_label_attack(data, limit=2)
    if began_in_stored_order:
        remove_manifest_keys(tmp_path / "out", "order")
    rows = run_label_attack(data, limit=4)
    assert [row["source_index"] for row in rows] == expected_indices
    assert [row["attempt"] for row in rows] == [1, 1, 2, 2]
    misclassified_rows = [row for row in rows if row["status"] == "misclassified"]
    assert misclassified_rows
    for row in misclassified_rows:
        assert np.array_equal(np.load(tmp_path / "out/examples.npy")[row["sample"]], images[row["source_index"]])


@pytest.mark.parametrize("image_count", [12, 60])
def test_one_class_for_all_unlabelled_images_stops_every_attempt(run_label_attack, tmp_path, image_count):
    data = tmp_path / "data.npy"
    np.save(data, toys.make_images(image_count))

    def predict_class_two(images):
        return toys.compute_logits(images) + np.float32([0, 0, 1000, 0])

    for _ in range(2):
        with raises_error("constant_predictions", match="predicts class 2"):
            run_label_attack(data, predict_class_two)
    assert len(run_label_attack(data, predict_class_two, allow_chance=True)) == image_count
    assert len(run_label_attack(data, out="varied", limit=12)) == 12


def test_accuracy_at_chance_level_stops_a_run_of_fifty_images(run_label_attack, write_toy_data):
    images = toys.make_images(50)
    data = write_toy_data(images, toys.compute_logits(images).argmin(axis=1))
    assert len(run_label_attack(data, limit=49)) == 49
    with raises_error("accuracy_at_chance", match="0 of 50"):
        run_label_attack(data)


def test_file_name_that_is_not_utf8_is_escaped(run_label_attack, tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", toys.SHAPE[1:], "gray").save(tmp_path / "images" / os.fsdecode(b"caf\xe9.png"))
    run_label_attack(tmp_path / "images")
    assert [row["file"] for row in read_results(tmp_path / "out")] == ["caf\\xe9.png"]
