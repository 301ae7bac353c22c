"""The source python:MODULE:CALLABLE, where the callable returns a torch module."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, invalidate_caches
from operator import attrgetter
from pathlib import Path

import torch

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.checkpoint import read_checkpoint
from model_server.zoo.sources.module_adapter import CpuMode, prepare_module, probe_module
from model_server.zoo.sources.torch_export import convert_module, create_example_input, flatten_outputs
from model_server.zoo.sources.weights import load_weights
from zoogate.errors import InvalidInput, suggest_choices

_COMMON_SIDES_BY_CHANNEL_COUNT = {3: (224, 32, 299, 64, 96, 128, 256, 384), 1: (28, 32, 224)}  # Most common first.


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Call `name`, MODULE:CALLABLE, load any --weights into the result, and return its canonical form."""
    with _add_working_directory_to_path(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # Makes randomly initialized layers, and so the graph, reproducible.
        with CpuMode(), _hide_command_line():
            model = _build_model(name)
        if options.weights:
            assumptions = load_weights(model, read_checkpoint(options.weights), options)
        else:
            assumptions = ["the callable loads its own weights"]
        prepare_module(model)
        shape = _find_image_shape(model, options)
        if not options.size:
            assumptions.insert(0, f"{shape[1]}×{shape[2]} images")
        metadata = SourceMetadata(assumptions=tuple(assumptions))
        return convert_module(model, _apply_layout(shape, options.layout), options, metadata)


@contextmanager
def _add_working_directory_to_path() -> Iterator[None]:
    """Put the working directory first in `sys.path` for the duration of the context."""
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(directory)


@contextmanager
def _hide_command_line() -> Iterator[None]:
    """Remove the arguments from `sys.argv` within the context, and raise a SystemExit as InvalidInput.

    A training script may parse `sys.argv` when it is imported. With no arguments, it gets its defaults.
    """
    original_argv = sys.argv
    sys.argv = original_argv[:1]
    try:
        yield
    except SystemExit:
        raise InvalidInput(
            "The module exits when it is imported.",
            code="module_import_failed",
            hint='Put its script code under `if __name__ == "__main__":`.',
        ) from None
    finally:
        sys.argv = original_argv


def _build_model(name: str) -> torch.nn.Module:
    """Import and call `name`, MODULE:CALLABLE. Return its module, unwrapped from torch.compile and DataParallel.

    Raise InvalidInput if a step fails, or the result is not a torch module.
    """
    module_name, _, attribute_name = name.rpartition(":")
    if not module_name or not attribute_name:
        raise InvalidInput(
            f"python:{name} is incomplete.",
            code="invalid_source",
            parameter="SOURCE",
            value=f"python:{name}",
            hint="Write python:MODULE:CALLABLE, such as python:nets:resnet20.",
        )
    hint = "It must be installed or in the working directory."
    with convert_errors(f"The module {module_name} could not be imported", code="module_import_failed", hint=hint):
        module = import_module(module_name.removesuffix(".py").replace("/", "."))
    try:
        factory = attrgetter(attribute_name)(module)
    except AttributeError:
        public_names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InvalidInput(
            f"{module_name} has no attribute {attribute_name!r}.",
            code="invalid_model_factory",
            value=attribute_name,
            hint=suggest_choices(attribute_name, public_names),
        ) from None
    hint = "It must take no arguments, and return a torch.nn.Module."
    with convert_errors(f"Calling {attribute_name}() failed", code="invalid_model_factory", hint=hint):
        model = factory if isinstance(factory, torch.nn.Module) else factory()
    if not isinstance(model, torch.nn.Module):
        raise InvalidInput(
            f"{attribute_name}() returns {type(model).__name__}.", code="invalid_model_factory", hint=hint
        )
    model = getattr(model, "_orig_mod", model)  # The module inside the wrapper of torch.compile.
    return model.module if isinstance(model, torch.nn.DataParallel) else model


def _apply_layout(shape: tuple[int, int, int], layout: str | None) -> tuple[int, int, int]:
    """Return `shape`, which is (channels, height, width), with the channels last if `layout` is "nhwc"."""
    channels, height, width = shape
    return (height, width, channels) if layout == "nhwc" else shape


def _find_image_shape(model: torch.nn.Module, options: ImportOptions) -> tuple[int, int, int]:
    """Return the first common (channels, height, width) on which `model` runs, within any --channels and --size.

    If there is none, return the first candidate, so that the export reports why it fails.
    """
    shapes = [
        (channels, *(options.size or (side, side)))
        for channels, sides in _COMMON_SIDES_BY_CHANNEL_COUNT.items()
        for side in sides
        if options.channels in (None, channels)
    ]
    for shape in dict.fromkeys(shapes):
        with suppress(Exception):
            result, _ = probe_module(model, create_example_input(_apply_layout(shape, options.layout), 1))
            # A model that flattens with view(-1, width) also runs on a wrong size, but returns extra rows.
            if all(output.ndim < 2 or len(output) == 1 for output in flatten_outputs(result).values()):
                return shape
    return shapes[0]
