"""Code shared by the hub sources, whose models specify their own preprocessing."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.canonical.errors import summarize_error
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.torch_export import convert_module
from zoogate.errors import InvalidInput, ZoogateError, suggest_choices

OPTIONS_FIXED_BY_HUB = ("channels", "layout", "pixel_max", "bgr", "output")
_NOT_FOUND_STATUSES = (401, 403, 404)  # Hubs do not distinguish a private model from a missing one.
# The hubs use several HTTP libraries, whose exception classes have no common base.
_NETWORK_ERROR_NAMES = ("Connect", "Timeout", "URLError", "Offline", "LocalEntryNotFound", "HTTP")


def convert_hub_model(
    model: torch.nn.Module,
    shape: Sequence[int],
    mean: Sequence[float],
    std: Sequence[float],
    options: ImportOptions,
    metadata: SourceMetadata,
) -> CanonicalModel:
    """Export a hub's torch `model` to the canonical graph, with its input normalization included.

    `shape` (channels, height, width), `mean` and `std` are the hub's values, which `options` override.
    """
    channels, height, width = shape
    mean, std = options.mean or tuple(mean), options.std or tuple(std)
    options = replace(options, mean=mean, std=std, layout="nchw", pixel_max=1)
    return convert_module(model, (channels, *(options.size or (height, width))), options, metadata)


def compute_crop_fraction(crop_side: int, resized_side: int) -> float:
    """Return `crop_side / resized_side`, lowered if needed so that floor(crop_side / result) is `resized_side`."""
    fraction = crop_side / resized_side
    return fraction if crop_side / fraction >= resized_side else math.nextafter(fraction, 0)


def create_unknown_model_error(library: str, name: str, valid_names: Iterable[str]) -> InvalidInput:
    """Return the error for a model `name` that `library` lacks, with the closest of `valid_names` as its hint."""
    message = f"{library} has no model {name!r}."
    return InvalidInput(message, code="unknown_hub_model", value=name, hint=suggest_choices(name, valid_names))


@contextmanager
def convert_download_errors(source: str) -> Iterator[None]:
    """Raise any failure to load `source` from its hub as InvalidInput, with a code for the cause."""
    try:
        yield
    except ZoogateError:
        raise
    except Exception as error:
        raise _diagnose_download_error(source, error) from error


def _diagnose_download_error(source: str, error: BaseException) -> InvalidInput:
    """Return an InvalidInput that classifies `error` as an unknown model, an unreachable hub or a failed import."""
    causes = _list_causes(error)
    if any(_get_http_status(cause) in _NOT_FOUND_STATUSES for cause in causes):
        code = "unknown_hub_model"
        message = f"The hub has no model {source}, or it is private."
        hint = "Check the name, and set HF_TOKEN for a private model."
    elif any(name in type(cause).__name__ for cause in causes for name in _NETWORK_ERROR_NAMES):
        code = "hub_unreachable"
        message = f"The hub could not be reached for {source}."
        hint = "Check the network, or add the model from a local file."
    else:
        code = "import_failed"
        reason = f"its configuration lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
        message = f"{source} could not be loaded ({reason})."
        hint = "Check that it is an image classifier for this library."
    return InvalidInput(message, code=code, parameter="SOURCE", value=source, hint=hint)


def _list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and the exceptions that it is chained to."""
    causes = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _get_http_status(error: BaseException) -> object:
    """Return the HTTP status in `error`, or None. httpx and requests use `response.status_code`, and urllib `code`."""
    response = getattr(error, "response", error)
    return getattr(response, "status_code", getattr(error, "code", None))
