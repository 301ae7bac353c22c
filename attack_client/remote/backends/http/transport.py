"""One HTTP exchange on a pooled connection: no redirect, no retry, and a response of bounded size and duration."""

import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from attack_client.remote.backends.gateway.tls import TlsConfig
from attack_client.remote.backends.http.credentials import install_log_filter, suppress_request_logs
from attack_client.remote.backends.http.limits import HttpLimits
from zoogate.errors import InvalidInput
from zoogate.tls import read_ca_certificates, read_key_pair

_READ_BYTES = 2**20
_MAX_ERROR_BODY_BYTES = 2**16


@dataclass(frozen=True)
class HttpRequest:
    path: str = field(repr=False)  # With its query string.
    body: bytes | None = field(default=None, repr=False)  # None for a GET request.
    content_type: str = "application/json"
    query_count: int = 0


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    is_truncated: bool  # The body exceeds its size limit, and the rest was not read.

    def parse_retry_after(self) -> float | None:
        """Return the seconds that Retry-After asks for, or None without a valid one.

        A date is relative to the server's clock, if it sends one.
        """
        text = self.headers.get("Retry-After", "").strip()
        if text.replace(".", "", 1).isdecimal():
            return float(text)
        retry_time = _parse_http_date(text)
        if retry_time is None:
            return None
        return max(retry_time - (_parse_http_date(self.headers.get("Date", "")) or time.time()), 0)


def parse_http_url(text: str) -> Url:
    """Parse an http or https URL, or raise InvalidInput. The error omits `text`, which may contain a credential."""
    with suppress(LocationParseError):
        url = parse_url(text)
        if url.scheme in ("http", "https") and url.host and not any(character in url.host for character in " ,${"):
            return url
    raise InvalidInput(
        "the URL is malformed.",
        code="invalid_url",
        parameter="url",
        hint="Write http:// or https://, the host, and optionally :PORT and a path.",
    )


def quote_segment(text: str) -> str:
    """Return `text` percent-encoded as one path segment, slashes included. A segment of only dots is escaped too."""
    return quote(text, safe="") if text.strip(".") else text.replace(".", "%252E")


def format_origin(url: Url) -> str:
    """Return the scheme, host and port of `url`, which are the only parts that may be shown."""
    return Url(url.scheme, host=url.host, port=url.port).url


class HttpTransport:
    """A pool of connections to the origin of `url`, which is the only one that it contacts. Thread-safe."""

    def __init__(self, url: Url, headers: Mapping[str, str], limits: HttpLimits, tls: TlsConfig) -> None:
        """Create a connection pool to the origin of `url`, without retries, and install the log filter."""
        install_log_filter()
        self._headers, self._timeout = headers, limits.timeout
        options = {"maxsize": limits.concurrency, "timeout": limits.timeout, "retries": False}
        self._pool = _create_pool_manager(url, tls, options).connection_from_url(format_origin(url))

    def close(self) -> None:
        self._pool.close()

    def send_request(self, request: HttpRequest, max_response_bytes: int) -> HttpResponse:
        """Send `request` once, as a POST if it has a body and else a GET, and return the response of any status.

        A body over `max_response_bytes`, or 64 KiB unless the status is 2xx, is marked `is_truncated`. Raise urllib3's
        HTTPError, or TimeoutError, if no complete response arrives.
        """
        deadline = time.monotonic() + self._timeout
        headers = urllib3.HTTPHeaderDict({"Accept": "application/json", "User-Agent": "zoogate"})
        if request.body is not None:
            headers["Content-Type"] = request.content_type
        headers.update(self._headers)
        method = "GET" if request.body is None else "POST"
        with suppress_request_logs():
            response = self._pool.urlopen(
                method,
                request.path,
                request.body,
                headers,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
            )
        max_bytes = max_response_bytes if response.status < 300 else _MAX_ERROR_BODY_BYTES
        try:
            body = _read_body(response, max_bytes, deadline)
        finally:
            response.close()  # A connection whose response was read to its end has already returned to the pool.
            response.release_conn()
        return HttpResponse(response.status, response.headers, body, is_truncated=len(body) > max_bytes)


def _read_body(response: urllib3.BaseHTTPResponse, max_bytes: int, deadline: float) -> bytes:
    """Return the decoded body, of which at most one chunk is read past `max_bytes`.

    Raise TimeoutError once the monotonic clock passes `deadline`.
    """
    body = bytearray()
    while len(body) <= max_bytes:
        chunk = response.read1(_READ_BYTES)
        if not chunk:
            break
        body += chunk
        if time.monotonic() > deadline:
            raise TimeoutError("the response took longer than `timeout`")
    return bytes(body)


def _create_pool_manager(url: Url, tls: TlsConfig, options: dict[str, Any]) -> urllib3.PoolManager:
    """Return the connection pools for `url`, with urllib3's `options`.

    HTTPS_PROXY applies to https, which is tunnelled. Plain http never uses a proxy, which could read it.
    """
    if url.scheme == "http":
        return urllib3.PoolManager(**options)
    options = options | {"ssl_context": _create_ssl_context(tls)}
    proxy = getproxies().get("https")
    if not proxy or proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager(**options)
    proxy_url = parse_http_url(proxy if "://" in proxy else f"http://{proxy}")
    proxy_headers = urllib3.make_headers(proxy_basic_auth=unquote(proxy_url.auth)) if proxy_url.auth else None
    return urllib3.ProxyManager(format_origin(proxy_url), proxy_headers=proxy_headers, **options)


def _create_ssl_context(tls: TlsConfig) -> ssl.SSLContext:
    """Return a client context that trusts the system's authorities and `tls.ca`, and presents any `tls.cert`.

    Both are trusted because one suite can have a gateway and a public API.
    """
    context = ssl.create_default_context()
    if tls.ca:
        read_ca_certificates(tls.ca, "ZOOGATE_TLS_CA")
        context.load_verify_locations(tls.ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As in gRPC, a private authority may lack key usage.
    if tls.cert or tls.key:
        read_key_pair(tls.cert, tls.key, "ZOOGATE_TLS_CERT", "ZOOGATE_TLS_KEY")
        context.load_cert_chain(str(tls.cert), tls.key)
    return context


def _parse_http_date(text: str) -> float | None:
    """Return the Unix time of `text`, or None if it is not a date. HTTP dates without a zone are in UTC."""
    try:
        date = parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
