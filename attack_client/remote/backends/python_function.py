"""A Python function as a model."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from threading import Lock
from typing import Any

import numpy as np

from attack_client.remote.arrays import as_numpy
from attack_client.remote.backends.external_config import ExternalModelConfig, Layout, Predictor
from zoogate.arrays import Floats, Pixels
from zoogate.errors import InvalidInput, NotFound


def import_function(module: str, name: str) -> Callable[..., Any]:
    """Import the function `name` of `module`, or raise NotFound. The working directory is added to `sys.path`."""
    sys.path.append(str(Path.cwd()))
    try:
        function: Callable[..., Any] = resolve_name(f"{module.removesuffix('.py')}:{name}")
    except Exception as error:  # The user's module can fail in any way.
        raise NotFound(
            f"cannot import {name!r} from {module!r} ({type(error).__name__}: {error}).",
            code="function_not_found",
            parameter="--model",
            value=name,
            hint="The module must be installed or in the current directory, and --model must name its function.",
        ) from None
    return function


def create_function_predictor(function: Callable[..., Any], config: ExternalModelConfig) -> Predictor:
    """Return a predictor that calls `function` on NumPy batches, from one thread at a time."""
    lock = Lock()

    def predict(images: Floats) -> dict[str, Pixels]:
        """Call the function in the configured layout, and return its outputs by name. A failure raises InvalidInput."""
        if config.layout == Layout.NHWC:
            images = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
        try:
            with lock:
                output = function(images)
        except Exception as error:
            raise InvalidInput(
                f"the function failed on a NumPy float32 batch of shape {images.shape} "
                f"({type(error).__name__}: {error}).",
                code="function_failed",
                hint="Check the size, layout and batch settings.",
            ) from error
        return {name: as_numpy(values, "the function's output") for name, values in _name_outputs(output).items()}

    return Predictor(config.parse_shape(), predict, config.batch)


def _name_outputs(output: Any) -> Mapping[str, Any]:
    """Return the outputs by name. A mapping holds several, and so does a tuple such as that of `torch.topk`."""
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple) and any(getattr(values, "ndim", 0) > 1 for values in output):
        return {str(index): values for index, values in enumerate(output)}
    return {"output": output}
