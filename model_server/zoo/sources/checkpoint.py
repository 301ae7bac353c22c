"""Reads the tensors of a checkpoint without running any code in it."""

import pickle
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.sources.files import create_invalid_file_error, validate_model_file
from model_server.zoo.sources.legacy_checkpoint import (
    ForbiddenObjectError,
    is_legacy_checkpoint,
    read_legacy_checkpoint,
)
from zoogate.errors import InvalidInput

type StateDict = dict[str, torch.Tensor]

CONTAINER_SEPARATOR = "/"
# Plain values that training scripts save with the weights: their options, and metrics as NumPy numbers and arrays.
_NUMPY_SCALAR: Any = np.float64().__reduce__()[0]
_NUMPY_ARRAY: Any = np.zeros(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    Namespace,
    PosixPath,
    (PosixPath, "pathlib.PosixPath"),
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    _NUMPY_ARRAY,
    (_NUMPY_ARRAY, "numpy.core.multiarray._reconstruct"),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "uint8", "uint32", "bool")),
]


def read_checkpoint(name: Path) -> StateDict:
    """Return every tensor by its path in the file, such as `state_dict/module.fc.weight`.

    Raise InvalidInput if the file is invalid, or has no named tensors.
    """
    path = validate_model_file(name)
    hint = "--weights takes safetensors, or a saved state_dict."
    with convert_errors(f"{path} is not a valid checkpoint", code="invalid_model_file", hint=hint):
        state = dict(_flatten_tensors(_deserialize_file(path), ()))
    if not any(state):
        raise create_invalid_file_error(path, "contains no named tensors", "Save the model's state_dict().")
    return state


def _flatten_tensors(content: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield (path, tensor) for each tensor in nested mappings and sequences.

    `path` has the keys that lead to `content`.
    """
    if isinstance(content, torch.Tensor):
        yield CONTAINER_SEPARATOR.join(path), content
    elif isinstance(content, Mapping | list | tuple):
        children = content.items() if isinstance(content, Mapping) else enumerate(content)
        for key, value in children:
            yield from _flatten_tensors(value, (*path, str(key)))


def _deserialize_file(path: Path) -> Any:
    """Return the content of a safetensors or torch.save file. Raise InvalidInput if loading it could run code."""
    with path.open("rb") as file:
        header = file.read(512)
        if is_legacy_checkpoint(header):
            file.seek(0)
            try:
                return read_legacy_checkpoint(file)
            except ForbiddenObjectError as error:
                raise _create_unsafe_file_error(path, str(error)) from error
    if header[8:9] == b"{":  # The JSON header of safetensors follows its length.
        return safetensors.torch.load_file(path)
    with torch.serialization.safe_globals(_SAFE_GLOBALS):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise _create_unsafe_file_error(path, _find_forbidden_object(path)) from error


def _find_forbidden_object(path: Path) -> str | None:
    """Return the name of an object in the checkpoint that torch's allowlist lacks; None if the file is corrupt."""
    try:
        return min(torch.serialization.get_unsafe_globals_in_checkpoint(path), default=None)
    except ValueError, pickle.UnpicklingError:
        return None


def _create_unsafe_file_error(path: Path, object_name: str | None) -> InvalidInput:
    """Return the error for a checkpoint with the forbidden object `object_name`; None means it may be corrupt."""
    if object_name:
        message = f"{path} contains Python objects that could run code when loaded ({object_name})."
    else:
        message = f"{path} is corrupt, or contains Python objects that could run code when loaded."
    hint = "Save only the model's state_dict(), or use safetensors."
    return InvalidInput(message, code="unsafe_model_file", parameter="--weights", value=path, hint=hint)
