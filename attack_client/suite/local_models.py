"""Adds the models of a suite to a local server from their sources."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attack_client.remote.local_server import LocalServer, make_zoo_names
from attack_client.suite.loader import SuiteFile
from attack_client.suite.schema import ModelEntry
from zoogate.errors import InvalidInput, suggest_choices

_HUB_PREFIXES = ("timm:", "torchvision:", "hf:", "robustbench:")
_PATH_OPTIONS = ("weights", "class-names")
_FORBIDDEN_OPTIONS = ("home", "check", "help")
_MAX_CONCURRENT_IMPORTS = 2


class LocalModelLoader:
    """Runs `model-server add` for `models`, which are keyed by index in `file`. Paths are relative to `directory`."""

    def __init__(self, file: SuiteFile, models: Mapping[int, ModelEntry], server: LocalServer, directory: Path) -> None:
        """Assign a zoo name to each of `models`, without adding any to `server`. Their paths are under `directory`."""
        self._file = file
        self._models = models
        self._server = server
        self._directory = directory
        self._unavailable_models: dict[str, str] = {}
        names = [model.name for model in models.values()]
        self.zoo_names = dict(zip(names, make_zoo_names(names), strict=True))

    def add_models(self) -> dict[str, str]:
        """Add every model to the server, and return the reason by name for each that is unavailable.

        That is an optional model that cannot be loaded, or one whose base is unavailable. Any other failure is raised.
        """
        independent_indices = [index for index, model in self._models.items() if not model.base_names]
        with ThreadPoolExecutor(_MAX_CONCURRENT_IMPORTS) as pool:
            list(pool.map(self._add_model_by_index, independent_indices))
        for index, model in self._models.items():
            if model.base_names:
                self._add_model_by_index(index)
        return self._unavailable_models

    def _add_model_by_index(self, index: int) -> None:
        """Add the model at `index` of the suite, or record why it is unavailable. An error names its line."""
        model = self._models[index]
        with self._file.locate_errors("models", index, search_term=model.name):
            unavailable_reason = self._try_add_model(model)
        if unavailable_reason:
            self._unavailable_models[model.name] = unavailable_reason

    def _try_add_model(self, model: ModelEntry) -> str | None:
        """Add `model` to the server and return None, or return why it is unavailable.

        It is unavailable if a base is, or if it is optional and lacks a file or fails to load from a hub. Raise
        InvalidInput for an unknown base, or any other failure to load.
        """
        options = _normalize_options(model)
        for base_name in model.base_names:
            if base_name not in self.zoo_names:
                raise InvalidInput(
                    f"the base {base_name!r} is not a model of the suite that has a `source`.",
                    code="unknown_model",
                    value=base_name,
                    hint=suggest_choices(base_name, self.zoo_names),
                )
            if base_name in self._unavailable_models:
                return f"its base model {base_name!r} is unavailable"

        option_paths = {name: self._directory / str(options[name]) for name in _PATH_OPTIONS if name in options}
        required_paths = list(option_paths.values())
        source = model.source or ""
        if model.base_names:
            source = "zoo:" + ",".join(self.zoo_names[name] for name in model.base_names)
        elif not source.startswith((*_HUB_PREFIXES, "python:")):
            required_paths.append(self._directory / source)
            source = str(self._directory / source)
        missing_paths = [path for path in required_paths if not path.exists()]
        if model.optional and missing_paths:
            return f"its file {missing_paths[0].name} was not supplied"

        arguments = [
            f"--expose={model.expose}",
            *(_format_option(name, value) for name, value in (options | option_paths).items()),
            *(f"--defense={defense}" for defense in model.defenses),
        ]
        try:
            self._server.add_model(self.zoo_names[model.name], source, arguments)
        except InvalidInput as error:
            if model.optional and source.startswith(_HUB_PREFIXES):
                return error.message.removesuffix(".")
            raise
        return None


def _normalize_options(model: ModelEntry) -> dict[str, object]:
    """Return the model's `options`, `top_k` and `decimals` by the option names of `model-server add`, without "--".

    Raise InvalidInput for `home`, `check` or `help`, or a prefix of one.
    """
    values = {**model.options, **model.output_policy.to_fields()}
    options: dict[str, object] = {name.lower().replace("_", "-"): value for name, value in values.items()}
    for name in options:
        if any(forbidden_name.startswith(name) for forbidden_name in _FORBIDDEN_OPTIONS):
            raise InvalidInput(
                f"a suite cannot set the option {name!r} of `model-server add`.",
                code="option_not_allowed",
                value=name,
                hint="Remove it.",
            )
    return options


def _format_option(name: str, value: object) -> str:
    """Return one argument of `model-server add`: `--name`, `--no-name`, or `--name=value` with commas for a list."""
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"--{name}={value}"
