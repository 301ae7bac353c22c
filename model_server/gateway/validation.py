"""Converts a request into validated arrays and a charge, or rejects it with the cause."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from model_server.gateway.catalog import ModelCatalog, ServedModel
from model_server.gateway.private_copy import Allocator, copy_array, start_hashing
from model_server.ledger.charge_writer import Charge
from model_server.ledger.store import Key
from model_server.runtime.requests import Cotangents, NamedLoss, Objective
from zoogate import limits
from zoogate.access import Access
from zoogate.arrays import Pixels
from zoogate.chain import EntryKind
from zoogate.errors import AccessDenied, InvalidInput, NotFound
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss
from zoogate.receipts import encode_canonical_json
from zoogate.tensors import (
    check_class_indices,
    check_image_shape,
    check_pixels,
    check_tensor_size,
    unpack_tensor,
    view_tensor,
)
from zoogate.v1 import gateway_pb2 as pb

FLOAT32_BYTES = 4

_DTYPE_NAMES_BY_SIZE = {1: "uint8", 4: "float32"}  # `dtype.name` takes microseconds.
_LOSSES_BY_KIND = {pb.Loss.Kind.Value(f"KIND_{loss.name}"): loss for loss in Loss}


class ValidatedRequest(NamedTuple):
    images: Pixels  # In memory that the client cannot write.
    charge: Charge  # Its digest is set when it is recorded.
    get_digest: Callable[[], str]  # It blocks while the images are being hashed.


def validate_query(
    query: pb.Query,
    key: Key,
    model: ServedModel,
    access: Access,
    buffer: memoryview | None,
    allocate: Allocator | None,
) -> ValidatedRequest:
    """Return the images and the unrecorded charge, one query each, of a request for labels or scores (`access`).

    `buffer` is the shared memory that holds the images, if any. `allocate` returns pinned memory on a GPU host. Raise
    AccessDenied, NotFound for an outdated fingerprint, or InvalidInput.
    """
    _check_query(query, key, model, access)
    images = _read_images(query, model, access, buffer, allocate)
    return _build_request(query, key, model, access, images, cost_per_image=1, digest_suffixes=())


def validate_submission(query: pb.Query, key: Key, model: ServedModel, allocate: Allocator | None) -> ValidatedRequest:
    """Return the examples that `query` submits to a challenge, with an unrecorded charge of the kind SUBMIT.

    It makes the checks of a query for labels, and also raises InvalidInput for seeds or a repeated sample.
    """
    _check_query(query, key, model, Access.LABEL)
    images = _read_images(query, model, Access.LABEL, None, allocate)
    if query.seeds:
        raise InvalidInput(
            "a submission cannot set seeds: the server chooses the draws.",
            code="seeds_in_submission",
            parameter="seeds",
        )
    if len(set(query.samples)) < len(query.samples):
        raise InvalidInput(
            "a submission can have one example for each image, and samples has an index twice.",
            code="duplicate_sample",
            parameter="samples",
        )
    request = _build_request(query, key, model, Access.LABEL, images, cost_per_image=1, digest_suffixes=[b"submit"])
    request.charge.kind = EntryKind.SUBMIT
    return request


def validate_gradients(
    request: pb.GradientsRequest,
    key: Key,
    model: ServedModel,
    catalog: ModelCatalog,
    buffer: memoryview | None,
    allocate: Allocator | None,
) -> tuple[ValidatedRequest, Objective, int, GradientMode]:
    """Validate a gradient request: the key's access, the images, the draws, the mode and the loss or cotangents.

    Return the validated request, the objective to differentiate, the number of draws and the gradient mode. An image
    costs one query for each draw and cotangent. `buffer` and `allocate` are as in `validate_query`.
    """
    query = request.query
    _check_query(query, key, model, Access.GRADIENT)
    images = _read_images(query, model, Access.GRADIENT, buffer, allocate)
    draws = request.draws or 1
    if draws > limits.MAX_DRAWS:
        raise InvalidInput(
            f"draws must be at most {limits.MAX_DRAWS:,}; got {draws:,}.",
            code="too_many_draws",
            parameter="draws",
            value=draws,
        )
    options: list[int] = [draws, request.fast]
    mode = GradientMode.DEFAULT
    if request.mode:  # The default mode is not in the digest, so retries match the entries of earlier releases.
        mode = _read_gradient_mode(request.mode, key, model, catalog)
        options.append(mode.value)
    objective: Objective
    if request.HasField("cotangents"):
        objective = _read_cotangents(request.cotangents, len(images), model.entry.card.classes)
        suffixes = [encode_canonical_json(["cotangents", objective.width, *options]), objective.weights.tobytes()]
    else:
        loss = request.loss
        objective = _read_named_loss(loss, len(images), model.entry.card.classes)
        suffixes = [encode_canonical_json([objective.loss, list(loss.labels), list(loss.targets), *options])]
    check_tensor_size(FLOAT32_BYTES * objective.width * images.size, "the gradients")
    cost_per_image = draws * objective.width
    validated = _build_request(query, key, model, Access.GRADIENT, images, cost_per_image, suffixes)
    return validated, objective, draws, mode


def _check_query(query: pb.Query, key: Key, model: ServedModel, access: Access) -> None:
    """Check the fields of `query` that do not depend on the images.

    Raise AccessDenied if `key` lacks `access`, or gradient access for a query with seeds; NotFound if the query's
    fingerprint is not the model's; and InvalidInput for a malformed `request_id` or `run`.
    """
    granted_access = model.get_access(key)
    required_access = Access.GRADIENT if query.seeds else access
    if not granted_access.is_at_least(required_access):
        subject = "a request with seeds" if query.seeds else "this request"
        raise AccessDenied(
            f"{subject} needs {required_access} access, and this key has {granted_access} access to {query.model!r}.",
            hint="The level is the lower of the key's --access and the model's --expose. "
            "An output policy (--top-k, --decimals) limits it to scores.",
        )
    if query.fingerprint not in ("", model.get_fingerprint(key)):
        raise NotFound(
            f"the model {query.model!r} was replaced: its fingerprint differs from the request's.",
            code="model_replaced",
            parameter="fingerprint",
            hint="Start again with the new model.",
        )
    request_id = query.request_id
    if not (0 < len(request_id) <= limits.MAX_REQUEST_ID_LENGTH and request_id.isascii() and request_id.isprintable()):
        raise InvalidInput(
            f"request_id must be 1 to {limits.MAX_REQUEST_ID_LENGTH} printable ASCII characters.",
            code="invalid_request_id",
            parameter="request_id",
        )
    if len(query.run) > limits.MAX_TAG_LENGTH or not query.run.isprintable():
        raise InvalidInput(
            f"run must be at most {limits.MAX_TAG_LENGTH} printable characters.",
            code="invalid_run_tag",
            parameter="run",
        )


def _read_images(
    query: pb.Query, model: ServedModel, access: Access, buffer: memoryview | None, allocate: Allocator | None
) -> Pixels:
    """Return the request's images after validating their shape, count and range, or raise InvalidInput.

    They are copied if they are in the shared memory `buffer`, or if `allocate` supplies the destination.
    """
    card = model.entry.card
    images = view_tensor(query.images, "images", buffer)
    check_image_shape(images, card.shape)
    if len(images) > limits.MAX_IMAGES:
        raise InvalidInput(
            f"a request can have at most {limits.MAX_IMAGES:,} images; got {len(images):,}.",
            code="too_many_images",
            parameter="images",
            value=len(images),
            hint="Split the request.",
        )
    if access != Access.LABEL:
        check_tensor_size(FLOAT32_BYTES * len(images) * card.classes, "the logits")
    _check_per_image_fields(query, len(images))
    if allocate or images.flags.writeable:  # The client can write to shared memory at any time, even after a check.
        images = copy_array(images, allocate or np.empty)
    check_pixels(images)
    return images


def _check_per_image_fields(query: pb.Query, image_count: int) -> None:
    """Raise InvalidInput if a sample is negative, or `samples` or `seeds` has neither 0 nor `image_count` values."""
    for field, values in (("samples", query.samples), ("seeds", query.seeds)):
        if len(values) not in (0, image_count):
            raise InvalidInput(
                f"{field} must be empty, or have one value for each image ({image_count:,}); got {len(values):,}.",
                code="length_mismatch",
                parameter=field,
                value=len(values),
            )
    min_sample = min(query.samples, default=0)
    if min_sample < 0:
        raise InvalidInput(
            f"samples must not be negative; got {min_sample}.",
            code="negative_sample",
            parameter="samples",
            value=min_sample,
        )


def _read_gradient_mode(value: int, key: Key, model: ServedModel, catalog: ModelCatalog) -> GradientMode:
    """Return the non-default mode `value`, if `model` offers it to `key`.

    Raise InvalidInput if it is unknown or does not apply, and AccessDenied if `key` may not use the base.
    """
    if value not in GradientMode:
        raise InvalidInput(
            f"mode must be a GradientMode; got {value}.", code="unknown_gradient_mode", parameter="mode", value=value
        )
    mode = GradientMode(value)
    if mode == GradientMode.SMOOTHED:
        required_part, has_part = "masking operator", bool(model.runner.find_masking_operators())
    else:
        required_part, has_part = "defense", bool(model.entry.pipeline.all_defenses)
    if not has_part:
        raise InvalidInput(
            f"mode {mode.name} does not apply to {model.entry.name!r}, which has no {required_part}.",
            code="gradient_mode_not_offered",
            parameter="mode",
            value=value,
            hint="Use the default mode, or one of the model's gradient_modes.",
        )
    # The error is the same for a forbidden base as for one that is not served.
    if mode == GradientMode.UNDEFENDED and not model.has_accessible_base(key, catalog.list_models(key)):
        raise AccessDenied(
            f"mode UNDEFENDED needs gradient access to the undefended base of {model.entry.name!r}.",
            code="undefended_base_denied",
            parameter="mode",
            value=value,
            hint="The operator must serve the base with --expose gradient, and include it in the key's --models.",
        )
    return mode


def _read_named_loss(loss: pb.Loss, image_count: int, class_count: int) -> NamedLoss:
    """Return the request's `loss`. Raise InvalidInput for an unknown kind, or invalid labels or targets."""
    if loss.kind not in _LOSSES_BY_KIND:
        raise InvalidInput(
            f"the request has neither cotangents nor a known loss.kind; got kind {loss.kind}.",
            code="unknown_loss",
            parameter="loss.kind",
            value=loss.kind,
            hint="Set a kind such as KIND_CROSS_ENTROPY.",
        )
    labels = np.array(loss.labels, np.int64)
    check_class_indices(labels, image_count, class_count, "labels")
    targets = None
    if loss.targets:
        targets = np.array(loss.targets, np.int64)
        check_class_indices(targets, image_count, class_count, "targets")
    return NamedLoss(_LOSSES_BY_KIND[loss.kind], labels, targets)


def _read_cotangents(tensor: pb.Tensor, image_count: int, class_count: int) -> Cotangents:
    """Return the cotangents in `tensor`. Raise InvalidInput unless they are finite float32 of images×M×classes."""
    weights = unpack_tensor(tensor, "cotangents")
    if weights.dtype != np.float32 or weights.ndim != 3 or weights.shape[::2] != (image_count, class_count):
        raise InvalidInput(
            f"cotangents must be float32 of shape ({image_count}, M, {class_count}); "
            f"got {weights.dtype} of shape {weights.shape}.",
            code="invalid_cotangent_shape",
            parameter="cotangents",
            value=weights.shape,
        )
    if weights.shape[1] > limits.MAX_COTANGENTS:
        raise InvalidInput(
            f"cotangents must have at most {limits.MAX_COTANGENTS:,} rows per image; got {weights.shape[1]:,}.",
            code="too_many_cotangents",
            parameter="cotangents",
            value=weights.shape[1],
        )
    if not np.isfinite(weights).all():
        raise InvalidInput(
            "cotangents must be finite; got a NaN or an infinity.", code="non_finite_cotangents", parameter="cotangents"
        )
    return Cotangents(weights)


def _build_request(
    query: pb.Query,
    key: Key,
    model: ServedModel,
    access: Access,
    images: Pixels,
    cost_per_image: int,
    digest_suffixes: Sequence[bytes],
) -> ValidatedRequest:
    """Return `images` with the charge for them, and start hashing the request for the charge's digest.

    The digest covers every field that affects the response or the ledger entry, followed by `digest_suffixes`.
    """
    samples = list(query.samples)
    dtype_name = _DTYPE_NAMES_BY_SIZE[images.itemsize]
    header = [access, query.model, dtype_name, images.shape, query.run, samples, list(query.seeds)]
    get_digest = start_hashing(encode_canonical_json(header), images, digest_suffixes)
    queries_by_sample = {sample: cost_per_image * count for sample, count in sorted(Counter(samples).items())}
    charge = Charge(
        key=key,
        query_count=cost_per_image * len(images),
        model=query.model,
        fingerprint=model.get_fingerprint(key),
        access=access.value,
        request_id=query.request_id,
        digest="",
        run=query.run,
        samples=encode_canonical_json(queries_by_sample).decode() if samples else "",
    )
    return ValidatedRequest(images, charge, get_digest)
