"""A torch module in this process, on its own device."""

from collections.abc import Callable
from itertools import chain
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn

from attack_client.remote.backends.external import convert_logits
from attack_client.remote.backends.protocol import Batch, ModelOutput, QuerySpec, RowInputs
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.remote.torch_modules.probes import create_probe_images, hash_module, is_stochastic
from zoogate.access import Access
from zoogate.arrays import to_unit_range
from zoogate.errors import AccessDenied
from zoogate.model_card import ModelCard

type Objective = Callable[[Tensor], Tensor]  # Maps N×classes logits to N or N×M values.


def compute_vector_jacobian_product(
    outputs: Tensor, inputs: Tensor, cotangent: Tensor | None = None, retain_graph: bool = True
) -> Tensor:
    """Return the detached gradient of (`outputs` × `cotangent`).sum() with respect to `inputs`.

    `cotangent` may be None for a scalar. The result is zero if no differentiable path leads from `inputs` to `outputs`.
    """
    if not outputs.requires_grad:
        return torch.zeros_like(inputs)
    return torch.autograd.grad(outputs, inputs, cotangent, retain_graph=retain_graph, materialize_grads=True)[
        0
    ].detach()


def compute_input_gradients(
    module: Callable[[Tensor], Tensor], images: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Return the N×classes logits of `module`, and the N×M×C×H×W gradients of `objective` with respect to `images`.

    `objective` maps the logits to M values for each image, or to one, in which case M is 1.
    """
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = module(images).float()
        totals = objective(logits).reshape(len(images), -1).sum(dim=0)
        gradients = [
            compute_vector_jacobian_product(total, images, retain_graph=index + 1 < len(totals))
            for index, total in enumerate(totals.unbind())
        ]
    return logits.detach(), gradients[0][:, None] if len(gradients) == 1 else torch.stack(gradients, dim=1)


class TorchBackend:
    """`module` maps float32 images of `shape`, in [0,1], to logits. It is called as it is, one batch at a time.

    Its metadata is measured on `probes`, which default to synthetic images on the device of its tensors.
    """

    def __init__(self, name: str, module: nn.Module, shape: tuple[int, int, int], probes: Tensor | None = None) -> None:
        """Run `module` on `probes`, by default generated images of `shape`, to derive `metadata`."""
        self._module, self._lock, self.query_count = module, Lock(), 0
        probes = create_probe_images(shape, get_module_device(module)) if probes is None else probes
        self._device = probes.device
        with torch.no_grad():
            class_count = module(probes).shape[1]
        self.metadata = ModelMetadata(
            name=name,
            fingerprint=hash_module(module),
            access=Access.GRADIENT,
            card=ModelCard(shape, class_count),
            random=is_stochastic(module, probes),
            device=self._device.type,
            gradient_device=self._device.type,
            parameters=sum(parameter.numel() for parameter in module.parameters()),
        )

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Compute `batch` now, in the calling thread, and return a function that gives its output."""
        images = self._load_images(batch)
        output = self._compute_output(images, batch, len(images))
        return lambda: output

    def _load_images(self, batch: Batch) -> Tensor:
        """Return a float32 copy of the images of `batch`, on the module's device.

        uint8 is scaled to [0,1]. Raise AccessDenied if `batch` has seeds.
        """
        if batch.inputs.seeds is not None:
            raise AccessDenied(
                "seeds cannot fix the random draws of an in-process module.",
                code="seeds_unsupported",
                parameter="seeds",
                hint="Add the model to a gateway.",
            )
        with torch.inference_mode(False):
            if self._device.type == "cpu" and all(isinstance(part, np.ndarray) for part in batch.image_parts):
                # torch would start OpenMP threads for the caller, which slow down those of the module's thread.
                return torch.from_numpy(to_unit_range(np.concatenate(batch.image_parts))).contiguous()
            parts = [torch.tensor(part) if isinstance(part, np.ndarray) else part for part in batch.image_parts]
            images = torch.cat([part.to(self._device) for part in parts])
            return images / 255 if images.dtype == torch.uint8 else images

    def _compute_output(self, images: Tensor, batch: Batch, batch_size: int) -> ModelOutput:
        """Return the labels, logits or gradients that `batch` asks for, and add its cost to `query_count`.

        `images` is the result of `_load_images`, and is evaluated in forward passes of at most `batch_size`.
        """
        logit_parts, gradient_parts = [], []
        with self._lock, torch.no_grad():
            self.query_count += len(images) * batch.spec.cost
            for start in range(0, len(images), batch_size):
                rows = slice(start, start + batch_size)
                if batch.spec.access == Access.GRADIENT:
                    logits, gradients = self._compute_gradients(
                        images[rows], batch.spec, batch.inputs.select_rows(rows)
                    )
                    gradient_parts.append(gradients)
                else:
                    logits = self._module(images[rows]).float()
                logit_parts.append(logits)
            predictions = convert_logits(torch.cat(logit_parts).numpy(force=True), batch.spec.access)
        if not gradient_parts:
            return ModelOutput(predictions)
        gradients = gradient_parts[0] if len(gradient_parts) == 1 else torch.cat(gradient_parts)
        first_part = batch.image_parts[0]
        is_numpy = isinstance(first_part, np.ndarray)
        return ModelOutput(predictions, gradients.numpy(force=True) if is_numpy else gradients.to(first_part.device))

    def _compute_gradients(self, images: Tensor, spec: QuerySpec, inputs: RowInputs) -> tuple[Tensor, Tensor]:
        """Return the logits and the N×M×C×H×W gradients, each the mean over `spec.draws` evaluations.

        The gradients are those of `spec.loss` or, without one, of the logits weighted by each of `inputs.cotangents`.
        """
        labels, targets, cotangents = (
            None if column is None else torch.tensor(column, device=self._device) for column in inputs[:3]
        )

        def compute_objective(logits: Tensor) -> Tensor:
            """Return what is differentiated: each image's loss, or the inner products of its logits and cotangents."""
            if spec.loss and labels is not None:
                return spec.loss(logits, labels, targets)
            assert cotangents is not None
            return (logits[:, None] * cotangents).sum(dim=2)

        logits, gradients = self._differentiate(images, compute_objective, spec)
        for _ in range(spec.draws - 1):
            next_logits, next_gradients = self._differentiate(images, compute_objective, spec)
            logits, gradients = logits + next_logits, gradients + next_gradients
        return logits / spec.draws, gradients / spec.draws

    def _differentiate(self, images: Tensor, objective: Objective, spec: QuerySpec) -> tuple[Tensor, Tensor]:
        """Return the logits and the N×M×C×H×W gradients of `objective`, from one pass. Only subclasses read `spec`."""
        return compute_input_gradients(self._module, images, objective)


def get_module_device(module: nn.Module) -> torch.device:
    """Return the device of the first parameter or buffer of `module`, or the CPU if it has none."""
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))
