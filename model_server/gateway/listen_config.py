"""The address and the TLS configuration of the gRPC server."""

import logging
import socket
from dataclasses import dataclass
from pathlib import Path

import grpc

from zoogate.endpoints import is_local_endpoint, validate_endpoint
from zoogate.errors import InvalidInput
from zoogate.tls import read_ca_certificates, read_key_pair

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListenConfig:
    address: str
    certificate: Path | None = None
    private_key: Path | None = None
    client_ca: Path | None = None  # If set, each client needs a certificate from this authority (mutual TLS).
    behind_proxy: bool = False

    @property
    def tls_files(self) -> list[Path]:
        """The paths that are set, of `certificate`, `private_key` and `client_ca`. It is empty for plaintext."""
        return [path for path in (self.certificate, self.private_key, self.client_ca) if path]

    def create_credentials(self) -> grpc.ServerCredentials | None:
        """Return the TLS credentials, or None for plaintext, which needs a local address or `behind_proxy`.

        Without either, raise InvalidInput.
        """
        validate_endpoint(self.address)
        if self.tls_files:
            loader = _CertificateLoader(self)
            return grpc.dynamic_ssl_server_credentials(
                loader.load_certificates(),
                loader.reload_if_changed,  # type: ignore[arg-type]  # The stub omits the documented None result.
                require_client_authentication=bool(self.client_ca),
            )
        if not (self.behind_proxy or is_local_endpoint(self.address)):
            raise InvalidInput(
                f"--listen {self.address} is reachable from other machines, so tokens would be sent in plaintext.",
                code="tls_required",
                parameter="--listen",
                value=self.address,
                hint="Pass --tls-cert and --tls-key, or --behind-proxy if a proxy terminates TLS and nothing else can "
                "reach this port.",
            )
        return None

    def bind_server(self, server: grpc.Server) -> str:
        """Bind `server` to the address, with TLS if it is configured. Return the address, with the assigned port.

        Raise InvalidInput if it cannot be bound, as when a running server has the Unix socket.
        """
        credentials = self.create_credentials()
        is_unix_socket = self.address.startswith("unix:")
        # gRPC would delete the socket file of a running server, and bind its path.
        if is_unix_socket and _is_unix_socket_in_use(self.address.removeprefix("unix:")):
            raise self._create_bind_error()
        try:
            if credentials:
                port = server.add_secure_port(self.address, credentials)
            else:
                port = server.add_insecure_port(self.address)
        except RuntimeError:
            raise self._create_bind_error() from None
        host, _, _ = self.address.rpartition(":")
        return self.address if is_unix_socket else f"{host}:{port}"

    def _create_bind_error(self) -> InvalidInput:
        """Return the error for a --listen address that is in use or belongs to another machine."""
        return InvalidInput(
            f"cannot listen on {self.address}: it is in use, or is not an address of this machine.",
            code="address_unavailable",
            parameter="--listen",
            value=self.address,
            hint="Choose another with --listen.",
        )


class _CertificateLoader:
    """Reads the TLS files again when they change, so that a certificate can be rotated without a restart."""

    def __init__(self, config: ListenConfig) -> None:
        self._config = config
        self._file_versions = self._get_file_versions()

    def load_certificates(self) -> grpc.ServerCertificateConfiguration:
        """Read the key pair and any client authority. Raise InvalidInput if a file is unusable."""
        config = self._config
        key_pair = read_key_pair(config.certificate, config.private_key, "--tls-cert", "--tls-key")
        client_ca = read_ca_certificates(config.client_ca, "--tls-client-ca") if config.client_ca else None
        return grpc.ssl_server_certificate_configuration([key_pair], client_ca)

    def reload_if_changed(self) -> grpc.ServerCertificateConfiguration | None:
        """Return new certificates, or None to keep the current ones. gRPC calls this before each handshake."""
        file_versions = self._get_file_versions()
        if file_versions == self._file_versions:
            return None
        self._file_versions = file_versions
        try:
            certificates = self.load_certificates()
        except (InvalidInput, OSError) as error:  # For example, the certificate is replaced but not yet its key.
            log.error("certificates not reloaded", extra={"fields": {"cause": str(error)}})
            return None
        log.info("certificates reloaded")
        return certificates

    def _get_file_versions(self) -> list[tuple[int, int, int] | None]:
        """Return the version of each TLS file, with None for one that cannot be read."""
        return [_get_file_version(path) for path in self._config.tls_files]


def _get_file_version(path: Path) -> tuple[int, int, int] | None:
    """Return the inode, change time and size of `path`, which differ after any change; None if it is unreadable."""
    try:
        file_status = path.stat()
    except OSError:
        return None
    return file_status.st_ino, file_status.st_ctime_ns, file_status.st_size  # The ctime also reflects a chmod.


def _is_unix_socket_in_use(path: str) -> bool:
    """Return whether a process accepts connections on the Unix socket at `path`."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0
