"""The schemes of external endpoints. A connector's module is imported only when its scheme is used."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from attack_client.remote.backends.gateway.tls import TlsConfig
from zoogate.errors import InvalidInput

if TYPE_CHECKING:
    from attack_client.remote.backends.external import ExternalConnection

API_FILE_PREFIX = "api:"
# By the prefix of the endpoint: a function in this package, from an `ExternalEndpoint` to an `ExternalConnection`.
_CONNECTORS = {
    "python:": "external:connect_to_python_module",
    "oip://": "open_inference:connect_to_open_inference",
    "oips://": "open_inference:connect_to_open_inference",
    "kserve+http://": "http.connectors:connect_to_url",
    "kserve+https://": "http.connectors:connect_to_url",
    "tfserving+http://": "http.connectors:connect_to_url",
    "tfserving+https://": "http.connectors:connect_to_url",
    API_FILE_PREFIX: "http.connectors:connect_to_api_file",
}


@dataclass(frozen=True)
class ExternalEndpoint:
    """The parts of `SCHEME://LOCATION?SETTINGS` or `SCHEME:LOCATION?SETTINGS`, and the arguments of `connect`."""

    address: str  # The endpoint without its settings.
    scheme: str
    location: str
    settings: Mapping[str, str]
    token: str = field(repr=False)
    retry_timeout: float
    tls: TlsConfig


def is_external_endpoint(endpoint: str) -> bool:
    """Return whether `endpoint` has a scheme, and so is not a gateway. python:50051 is a gateway on the host python."""
    prefix = _find_prefix(endpoint)
    if prefix:
        return not endpoint.removeprefix(prefix).partition(",")[0].isdecimal()
    return "://" in endpoint and not endpoint.startswith("unix:")


def validate_external_endpoint(endpoint: str) -> str:
    """Return the scheme prefix of `endpoint`, such as "oip://".

    Raise InvalidInput if it is unknown, or if the URL has user-info. The error omits the endpoint, which may contain a
    credential.
    """
    prefix = _find_prefix(endpoint)
    if not prefix:
        raise InvalidInput(
            "the endpoint's scheme does not name a supported protocol.",
            code="unknown_endpoint_scheme",
            parameter="--endpoint",
            hint=f"Begin it with one of {', '.join(_CONNECTORS)}. For a JSON API, describe it in a TOML file, and "
            "pass api:FILE.toml.",
        )
    if prefix.endswith("//") and "@" in endpoint.partition("?")[0]:
        raise InvalidInput(
            "the endpoint contains a user name or a password, which other users of this machine could read.",
            code="credentials_in_endpoint",
            parameter="--endpoint",
            hint="Put a bearer token in ZOOGATE_KEY_OIP. For other credentials, use an API file: api:FILE.toml.",
        )
    return prefix


def open_external_connection(endpoint: str, token: str, retry_timeout: float, tls: TlsConfig) -> ExternalConnection:
    """Return a connection to the external `endpoint`, from the connector that is registered for its scheme."""
    prefix = validate_external_endpoint(endpoint)
    address, _, query = endpoint.partition("?")
    settings = dict(parse_qsl(query, keep_blank_values=True))
    connect: Callable[[ExternalEndpoint], ExternalConnection] = resolve_name(f"{__package__}.{_CONNECTORS[prefix]}")
    scheme, location = prefix.partition(":")[0], address.removeprefix(prefix)
    return connect(ExternalEndpoint(address, scheme, location, settings, token, retry_timeout, tls))


def _find_prefix(endpoint: str) -> str | None:
    """Return the registered scheme prefix that `endpoint` begins with, or None."""
    return next((prefix for prefix in _CONNECTORS if endpoint.startswith(prefix)), None)
