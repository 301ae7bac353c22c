"""A network at each precision, checked against float32 before use."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import log2

import torch
from torch import Tensor
from torch.nn import functional

from model_server.runtime.allocator import is_out_of_memory
from model_server.runtime.backends.passes import (
    EagerPasses,
    NetworkFunction,
    Passes,
    Probe,
    check_agreement,
    repeat_rows,
)
from model_server.runtime.backends.pytorch import DTYPES, TF32_LOCK, has_tensor_cores
from model_server.runtime.precision import Precision
from model_server.runtime.torch_graph.conversion import NOISE_SIZE
from model_server.runtime.torch_graph.module import GraphModule
from model_server.runtime.torch_graph.reduced_precision import is_float_array

log = logging.getLogger(__name__)

# Relative L2 errors of the logits and the gradient. The latter is a cosine of 0.95: rounding flips some ReLUs, which
# gives a random-weight ResNet-50 an error of 0.13 in float16, and 0.34 in bfloat16.
_TOLERANCES = (0.02, 0.3)
# float16 spans 6e-5 to 65,504. The largest input gradient is scaled to about 16, with room on both sides.
_TARGET_GRADIENT, _MAX_SCALE_EXPONENT = 16, 14
# cuDNN's fused ReLU may turn a NaN into zero, which would hide an overflow. So fusion needs this much headroom.
_FUSION_HEADROOM = 64


@dataclass(frozen=True, eq=False)
class Variant:
    """A network's module at one precision. `cotangent_scale` is that of `EagerPasses`, and is set for float16."""

    precision: Precision
    module: GraphModule
    cotangent_scale: float | None = None

    def create_passes(self, differentiable: bool, function: NetworkFunction | None = None) -> EagerPasses:
        """Return uncaptured passes of the module, or of `function`, with this variant's cotangent scale."""
        return EagerPasses(function or self.module, differentiable, self.cotangent_scale)


class VariantSet:
    """One network's variants, which are built on demand, and the probe on which they are compared with float32.

    Its methods launch kernels. Except for `check_passes`, the caller must not hold TF32_LOCK, which they take.
    """

    def __init__(self, module: GraphModule, input_shapes: Sequence[Sequence[int]], probe_rows: int, name: str) -> None:
        """Run `module` in float32 on `probe_rows` sample inputs, for the reference results and `activation_bytes`.

        `input_shapes` are for one image: its own, then those of any noise. `name` is for the log.
        """
        self._name = name
        self.float32 = Variant(Precision.FLOAT32, module)
        self._variants: dict[tuple[Precision, bool], Variant | None] = {(Precision.FLOAT32, False): self.float32}
        generator = torch.Generator().manual_seed(0)
        inputs = [tensor.to(module.device) for tensor in _create_inputs(input_shapes, probe_rows, generator)]
        with TF32_LOCK.use_precision(Precision.FLOAT32):
            saved_bytes, self._max_activation, logits = _measure_activations(module, inputs)
            self.probe = Probe(inputs, torch.randn(logits.shape, generator=generator).to(module.device))
            self._expected = self.probe.run_passes(self.float32.create_passes(True), True)
        self.activation_bytes = (saved_bytes + sum(tensor.nbytes for tensor in inputs)) // probe_rows  # Of one image.
        self.weight_bytes = self._count_weight_bytes()

    def select_variant(self, precisions: Sequence[Precision], allows_fusion: bool) -> Variant:
        """Return the variant for the first of `precisions` that the device has and that agrees with float32.

        The fallback is float32. With `allows_fusion`, a variant with cuDNN's fused convolutions is preferred. Each
        variant is built and checked on first use.
        """
        for precision in precisions:
            can_fuse = allows_fusion and self._can_fuse(DTYPES[precision])
            fusion_options = (True, False) if can_fuse else (False,)
            for fused in fusion_options:
                if (precision, fused) not in self._variants:
                    self._variants[precision, fused] = self._build_variant(precision, fused)
                    self.weight_bytes = self._count_weight_bytes()
                variant = self._variants[precision, fused]
                if variant:
                    return variant
        return self.float32

    def check_passes(self, passes: Passes, row_count: int, differentiable: bool) -> None:
        """Raise SelfTestError unless `passes` agree with float32 on the probe, resized to `row_count` rows.

        The gradient is compared too if `differentiable`. The caller holds TF32_LOCK.
        """
        expected = [repeat_rows(tensor, row_count) for tensor in self._expected]
        check_agreement(self.probe.resize_batch(row_count).run_passes(passes, differentiable), expected, _TOLERANCES)

    def _count_weight_bytes(self) -> int:
        """Return the bytes of the weights of every variant built so far. A shared tensor counts once."""
        modules = [variant.module for variant in self._variants.values() if variant]
        return sum({weight.data_ptr(): weight.nbytes for module in modules for weight in module.weights}.values())

    def _can_fuse(self, dtype: torch.dtype) -> bool:
        """Return whether cuDNN's fused convolutions apply: on CUDA, in a 16-bit `dtype` that is far from overflow."""
        has_headroom = self._max_activation * _FUSION_HEADROOM < torch.finfo(dtype).max
        return self.float32.module.device.type == "cuda" and dtype != torch.float32 and has_headroom

    def _build_variant(self, precision: Precision, fused: bool) -> Variant | None:
        """Return the network at `precision`; None if the device lacks it, or it disagrees with float32."""
        module = self.float32.module
        if not has_tensor_cores(module.device, precision):
            return None
        fields = {"graph": self._name, "device": str(module.device), "precision": precision, "fused": fused}
        try:
            scale = self._choose_cotangent_scale() if precision == Precision.FLOAT16 else None
            variant = Variant(precision, module.convert_for_tensor_cores(DTYPES[precision], fused), scale)
            with TF32_LOCK.use_precision(precision):
                self.check_passes(variant.create_passes(True), len(self.probe.cotangent), True)
        except Exception as error:  # An operator may have no kernel for this type.
            if is_out_of_memory(error):
                raise
            log.warning("precision not used", extra={"fields": fields | {"cause": describe_error(error)}})
            return None
        log.info("precision in use", extra={"fields": fields})
        return variant

    def _choose_cotangent_scale(self) -> float:
        """Return the float16 variant's `cotangent_scale`: a power of two, at most 2 ** `_MAX_SCALE_EXPONENT`.

        A cotangent with that maximum gives a largest image gradient of about `_TARGET_GRADIENT` on the probe.
        """
        gain = float(self._expected[1].abs().max() / self.probe.cotangent.abs().max())
        exponent = round(log2(_TARGET_GRADIENT / gain)) if 0 < gain < torch.inf else 0
        return 2.0 ** min(exponent, _MAX_SCALE_EXPONENT)


def describe_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or else its type's name."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _create_inputs(shapes: Sequence[Sequence[int]], row_count: int, generator: torch.Generator) -> list[Tensor]:
    """Return a tensor of `row_count` rows for each of `shapes`: images in [0,1] first, then Gaussian noise inputs.

    The images are smooth with a fine texture, so their activations resemble those of natural images.
    """
    channels, height, width = shapes[0]
    coarse = torch.rand(row_count, channels, 8, 8, generator=generator)
    texture = torch.rand(row_count, channels, height, width, generator=generator)
    images = 0.9 * functional.interpolate(coarse, (height, width), mode="bilinear") + 0.1 * texture
    return [images, *(NOISE_SIZE * torch.randn(row_count, *shape, generator=generator) for shape in shapes[1:])]


def _measure_activations(module: GraphModule, inputs: Sequence[Tensor]) -> tuple[int, float, Tensor]:
    """Run `module` on `inputs`, and return (bytes, largest magnitude, logits).

    The first two describe the tensors that autograd saves for the backward pass of the whole batch, without weights.
    """
    tensors: dict[int, Tensor] = {}  # By the address of their storage.

    def record_tensor(tensor: Tensor) -> None:
        """Record a `tensor` that autograd saves for the backward pass, once for each storage."""
        tensors[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: inputs[0]):
        logits = module(inputs[0].detach().requires_grad_(), *inputs[1:]).detach()
    for weight in module.weights:
        tensors.pop(weight.untyped_storage().data_ptr(), None)
    magnitudes = [float(tensor.abs().max()) for tensor in tensors.values() if is_float_array(tensor) and tensor.numel()]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors.values()), max(magnitudes, default=0), logits
