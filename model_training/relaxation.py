"""The bound of Wong and Kolter (2018) on the margins of a feed-forward ReLU network over a norm ball.

Their dual solution bounds each unstable ReLU by two parallel lines. Every activation is then a center, plus a linear
function of the input perturbation and of one error term in [-1,1] for each such ReLU. One forward pass of that affine
form gives the bound.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from model_training.networks.layers import Normalize
from zoogate.errors import InvalidInput

_SUPPORTED_LAYERS = (Normalize, nn.Conv2d, nn.Linear, nn.Flatten, nn.ReLU)


@dataclass(frozen=True)
class _AffineForm:
    """A set of activations: `center`, plus each generator times its own bounded error term."""

    center: Tensor  # N×…
    linf_generators: Tensor  # N×G×…: the coefficients of the terms that each range over [-1,1].
    l2_generators: Tensor  # N×G×…: the coefficients of the terms that together range over the unit L2 ball.
    is_estimate: bool  # The generators are Cauchy and Gaussian random projections (Wong et al. 2018).

    def compute_radius(self) -> Tensor:
        """Return the largest deviation of each activation from `center`; only an estimate of it if `is_estimate`."""
        l2_radius: Tensor = torch.linalg.vector_norm(self.l2_generators, dim=1)
        if not self.is_estimate:
            return self.linf_generators.abs().sum(dim=1) + l2_radius
        projection_count = max(self.l2_generators.shape[1], 1)
        radius: Tensor = self.linf_generators.abs().median(dim=1).values + l2_radius / projection_count**0.5
        return radius


def require_supported_network(network: nn.Module) -> nn.Sequential:
    """Return `network` if it is a plain sequence of `_SUPPORTED_LAYERS`, and otherwise raise InvalidInput."""
    if not (isinstance(network, nn.Sequential) and all(isinstance(layer, _SUPPORTED_LAYERS) for layer in network)):
        raise InvalidInput(
            "The convex bound supports only a sequence of convolutions, linear layers and ReLUs.",
            code="unsupported_architecture",
            parameter="--arch",
            hint="Use --arch small-cnn.",
        )
    return network


def compute_margin_bounds(
    network: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, projection_count: int = 0
) -> Tensor:
    """Return N×classes upper bounds on each logit less the label's, over the `norm` ball of radius `eps`.

    An image is certified if none is positive. With `projection_count`, they are estimated from that many random
    projections, which is faster but proves nothing. `norm` is "linf" or "l2".
    """
    form = _create_input_form(images, norm, eps, projection_count)
    for layer in require_supported_network(network):
        form = _relax_relu(form) if isinstance(layer, nn.ReLU) else _apply_affine_layer(layer, form)

    def subtract_label_logit(logits: Tensor) -> Tensor:
        """Return `logits`, whose last axis is the classes, less each image's value for its label."""
        return logits - logits.take_along_dim(labels.view(-1, *[1] * (logits.ndim - 1)), dim=-1)

    margins = _AffineForm(
        subtract_label_logit(form.center),
        subtract_label_logit(form.linf_generators),
        subtract_label_logit(form.l2_generators),
        form.is_estimate,
    )
    return margins.center + margins.compute_radius()


@torch.no_grad()
def certify_images(network: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Tensor:
    """Return a mask of the images that the bound proves to be classified correctly in the `norm` ball of `eps`.

    False does not mean that an adversarial example exists. Each image is bounded alone, to limit the memory.
    """
    is_certified: Tensor = network(images).argmax(dim=1) == labels
    for index in is_certified.nonzero()[:, 0].tolist():
        bounds = compute_margin_bounds(network, images[index, None], labels[index, None], norm, eps)
        is_certified[index] = bounds.max() <= 0
    return is_certified


def _create_input_form(images: Tensor, norm: str, eps: float, projection_count: int) -> _AffineForm:
    """Return the affine form of the `norm` ball of radius `eps` around each image.

    It has a generator for each pixel or, with `projection_count`, that many random projections.
    """
    image_count, *shape = images.shape
    is_estimate = projection_count > 0
    if is_estimate:
        generators = images.new_empty(1, projection_count, *shape)
        generators = generators.cauchy_() if norm == "linf" else generators.normal_()
    else:
        generators = torch.eye(images[0].numel(), device=images.device).view(1, -1, *shape)
    generators = (eps * generators).expand(image_count, -1, *shape)
    if norm == "linf":
        return _AffineForm(images, generators, generators[:, :0], is_estimate)
    return _AffineForm(images, images.new_zeros(image_count, projection_count, *shape), generators, is_estimate)


def _apply_affine_layer(layer: nn.Module, form: _AffineForm) -> _AffineForm:
    """Return `form` after `layer`. The center goes through the whole layer, and the generators skip its bias."""

    def apply_without_bias(generators: Tensor) -> Tensor:
        """Apply the linear part of `layer` to each of the N×G×… `generators`."""
        batch = generators.flatten(0, 1)
        if isinstance(layer, nn.Conv2d):
            batch = conv2d(batch, layer.weight, None, layer.stride, layer.padding, layer.dilation, layer.groups)
        elif isinstance(layer, nn.Linear):
            batch = linear(batch, layer.weight)
        elif isinstance(layer, Normalize):
            batch = batch / layer.std
        else:
            batch = layer(batch)
        return batch.unflatten(0, generators.shape[:2])  # type: ignore[no-any-return]

    return _AffineForm(
        layer(form.center),
        apply_without_bias(form.linf_generators),
        apply_without_bias(form.l2_generators),
        form.is_estimate,
    )


def _relax_relu(form: _AffineForm) -> _AffineForm:
    """Return an affine form that contains the ReLU of every point of `form`.

    ReLU is bounded between `slope * x` and `slope * x + 2 * half_gap`. An unstable unit, whose input can have either
    sign, gets a new error term; for the others, `half_gap` is 0.
    """
    radius = form.compute_radius()
    negative_extent = (radius - form.center).relu()
    positive_extent = (form.center + radius).relu()
    slope = positive_extent / (positive_extent + negative_extent).clamp(min=1e-20)
    half_gap = slope * negative_extent / 2
    linf_generators = slope[:, None] * form.linf_generators
    l2_generators = slope[:, None] * form.l2_generators
    if form.is_estimate:
        projections = linf_generators.new_empty(linf_generators.shape[1:]).cauchy_()
        linf_generators = linf_generators + half_gap[:, None] * projections
    else:
        unstable_units = half_gap.flatten(1).any(dim=0).nonzero()[:, 0]
        error_terms = nn.functional.one_hot(unstable_units, half_gap[0].numel()).view(-1, *half_gap.shape[1:])
        linf_generators = torch.cat([linf_generators, half_gap[:, None] * error_terms], dim=1)
    return _AffineForm(slope * form.center + half_gap, linf_generators, l2_generators, form.is_estimate)
