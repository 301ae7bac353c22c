"""`corruptions`, from files in both published layouts and generated. Expected accuracies come from the closed form."""

import json
from functools import partial

import numpy as np
import pytest

from attack_client import evaluate, evaluate_suite
from attack_client.attacks.natural.corruptions import corruptions
from attack_client.data import open_dataset
from attack_client.data.corruptions import BENCHMARK_KINDS
from attack_client.engine.quantization import to_uint8
from attack_client.engine.transform_contract import TransformTask
from attack_client.remote.arrays import concatenate_on_host
from attack_client.remote.backends.pytorch import TorchBackend
from tests.support import toys
from tests.support.corruption_files import (
    make_corrupted_images,
    write_cifar_layout,
    write_class_directories,
    write_imagenet_layout,
)
from tests.support.input_errors import raises_error
from tests.support.local_models import LinearModule, open_modules
from zoogate.arrays import to_unit_range
from zoogate.errors import CheckFailed
from zoogate.model_card import Framing, ModelCard
from zoogate.tensors import REJECTED_LABEL

IMAGES = toys.make_images(12)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
IMAGES[0] = min(toys.make_images(100), key=lambda image: toys.compute_min_distances(image[None], "l2").item())
LABELS[0] = toys.compute_logits(IMAGES)[0].argsort()[-2]  # Misclassified when clean, and correct under some noise.
CORRUPTED_IMAGES = make_corrupted_images(IMAGES, (*BENCHMARK_KINDS, "spatter"))
CLEAN_LEVELS = np.rint(IMAGES * 255).astype(np.uint8).transpose(0, 2, 3, 1)

evaluate_corruptions = partial(evaluate, LinearModule(), attack="corruptions", verbose=False)


def compute_correct_mask(kinds):
    """Return kinds × severities × images."""
    images = np.array([CORRUPTED_IMAGES[kind] for kind in kinds]).reshape(-1, 8, 8, 3).transpose(0, 3, 1, 2) / 255
    return toys.compute_logits(images).argmax(axis=1).reshape(len(kinds), 5, -1) == LABELS


@pytest.fixture
def cifar_directory(tmp_path):
    return write_cifar_layout(tmp_path / "CIFAR-10-C", CORRUPTED_IMAGES, LABELS)


@pytest.fixture
def imagenet_directories(tmp_path):
    """The clean images, and two kinds in the subdirectory of their archive."""
    images_by_kind = {kind: CORRUPTED_IMAGES[kind] for kind in ("snow", "fog")}
    write_imagenet_layout(tmp_path / "c" / "weather", images_by_kind, LABELS)
    return write_class_directories(tmp_path / "val", CLEAN_LEVELS, LABELS), tmp_path / "c"


def test_accuracies_from_arrays_cover_the_standard_kinds_and_every_image(cifar_directory, tmp_path):
    result = evaluate_corruptions(IMAGES, LABELS, settings={"files": cifar_directory}, out=tmp_path / "run")
    correct_mask = compute_correct_mask(BENCHMARK_KINDS)
    assert tuple(result.corruption_accuracy) == BENCHMARK_KINDS
    np.testing.assert_allclose(list(result.corruption_accuracy.values()), correct_mask.mean(axis=2))
    assert result.mean_corruption_accuracy == pytest.approx(correct_mask.mean())
    assert 0 < result.robust_accuracy == correct_mask.all(axis=(0, 1))[1:].sum() / 12
    rows = result.rows.to_pylist()
    assert rows[0]["status"] == "misclassified"
    assert 0 < len(rows[0]["corruption_errors"]) == (~correct_mask[..., 0]).sum() < 75
    for index, row in enumerate(rows[1:], start=1):
        failed_severities = np.flatnonzero(~correct_mask[..., index].all(axis=0)) + 1
        assert row["distance"] == min(failed_severities, default=None)

    (summary,) = json.loads((tmp_path / "run" / "summary.json").read_text())["corruptions"]
    assert (summary["source"], summary["accuracy"]) == ("CIFAR-10-C", result.corruption_accuracy)
    assert "read from files in the CIFAR-10-C layout" in (tmp_path / "run" / "report.html").read_text()
    assert str(cifar_directory) not in (tmp_path / "run" / "run.json").read_text()


def test_files_pair_by_name_with_clean_images_in_another_order(imagenet_directories):
    clean_directory, directory = imagenet_directories
    result = evaluate_corruptions(clean_directory, eps=3, settings={"files": directory, "kinds": "Fog, snow"})
    expected = compute_correct_mask(["snow", "fog"])[:, :3].mean(axis=2)
    np.testing.assert_allclose(list(result.corruption_accuracy.values()), expected)
    assert "does not compare with leaderboards" in result._repr_html_()


def test_published_files_are_not_cropped_again(imagenet_directories):
    clean_directory, directory = imagenet_directories
    card = ModelCard(toys.SHAPE, 4, framing=Framing(crop_fraction=0.5))
    data = open_dataset(clean_directory, card)
    transform_set = corruptions(TransformTask(data, 12, card, 1, 0), files=str(directory), kinds="fog")
    (image,) = transform_set.apply_transforms(0, data.read_image(0), transform_set.transforms)
    index = int(data.files[0].removesuffix(".png").rpartition("_")[2])
    np.testing.assert_array_equal(np.rint(image * 255), CORRUPTED_IMAGES["fog"][0, index].transpose(2, 0, 1))


def test_files_of_other_images_are_rejected(cifar_directory, imagenet_directories):
    for images, labels in [(IMAGES[::-1], LABELS[::-1]), (IMAGES, None), (IMAGES.repeat(2, 0), LABELS.repeat(2))]:
        with raises_error("corruptions_mismatch"):
            evaluate_corruptions(images, labels, settings={"files": cifar_directory})
    clean_directory, directory = imagenet_directories
    settings = {"files": directory, "kinds": "fog"}
    with raises_error("corruptions_mismatch", "no file names"):
        evaluate_corruptions(IMAGES, LABELS, settings=settings)
    for path in list(clean_directory.rglob("*.png")):
        path.rename(path.with_stem(f"other_{path.stem}"))
    with raises_error("corruptions_mismatch", "no single file"):
        evaluate_corruptions(clean_directory, settings=settings)


def test_incomplete_files_are_rejected(cifar_directory, imagenet_directories):
    run = partial(evaluate_corruptions, IMAGES, LABELS, settings={"files": cifar_directory})
    np.save(cifar_directory / "fog.npy", CORRUPTED_IMAGES["fog"][0])
    with raises_error("corruptions_incomplete", "12 images for 60 labels"):
        run()
    (cifar_directory / "fog.npy").unlink()
    with raises_error("unknown_corruption", "lacks the kind 'fog'"):
        run()
    np.save(cifar_directory / "labels.npy", np.concatenate([LABELS, *[LABELS[::-1]] * 4]))
    with raises_error("corruptions_incomplete", "in one order"):
        run()
    (cifar_directory / "labels.npy").unlink()
    with raises_error("corruptions_incomplete", r"labels\.npy"):
        run()
    clean_directory, directory = imagenet_directories
    (directory / "weather" / "fog" / "4").rename(directory / "moved")
    with raises_error("corruptions_incomplete", "does not exist"):
        evaluate_corruptions(clean_directory, settings={"files": directory, "kinds": "fog"})


def test_the_published_directory_as_data_is_rejected_with_the_right_command(cifar_directory):
    with raises_error("corruptions_as_data", "--set files"):
        evaluate_corruptions(cifar_directory)


def test_a_run_does_not_resume_on_other_files(cifar_directory, tmp_path):
    run = partial(evaluate_corruptions, IMAGES, LABELS, eps=1, settings={"files": cifar_directory}, out=tmp_path / "a")
    run(limit=2)
    np.save(cifar_directory / "fog.npy", np.concatenate(CORRUPTED_IMAGES["snow"]))
    with raises_error("run_settings_mismatch"):
        run()


@pytest.mark.parametrize("allow_weak_attack", [False, True])
def test_a_baseline_on_other_files_is_refused_as_such(cifar_directory, tmp_path, allow_weak_attack):
    run = partial(evaluate_corruptions, IMAGES, LABELS, eps=1, settings={"files": cifar_directory})
    baseline = tmp_path / "a"
    run(out=baseline)
    assert run(baseline=baseline).gate_result.passed
    np.save(cifar_directory / "fog.npy", np.concatenate(CORRUPTED_IMAGES["snow"]))
    with raises_error("baseline_corruptions_differ", "other corruption files"):
        run(baseline=baseline, allow_weak_attack=allow_weak_attack)


def evaluate_with_rejections(directory, rejected_images):
    """Evaluate the corruptions in `directory` on a victim that rejects the uint8 H×W×C `rejected_images`."""
    rejected_keys = {image.transpose(2, 0, 1).tobytes() for image in rejected_images}

    class RejectingBackend(TorchBackend):
        def start_batch(self, batch, blocking):
            output = super().start_batch(batch, blocking)()
            images = to_uint8(to_unit_range(concatenate_on_host(batch.image_parts)))
            is_rejected = [image.tobytes() in rejected_keys for image in images]
            return lambda: output._replace(predictions=np.where(is_rejected, REJECTED_LABEL, output.predictions))

    model = open_modules(RejectingBackend, victim=LinearModule()).model("victim")
    return evaluate(model, IMAGES, LABELS, attack="corruptions", settings={"files": directory}, verbose=False)


def test_an_answered_error_breaks_an_image_whose_other_corruptions_are_rejected(cifar_directory):
    images, correct_mask = (
        np.array([CORRUPTED_IMAGES[kind] for kind in BENCHMARK_KINDS]),
        compute_correct_mask(BENCHMARK_KINDS),
    )
    is_robust = correct_mask.all(axis=(0, 1))
    result = evaluate_with_rejections(cifar_directory, images[correct_mask])
    assert result.rows["status"].to_pylist() == ["misclassified", *np.where(is_robust[1:], "unfinished", "broken")]
    assert (result.robust_accuracy, result.mean_corruption_accuracy) == (None, None)
    assert f"on {is_robust[1:].sum()} of 12 images; at least {(~is_robust[1:]).sum()} broken" in repr(result)
    with raises_error("robust_accuracy_unknown", "a detector stopped"):
        result.compute_robust_accuracy(5)

    result = evaluate_with_rejections(cifar_directory, images[correct_mask & ~is_robust])
    assert (result.robust_accuracy, result.mean_corruption_accuracy) == (is_robust[1:].sum() / 12, None)
    assert "their mean, are unknown" in repr(result)
    assert "Robust accuracy" in result._repr_html_()


def test_generated_corruptions_are_reproducible_and_never_compared_with_files(cifar_directory, tmp_path):
    run = partial(evaluate_corruptions, IMAGES, LABELS, eps=2)
    result = run(out=tmp_path / "a")
    assert "were generated, so the accuracies do not compare" in (tmp_path / "a" / "report.html").read_text()
    errors = result.rows["corruption_errors"].to_pylist()
    assert run(batch=3, baseline=tmp_path / "a").rows["corruption_errors"].to_pylist() == errors
    assert run(seed=1).rows["corruption_errors"].to_pylist() != errors
    with raises_error("baseline_threat_model_missing"):
        run(settings={"files": cifar_directory}, baseline=tmp_path / "a")


def test_the_gate_applies_to_the_worst_case(cifar_directory):
    run = partial(evaluate_corruptions, IMAGES, LABELS, settings={"files": cifar_directory})
    robust_accuracy = run().robust_accuracy
    assert run(fail_under=robust_accuracy).gate_result.passed
    with pytest.raises(CheckFailed):
        run(fail_under=robust_accuracy + 0.01)


def test_a_suite_reads_files_relative_to_its_directory(cifar_directory, tmp_path):
    (tmp_path / "suite.toml").write_text("""
        threats = [{ norm = "corruptions", eps = 1 }]
        attacks = [{ name = "corruptions", settings = { files = ["CIFAR-10-C", ""] } }]""")
    result = evaluate_suite(tmp_path / "suite.toml", LinearModule(), IMAGES, LABELS, limit=2, verbose=False)
    summary = json.loads((result.directory / "summary.json").read_text())
    assert [entry["source"] for entry in summary["corruptions"]] == ["CIFAR-10-C", "generated"]
    assert len(summary["results"]) == 2


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"eps": 6}, "eps_out_of_range"),
        ({"eps": 2.5}, "eps_not_an_integer"),
        ({"queries": 10}, "option_not_applicable"),
        ({"target": 1}, "unsupported_combination"),
        ({"settings": {"kinds": "frost"}}, "unknown_corruption"),
        ({"settings": {"kinds": ""}}, "unknown_corruption"),
        ({"settings": {"files": "absent"}}, "corruptions_not_found"),
    ],
)
def test_invalid_options_are_rejected(options, code):
    with raises_error(code):
        evaluate_corruptions(IMAGES[:1], LABELS[:1], **options)
