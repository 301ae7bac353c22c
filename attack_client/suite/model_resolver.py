"""Resolves each model of a suite to an address: on a running server, or on a local server started for the study."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from attack_client.remote.backends.schemes import API_FILE_PREFIX, is_external_endpoint, validate_external_endpoint
from attack_client.remote.local_server import run_local_server
from attack_client.remote.tokens import read_token_variable
from attack_client.suite.loader import SuiteFile
from attack_client.suite.local_models import LocalModelLoader
from attack_client.suite.overrides import ConnectionOptions
from attack_client.suite.schema import ModelEntry
from zoogate.endpoints import (
    DEFAULT_ENDPOINT,
    DEFAULT_KEY_VARIABLE,
    EXTERNAL_KEY_VARIABLE,
    is_local_endpoint,
)
from zoogate.errors import BadKey, InvalidInput


@dataclass(frozen=True)
class ModelAddress:
    endpoint: str
    token: str = field(repr=False)
    served_name: str
    token_variable: str | None = None  # The environment variable that holds `token`, if there is one.
    is_local: bool = False  # The server was started for this study.
    source: str = ""  # What that server loaded the model from.


@dataclass(frozen=True)
class ResolvedModels:
    addresses: dict[str, ModelAddress]
    unavailable_models: dict[str, str]  # The reason for each optional model that could not be loaded.


@contextmanager
def resolve_models(
    file: SuiteFile, models: Mapping[int, ModelEntry], connection: ConnectionOptions, local_server_home: Path
) -> Iterator[ResolvedModels]:
    """Yield the address of each of `models` by name, and why any is unavailable. `models` is keyed by index in `file`.

    Those in `connection.open_models` are omitted. With `connection.local`, those with a source and no endpoint are
    added to a local server in `local_server_home`, which runs until the exit.
    """
    addresses = {}
    local_models = {}
    for index, model in models.items():
        if model.name in connection.open_models:
            continue
        if connection.local and model.source and not model.endpoint:
            local_models[index] = model
            continue
        with file.locate_errors("models", index):
            addresses[model.name] = _resolve_served_model(model, connection, file.directory)
    if not local_models:
        yield ResolvedModels(addresses, {})
        return
    with run_local_server(local_server_home) as server:
        loader = LocalModelLoader(file, local_models, server, connection.weights_directory or file.directory)
        unavailable_models = loader.add_models()
        sources = {model.name: model.source or "" for model in local_models.values()}
        for name, zoo_name in loader.zoo_names.items():
            if name not in unavailable_models:
                addresses[name] = ModelAddress(
                    server.endpoint, server.token, zoo_name, is_local=True, source=sources[name]
                )
        yield ResolvedModels(addresses, unavailable_models)


def _resolve_served_model(model: ModelEntry, connection: ConnectionOptions, suite_directory: Path) -> ModelAddress:
    """Return the endpoint and the token of a model that is not served locally.

    Raise BadKey if a gateway's token is missing, and InvalidInput if the suite would send the default token to another
    host.
    """
    default_endpoint = connection.endpoint or DEFAULT_ENDPOINT
    endpoint = model.endpoint or default_endpoint
    if is_external_endpoint(endpoint):
        if validate_external_endpoint(endpoint) == API_FILE_PREFIX and endpoint != connection.endpoint:
            endpoint = f"{API_FILE_PREFIX}{suite_directory / Path(endpoint.removeprefix(API_FILE_PREFIX)).expanduser()}"
        return _resolve_external_model(model, endpoint, connection)
    uses_default_key = model.key == DEFAULT_KEY_VARIABLE
    # An untrusted suite must not be able to send the default token to a host of its choice.
    if uses_default_key and endpoint != default_endpoint and not is_local_endpoint(endpoint):
        raise InvalidInput(
            f"{model.name!r} is on another host ({endpoint}), so it cannot use the token in {DEFAULT_KEY_VARIABLE}.",
            code="token_variable_required",
            parameter="endpoint",
            hint=f'Name a separate variable for its token: key = "{DEFAULT_KEY_VARIABLE}_B".',
        )
    token = connection.token if uses_default_key and connection.token else read_token_variable(model.key)
    if not token:
        alternative = ", or pass --local to serve the model from its source" if model.source else ""
        raise BadKey(
            f"there is no API key for {model.name!r}.",
            code="missing_token",
            value=model.name,
            hint=f"Set {model.key} to the key's token{alternative}.",
        )
    return ModelAddress(endpoint, token, model.served_name, model.key)


def _resolve_external_model(model: ModelEntry, endpoint: str, connection: ConnectionOptions) -> ModelAddress:
    """Return the address and token of a model outside zoogate.

    An untrusted suite must not import code, or send a token that it does not name. So a `python:` endpoint raises
    InvalidInput unless it is from the command line.
    """
    is_from_command_line = endpoint == connection.endpoint
    if endpoint.startswith("python:") and not is_from_command_line:
        raise InvalidInput(
            f"a suite cannot name a Python module as an endpoint; got {endpoint}.",
            code="python_endpoint_not_allowed",
            value=endpoint,
            hint=f"Pass --endpoint {endpoint}.",
        )
    if model.key != DEFAULT_KEY_VARIABLE:
        return ModelAddress(endpoint, read_token_variable(model.key), model.served_name, model.key)
    if not is_from_command_line:
        return ModelAddress(endpoint, "", model.served_name)
    token = connection.token or read_token_variable(EXTERNAL_KEY_VARIABLE)
    return ModelAddress(endpoint, token, model.served_name, EXTERNAL_KEY_VARIABLE)
