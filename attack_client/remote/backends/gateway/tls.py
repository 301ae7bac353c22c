"""Opens a gRPC connection. One that carries a token to another machine always has TLS."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from threading import Thread

import grpc

from zoogate.endpoints import is_local_endpoint
from zoogate.limits import MESSAGE_SIZE_OPTIONS
from zoogate.tls import read_ca_certificates, read_key_pair

_CLOSE_TIMEOUT_SECONDS = 1
_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.enable_retries", 0),  # `Channel` retries. gRPC's own retries would keep a copy of each request.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
]
_KEEPALIVE_OPTIONS = [
    # A call has no deadline, since a large one may take minutes. Pings notice a server that has vanished.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class TlsConfig:
    """PEM files. With any of them, a connection within this machine has TLS too."""

    ca: Path | None = None  # Without it, the public authorities.
    cert: Path | None = None
    key: Path | None = None

    @staticmethod
    def from_arguments(**arguments: str | Path | None) -> TlsConfig:
        """Return the paths `ca`, `cert` and `key` from `arguments`, or else from ZOOGATE_TLS_CA, _CERT and _KEY."""
        names = [field.name for field in fields(TlsConfig)]
        paths = {name: arguments.get(name) or os.environ.get(_get_variable_name(name)) for name in names}
        return TlsConfig(**{name: Path(path).expanduser() for name, path in paths.items() if path})

    def is_used_for(self, address: str) -> bool:
        """Return whether a connection to `address` has TLS: always to another host, and else if a file is set."""
        return self != TlsConfig() or not is_local_endpoint(address)

    def load_credentials(self) -> grpc.ChannelCredentials:
        """Read the PEM files, and return gRPC's credentials; with a client certificate if `cert` or `key` is set."""
        roots = read_ca_certificates(self.ca, _get_variable_name("ca")) if self.ca else None
        if not (self.cert or self.key):
            return grpc.ssl_channel_credentials(roots)
        pair = read_key_pair(self.cert, self.key, _get_variable_name("cert"), _get_variable_name("key"))
        return grpc.ssl_channel_credentials(roots, *pair)


def _get_variable_name(name: str) -> str:
    """Return the environment variable of the field `name`, such as ZOOGATE_TLS_CA."""
    return f"ZOOGATE_TLS_{name.upper()}"


def open_channel(address: str, tls: TlsConfig | None, keepalive: bool = True) -> grpc.Channel:
    """Return a gRPC channel to `address`, which connects on first use; without TLS if `tls` is None.

    `keepalive` sends pings that detect a lost server. A gRPC server with default settings drops a client that sends
    them.
    """
    is_local = is_local_endpoint(address)
    # A name may stand for several replicas.
    options = [*_OPTIONS, ("grpc.enable_http_proxy", 0) if is_local else ("grpc.lb_policy_name", "round_robin")]
    options += _KEEPALIVE_OPTIONS if keepalive else []
    if tls:
        return grpc.secure_channel(address, tls.load_credentials(), options)
    return grpc.insecure_channel(address, options)


def close_channel(channel: grpc.Channel) -> None:
    """Close `channel`, waiting at most `_CLOSE_TIMEOUT_SECONDS`."""
    # After a Ctrl-C between the start of a call and that of the thread that polls it, gRPC's close never returns.
    closing_thread = Thread(target=channel.close, daemon=True)
    closing_thread.start()
    closing_thread.join(_CLOSE_TIMEOUT_SECONDS)


def diagnose_tls_error(error: grpc.RpcError, uses_tls: bool) -> str:
    """Return a hint with the TLS-related cause of a failed connection, or "" if gRPC's message shows none."""
    cause = (error.details() or "").lower()
    if "certificate_verify_failed" in cause:
        return "Its certificate has expired, or has an unknown authority: ZOOGATE_TLS_CA must name the operator's."
    if "hostname verification" in cause or "not in peer certificate" in cause:
        return "Its certificate is for another name. Use the name that the operator gave."
    if "wrong_version_number" in cause:
        return (
            "It has no TLS, so the key was not sent. Give the server --tls-cert; or, on its host, unset ZOOGATE_TLS_*."
        )
    if not any(word in cause for word in ("closed", "reset", "broken pipe", "alert", "handshake", "end of tcp")):
        return ""
    if uses_tls:
        return (
            "The server closed the connection. It may require a client certificate from its own authority, in "
            "ZOOGATE_TLS_CERT and ZOOGATE_TLS_KEY."
        )
    return "The server closed the connection. If it has TLS, set ZOOGATE_TLS_CA to its authority's certificate."
