"""`spatial`, against torchvision's affine transform and an exhaustive search with it."""

import csv
import json
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import affine

from attack_client import evaluate, export_examples
from attack_client.attacks.natural import spatial
from attack_client.data import open_dataset
from attack_client.engine.transform_contract import Transform, TransformTask
from tests.support import toys
from tests.support.input_errors import raises_error
from tests.support.local_models import LinearModule, NoisyModule
from zoogate.errors import CheckFailed
from zoogate.model_card import ModelCard

IMAGES = toys.make_images(30)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
SMALL_GRID = {"eps": 4, "settings": {"shift": 0, "angles": 9}}

evaluate_spatial = partial(evaluate, attack="spatial", verbose=False)


def warp_with_torchvision(images, angle, x, y):
    """torchvision's angle is clockwise."""
    return affine(torch.as_tensor(images), -angle, [x, y], 1.0, [0.0, 0.0], InterpolationMode.BILINEAR)


def create_transform_set(shape, eps=30.0, **settings):
    return spatial.spatial(TransformTask(None, 1, ModelCard(shape, 4), eps, 0), **settings)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 15, 40), (3, 224, 224)])
def test_the_attack_and_the_verification_match_torchvision(shape):
    rng = np.random.default_rng(0)
    image, transform_set = rng.random(shape, np.float32), create_transform_set(shape, eps=170.0)
    transforms = [transform_set.transforms[index] for index in rng.choice(len(transform_set.transforms), 6)]
    for transform, point in zip(transforms, transform_set.apply_transforms(0, image, transforms), strict=True):
        expected = warp_with_torchvision(image, *transform.parameters)
        np.testing.assert_allclose(point, expected, atol=2e-4)
        np.testing.assert_allclose(transform_set.compute_reference(0, image, transform), expected, atol=2e-4)


def test_the_default_grid_has_every_combination_once_except_the_identity():
    transforms = create_transform_set((3, 32, 32)).transforms
    expected = set(product(range(-30, 31, 2), range(-3, 4), range(-3, 4))) - {(0, 0, 0)}
    assert sorted(tuple(map(round, transform.parameters)) for transform in transforms) == sorted(expected)
    assert len({transform.name for transform in transforms}) == len(expected)


def test_grid_angles_have_no_rounding_error_and_do_not_exceed_eps():
    assert {transform.size for transform in create_transform_set((3, 32, 32)).transforms} == set(range(0, 31, 2))
    assert max(transform.size for transform in create_transform_set((3, 32, 32), eps=20 / 3).transforms) == 20 / 3


def test_exactly_the_images_with_an_adversarial_grid_point_are_broken():
    module = LinearModule()
    predictions = [module(warp_with_torchvision(IMAGES, angle, 0, 0)).argmax(dim=1).numpy() for angle in range(-4, 5)]
    expected = (np.array(predictions) != LABELS).any(axis=0)
    result = evaluate_spatial(module, IMAGES, LABELS, **SMALL_GRID)
    assert result.rows["success"].to_pylist() == expected.tolist()
    assert 0 < result.robust_accuracy == (~expected).mean() < 1


@pytest.mark.parametrize("pixels", ["float", "uint8"])
def test_a_row_names_the_transform_of_its_example(pixels):
    result = evaluate_spatial(LinearModule(), IMAGES[:4], LABELS[:4], pixels=pixels)
    for row, image, example in zip(result.rows.to_pylist(), IMAGES, result.adversarial_examples, strict=False):
        angle, x, y = (float(pair.partition("=")[2]) for pair in row["transform"].split(","))
        np.testing.assert_allclose(example, warp_with_torchvision(image, angle, x, y), atol=0.51 / 255)
        assert (row["eps"], row["distance"], row["stage"]) == (30, abs(angle), None)
        assert np.allclose(example * 255, np.rint(example * 255), atol=1e-4) == (pixels == "uint8")


def test_a_targeted_example_reaches_its_target():
    result = evaluate_spatial(LinearModule(), IMAGES[:4], LABELS[:4], target="least-likely")
    assert toys.compute_logits(result.adversarial_examples).argmax(axis=1).tolist() == result.rows["target"].to_pylist()


def test_the_verification_rejects_an_example_that_is_not_its_transform(monkeypatch):
    warp_image = spatial._warp_image

    def warp_and_change_one_value(*arguments):
        points = warp_image(*arguments)
        points[:, 0, 4, 4] += 0.01
        return points

    monkeypatch.setattr(spatial, "_warp_image", warp_and_change_one_value)
    result = evaluate_spatial(LinearModule(), IMAGES[:2], LABELS[:2], settings={"angles": 3})
    assert set(result.rows["stop"].to_pylist()) == {"example outside the ball"}
    assert (result.robust_accuracy, result.rows["success"].to_pylist()) == (0, [False, False])


@pytest.mark.parametrize("parameters", [(30.5, 0, 0), (0, 2, 0), (0, 0, -2)])
def test_the_verification_rejects_a_transform_beyond_the_limits(parameters):
    transform_set = create_transform_set(toys.SHAPE, shift="1")
    assert transform_set.compute_reference(0, IMAGES[0], Transform("", 0, parameters)) is None


def test_a_stochastic_model_is_broken_by_a_majority_of_draws():
    rows = evaluate_spatial(NoisyModule(), IMAGES[:3], LABELS[:3]).rows.to_pylist()
    assert all(row["success_share"] > 0.5 for row in rows if row["clean_correct"])


@pytest.mark.parametrize("options", [{"queries": 10}, {"settings": {"shift": 0, "angles": 9}}])
def test_the_gate_rejects_a_search_of_part_of_the_grid(options):
    options = {"eps": 4, "settings": {"shift": 0}, "fail_under": 0.1} | options
    with pytest.raises(CheckFailed, match="weak attack") as error_info:
        evaluate_spatial(LinearModule(), IMAGES, LABELS, **options)
    assert max(error_info.value.result.rows["queries"].to_pylist()) == options.get("queries", 8)


def test_the_translation_is_part_of_the_threat_model(tmp_path):
    run = partial(evaluate_spatial, LinearModule(), IMAGES, LABELS, eps=4)
    assert run(settings={"shift": 0}, out=tmp_path / "a", fail_under=0.1).gate_result.passed
    (summary,) = json.loads((tmp_path / "a" / "summary.json").read_text())["results"]
    assert summary["threat_model"]["variant"] == "translation ≤ 0 pixels"
    assert run(settings={"shift": "0%"}, baseline=tmp_path / "a").gate_result.passed
    with raises_error("baseline_threat_model_missing"):
        run(settings={"shift": 1}, baseline=tmp_path / "a")
    with raises_error("run_settings_mismatch"):
        run(settings={"shift": 1}, out=tmp_path / "a")


def test_exported_files_are_the_rounded_examples(tmp_path):
    module = LinearModule()
    result = evaluate_spatial(module, IMAGES[:3], LABELS[:3], fail_under=0)
    export_examples(result.directory, tmp_path / "png", model=module)
    files = [np.asarray(Image.open(path)).transpose(2, 0, 1) for path in sorted((tmp_path / "png").glob("*.png"))]
    np.testing.assert_array_equal(files, np.rint(result.adversarial_examples * 255))


@pytest.mark.parametrize("attack", ["spatial", "corruptions"])
def test_an_export_names_each_transform_and_can_be_read_as_data(tmp_path, attack):
    module = LinearModule()
    result = evaluate_spatial(module, IMAGES[:3], LABELS[:3], attack=attack)
    expected = result.rows["transform"].to_pylist()
    assert all(expected)
    export_examples(result.directory, tmp_path / "png", model=module)
    export_examples(result.directory, tmp_path / "npz", format="npz")
    records = csv.DictReader((tmp_path / "png" / "labels.csv").read_text().splitlines())
    assert [record["transform"] for record in records] == expected
    assert np.load(tmp_path / "npz" / "examples.npz")["transform"].tolist() == expected
    for path in (tmp_path / "png", tmp_path / "npz" / "examples.npz"):
        assert open_dataset(path, ModelCard(toys.SHAPE, 4)).labels.tolist() == LABELS[:3].tolist()


def test_the_robust_accuracy_is_known_only_at_the_evaluated_eps():
    result = evaluate_spatial(LinearModule(), IMAGES, LABELS, **SMALL_GRID)
    assert result.compute_robust_accuracy(4) == result.robust_accuracy
    with raises_error("minimum_norm_required", "only at rotation ≤ 4°") as error_info:
        result.compute_robust_accuracy(2)
    assert error_info.value.hint == "Call `evaluate` with eps=2."


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"eps": 8 / 255}, "eps_out_of_range"),
        ({"eps": 181}, "eps_out_of_range"),
        ({"settings": {"shift": 8}}, "invalid_setting"),
        ({"settings": {"shift": "-1"}}, "invalid_setting"),
        ({"settings": {"shift": 0.1}}, "invalid_setting"),
        ({"settings": {"angles": 10**6}}, "invalid_setting"),
        ({"norm": "linf"}, "unsupported_combination"),
        ({"attack": "auto", "norm": "spatial"}, "unsupported_combination"),
        ({"queries_per_try": 5}, "option_not_applicable"),
    ],
)
def test_invalid_options_are_rejected(options, code):
    with raises_error(code):
        evaluate_spatial(LinearModule(), IMAGES[:1], LABELS[:1], **options)
