"""Logits and input gradients of a merged batch, in torch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from model_server.defenses.contract import Draws, Model
from model_server.runtime.backends.device_copy import wrap_array
from model_server.runtime.backends.pytorch import is_bfloat16_faster
from model_server.runtime.composition import NetworkCaller, Networks, compose_model
from model_server.runtime.cotangents import compute_cotangent
from model_server.runtime.cpu_scheduler import yield_cpu
from model_server.runtime.loader import Network
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.requests import WorkItem, collect_seeds, merge_objectives
from zoogate.arrays import Floats
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

# For consecutive rows: a loss with its labels and any targets, or None with the cotangents.
Objectives = Sequence[tuple[Loss | None, Sequence[Tensor]]]

# Past this many values through the graphs, a CPU recomputes activations in the backward pass instead of keeping them.
_MAX_CPU_VALUES_WITHOUT_CHECKPOINT = 8 * 3 * 224 * 224
_MAX_LOGIT_DEVIATION = 8  # Across the classes, after the temperature. It keeps a 10-class margin under 27.


def compute_model_gradients(
    model: Model, images: Tensor, objectives: Objectives, uses_temperature: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return logits, image gradients (images × width × C × H × W) and cotangents (images × width × classes).

    Each gradient is that of the logits weighted by one cotangent, and all share one forward pass. With
    `uses_temperature`, the cotangents of named losses come from logits scaled down so that softmax does not saturate.
    """
    images = images.detach().requires_grad_()
    logits = model(images)
    values = logits.detach()
    if uses_temperature:
        values = values / (values.std(dim=1, keepdim=True) / _MAX_LOGIT_DEVIATION).nan_to_num(1).clamp_min(1)
    row_counts = [len(tensors[0]) for _, tensors in objectives]
    parts = [
        compute_cotangent(loss, part, *tensors)[:, None] if loss else tensors[0]
        for (loss, tensors), part in zip(objectives, values.split(row_counts), strict=True)
    ]
    cotangents = parts[0] if len(parts) == 1 else torch.cat(parts)
    width = cotangents.shape[1]
    gradients = [
        torch.autograd.grad(logits, images, cotangents[:, column], retain_graph=column + 1 < width)[0]
        for column in range(width)
    ]
    return logits.detach(), gradients[0][:, None] if width == 1 else torch.stack(gradients, dim=1), cotangents


def differentiate_in_mode(
    model: ModelConfig,
    networks: Networks,
    call: NetworkCaller,
    items: list[WorkItem],
    images: Tensor,
    objectives: Objectives,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the served model's logits, and the gradients and cotangents of `compute_model_gradients`.

    `items` give the seeds and the gradient mode: SMOOTHED differentiates the automatic BPDA surrogate, and UNDEFENDED
    the model without its defenses. `call(network, *inputs)` runs one of `networks`.
    """
    mode, seeds = items[0].mode, collect_seeds(items)
    served_model = compose_model(model.pipeline, networks, call, Draws(seeds))
    if mode == GradientMode.DEFAULT:
        return compute_model_gradients(served_model, images, objectives)
    # With gradients enabled, as in the default mode: some kernels round differently without them.
    logits = served_model(images.detach().requires_grad_()).detach()
    if mode == GradientMode.UNDEFENDED:
        surrogate = compose_model(model.undefended.pipeline, networks, call, Draws(seeds))
    else:
        smoothed_networks = {key: network.get_smoothed_network() for key, network in networks.items()}
        surrogate = compose_model(model.pipeline, smoothed_networks, call, Draws(seeds), forces_bpda=True)
    _, gradients, cotangents = compute_model_gradients(surrogate, images, objectives, mode == GradientMode.SMOOTHED)
    return logits, gradients, cotangents


def differentiate_on_cpu(
    model: ModelConfig, networks: Networks, images: Floats, items: list[WorkItem]
) -> tuple[Floats, Floats]:
    """Return the logits and the gradients (images × width × C × H × W) of the objectives of `items`.

    `images` are their concatenated images in [0,1]. `fast` items use bfloat16 if the CPU computes it natively.
    """
    uses_bfloat16 = items[0].fast and is_bfloat16_faster("cpu")
    uses_checkpoint = model.passes * images.size > _MAX_CPU_VALUES_WITHOUT_CHECKPOINT
    yields_in_backward = model.passes * items[0].width > 1
    call = partial(_call_on_cpu, uses_bfloat16, uses_checkpoint, yields_in_backward)
    objectives = [(loss, [wrap_array(array) for array in arrays]) for loss, arrays in merge_objectives(items)]
    logits, gradients, _ = differentiate_in_mode(model, networks, call, items, wrap_array(images), objectives)
    # The logits are written to later, and a network may return a view of its input.
    return logits.numpy().copy(), gradients.numpy()


def _call_on_cpu(
    uses_bfloat16: bool, uses_checkpoint: bool, yields_in_backward: bool, network: Network, *inputs: Tensor
) -> Tensor:
    """Return the float32 logits of `network` for `inputs`, computed under autocast if `uses_bfloat16`.

    With `uses_checkpoint`, the backward pass recomputes the activations. With `yields_in_backward`, it calls
    `yield_cpu`.
    """
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_bfloat16):
        logits: Tensor = checkpoint(network, *inputs, use_reentrant=False) if uses_checkpoint else network(*inputs)
    if yields_in_backward and logits.requires_grad:
        logits.register_hook(lambda _: yield_cpu())
    return logits.float()
