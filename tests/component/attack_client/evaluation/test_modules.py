"""`evaluate` on the forms that torch modules take."""

from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from attack_client import InvalidInput, evaluate
from tests.support import toys
from tests.support.user_modules import (
    EPS,
    WrappedModule,
    compute_expected_statuses,
    create_labelled_images,
    create_linear_module,
    list_statuses,
)

IMAGES, LABELS = create_labelled_images()
EXPECTED_STATUSES = compute_expected_statuses(IMAGES)
NamedOutputs = namedtuple("NamedOutputs", "aux_logits logits")


@dataclass
class OutputRecord:
    logits: torch.Tensor
    loss: None = None


class StraightThroughRound(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return torch.from_numpy(np.round(images.detach().numpy() * 4080) / 4080)

    @staticmethod
    def backward(context, gradient):
        return gradient


def transform_output(function):
    return lambda: WrappedModule(transform_output=function)


def create_in_inference_mode():
    with torch.inference_mode():
        return create_linear_module()


def export_module():
    dynamic_shapes = [{0: torch.export.Dim.DYNAMIC}]
    return torch.export.export(create_linear_module(), (IMAGES,), dynamic_shapes=dynamic_shapes).module()


MODULE_FACTORIES = {
    "dict": transform_output(lambda z: {"features": z.repeat(1, 3), "logits": z}),
    "named tuple": transform_output(lambda z: NamedOutputs(-z, z)),
    "dataclass": transform_output(OutputRecord),
    "features first": transform_output(lambda z: (-z.repeat(1, 3), z, z.sum())),
    "logits and probabilities": transform_output(lambda z: [z.softmax(1), z]),
    "probabilities": transform_output(lambda z: z.softmax(1)),
    "log-probabilities": transform_output(lambda z: z.log_softmax(1)),
    "trailing axes": transform_output(lambda z: z[:, :, None, None]),
    "squeeze": transform_output(lambda z: z.squeeze().log_softmax(1)),
    "one image at a time": lambda: WrappedModule(lambda x: x.view(1, toys.SIZE)),
    "view": lambda: WrappedModule(lambda x: x.view(len(x), -1)),
    "in place": lambda: WrappedModule(lambda x: x.sub_(0.5).add(0.5)),
    "dropout in training mode": lambda: WrappedModule(nn.Dropout(0.5)),
    "custom backward": lambda: WrappedModule(StraightThroughRound.apply),
    "float64": lambda: create_linear_module().double(),
    "float16": lambda: create_linear_module().half(),
    "created in inference mode": create_in_inference_mode,
    "scripted": lambda: torch.jit._script.script(create_linear_module()),
    "frozen": lambda: torch.jit._freeze.freeze(torch.jit._trace.trace(create_linear_module().eval(), IMAGES)),
    "compiled": lambda: torch.compile(create_linear_module()),
    "exported": export_module,
    "data parallel": lambda: nn.DataParallel(create_linear_module()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", MODULE_FACTORIES)
def test_each_form_of_module_gives_the_exact_result_with_its_own_gradients(form):
    result = evaluate(MODULE_FACTORIES[form](), IMAGES, LABELS, eps=EPS, attack="pgd")
    assert list_statuses(result) == EXPECTED_STATUSES
    assert set(EXPECTED_STATUSES) == {"broken", "survived"}
    assert not result._run.manifest.masking_operators and not result._run.manifest.is_stochastic


@pytest.mark.parametrize("attack", ["auto", "auto-score"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.default_cases("auto")
def test_the_callers_gradient_mode_has_no_effect(context, attack):
    with context():
        result = evaluate(create_linear_module(), IMAGES[:3].clone(), LABELS[:3], eps=EPS, attack=attack, queries=1500)
    assert list_statuses(result) == EXPECTED_STATUSES[:3]


@pytest.mark.parametrize("is_autocast", [False, True])
def test_the_callers_autocast_applies_to_every_query(is_autocast):
    dtypes = set()
    module = WrappedModule(transform_output=lambda z: dtypes.add(z.dtype) or z)
    with torch.autocast("cpu") if is_autocast else nullcontext():
        evaluate(module, IMAGES, LABELS, eps=EPS, attack="pgd", steps=2)
    assert dtypes == {torch.bfloat16 if is_autocast else torch.float32}


def test_the_cross_entropy_gradient_of_a_confident_float16_module_does_not_underflow():
    module = WrappedModule(transform_output=lambda z: 100 * z).half()
    assert list_statuses(evaluate(module, IMAGES, LABELS, eps=EPS, attack="pgd")) == EXPECTED_STATUSES


def test_a_hugging_face_model_is_attacked_through_its_logits():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(config).eval()
    labels = model(IMAGES).logits.argmax(dim=1)
    result = evaluate(model, IMAGES, labels, eps=0.5, attack="pgd", steps=10)
    is_broken = model(result.adversarial_examples).logits.argmax(dim=1) != labels
    assert is_broken.any() and is_broken.tolist() == result.rows["success"].to_pylist()


def test_mean_and_std_normalize_the_images_and_leave_eps_in_pixel_units():
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.25, 0.3])
    module = WrappedModule(lambda x: x * std.view(3, 1, 1) + mean.view(3, 1, 1))
    assert list_statuses(evaluate(module, IMAGES, LABELS, eps=EPS, mean=mean, std=std.tolist())) == EXPECTED_STATUSES
    with pytest.raises(InvalidInput, match="mean") as error:
        evaluate(module, (IMAGES - 0.5) / 0.2, LABELS, eps=EPS)
    assert error.value.code == "pixels_out_of_range"


@pytest.mark.parametrize("takes_channels_last", [False, True])
def test_channels_last_images_fit_a_module_of_either_layout(takes_channels_last):
    module = WrappedModule((lambda x: x.permute(0, 3, 1, 2)) if takes_channels_last else None)
    images = IMAGES.permute(0, 2, 3, 1).numpy()
    result = evaluate(module, images, LABELS, eps=EPS)
    assert list_statuses(result) == EXPECTED_STATUSES
    assert result.adversarial_examples.shape == images.shape
    assert np.abs(result.adversarial_examples - images).max() <= EPS


def test_ambiguous_outputs_need_the_output_option():
    module = WrappedModule(transform_output=lambda z: (z + torch.tensor([0.3, 0, 0, 0]), z))
    with pytest.raises(InvalidInput) as error:
        evaluate(module, IMAGES, LABELS, eps=EPS)
    assert error.value.code == "output_name_required"
    assert list_statuses(evaluate(module, IMAGES, LABELS, eps=EPS, output=1)) == EXPECTED_STATUSES


def test_a_module_that_mixes_the_images_of_a_batch_gets_them_one_at_a_time():
    module = WrappedModule(lambda x: x + 0.3 * (x.mean(dim=0, keepdim=True) - x))
    assert list_statuses(evaluate(module, IMAGES, LABELS, eps=EPS, attack="pgd")) == EXPECTED_STATUSES


@pytest.mark.parametrize(
    "add_noise",
    [
        lambda x: x + 0.002 * torch.randn_like(x),
        lambda x: x + 0.002 * torch.from_numpy(np.random.randn(*x.shape)).float(),
        lambda x, rng=torch.Generator(): x + 0.002 * torch.randn(x.shape, generator=rng),  # noqa: B008
        lambda x: x + 0.002 * (torch.rand(()) < 0.15),
    ],
    ids=["torch", "numpy", "own generator", "rare"],
)
def test_a_stochastic_module_gets_eot_gradients_and_a_majority_vote(add_noise):
    result = evaluate(WrappedModule(add_noise), IMAGES[:6], LABELS[:6], eps=EPS, attack="pgd", steps=8, draws=3)
    rows = result.rows.to_pylist()
    assert list_statuses(result) == EXPECTED_STATUSES[:6]
    assert all(row["check_queries"] >= 20 and row["gradient_queries"] % 3 == 0 for row in rows)


def round_in_numpy(images):
    return torch.from_numpy(np.round(images.numpy() * 4080) / 4080)


def classify_patches(patches):
    """Return the linear classifier's logits, from 12 patches of 16 values."""
    weights = torch.from_numpy(toys.make_weights()).view(12, 16, 4)
    return torch.einsum("npv,pvk->nk", patches - 0.5, weights)


MASKED_MODULE_FACTORIES = {
    "round": lambda: WrappedModule(lambda x: (x * 4080).round() / 4080),
    "integer cast": lambda: WrappedModule(lambda x: (x * 4080 + 0.5).int() / 4080),
    "modulo before patches": lambda: WrappedModule(
        lambda x: (x - x % (1 / 4080)).reshape(len(x), 12, 16), classify_patches, nn.Identity()
    ),
    "numpy": lambda: WrappedModule(round_in_numpy),
    "detached input": lambda: WrappedModule(torch.Tensor.detach),
    "sine": lambda: WrappedModule(lambda x: x + 2e-4 * torch.sin(2e4 * x)),
    "reversed gradient": lambda: WrappedModule(lambda x: 2 * x.detach() - x),
    "no_grad": lambda: WrappedModule(torch.no_grad()(create_linear_module().forward), inner=nn.Identity()),
    "inference_mode": lambda: WrappedModule(
        torch.inference_mode()(create_linear_module().forward), inner=nn.Identity()
    ),
    "detached output": transform_output(torch.Tensor.detach),
    "saturated softmax": transform_output(lambda z: (1000 * z).softmax(1)),
    "hard vote": transform_output(lambda z: nn.functional.one_hot(z.argmax(1), 4).float()),
    "decoy scores": transform_output(lambda z: 20 * nn.functional.one_hot(z.argmax(1), 4) - (z / 10).tanh()),
}


@pytest.mark.parametrize("form", MASKED_MODULE_FACTORIES)
def test_auto_breaks_every_breakable_image_behind_gradient_masking(form):
    is_breakable = torch.tensor([status == "broken" for status in EXPECTED_STATUSES])
    # The cap is far below what a black-box attack needs for these images.
    result = evaluate(MASKED_MODULE_FACTORIES[form](), IMAGES[is_breakable], LABELS[is_breakable], eps=EPS, queries=100)
    assert set(list_statuses(result)) == {"broken"}
    assert result._run.manifest.masking_operators


def test_no_image_survives_a_gradient_attack_that_had_no_gradient():
    result = evaluate(WrappedModule(round_in_numpy), IMAGES, LABELS, eps=EPS, attack="pgd")
    assert "survived" not in list_statuses(result) and result.warnings


class FailingBackward(StraightThroughRound):
    @staticmethod
    def backward(context, gradient):
        raise NotImplementedError("no derivative")


@pytest.mark.parametrize(
    ("module", "options", "code"),
    [
        (nn.Linear(5, 3), {}, "module_failed"),
        (nn.Sequential(nn.Flatten(), nn.Linear(toys.SIZE, 1)), {}, "invalid_output_shape"),
        (nn.Conv2d(3, 4, 1), {}, "invalid_output_shape"),
        (WrappedModule(transform_output=lambda z: z.argmax(1)), {}, "invalid_output_shape"),
        (WrappedModule(FailingBackward.apply), {}, "module_backward_failed"),
        (nn.LazyLinear(4), {}, "module_not_materialized"),
        (nn.Linear(5, 3, device="meta"), {}, "module_not_materialized"),
        (create_linear_module(), {"output": "scores"}, "unknown_output"),
        (create_linear_module(), {"std": [1, 0, 1]}, "invalid_normalization"),
        (create_linear_module(), {"mean": [0.5, 0.5]}, "invalid_normalization"),
        (create_linear_module(), {"size": 0}, "invalid_size"),
        (create_linear_module(), {"model_options": {"defense": ["jpeg"]}}, "option_not_applicable"),
        (lambda images: images, {}, "unsupported_model_type"),
    ],
)
def test_an_unusable_module_is_refused_with_its_cause(module, options, code):
    with pytest.raises(InvalidInput) as error:
        evaluate(module, IMAGES, LABELS, eps=EPS, **options)
    assert error.value.code == code
