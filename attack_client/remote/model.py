"""A served model as a Python object: labels, scores and gradients for any number of images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attack_client.remote.arrays import as_numpy
from attack_client.remote.backends.gateway.receipts import ReceiptTracker
from attack_client.remote.backends.protocol import (
    LABELS,
    NO_INPUTS,
    SCORES,
    Batch,
    Journal,
    ModelBackend,
    ModelOutput,
    QuerySpec,
    RowInputs,
    TaggedBackend,
)
from attack_client.remote.example_tracker import BestExampleTracker
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.remote.query import Query
from attack_client.remote.query_executor import QueryExecutor, compute_max_request_rows
from zoogate import limits
from zoogate.access import Access
from zoogate.arrays import Floats, Ints, Pixels
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.formatting import format_count
from zoogate.losses import Loss
from zoogate.request_ids import new_request_id
from zoogate.tensors import check_class_indices, check_image_shape, check_pixels

if TYPE_CHECKING:
    from attack_client.remote.gateway import Gateway
    from attack_client.remote.torch_adapter import RemoteModule


class Gradient(NamedTuple):
    logits: Floats
    gradient: Floats


@dataclass(frozen=True)
class RemoteModel:
    """A model that is queried through a `Gateway`. Images are NumPy or torch, N×C×H×W, float in [0,1] or uint8.

    Results are NumPy. `samples` has an integer for each image, under which the ledger records its charge. `seeds` has
    one that fixes the image's random draw in a stochastic model, and needs gradient access.
    """

    backend: ModelBackend
    _receipts: ReceiptTracker | None
    gateway: Gateway

    @property
    def description(self) -> ModelMetadata:
        """The model's metadata: its name, its access level for this key, its input shape and its classes."""
        return self.backend.metadata

    def tagged(self, run: str, journal: Journal | None = None) -> RemoteModel:
        """Return a copy of the model whose charges are entered in the ledger under the tag `run`.

        `journal`, if set, is called before each request with its id, its sample indices and the cost of one image.
        """
        return replace(self, backend=TaggedBackend(self.backend, run, journal))

    def create_executor(self) -> QueryExecutor:
        """Return a new executor that keeps as many requests in flight as the model recommends."""
        return QueryExecutor(self.description.batching.concurrent_requests)

    def labels(self, images: Any, *, samples: Any = None, seeds: Any = None) -> Ints:
        """Return the top class of each image; -1 where the model's output was NaN, -2 where a detector refused it."""
        return self.start_labels(images, samples=samples, seeds=seeds, wait=True)()

    def scores(self, images: Any, *, samples: Any = None, seeds: Any = None) -> Floats:
        """Return logits, N×classes, or log-probabilities with -inf for hidden classes under an output policy.

        A row is NaN where the model's output was not a number, and -inf where a detector refused the image.
        """
        return self.start_scores(images, samples=samples, seeds=seeds, wait=True)()

    def start_labels(
        self, images: Any, *, samples: Any = None, seeds: Any = None, wait: bool = False
    ) -> Callable[[], Ints]:
        """Send the images, and return the function that waits for the result of `labels`.

        With `wait`, the caller is about to call that function, so the sending may be left to it.
        """
        get_output = self._start_query(LABELS, self._parse_images(images), NO_INPUTS, samples, seeds, wait)
        return lambda: get_output().predictions

    def start_scores(
        self, images: Any, *, samples: Any = None, seeds: Any = None, wait: bool = False
    ) -> Callable[[], Floats]:
        """Send the images, and return the function that waits for the result of `scores`.

        With `wait`, the caller is about to call that function, so the sending may be left to it.
        """
        get_output = self._start_query(SCORES, self._parse_images(images), NO_INPUTS, samples, seeds, wait)
        return lambda: get_output().predictions

    def gradient(self, images: Any, labels: Any = None, **options: Any) -> Gradient:
        """Return the logits, and the gradient with respect to `images` of the summed cross-entropy for `labels`.

        `options` are those of `start_gradient`, such as another `loss`.
        """
        return self.start_gradient(images, labels, wait=True, **options)()

    def start_gradient(
        self,
        images: Any,
        labels: Any = None,
        *,
        loss: str = Loss.CROSS_ENTROPY,
        targets: Any = None,
        cotangents: Any = None,
        draws: int = 1,
        fast: bool = False,
        samples: Any = None,
        seeds: Any = None,
        wait: bool = False,
    ) -> Callable[[], Gradient]:
        """Request the gradient of `loss` with respect to `images`, and return the function that waits for it.

        With `targets`, the loss rises towards them. In place of `labels`, never with them, `cotangents` of shape
        N×classes or N×M×classes weigh the logits, and the gradient is N×C×H×W or N×M×C×H×W. The result is the mean of
        `draws` evaluations, and an image costs draws × M queries. `fast` allows lower precision; `wait` is as in
        `start_labels`.
        """
        pixels, card = self._parse_images(images), self.description.card
        if not 1 <= draws <= limits.MAX_DRAWS:
            raise InvalidInput(
                f"draws must be from 1 to {limits.MAX_DRAWS:,}; got {draws}.",
                code="draws_out_of_range",
                parameter="draws",
                value=draws,
            )
        if (labels is None) == (cotangents is None):
            raise InvalidInput(
                "a gradient requires exactly one of labels and cotangents.",
                code="labels_or_cotangents_required",
                parameter="labels",
            )
        gradient_axes: tuple[int, ...] = ()
        if cotangents is None:
            if loss not in list(Loss):
                raise InvalidInput(
                    f"unknown loss {loss!r}.",
                    code="unknown_loss",
                    parameter="loss",
                    value=loss,
                    hint=suggest_choices(loss, Loss),
                )
            inputs = RowInputs(
                labels=_parse_classes(labels, len(pixels), card.classes, "labels"),
                targets=None if targets is None else _parse_classes(targets, len(pixels), card.classes, "targets"),
            )
            spec = QuerySpec(Access.GRADIENT, Loss(loss), targets is not None, draws=draws, fast=fast)
        else:
            weights = _parse_cotangents(cotangents, len(pixels), card.classes)
            gradient_axes = weights.shape[1:-1]
            inputs = RowInputs(cotangents=weights if gradient_axes else weights[:, None])
            spec = QuerySpec(Access.GRADIENT, gradient_count=prod(gradient_axes), draws=draws, fast=fast)
        get_output = self._start_query(spec, pixels, inputs, samples, seeds, wait)

        def get_gradient() -> Gradient:
            """Wait for the response, and return the logits and the gradient, in the shape that the cotangents imply."""
            logits, gradients = get_output()
            return Gradient(logits, gradients.reshape(len(pixels), *gradient_axes, *card.shape))

        return get_gradient

    def as_torch(
        self, images: Any = None, labels: Any = None, *, norm: str = "linf", targets: Any = None
    ) -> RemoteModule:
        """Return a torch module that queries this model. Its forward and its backward pass are each charged.

        A backward pass needs gradient access. Given the clean `images` with their `labels` or `targets`, the module's
        `best` keeps each one's nearest adversarial example in `norm`, among the images that it is called on.
        """
        from attack_client.remote.torch_adapter import RemoteModule  # It imports torch.

        if images is None:
            return RemoteModule(self, None)
        return RemoteModule(self, BestExampleTracker(self.description.card, images, labels, norm, targets))

    def _parse_images(self, images: Any) -> Pixels:
        """Return `images` as uint8 or float32 in NumPy, after checking their shape."""
        pixels = as_numpy(images, "images")
        if pixels.dtype != np.uint8:
            if pixels.dtype.kind != "f":
                raise InvalidInput(
                    f"images must be floats in [0,1], or uint8; got dtype {pixels.dtype}.",
                    code="invalid_image_dtype",
                    parameter="images",
                    value=str(pixels.dtype),
                )
            pixels = pixels.astype(np.float32, copy=False)
        check_image_shape(pixels, self.description.card.shape)
        return pixels

    def _start_query(
        self, spec: QuerySpec, pixels: Pixels, inputs: RowInputs, samples: Any, seeds: Any, wait: bool
    ) -> Callable[[], ModelOutput]:
        """Start the query `spec` of `pixels`, and return the function that waits for its output.

        With `wait`, the sending may be left to that function. An input that needs several requests is first checked as
        a whole, for its pixel range and against the key's budget.
        """
        sample_indices = _parse_integers(samples, len(pixels), "samples", bits=63)
        if seeds is not None:
            inputs = inputs._replace(seeds=np.array(_parse_integers(seeds, len(pixels), "seeds", bits=64), np.uint64))
        if not len(pixels):
            logits = np.empty((0, self.description.card.classes), np.float32)
            predictions = np.empty(0, np.int64) if spec.access == Access.LABEL else logits
            return lambda: ModelOutput(predictions, np.empty(0, np.float32))
        if len(pixels) <= compute_max_request_rows(self.description, spec, bulk=True):  # There is nothing to split.
            receive = self.backend.start_batch(Batch(spec, [pixels], sample_indices, inputs, new_request_id()), wait)
            return receive if wait else cache(receive)  # A caller may ask for the result twice.
        # An input that takes several requests must not be charged in part and then rejected.
        check_pixels(pixels)
        if self._receipts:
            self._receipts.check_budget(spec.cost * len(pixels))
        executor = self.create_executor()
        query = Query(self.backend, spec, pixels, sample_indices, inputs)
        executor.submit_queries([query])
        if not wait:
            executor.send_queued()
        return lambda: executor.wait_for(query)


def _parse_integers(values: Any, image_count: int, parameter: str, bits: int) -> list[int]:
    """Return `values` as one non-negative integer of at most `bits` bits per image; None gives an empty list."""
    if values is None:
        return []
    numbers = values if isinstance(values, list) else as_numpy(values, parameter).reshape(-1).tolist()
    in_range = all(isinstance(number, int | np.integer) and 0 <= number < 2**bits for number in numbers)
    if len(numbers) != image_count or not in_range:
        raise InvalidInput(
            f"{parameter} must have one integer from 0 to 2**{bits} - 1 per image, "
            f"for {format_count(image_count, 'image')}.",
            code="invalid_per_image_integers",
            parameter=parameter,
        )
    return numbers


def _parse_classes(values: Any, image_count: int, class_count: int, parameter: str) -> Ints:
    """Return `values` as one class index for each image, or raise InvalidInput that names `parameter`."""
    classes = as_numpy(values, parameter)
    check_class_indices(classes if image_count else classes.astype(int), image_count, class_count, parameter)
    return classes


def _parse_cotangents(cotangents: Any, image_count: int, class_count: int) -> Floats:
    """Return `cotangents` as finite float32 of shape N×classes or N×M×classes."""
    weights = as_numpy(cotangents, "cotangents").astype(np.float32)
    has_valid_axes = weights.ndim in (2, 3) and 0 not in weights.shape[1:]
    if not has_valid_axes or (len(weights), weights.shape[-1]) != (image_count, class_count):
        raise InvalidInput(
            f"cotangents must have shape ({image_count}, {class_count}) or ({image_count}, M, {class_count}); "
            f"got {weights.shape}.",
            code="invalid_cotangent_shape",
            parameter="cotangents",
            value=weights.shape,
        )
    if not np.isfinite(weights).all():
        raise InvalidInput(
            "cotangents must be finite; got NaN or infinity.", code="non_finite_cotangents", parameter="cotangents"
        )
    return weights
