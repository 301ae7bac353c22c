"""The forms in which users of other libraries pass a norm and a target to `evaluate`."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from attack_client import InvalidInput, evaluate, evaluate_suite
from tests.support.user_modules import EPS, create_labelled_images, create_linear_module

IMAGES, LABELS = create_labelled_images(24)


@pytest.mark.parametrize(("norm", "expected"), [(2, "l2"), (np.float32(2), "l2"), (np.inf, "linf")])
def test_norm_can_be_a_number(norm, expected):
    result = evaluate(create_linear_module(), IMAGES, LABELS, eps=torch.tensor(0.5), norm=norm, attack="fgsm")
    assert result.rows.select(["norm", "eps"]).to_pylist()[0] == {"norm": expected, "eps": 0.5}


@pytest.mark.parametrize("norm", [3, -np.inf, ["l2"]])
def test_unknown_norm_of_any_type_is_invalid_input(norm):
    with pytest.raises(InvalidInput) as failure:
        evaluate(create_linear_module(), IMAGES, LABELS, eps=EPS, norm=norm)
    assert failure.value.code == "unknown_norm"


@pytest.mark.parametrize("is_loader", [False, True])
def test_each_image_reaches_its_own_target_in_data_that_is_grouped_by_class(is_loader):
    order = LABELS.argsort(stable=True)
    images, labels, module = IMAGES[order], LABELS[order], create_linear_module()
    targets = (labels + 1 + torch.arange(len(labels)) % 3) % 4
    data = [DataLoader(TensorDataset(images, labels), 5, shuffle=True)] if is_loader else [images, labels]
    result = evaluate(module, *data, eps=0.3, target=targets.tolist() if is_loader else targets)
    assert result.rows["sample"].to_pylist() != list(range(len(labels)))
    assert module(torch.as_tensor(result.adversarial_examples)).argmax(dim=1).equal(targets)


def test_targets_must_match_the_image_count():
    with pytest.raises(InvalidInput) as failure:
        evaluate(create_linear_module(), IMAGES, LABELS, eps=EPS, target=LABELS[:5])
    assert failure.value.code == "label_count_mismatch"


def test_target_class_is_shown_with_its_name(tmp_path, capsys):
    data_path, suite_path = tmp_path / "data.npz", tmp_path / "suite.toml"
    np.savez(data_path, images=IMAGES.numpy(), labels=LABELS.numpy(), classes=["ant", "bee", "cat, feline", "dog"])
    result = evaluate(create_linear_module(), data_path, eps=EPS, attack="fgsm", target=torch.tensor(2))
    assert "target 2 (cat)" in str(result)
    assert set(result.rows["target"].drop_null().to_pylist()) == {2}

    suite_path.write_text('threats = { norm = "linf", eps = 0.01, target = 2 }\nattacks = "fgsm"')
    study = evaluate_suite(suite_path, {"linear": create_linear_module()}, data_path)
    assert "target 2 (cat)" in str(study)
    assert "target 2 (cat): " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "expected_text"),
    [
        ({"max_drop": "2%"}, "`max_drop` requires `baseline`"),
        ({"attack": "guided"}, "`surrogates`"),
        ({"norm": "--eps"}, "`norm` '--eps'"),
    ],
)
def test_errors_name_keywords_and_leave_values_unchanged(keywords, expected_text):
    with pytest.raises(InvalidInput) as failure:
        evaluate(create_linear_module(), IMAGES, LABELS, eps=EPS, **keywords)
    assert expected_text in str(failure.value)


def test_a_suite_rejects_labels_without_images():
    with pytest.raises(InvalidInput) as failure:
        evaluate_suite("quick", {"linear": create_linear_module()}, labels=LABELS)
    assert (failure.value.code, failure.value.parameter) == ("option_not_applicable", "labels")
