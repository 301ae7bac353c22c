"""The convex bound: against a closed form, against points of the ball, and against published certificates."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from model_training.networks.layers import Normalize
from model_training.networks.small import build_small_cnn
from model_training.relaxation import certify_images, compute_margin_bounds
from tests.support import toys
from zoogate.model_card import ModelCard


def test_an_unstable_relu_is_bounded_by_two_parallel_lines():
    """Over [-1, 3], relu(z) lies between 0.75 z and 0.75 z + 0.75."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2, bias=False))
    network[1].weight.data = torch.tensor([[4.0]])
    network[1].bias.data = torch.tensor([-1.0])
    network[3].weight.data = torch.tensor([[0.0], [1.0]])
    bounds = compute_margin_bounds(network, torch.full((2, 1, 1, 1), 0.5), torch.tensor([0, 1]), "linf", 0.5)
    assert bounds.tolist() == [[0, 3], [0.75, 0]]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.003), ("l2", 0.03)])
@pytest.mark.default_cases("linf")
def test_the_bound_holds_and_its_estimate_is_close(norm, eps):
    torch.manual_seed(0)
    network = build_small_cnn(ModelCard(toys.SHAPE, 4)).requires_grad_(False)
    images = torch.tensor(toys.make_images(1))
    labels = torch.tensor([0])
    bound = compute_margin_bounds(network, images, labels, norm, eps)
    clean = network(images) - network(images)[:, :1]
    gradients = torch.autograd.functional.jacobian(lambda x: (network(x) - network(x)[:, :1])[0, 1:], images)[:, 0]
    steps = gradients.sign() if norm == "linf" else gradients / gradients.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    logits = network(images + eps * steps)
    assert ((logits - logits[:, :1]) <= bound).all()
    estimate = compute_margin_bounds(network, images, labels, norm, eps, projection_count=20_000)
    np.testing.assert_allclose(estimate - clean, bound - clean, rtol=0.06)


@pytest.mark.parametrize("name", ["convex_small_linf2", "convex_small_l2_36"])
@pytest.mark.default_cases("convex_small_l2_36")
def test_the_bound_reproduces_the_published_certificates(test_data, name):
    tensors = onnx.load(test_data / f"models/{name}.onnx").graph.initializer
    weights = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in tensors}
    layers = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten())
    layers.extend([nn.Linear(2048, 100), nn.ReLU(), nn.Linear(100, 10)])
    normalize = Normalize(*(weights.pop(key).flatten().tolist() for key in ("mean", "std")))
    layers.load_state_dict({key.removeprefix("m."): value for key, value in weights.items()})
    network = nn.Sequential(normalize, *layers)
    data = np.load(test_data / "cifar10/test.npz")
    published = np.load(test_data / f"models/certificates/{name}.npz")
    images = torch.tensor(data["images"][:60]).permute(0, 3, 1, 2) / 255
    labels = torch.tensor(data["labels"][:60])
    is_correct = (network(images).argmax(dim=1) == labels).numpy()
    is_certified = published["certified"][:60].astype(bool)
    groups = (is_certified, is_correct & ~is_certified, ~is_correct)
    indices = np.concatenate([np.flatnonzero(mask)[:3] for mask in groups])
    actual = certify_images(
        network, images[indices], labels[indices], str(published["norm"]), float(published["radius"])
    )
    assert actual.tolist() == [True] * 3 + [False] * 6
