"""Opens what the caller passes as a model: a torch module, a source, a served name or a served model."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from attack_client.connections import connect
from attack_client.evaluation.data import EvaluationData
from attack_client.jobs.base import ModelHandle
from attack_client.remote.backends.external import ExternalConnection
from attack_client.remote.gateway import Gateway
from attack_client.remote.local_server import (
    LocalServer,
    connect_to_local_server,
    get_source_name,
    make_zoo_names,
    run_local_server,
)
from attack_client.remote.model import RemoteModel
from attack_client.storage.directories import OutputDirectory
from zoogate.access import Access
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.model_options import ModelOptions

if TYPE_CHECKING:
    from torch import nn

type Model = nn.Module | RemoteModel | str | os.PathLike[str]

_SOURCE_SUFFIXES = (".onnx", ".pt2")


@dataclass(frozen=True)
class LoadingOptions:
    """The keywords of `evaluate` that describe a module or a source."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    size: int | Sequence[int] | None = None
    output: str | int | None = None
    model_options: Mapping[str, Any] | None = None

    def list_explicit_names(self) -> list[str]:
        """Return the names of the options that the caller set."""
        return [name for name, value in vars(self).items() if value is not None]

    def parse_size(self) -> tuple[int, int] | None:
        """Return `size` as (height, width), or None if it is not set. Raise InvalidInput if it is malformed."""
        if self.size is None:
            return None
        sides = np.atleast_1d(self.size)
        if sides.shape not in ((1,), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
            message = f"size must be a positive integer, or (height, width); got {self.size!r}."
            raise InvalidInput(message, code="invalid_size", parameter="size")
        return int(sides[0]), int(sides[-1])

    def create_source_options(self) -> ModelOptions:
        """Return these options in the form of `model-server add`. Raise InvalidInput for an unknown model option."""
        size, valid_names = self.parse_size(), [option.name for option in fields(ModelOptions)]
        values = {"mean": self.mean, "std": self.std, "output": self.output, "size": size and f"{size[0]}x{size[1]}"}
        values = {name: value for name, value in values.items() if value is not None} | dict(self.model_options or {})
        for name in values.keys() - valid_names:
            hint = suggest_choices(name, valid_names)
            raise InvalidInput(f"there is no model option {name!r}.", code="unknown_option", parameter=name, hint=hint)
        for name in values.keys() & {"mean", "std"}:
            values[name] = ",".join(map(str, np.ravel(np.asarray(values[name])).tolist()))
        return ModelOptions(**values)  # type: ignore[arg-type]


@dataclass
class ModelOpener:
    """Opens the models of one evaluation. `stack` closes their servers and connections, and restores the modules."""

    stack: ExitStack
    directory: OutputDirectory  # The caller holds its lock. A local server keeps its ledger there.
    data: EvaluationData
    gateway: Gateway | None = None  # If set, a string is the name of one of its models.
    seed: int = 0
    batch_size: int | None = None
    _source_names: list[str] = field(default_factory=list)

    def open_model(
        self, name: str, model: Model, options: LoadingOptions | None = None, access: Access = Access.GRADIENT
    ) -> ModelHandle:
        """Open `model`, and return its handle under `name`.

        A module runs in this process, and a source is added to a local server with the level `access`. Raise
        InvalidInput if `options` are set for a model that is served already.
        """
        options, model = options or LoadingOptions(), unwrap_served_model(model)
        if is_module(model):
            return self._open_module(name, model, options)
        if self.gateway is None and is_source(model):
            return self._open_source(name, os.fspath(model), options, access)  # type: ignore[arg-type]
        for option_name in options.list_explicit_names():
            raise InvalidInput(
                f"{option_name} does not apply to the served model {name!r}.",
                code="option_not_applicable",
                parameter=option_name,
                hint="A served model gets it from `model-server add`.",
            )
        if not isinstance(model, RemoteModel):
            model = (self.gateway or self._default_gateway).model(str(model))
        return ModelHandle(name, model.gateway, model)

    @cached_property
    def _default_gateway(self) -> Gateway:
        """The connection that `connect()` makes without arguments, opened on first use."""
        return self.stack.enter_context(connect())

    @cached_property
    def _local_server(self) -> tuple[LocalServer, Gateway]:
        """The local server and the connection to it, started on first use."""
        server = self.stack.enter_context(run_local_server(self.directory.local_server_home))
        return server, self.stack.enter_context(connect_to_local_server(server.endpoint, server.token))

    def _open_source(self, name: str, source: str, options: LoadingOptions, access: Access) -> ModelHandle:
        """Add `source` to the local server, starting that if needed, and return the model's handle under `name`."""
        arguments = [*options.create_source_options().format_arguments(), f"--expose={access}"]
        server, gateway = self._local_server
        self._source_names.append(name)
        zoo_name = make_zoo_names(self._source_names)[-1]
        server.add_model(zoo_name, source, arguments)
        return ModelHandle(name, gateway, gateway.model(zoo_name), is_local=True, source=source)

    def _open_module(self, name: str, module: Any, options: LoadingOptions) -> ModelHandle:
        """Probe the torch `module` at the data's image shape, and return a handle that runs it in this process.

        Raise InvalidInput if `options` has `model_options`, which apply only to a source.
        """
        from attack_client.remote.torch_modules.backend import open_module_backend  # They import torch.
        from attack_client.remote.torch_modules.conventions import ModuleOptions

        if options.model_options:
            raise InvalidInput(
                "model_options applies only to a source; got a torch module.",
                code="option_not_applicable",
                parameter="model_options",
                hint="Put defenses and preprocessing in the module, or use mean, std and size.",
            )
        shape = self.data.infer_image_shape(options.parse_size())
        module_options = ModuleOptions(options.mean, options.std, options.output, self.data.is_channels_last)
        read_examples = partial(self.data.read_labelled_images, shape)
        backend = self.stack.enter_context(
            open_module_backend(
                name, module, shape, module_options, read_examples, seed=self.seed, batch_size=self.batch_size
            )
        )
        gateway = Gateway(ExternalConnection("torch", lambda _: backend))
        source = f"torch module {type(module).__module__}.{type(module).__qualname__}"
        return ModelHandle(name, gateway, gateway.model(name), source=source)


def is_module(model: object) -> bool:
    """Return whether `model` is a torch module, without importing torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_source(model: object) -> bool:
    """Return whether `model` is something to load, such as "timm:resnet18", and not a served name or a model object.

    That is a path object, or a string that has a colon or a slash, ends in .onnx or .pt2, or names an existing file.
    """
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    return ":" in model or os.sep in model or model.lower().endswith(_SOURCE_SUFFIXES) or Path(model).is_file()


def unwrap_served_model(model: Model) -> Model:
    """Return the served model behind a module from `as_torch`, and any other `model` unchanged.

    An evaluation then queries the served model directly, so that its queries are tagged and reconciled.
    """
    served_model = vars(model).get("model") if type(model).__module__ == "attack_client.remote.torch_adapter" else None
    return served_model if isinstance(served_model, RemoteModel) else model


def get_model_name(model: Model) -> str:
    """Return the default name of `model` in results: its served name, its source's name, or a module's class name.

    Raise InvalidInput if it is no kind of model.
    """
    model = unwrap_served_model(model)
    if isinstance(model, RemoteModel):
        return model.description.name
    if isinstance(model, str | os.PathLike):
        return get_source_name(os.fspath(model)) if is_source(model) else str(model)
    if is_module(model):
        # torch.compile and torch.jit keep the user's class under these names.
        return str(getattr(model, "original_name", None) or type(getattr(model, "_orig_mod", model)).__name__)
    raise InvalidInput(
        f"a model must be a torch.nn.Module, a source string or a served model; got {type(model).__name__}.",
        code="unsupported_model_type",
        parameter="model",
        value=type(model).__name__,
        hint='For a gateway, pass gateway.model("NAME"). For a function, pass wrap(function, size=N).model("NAME").',
    )


def name_models(
    models: Model | Sequence[Model] | Mapping[str, Model], taken_names: Sequence[str] = ()
) -> dict[str, Model]:
    """Return `models` by name: a mapping's own keys, or else those of `get_model_name`.

    A default name that repeats, or is among `taken_names`, gets a suffix such as "-2".
    """
    if isinstance(models, Mapping):
        for model in models.values():
            get_model_name(model)
        return dict(models)
    models_by_name: dict[str, Model] = {}
    model_list: Sequence[Any] = models if isinstance(models, list | tuple) else [models]
    for number, model in enumerate(model_list, len(taken_names) + 1):
        name = get_model_name(model)
        models_by_name[f"{name}-{number}" if name in (*taken_names, *models_by_name) else name] = model
    return models_by_name


def select_device(model: Model) -> str:
    """Return the default device of a gradient attack's steps.

    It is "cuda:N" for a torch module on that GPU, "cpu" for any other local module, and "auto" for all other models.
    """
    if not is_module(unwrap_served_model(model)):
        return "auto"
    from attack_client.remote.backends.pytorch import get_module_device

    device = get_module_device(model)  # type: ignore[arg-type]
    return str(device) if device.type == "cuda" else "cpu"
