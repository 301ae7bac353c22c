"""`evaluate` through real servers."""

import numpy as np
import onnx
import pytest
import torch

from attack_client import BudgetSpent, InvalidInput, evaluate
from model_server.runtime.torch_graph import convert_to_torch
from tests.support import toys
from tests.support.user_modules import (
    EPS,
    compute_expected_statuses,
    create_labelled_images,
    create_linear_module,
    list_statuses,
)

IMAGES, LABELS = create_labelled_images(8)


@pytest.mark.parametrize("form", ["object", "module", "name and gateway", "name"])
def test_a_served_model_is_charged_the_queries_of_its_rows(form, shared_server, monkeypatch):
    key = shared_server.create_key()
    for name, value in shared_server.get_environment(key).items():
        monkeypatch.setenv(name, value)
    with shared_server.connect(key) as gateway:
        model = {"object": gateway.model("linear"), "module": gateway.model("linear").as_torch()}.get(form, "linear")
        result = evaluate(model, IMAGES, LABELS, eps=EPS, gateway=gateway if form == "name and gateway" else None)
        assert list_statuses(result) == compute_expected_statuses(IMAGES)
        assert gateway.usage().spent == sum(row["queries"] + row["check_queries"] for row in result.rows.to_pylist())


def test_a_module_is_the_surrogate_of_a_served_model(shared_server):
    with shared_server.connect(shared_server.create_key(access="label")) as gateway:
        options = {"eps": EPS, "attack": "pgd", "surrogates": create_linear_module()}
        result = evaluate(gateway.model("linear"), IMAGES, LABELS, **options)
    assert result.rows["success"].to_pylist() == [status == "broken" for status in compute_expected_statuses(IMAGES)]


def test_a_spent_budget_and_a_normalization_of_a_served_model_are_errors(shared_server):
    with shared_server.connect(shared_server.create_key(budget=5)) as gateway:
        with pytest.raises(BudgetSpent):
            evaluate(gateway.model("linear"), IMAGES, LABELS, eps=EPS)
        with pytest.raises(InvalidInput) as error:
            evaluate(gateway.model("linear"), IMAGES, LABELS, eps=EPS, mean=0.5)
    assert error.value.code == "option_not_applicable"


def test_a_source_is_served_locally_with_its_normalization(tmp_path):
    onnx.save(toys.build_linear_model(half=0), tmp_path / "centred.onnx")
    result = evaluate(tmp_path / "centred.onnx", IMAGES, LABELS, eps=EPS, mean=0.5, std=[1, 1, 1])
    assert list_statuses(result) == compute_expected_statuses(IMAGES)
    assert set(result.rows["model"].to_pylist()) == {"centred"}


def test_a_robust_resnet_loses_the_same_images_as_a_module_and_as_a_served_model(
    shared_server, add_reference_model, test_data
):
    with np.load(test_data / "cifar10/test.npz") as arrays:
        images, labels = torch.from_numpy(arrays["images"][:16]).permute(0, 3, 1, 2) / 255, arrays["labels"][:16]
    module = convert_to_torch(test_data / "models/resnet20_pgd_linf8.onnx", "cpu")
    statuses = list_statuses(evaluate(module, images, labels, eps=8 / 255))
    with shared_server.connect() as gateway:
        served_model = gateway.model(add_reference_model("resnet20_pgd_linf8"))
        assert list_statuses(evaluate(served_model, images, labels, eps=8 / 255)) == statuses
    assert {"broken", "survived"} <= set(statuses)
