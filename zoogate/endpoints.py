"""Gateway addresses: HOST:PORT or unix:PATH, separated by commas if there are replicas."""

from collections.abc import Mapping
from ipaddress import ip_address

from zoogate.errors import InvalidInput

DEFAULT_ENDPOINT = "127.0.0.1:50051"
DEFAULT_KEY_VARIABLE = "ZOOGATE_KEY"  # The environment variable for the gateway's token.
EXTERNAL_KEY_VARIABLE = "ZOOGATE_KEY_OIP"  # For external servers, which must not receive the gateway's token.
_GATEWAY_VARIABLE_PREFIXES = ("ZOOGATE_KEY", "ZOOGATE_LEDGER", "ZOOGATE_TLS")


def validate_endpoint(endpoint: str) -> str:
    """Return `endpoint` if it is a single HOST:PORT or unix:PATH, and otherwise raise InvalidInput."""
    host, _, port = endpoint.rpartition(":")
    has_valid_host = bool(host) and set(host).isdisjoint("/,@ ") and (":" not in host or host.startswith("["))
    has_valid_port = port.isdecimal() and int(port) < 2**16
    has_socket_path = endpoint.startswith("unix:") and endpoint != "unix:"
    if has_socket_path or (has_valid_host and has_valid_port):
        return endpoint
    raise InvalidInput(
        f"{endpoint!r} is not an address.",
        code="invalid_address",
        value=endpoint,
        hint=f"Write HOST:PORT, such as {DEFAULT_ENDPOINT}, or unix:PATH.",
    )


def parse_replicas(endpoint: str) -> list[str]:
    """Return the comma-separated addresses in `endpoint`. Raise InvalidInput if one is malformed."""
    return [validate_endpoint(address.strip()) for address in endpoint.split(",")]


def is_local_endpoint(endpoint: str) -> bool:
    """Return whether every replica in `endpoint` is a loopback address or a Unix socket."""
    return all(map(_is_loopback, parse_replicas(endpoint)))


def _is_loopback(address: str) -> bool:
    """Return whether `address` is unix:PATH, or HOST:PORT with localhost or a loopback IP address as its host."""
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        return address.startswith("unix:") or host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def remove_gateway_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the user's ledger, key and TLS settings, which a temporary gateway must not use."""
    return {name: value for name, value in environment.items() if not name.startswith(_GATEWAY_VARIABLE_PREFIXES)}
