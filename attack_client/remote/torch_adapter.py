"""A served model as a torch module, for tools that expect one."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from attack_client.remote.arrays import as_numpy
from attack_client.remote.example_tracker import BestExampleTracker
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.access import Access
from zoogate.arrays import Floats, Ints, to_unit_range
from zoogate.errors import InvalidInput
from zoogate.tensors import compute_labels


class QueryableModel(Protocol):
    """The methods of `RemoteModel` that the module calls."""

    @property
    def description(self) -> ModelMetadata: ...

    def labels(self, images: Any) -> Ints: ...

    def scores(self, images: Any, *, seeds: Any = None) -> Floats: ...

    def gradient(self, images: Any, **options: Any) -> Any: ...


class RemoteModule(nn.Module):
    """Returns logits. With label access they are one-hot, and only gradient access has a backward pass."""

    def __init__(self, model: QueryableModel, best: BestExampleTracker | None) -> None:
        """Wrap `model` as a module in evaluation mode. `best`, unless None, tracks the nearest adversarial examples."""
        super().__init__()
        self.model, self._best = model, best
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)  # Tools find the device from a parameter.
        self.eval()

    @property
    def best(self) -> BestExampleTracker:
        """The nearest adversarial examples so far. It raises InvalidInput unless `as_torch` got the clean images."""
        if self._best is None:
            raise InvalidInput(
                "`best` is not tracked without the clean images.",
                code="clean_images_required",
                parameter="images",
                hint="Call model.as_torch(images, labels).",
            )
        return self._best

    def forward(self, images: Tensor) -> Tensor:
        """Query the model for the logits of `images`, and record in `best`, if tracked, any nearer adversarial one."""
        logits: Tensor = _RemoteFunction.apply(images, self.model)
        if self._best and len(images):
            points = to_unit_range(as_numpy(images, "images"))
            self._best.record_queries(points, compute_labels(logits.detach().double().numpy(force=True)))
        return logits


class _RemoteFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, model: QueryableModel) -> Tensor:
        """Query the model, and return its scores. With label access, they are one-hot."""
        metadata = model.description
        # The backward pass must use the same random draw as this pass.
        needs_seeds = metadata.random and metadata.access == Access.GRADIENT
        context.model, context.seeds = model, torch.randint(2**62, (len(images),)) if needs_seeds else None
        context.save_for_backward(images)
        if metadata.access == Access.LABEL:
            labels = torch.from_numpy(model.labels(images))[:, None]
            logits = (labels == torch.arange(metadata.card.classes)).float().masked_fill(labels < 0, torch.nan)
        else:
            logits = torch.from_numpy(model.scores(images, seeds=context.seeds))
        return logits.to(images.device, images.dtype if images.is_floating_point() else torch.float32)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor, None]:
        """Query the gradient for the `cotangents` of the logits, with the forward pass's random draw. It is charged."""
        (images,) = context.saved_tensors
        result = context.model.gradient(images, cotangents=cotangents[0], seeds=context.seeds)
        return torch.from_numpy(result.gradient).to(images), None
