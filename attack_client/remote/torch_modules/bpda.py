"""Automatic BPDA (Athalye et al. 2018) for a module: a second backward pass, for `GradientMode.SMOOTHED`.

The forward pass is unchanged. The backward pass ignores `detach` and `no_grad`, treats rounding as the identity, and
skips a preprocessing or an output transformation whose derivative disagrees with its effect.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attack_client.remote.backends.pytorch import Objective, compute_input_gradients, compute_vector_jacobian_product
from attack_client.remote.torch_modules.probes import seed_global_generators
from zoogate.losses import Loss


def _list_variants(*names: str) -> dict[Any, str]:
    """Return a dict from `torch.NAME` and `Tensor.NAME` to NAME, for each of `names`."""
    return {getattr(owner, name): name for name in names for owner in (torch, Tensor)}


_LAYER_FUNCTIONS = {functional.conv2d, functional.linear, Tensor.__matmul__, *_list_variants("matmul", "mm")}
# A stem may pad the images or cut them into patches. They then count as its first layer.
_LAYOUT_FUNCTIONS = {functional.pad, functional.unfold, functional.pixel_unshuffle, Tensor.view, Tensor.unfold}
_LAYOUT_FUNCTIONS |= {*_list_variants("reshape", "permute", "unflatten")}
_STEP_FUNCTIONS = _list_variants("round", "floor", "ceil", "trunc", "sign")
_PERIODIC_FUNCTIONS = _list_variants("sin", "cos")
_DETACH_FUNCTIONS = _list_variants("detach")
_NUMPY_CONVERSIONS = (Tensor.numpy, Tensor.__array__)
_MAX_PHASE_RANGE = 200  # In radians. A periodic function of a wider range of arguments is noise at the scale of eps.
_MIN_COSINE = 0.9  # Between two gradients that count as equal.
_MIN_R_SQUARED = 0.5  # Of a layer's input, as an affine function of the images, for it to count as preprocessed images.
_MIN_LABEL_AGREEMENT = 0.6  # Rounding and noise change the labels of some probes, whose margins are small.
_CONFIDENCE_GAINS = (1, 3)  # Real images have larger logits than the probes.


class _SmoothingMode(TorchFunctionMode):
    """Applies the replacement derivatives to one forward pass on `images`, and records each layer's tensors.

    A layer is a convolution, a matrix product, or a reshaping or padding of image-shaped input, and is identified by
    the index of its call. `input_slopes` has the per-channel derivative of a layer's input with respect to `images`,
    which replaces that of the preprocessing. `output_gains` multiplies a layer's output, for analysis.
    """

    def __init__(
        self, images: Tensor, input_slopes: Mapping[int, Tensor], output_gains: Mapping[int, float] | None = None
    ) -> None:
        """Start a trace of a forward pass on `images`. `input_slopes` and `output_gains` are by layer index."""
        super().__init__()
        self._images, self._input_slopes, self._output_gains = images, input_slopes, output_gains or {}
        self.layer_inputs: list[Tensor] = []
        self.layer_outputs: list[Tensor] = []
        self.descriptions: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Call `func` with autograd enabled. Record it if it is a layer, and replace its derivative if that masks."""
        kwargs = kwargs or {}
        operand = args[0] if args and isinstance(args[0], Tensor) else None
        if func is torch._C._set_grad_enabled:
            return func(*args, **kwargs)
        if func in _NUMPY_CONVERSIONS:
            return func(args[0].detach(), *args[1:], **kwargs)
        is_variable = operand is not None and operand.requires_grad and not isinstance(operand, nn.Parameter)
        if is_variable and not torch.is_grad_enabled():
            self.descriptions.add("no_grad: zero derivative")
        with torch.inference_mode(False), torch.enable_grad():
            is_stem = operand is not None and func in _LAYOUT_FUNCTIONS and operand.shape == self._images.shape
            if operand is not None and (is_stem or func in _LAYER_FUNCTIONS):
                return self._call_layer(lambda inputs: func(inputs, *args[1:], **kwargs), operand)
            if func is torch.addmm and len(args) == 3:
                return self._call_layer(lambda inputs: func(args[0], inputs, args[2], **kwargs), args[1])
            result = func(*args, **kwargs)
            return self._replace_derivative(func, operand, result) if operand is not None and is_variable else result

    def _call_layer(self, layer: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `layer(inputs)`, and record both tensors.

        If the layer's index is in `input_slopes`, the gradient of `inputs` goes to the images, with that slope.
        If it is in `output_gains`, the output is multiplied by that gain.
        """
        index = len(self.layer_inputs)
        aligned_images = _align_images(self._images, inputs) if index in self._input_slopes else None
        if aligned_images is not None:
            change = self._input_slopes[index] * (aligned_images - aligned_images.detach())
            inputs = inputs.detach() + change.reshape(inputs.shape).to(inputs.dtype)
        outputs = layer(inputs)
        if index in self._output_gains:
            outputs = self._output_gains[index] * outputs
        self.layer_inputs.append(inputs)
        self.layer_outputs.append(outputs)
        # A copy keeps the recorded logits intact if the module goes on in place.
        return outputs.clone() if outputs.ndim == 2 else outputs

    def _replace_derivative(self, func: Callable[..., Any], operand: Tensor, result: Any) -> Any:
        """Return `result` with a replaced derivative, and add each replacement to `descriptions`.

        A detach or a step function gets the identity's derivative, and a fast oscillation gets none.
        """
        name = _DETACH_FUNCTIONS.get(func) or _STEP_FUNCTIONS.get(func)
        if name:
            self.descriptions.add(f"{name}: zero derivative")
            return result.detach() + (operand - operand.detach()).nan_to_num(0)
        if func in _PERIODIC_FUNCTIONS and operand.numel() and operand.max() - operand.min() > _MAX_PHASE_RANGE:
            self.descriptions.add(f"{_PERIODIC_FUNCTIONS[func]}: oscillating derivative")
            return result.detach()
        return result


@dataclass(frozen=True)
class SmoothedModule:
    """A module that maps images to logits, with the replacement derivatives."""

    module: nn.Module
    input_slopes: Mapping[int, Tensor]  # See `_SmoothingMode`.
    logits_index: int | None  # The layer whose output stands for the logits, if what follows it masks gradients.
    descriptions: tuple[str, ...] = ()  # Of the parts that mask gradients.

    def compute_input_gradients(self, images: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Return the module's own logits, and the smoothed gradients of `objective`."""
        module_logits = []

        def compute_smoothed_logits(points: Tensor) -> Tensor:
            """Return the logits to differentiate, from before any masking output transformation.

            Record the real ones.
            """
            logits, mode = _trace_module(self.module, points, self.input_slopes)
            module_logits.append(logits.detach())
            is_recorded = self.logits_index is not None and self.logits_index < len(mode.layer_outputs)
            inner_logits = mode.layer_outputs[self.logits_index or 0] if is_recorded else logits
            return inner_logits if inner_logits.shape == logits.shape else logits

        gradients = compute_input_gradients(compute_smoothed_logits, images, objective)[1]
        return module_logits[0], gradients


def create_smoothed_module(
    module: nn.Module, probes: Tensor, compute_own_gradients: Callable[[Tensor, Objective], tuple[Tensor, Tensor]]
) -> SmoothedModule | None:
    """Return `module` with the replacement derivatives, or None if nothing masks its gradients on `probes`.

    It is also None if the new gradients are zero or, without a masking output transformation, nearly parallel to those
    of `compute_own_gradients`, the module's own backward pass.
    """
    with torch.enable_grad():
        images = probes.detach().requires_grad_()
        logits, mode = _trace_module(module, images, {})
        slopes = (_find_masked_slope(images, inputs) for inputs in mode.layer_inputs)
        input_slopes = {index: slope for index, slope in enumerate(slopes) if slope is not None}
        logits_index = _find_masked_logits(module, images, input_slopes, logits, mode.layer_outputs)
    descriptions = sorted(mode.descriptions)
    if input_slopes:
        descriptions.append("preprocessing: misleading or zero derivative")
    if logits_index is not None:
        descriptions.append("output: transformed logits")
    if not descriptions:
        return None
    smoothed = SmoothedModule(module, input_slopes, logits_index, tuple(descriptions))
    labels, gradients = logits.argmax(dim=1), []
    for compute_gradients in (compute_own_gradients, smoothed.compute_input_gradients):
        with seed_global_generators(0, probes.device):
            gradients.append(compute_gradients(probes, lambda scores: Loss.LOG_ODDS(scores, labels))[1])
    # A module may already correct its derivatives, with a custom backward pass or a straight-through estimator.
    is_different = logits_index is not None or _compute_cosine(*gradients) < _MIN_COSINE
    return smoothed if is_different and gradients[1].any() else None


def _trace_module(
    module: nn.Module, images: Tensor, input_slopes: Mapping[int, Tensor], gains: Mapping[int, float] | None = None
) -> tuple[Tensor, _SmoothingMode]:
    """Run `module` on `images` with the replacement derivatives. Return its output, and the mode with its layers.

    `input_slopes` and `gains` are the `input_slopes` and `output_gains` of `_SmoothingMode`.
    """
    mode = _SmoothingMode(images, input_slopes, gains)
    with mode:
        return module(images), mode


def _align_images(images: Tensor, inputs: Tensor) -> Tensor | None:
    """Return `images` as N×C×pixels, resized like a layer's `inputs`; None if those cannot be the images."""
    if inputs.ndim == 4 and inputs.shape[:2] == images.shape[:2] and inputs.shape != images.shape:
        return functional.interpolate(images, inputs.shape[2:], mode="bilinear").flatten(2)
    return images.flatten(2) if inputs.shape in (images.shape, images.flatten(1).shape) else None


def _find_masked_slope(images: Tensor, inputs: Tensor) -> Tensor | None:
    """Return the C×1 slopes of a per-channel linear fit of a layer's `inputs` to `images`, or None.

    It is None unless the preprocessing masks gradients: the fit reaches `_MIN_R_SQUARED`, but autograd's derivative
    disagrees with it.
    """
    aligned_images = _align_images(images, inputs)
    if aligned_images is None:
        return None
    inputs = inputs.float().reshape(aligned_images.shape)
    x, y = (values.detach() - values.detach().mean(dim=(0, 2), keepdim=True) for values in (aligned_images, inputs))
    slopes = (x * y).sum(dim=(0, 2))[:, None] / x.square().sum(dim=(0, 2))[:, None]
    if not _compute_cosine(slopes * x, y) ** 2 >= _MIN_R_SQUARED:
        return None
    cotangent = x.flip(1, 2)  # It is smooth, so that a blur's derivative agrees with its slope.
    actual = compute_vector_jacobian_product(inputs, images, cotangent)
    expected = compute_vector_jacobian_product(slopes * aligned_images, images, cotangent)
    return slopes if _compute_cosine(actual, expected) < _MIN_COSINE else None


def _find_masked_logits(
    module: nn.Module, images: Tensor, input_slopes: Mapping[int, Tensor], scores: Tensor, layer_outputs: list[Tensor]
) -> int | None:
    """Return the index of the layer that decides the label, if what follows it distorts or loses its gradient.

    Otherwise, or if no single layer has the shape of `scores`, return None.
    """
    indices = [index for index, outputs in enumerate(layer_outputs) if outputs.shape == scores.shape]
    if len(indices) != 1:  # An ensemble has several, and none of them stands for it.
        return None
    index = indices[0]
    if scores.requires_grad and _is_identity(scores, layer_outputs[index]):
        return None
    is_top = scores.gather(1, layer_outputs[index].argmax(dim=1, keepdim=True)) >= scores.amax(dim=1, keepdim=True)
    if is_top.float().mean() < _MIN_LABEL_AGREEMENT:
        return None
    cotangent = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores)
    cotangent -= cotangent.mean(dim=1, keepdim=True)
    for gain in _CONFIDENCE_GAINS:
        with seed_global_generators(0, images.device):
            scores, mode = _trace_module(module, images, input_slopes, {index: gain})
        for logits in mode.layer_outputs[index : index + 1]:  # Random control flow may have skipped the layer.
            is_comparable = logits.requires_grad and logits.shape == scores.shape
            gradient = compute_vector_jacobian_product(scores, logits, cotangent) if is_comparable else cotangent
            if _compute_cosine(gradient, cotangent) < _MIN_COSINE:
                return index
    return None


def _is_identity(outputs: Tensor, inputs: Tensor) -> bool:
    """Return whether `outputs` has the values of `inputs`, and the derivative 1."""
    if not (inputs.requires_grad and outputs.equal(inputs)):
        return False
    return compute_vector_jacobian_product(outputs, inputs, outputs.detach()).equal(outputs)


def _compute_cosine(first: Tensor, second: Tensor) -> float:
    """Return the cosine similarity of the flattened tensors; 0 if either is zero. Non-finite elements count as zero."""
    first, second = (tensor.cpu().double().flatten().nan_to_num(0, 0, 0) for tensor in (first, second))
    return float(functional.cosine_similarity(first, second, dim=0, eps=1e-100))
