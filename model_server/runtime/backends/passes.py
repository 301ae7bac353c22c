"""A network's forward and backward passes as separate calls, and the comparison of two implementations of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

NetworkFunction = Callable[..., Tensor]  # From images, and any noise, to logits.


class SelfTestError(Exception):
    """A captured, compiled or reduced-precision network disagrees with its reference on the probe."""


class Passes(Protocol):
    """A network's two passes. Its inputs are the images, then any noise; a cotangent is N×classes logit weights."""

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the logits, and keep the activations."""

    def backward(self, cotangent: Tensor) -> Tensor:
        """Return the image gradient of the last logits weighted by `cotangent`. It can be called repeatedly."""


class EagerPasses:
    """Passes that run through autograd, without a CUDA graph."""

    def __init__(self, function: NetworkFunction, differentiable: bool, cotangent_scale: float | None = None) -> None:
        """Wrap `function`, whose autograd graph is kept if `differentiable`.

        With `cotangent_scale`, each row's cotangent is scaled to that maximum, against underflow in float16, and its
        gradient is scaled back.
        """
        self._function, self._differentiable, self._cotangent_scale = function, differentiable, cotangent_scale

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the detached logits of `inputs`, and keep the autograd graph if `differentiable`."""
        with torch.set_grad_enabled(self._differentiable):
            self._images = inputs[0].detach().requires_grad_(self._differentiable)
            self._logits = self._function(self._images, *inputs[1:])
        return self._logits.detach()

    def backward(self, cotangent: Tensor) -> Tensor:
        """Return the gradient of the last forward pass's images for `cotangent`, the N×classes logit weights."""
        if self._cotangent_scale is None:
            return self._compute_image_gradient(cotangent).contiguous()
        magnitudes = cotangent.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
        gradient = self._compute_image_gradient(cotangent / magnitudes * self._cotangent_scale)
        factors = (magnitudes / self._cotangent_scale)[..., None, None]
        return torch.mul(gradient, factors, out=gradient.new_empty(gradient.shape))

    def _compute_image_gradient(self, cotangent: Tensor) -> Tensor:
        """Back-propagate `cotangent` from the last logits to the images, and keep the graph for another call."""
        return torch.autograd.grad(self._logits, self._images, cotangent, retain_graph=True)[0]


@dataclass(frozen=True)
class Probe:
    """Fixed inputs and a cotangent, on which two implementations are compared."""

    inputs: Sequence[Tensor]
    cotangent: Tensor

    def resize_batch(self, row_count: int) -> Probe:
        """Return this probe with its rows repeated or truncated to `row_count`."""
        return Probe([repeat_rows(tensor, row_count) for tensor in self.inputs], repeat_rows(self.cotangent, row_count))

    def run_passes(self, passes: Passes, differentiable: bool) -> list[Tensor]:
        """Return the logits and, if `differentiable`, the gradient."""
        logits = passes.forward(*self.inputs)
        return [logits, passes.backward(self.cotangent)] if differentiable else [logits]


def repeat_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Return `row_count` rows of `tensor`, cycling through them from the first."""
    return tensor[torch.arange(row_count, device=tensor.device) % len(tensor)]


def check_agreement(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerances: Sequence[float]) -> None:
    """Raise SelfTestError if the L2 error of `actual`, relative to the norm of `expected`, exceeds its tolerance.

    Each sequence is for the logits and then, optionally, the gradient.
    """
    for name, value, reference, tolerance in zip(("logits", "gradient"), actual, expected, tolerances, strict=False):
        error, norm = float((value - reference).double().norm()), float(reference.double().norm())
        if not error <= tolerance * norm:
            raise SelfTestError(f"the error of the {name} is {error:.3g}, over {tolerance:g} of its norm {norm:.3g}")
