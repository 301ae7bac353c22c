"""Opens the model that a stored run attacked: on its gateway, or from its source on a local server."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from attack_client.audit.ledger_sources import select_credentials
from attack_client.connections import connect
from attack_client.jobs.base import ModelHandle
from attack_client.remote.backends.schemes import is_external_endpoint
from attack_client.remote.gateway import Gateway
from attack_client.remote.local_server import connect_to_local_server, make_zoo_names, run_local_server
from attack_client.remote.local_sources import LocalSource, read_local_sources
from attack_client.remote.tokens import read_token_variable
from attack_client.storage.directories import OutputDirectory, RunDirectory
from attack_client.storage.manifest import RunManifest
from zoogate.errors import InvalidInput
from zoogate.model_options import ModelOptions

_NPZ_HINT = "Or use --format npz, which needs no model."


@dataclass(frozen=True)
class ModelLocation:
    """What the user says about the model, in addition to what the run recorded."""

    endpoint: str | None = None
    token: str | None = field(default=None, repr=False)
    is_local: bool = False  # Permits a recorded source that runs code.
    source: str | None = None  # Replaces the recorded source, and `model_options` its options.
    model_options: ModelOptions = field(default_factory=ModelOptions)


@contextmanager
def open_recorded_model(
    location: ModelLocation, directory: OutputDirectory, manifest: RunManifest, queries: RunDirectory
) -> Iterator[ModelHandle]:
    """Yield a handle of the victim of `manifest`, a run of `directory`.

    It connects to the recorded gateway, starts a local server whose ledger is kept in `queries`, or connects to the
    external endpoint of `location`. Raise InvalidInput if none applies, as for a torch module.
    """
    name = manifest.identity.model
    if isinstance(directory, RunDirectory):
        directory = directory.find_study() or directory
    if location.source and (manifest.gateways or not manifest.public_key):
        raise _create_unavailable_error(f"{name!r} was not served with --local", "Omit --local and its options.")
    with ExitStack() as stack:
        if manifest.gateways:
            yield find_model(_connect_to_gateways(location, directory, manifest, stack), manifest)
        elif manifest.public_key:  # Only a local server has a ledger and no recorded endpoint.
            sources = _select_sources(location, directory, name)
            server = stack.enter_context(run_local_server(queries.local_server_home))
            for source in sources:
                server.add_model(source.name, source.source, source.options)
            gateway = stack.enter_context(connect_to_local_server(server.endpoint, server.token))
            yield find_model([gateway], manifest, is_local=True)
        elif location.endpoint and is_external_endpoint(location.endpoint):
            gateway = stack.enter_context(connect(location.endpoint, location.token))
            yield ModelHandle(name, gateway, gateway.model(name))
        else:
            raise _create_unavailable_error(
                f"{name!r} was not on a gateway ({manifest.source or 'an external model'})",
                "For a torch module or a function, call `export_examples(DIR, OUT, model=...)` in Python. "
                "For an external server, pass its --endpoint.",
            )


def create_changed_model_error(manifest: RunManifest) -> InvalidInput:
    """Return the error for a model whose fingerprint is not the one in `manifest`."""
    return InvalidInput(
        f"the model is not the {manifest.identity.model!r} that the run attacked: "
        f"it does not have the fingerprint {manifest.identity.fingerprint}.",
        code="model_changed",
        parameter="--model",
        value=manifest.identity.model,
        hint=f"Use the same weights, defenses and preprocessing options, and a key that may query them. {_NPZ_HINT}",
    )


def _connect_to_gateways(
    location: ModelLocation, directory: OutputDirectory, manifest: RunManifest, stack: ExitStack
) -> list[Gateway]:
    """Connect to the run's gateway with each key that a study used there.

    The connections are closed with `stack`. Raise an error if no credentials match that gateway.
    """
    endpoint = manifest.gateways[0].endpoint
    references = [reference for reference in directory.read_manifest().gateways if reference.endpoint == endpoint]
    endpoints = [location.endpoint] if location.endpoint else []
    tokens = [location.token or read_token_variable()]
    credentials = list(select_credentials(references or manifest.gateways, endpoints, tokens))
    if not credentials:
        raise _create_unavailable_error(
            f"{manifest.identity.model!r} is on the gateway {endpoint}",
            f"Pass --endpoint {endpoint}, and set the variable that holds its key.",
        )
    usable_credentials = [(endpoint, token) for endpoint, token in credentials if token] or credentials
    return [stack.enter_context(connect(endpoint, token)) for endpoint, token in usable_credentials]


def find_model(gateways: Sequence[Gateway], manifest: RunManifest, is_local: bool = False) -> ModelHandle:
    """Return the model of `gateways` with the run's fingerprint.

    Raise InvalidInput if there is none. Its name is ignored, since a suite may have served it under another. `is_local`
    marks the handle as one of a `--local` server.
    """
    for gateway in gateways:
        for metadata in gateway.list_models():
            if metadata.fingerprint == manifest.identity.fingerprint:
                return ModelHandle(manifest.identity.model, gateway, gateway.model(metadata.name), is_local)
    raise create_changed_model_error(manifest)


def _select_sources(location: ModelLocation, directory: OutputDirectory, name: str) -> list[LocalSource]:
    """Return the sources to add to a local server for the model `name`, each after the models that it wraps.

    Raise InvalidInput if none is recorded, or if one runs code without --local: results may come from anyone.
    """
    (zoo_name,) = make_zoo_names([name])
    if location.source:
        return [LocalSource(zoo_name, location.source, [*location.model_options.format_arguments(), "--expose=scores"])]
    records = read_local_sources(directory.local_server_home)
    # A model whose valid name was taken got a number.
    names = [record for record in records if re.fullmatch(rf"{re.escape(zoo_name)}(-\d+)?", record)]
    for selected_name in names:
        names += [base for base in records[selected_name].base_names if base in records and base not in names]
    sources = _order_by_dependency([records[selected_name] for selected_name in names])
    if not sources:
        raise _create_unavailable_error(
            f"the source of {name!r} is not recorded", "Pass --local --model SOURCE, with the model's options."
        )
    for source in sources:
        if not (location.is_local or source.is_data_only):
            raise _create_unavailable_error(
                f"loading {name!r} from {' '.join([source.source, *source.options])} can run code",
                "Pass --local to permit that.",
            )
    return sources


def _order_by_dependency(sources: Sequence[LocalSource]) -> list[LocalSource]:
    """Return `sources`, each after its base models. A cycle gives an empty list."""
    sources_by_name = {source.name: source for source in sources}
    try:
        names = list(TopologicalSorter({source.name: source.base_names for source in sources}).static_order())
    except CycleError:  # Only a damaged record has one.
        return []
    return [sources_by_name[name] for name in names if name in sources_by_name]


def _create_unavailable_error(cause: str, hint: str) -> InvalidInput:
    """Return the error for a PNG export whose model cannot be opened, because of `cause`."""
    return InvalidInput(
        f"a PNG is verified on the model after rounding, and {cause}.",
        code="model_required",
        parameter="--model",
        hint=f"{hint} {_NPZ_HINT}",
    )
