"""Model sources. Each kind has a module with `load_model(name, options)`, which is imported only when it is used."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

from model_server.zoo.canonical import CanonicalModel
from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.import_options import ImportOptions
from zoogate.errors import InvalidInput

_MODULES_BY_PREFIX = {
    "timm": "timm_hub",
    "torchvision": "torchvision_hub",
    "hf": "transformers_hub",
    "robustbench": "robustbench_hub",
    "python": "python_code",
}
_MODULES_BY_SUFFIX = {".onnx": "onnx_file", ".pt2": "pt2_file"}
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".th", ".bin", ".ckpt", ".safetensors", ".tar")


def import_model(source: str, options: ImportOptions) -> CanonicalModel:
    """Return the canonical form of `source`, checked for equivalence with it. Raise InvalidInput on failure.

    `source` is FILE.onnx, FILE.pt2, or a name after timm:, torchvision:, hf:, robustbench: or python:.
    """
    module_name, model_name = _parse_source(source)
    hint = "Check that it is a complete image classifier."
    with suppress_output(), convert_errors(f"{source} could not be imported", code="import_failed", hint=hint):
        model: CanonicalModel = import_module(f"{__name__}.{module_name}").load_model(model_name, options)
    return model


@contextmanager
def suppress_output() -> Iterator[None]:
    """Discard all logs, warnings, and writes to `sys.stdout` and `sys.stderr` within the block, in every thread."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _parse_source(source: str) -> tuple[str, str]:
    """Return the name of the module that loads `source`, and the model name or file path to pass to it.

    Raise InvalidInput for an unknown kind of source, or a checkpoint, which lacks its architecture.
    """
    prefix, _, model_name = source.partition(":")
    if prefix in _MODULES_BY_PREFIX and model_name:
        return _MODULES_BY_PREFIX[prefix], model_name
    suffix = Path(source).suffix.lower()
    if suffix in _MODULES_BY_SUFFIX:
        return _MODULES_BY_SUFFIX[suffix], source
    if suffix in _CHECKPOINT_SUFFIXES:
        raise InvalidInput(
            f"{source} is a checkpoint, and needs its architecture.",
            code="architecture_required",
            parameter="SOURCE",
            value=source,
            hint=f"Use python:MODULE:CALLABLE, timm:ID or torchvision:ID as the source, with --weights {source}.",
        )
    raise InvalidInput(
        f"{source!r} is not a model source.",
        code="invalid_source",
        parameter="SOURCE",
        value=source,
        hint="Write FILE.onnx, FILE.pt2, timm:ID, torchvision:ID, hf:ID, robustbench:NAME, python:MODULE:CALLABLE "
        "or zoo:NAME.",
    )
