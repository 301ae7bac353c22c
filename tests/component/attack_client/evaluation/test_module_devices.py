"""`evaluate` on a module and images that are on a GPU, and the same cases on a CPU."""

import pytest
import torch

from attack_client import evaluate
from tests.support import toys
from tests.support.user_modules import (
    EPS,
    WrappedModule,
    compute_expected_statuses,
    create_labelled_images,
    create_linear_module,
    list_statuses,
)

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])

IMAGES, LABELS = create_labelled_images()


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.1)])
def test_statuses_are_exact_and_examples_are_on_the_device_of_the_images(device, norm, eps):
    module, images, labels = create_linear_module().to(device), IMAGES.to(device), LABELS.to(device)
    result = evaluate(module, images, labels, eps=eps, norm=norm)
    assert list_statuses(result) == compute_expected_statuses(IMAGES, eps, norm)
    assert result.adversarial_examples.device == images.device
    assert (module(result.adversarial_examples).argmax(dim=1) != labels).tolist() == result.rows["success"].to_pylist()


@pytest.mark.parametrize(("attack", "options"), [("auto", {}), ("auto-label", {"queries": 2000})])
def test_host_images_get_nearly_the_smallest_distances(device, attack, options):
    result = evaluate(create_linear_module().to(device), IMAGES[:4], LABELS[:4], attack=attack, norm="l2", **options)
    expected_distances = toys.compute_min_distances(IMAGES[:4].numpy(), "l2")
    assert result.rows["distance"].to_pylist() == pytest.approx(expected_distances, rel=0.2)


def test_a_stochastic_module_is_reproducible_and_keeps_the_generator_of_its_device(device):
    module = WrappedModule(lambda images: images + 0.002 * torch.randn_like(images)).to(device)
    get_rng_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    expected_state = get_rng_state()
    first, second = (evaluate(module, IMAGES[:4], LABELS[:4], attack="pgd", eps=5 * EPS) for _ in range(2))
    assert "broken" in list_statuses(first)
    assert first.adversarial_examples.equal(second.adversarial_examples)
    assert get_rng_state().equal(expected_state)
