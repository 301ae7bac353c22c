"""The results of `evaluate` and `evaluate_suite`, against the linear classifier's closed form."""

import gc
import inspect
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from attack_client import CheckFailed, InvalidInput, evaluate, evaluate_suite, wrap
from attack_client.attacks import ATTACKS
from attack_client.engine.contract import Surrogates
from attack_client.jobs.options import RunOptions
from tests.support import toys
from tests.support.attack_runs import ATTACK_NAMES
from tests.support.local_models import LinearModule, make_surrogate_weights
from tests.support.user_modules import (
    EPS,
    WrappedModule,
    compute_expected_statuses,
    create_labelled_images,
    create_linear_module,
    list_statuses,
)

IMAGES, LABELS = create_labelled_images(40)
EXPECTED_STATUSES = compute_expected_statuses(IMAGES)


def test_the_first_example_of_the_readme_gives_the_exact_robust_accuracy(capsys):
    readme = (Path(__file__).parents[4] / "README.md").read_text()
    language, code = re.search(r"```(\w*)\n(.*?)```", readme, re.DOTALL).groups()
    assert (language, len(list(filter(None, code.splitlines())))) == ("python", 3)
    class_patterns = torch.from_numpy(toys.make_weights()).T.sign().view(4, *toys.SHAPE)
    images = IMAGES + 0.02 * class_patterns[LABELS]  # This moves them about 8/255 from the boundary.
    labels = torch.cat([(LABELS[:4] + 1) % 4, LABELS[4:]])
    variables = {"model": create_linear_module(), "images": images, "labels": labels}
    exec(code, variables)
    expected_accuracy = compute_expected_statuses(images[4:], 8 / 255).count("survived") / 40
    assert 0 < expected_accuracy < 0.9
    assert (variables["result"].clean_accuracy, variables["result"].robust_accuracy) == (0.9, expected_accuracy)
    assert str(expected_accuracy) in capsys.readouterr().out


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.1)])
def test_rows_and_examples_are_in_the_order_of_images_that_are_grouped_by_class(norm, eps):
    order = LABELS.argsort(stable=True)
    images, labels, module = IMAGES[order], LABELS[order], create_linear_module()
    result = evaluate(module, images, labels, eps=eps, norm=norm)
    assert result.rows["sample"].to_pylist() != list(range(40))
    assert list_statuses(result) == compute_expected_statuses(images, eps, norm)
    examples, is_broken = result.adversarial_examples, torch.tensor(result.rows["success"].to_pylist())
    assert (type(examples), examples.shape, examples.dtype) == (torch.Tensor, images.shape, images.dtype)
    assert (module(examples).argmax(dim=1) != labels).equal(is_broken)
    assert examples[~is_broken].equal(images[~is_broken])
    assert (examples.double() - images).flatten(1).norm(float(norm[1:]), dim=1).max() <= eps


@pytest.mark.parametrize("attack", ATTACK_NAMES)
@pytest.mark.default_cases("auto", "auto-score", "auto-label")
def test_every_attack_counts_each_query_of_a_module(attack):
    image_counts = []
    module = WrappedModule(lambda images: image_counts.append(len(images)) or images)
    needs_surrogate = ATTACKS[attack].surrogates == Surrogates.REQUIRED
    surrogates = [LinearModule(make_surrogate_weights())] if needs_surrogate else []
    eps = {"linf": 0.2, "l2": 2, "l1": 20, "l0": 6, "patch": 4}[ATTACKS[attack].norms[0]]
    options = {"eps": eps, "attack": attack, "surrogates": surrogates, "queries": 300, "verbose": False}
    evaluate(module, IMAGES[:1], (LABELS[:1] + 1) % 4, **options)
    probe_count = sum(image_counts) - 1  # The misclassified image cost one query.
    image_counts.clear()
    result = evaluate(module, IMAGES[:3], LABELS[:3], **options)
    rows = result.rows.to_pylist()
    # A query of M gradients has one forward pass.
    forward_count, query_count = (
        sum(image_counts) - probe_count,
        sum(row["queries"] + row["check_queries"] for row in rows),
    )
    assert forward_count == query_count or (attack in ("auto", "deepfool") and forward_count < query_count)
    is_broken = module(result.adversarial_examples).argmax(dim=1) != LABELS[:3]
    assert is_broken.any() and is_broken.tolist() == [row["success"] for row in rows]


def test_a_minimum_norm_evaluation_gives_the_accuracy_at_every_eps():
    result = evaluate(create_linear_module(), IMAGES, LABELS)
    assert result.robust_accuracy is None
    assert result.compute_robust_accuracy(EPS) == EXPECTED_STATUSES.count("survived") / 40
    assert result.compute_robust_accuracy(0) == result.clean_accuracy
    expected_distances = toys.compute_min_distances(IMAGES.numpy(), "linf")
    np.testing.assert_allclose(result.rows["distance"].to_numpy(), expected_distances, rtol=0.03, atol=1e-5)


@pytest.mark.parametrize("form", ["array", "uint8", "dataset", "loader", "path", "unlabelled"])
def test_each_form_of_data_gives_the_same_result(form, tmp_path):
    np.savez(tmp_path / "test.npz", images=IMAGES, labels=LABELS)
    arguments = {
        "array": (IMAGES.numpy(), LABELS.tolist()),
        "uint8": ((IMAGES * 255).round().byte(), LABELS),
        "dataset": (TensorDataset(IMAGES, LABELS),),
        "loader": (DataLoader(TensorDataset(IMAGES, LABELS), batch_size=7, shuffle=True),),
        "path": (tmp_path / "test.npz",),
        "unlabelled": (IMAGES,),
    }[form]
    result = evaluate(create_linear_module(), *arguments, eps=EPS)
    assert list_statuses(result) == EXPECTED_STATUSES
    assert result.clean_accuracy == (None if form == "unlabelled" else 1)
    assert (torch.as_tensor(result.adversarial_examples) - IMAGES).abs().max() <= EPS + 1e-7


def test_limit_gives_a_row_and_an_example_for_each_evaluated_image():
    result = evaluate(create_linear_module(), IMAGES, LABELS, eps=EPS, limit=5)
    assert list_statuses(result) == EXPECTED_STATUSES[:5]
    assert (result.adversarial_examples - IMAGES[:5]).abs().max() <= EPS


def test_a_wrapped_function_is_attacked_through_its_scores():
    with wrap(toys.compute_logits, size=8) as gateway:
        result = evaluate(gateway.model("linear"), IMAGES[:3], LABELS[:3], eps=EPS, attack="auto-score", queries=1500)
    assert list_statuses(result) == EXPECTED_STATUSES[:3]


def test_the_result_is_shown_as_text_as_html_and_as_a_report(tmp_path):
    result = evaluate(create_linear_module(), IMAGES, LABELS, eps=EPS, name="<b>net</b>")
    percentage = f"{100 * EXPECTED_STATUSES.count('survived') / 40:.1f}%"
    assert re.search(rf"robust accuracy +{percentage}", repr(result))
    for html in (result._repr_html_(), result.write_report(tmp_path / "new/report.html").read_text()):
        assert percentage in html
        assert "<table" in html
        assert "<b>net" not in html
    assert "svg" in result._repr_html_()


def test_the_temporary_directory_lasts_as_long_as_the_result():
    result = evaluate(create_linear_module(), IMAGES[:2], LABELS[:2], eps=EPS)
    directory, examples = result.directory, result.adversarial_examples
    assert (directory / "results.parquet").exists()
    del result
    gc.collect()
    assert not directory.exists() and (examples - IMAGES[:2]).abs().max() <= EPS


def test_a_module_at_chance_level_is_refused_with_the_keywords_that_mend_it():
    images, labels = create_labelled_images(60)
    with pytest.raises(InvalidInput, match="`mean=` and `std=`") as error:
        evaluate(create_linear_module(), images, (labels + 1) % 4, eps=EPS)
    assert error.value.code == "accuracy_at_chance"


def test_the_release_gate_fails_a_weaker_module_and_passes_an_unchanged_one(tmp_path, monkeypatch):
    monkeypatch.setattr("attack_client.report.page.write_report", lambda *arguments: None)
    options = {"images": IMAGES, "labels": LABELS, "eps": EPS, "name": "net"}
    baseline = evaluate(create_linear_module(), out=tmp_path, **options)
    accuracy = baseline.robust_accuracy
    assert evaluate(create_linear_module(), baseline=tmp_path, fail_under=accuracy, **options).gate_result.passed
    weaker_module = WrappedModule(transform_output=lambda z: z + torch.tensor([5.0, 0, 0, 0]))
    for condition in ({"baseline": baseline}, {"fail_under": accuracy}):
        with pytest.raises(CheckFailed) as error:
            evaluate(weaker_module, **condition, **options)
        assert error.value.result.robust_accuracy < accuracy and "Release gate: failed" in repr(error.value.result)


@pytest.mark.parametrize("function", [evaluate, evaluate_suite])
def test_help_explains_every_parameter(function):
    parameters = inspect.signature(function).parameters
    assert re.findall(r"^    ([a-z_]+): ", inspect.getdoc(function), re.MULTILINE) == list(parameters)
    assert all(parameter.annotation is not parameter.empty for parameter in parameters.values())


def test_every_option_of_a_run_is_a_keyword():
    assert {field.name for field in fields(RunOptions)} - {"data"} <= set(inspect.signature(evaluate).parameters)


@pytest.mark.parametrize("suite_models", ["", 'models = ["first", "second", "unselected"]'])
def test_a_suite_runs_on_modules_and_tensors(suite_models, tmp_path, monkeypatch):
    monkeypatch.setattr("attack_client.report.page.write_report", lambda *arguments: None)
    suite = tmp_path / "suite.toml"
    suite.write_text(f'{suite_models}\nthreats = [{{ norm = "linf", eps = [{EPS}, 0.02] }}]\nattacks = ["pgd"]')
    modules = {"first": create_linear_module(), "second": WrappedModule(transform_output=lambda z: z.softmax(1))}
    result = evaluate_suite(suite, modules, IMAGES[:12], LABELS[:12], out=tmp_path / "study")
    rows = result.rows.to_pylist()
    for name in modules:
        for eps in (EPS, 0.02):
            statuses = [row["status"] for row in rows if (row["model"], row["eps"]) == (name, eps)]
            assert statuses == compute_expected_statuses(IMAGES[:12], eps)
        assert name in repr(result) and modules[name].training
    assert evaluate_suite(suite, modules, IMAGES[:12], LABELS[:12], out=tmp_path / "study").rows == result.rows
    with pytest.raises(InvalidInput) as error:
        evaluate_suite(suite, modules, IMAGES, LABELS, workers=2)
    assert error.value.code == "conflicting_options"
