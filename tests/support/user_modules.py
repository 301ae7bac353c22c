"""Torch modules as users write them, around the toy linear classifier, whose robust accuracy has a closed form."""

import numpy as np
import torch
from torch import nn

from tests.support import toys

EPS = 0.01


def create_linear_module():
    """Return the toy linear classifier, in training mode."""
    weights = torch.from_numpy(toys.make_weights()).T
    layer = nn.Linear(toys.SIZE, len(weights))
    layer.load_state_dict({"weight": weights, "bias": -0.5 * weights.sum(dim=1)})
    return nn.Sequential(nn.Flatten(), layer)


class WrappedModule(nn.Module):
    """Computes `transform_output(inner(transform_input(images)))`."""

    def __init__(self, transform_input=None, transform_output=None, inner=None):
        super().__init__()
        self.inner = create_linear_module() if inner is None else inner
        self.transform_input = transform_input or nn.Identity()
        self.transform_output = transform_output or nn.Identity()

    def forward(self, images):
        return self.transform_output(self.inner(self.transform_input(images)))


def create_labelled_images(count=16):
    """Return images, and the linear classifier's labels. None is within 10% of `EPS` from the boundary."""
    images = toys.make_images(2 * count)
    images = images[np.abs(toys.compute_min_distances(images, "linf") / EPS - 1) > 0.1][:count]
    return torch.from_numpy(images), torch.from_numpy(toys.compute_logits(images).argmax(axis=1))


def compute_expected_statuses(images, eps=EPS, norm="linf"):
    """Return the exact status of each image that has the linear classifier's label."""
    distances = toys.compute_min_distances(np.asarray(images), norm)
    return np.where(distances > eps, "survived", "broken").tolist()


def list_statuses(result):
    return result.rows["status"].to_pylist()
