"""Reads and validates PEM files for TLS, because gRPC does not report why it rejects one."""

import ssl
from pathlib import Path

from zoogate.errors import InvalidInput


def read_ca_certificates(path: Path, parameter: str) -> bytes:
    """Return the PEM certificates in `path`. `parameter` is the option or variable that errors name.

    Raise InvalidInput if there are none.
    """
    pem = path.read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InvalidInput(
            f"{parameter} {path} contains no certificate.",
            code="invalid_ca_certificate",
            parameter=parameter,
            value=path,
            hint="Pass the certificate authority's certificate, as a PEM file.",
        ) from None
    return pem


def read_key_pair(
    certificate_path: Path | None, key_path: Path | None, certificate_parameter: str, key_parameter: str
) -> tuple[bytes, bytes]:
    """Return the PEM private key and then the certificate chain, which is the reverse of the parameters' order.

    Raise InvalidInput if a path is None, or the files do not match. The error names `certificate_parameter` and
    `key_parameter`, the options or variables that gave the paths.
    """
    if not (certificate_path and key_path):
        raise InvalidInput(
            f"TLS needs both {certificate_parameter} and {key_parameter}.",
            code="incomplete_key_pair",
            parameter=key_parameter if certificate_path else certificate_parameter,
        )
    key_pair = key_path.read_bytes(), certificate_path.read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, password="")
    except ssl.SSLError:
        raise InvalidInput(
            f"{key_parameter} {key_path} is not the private key of {certificate_parameter} {certificate_path}.",
            code="key_pair_mismatch",
            parameter=key_parameter,
            value=key_path,
            hint="Pass a matching pair of PEM files, without a passphrase.",
        ) from None
    return key_pair
