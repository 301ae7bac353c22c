"""The HTTP server for `--metrics`: /metrics, /livez and /readyz."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from zoogate.endpoints import validate_endpoint
from zoogate.errors import InvalidInput

_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.05


class _SilentRequestHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class _IPv6Server(ThreadingWSGIServer):
    address_family = socket.AF_INET6


@contextmanager
def run_metrics_server(address: str, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Serve on `address` until the block ends. Yield the address, with port 0 replaced by the assigned port.

    Raise InvalidInput for a Unix socket, or an address that cannot be bound.
    """
    if address.startswith("unix:"):
        raise InvalidInput(
            f"--metrics must be HOST:PORT; got {address!r}.",
            code="invalid_metrics_address",
            parameter="--metrics",
            value=address,
            hint="For example, write 127.0.0.1:9464.",
        )
    host, _, port = validate_endpoint(address).rpartition(":")
    server_class = _IPv6Server if ":" in host else ThreadingWSGIServer
    try:
        server = make_server(host.strip("[]"), int(port), _create_app(is_ready), server_class, _SilentRequestHandler)
    except OSError as error:
        raise InvalidInput(
            f"cannot listen on --metrics {address}: {error.strerror}.",
            code="address_unavailable",
            parameter="--metrics",
            value=address,
            hint="Choose another address.",
        ) from None
    Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_SECONDS,), daemon=True).start()
    try:
        yield f"{host}:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def _create_app(is_ready: Callable[[], bool]) -> WSGIApplication:
    """Return the WSGI application for /metrics, /livez and /readyz. /readyz is 503 while `is_ready` returns False."""
    metrics_app: WSGIApplication = make_wsgi_app()

    def handle_request(environment: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Answer /metrics, /livez and /readyz, and any other path with 404."""
        match environment["PATH_INFO"]:
            case "/metrics":
                return metrics_app(environment, start_response)
            case "/livez":
                status = "200 OK"
            case "/readyz":
                status = "200 OK" if is_ready() else "503 Service Unavailable"
            case _:
                status = "404 Not Found"
        start_response(status, [])
        return [f"{status}\n".encode()]

    return handle_request
