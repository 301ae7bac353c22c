"""The shared-memory connections to one replica on this host. Where none can be opened, a query goes over gRPC."""

import os
import secrets
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from math import ceil, inf
from threading import Lock
from typing import Any
from weakref import WeakSet

import grpc

from zoogate.endpoints import is_local_endpoint
from zoogate.errors import InvalidInput
from zoogate.shared_memory import OFFER_TIMEOUT_SECONDS, SUPPORTED, SharedMemoryConnection, get_socket_address
from zoogate.v1 import gateway_pb2 as pb

_BUFFER_SIZE_STEP, _MAX_IDLE_CONNECTIONS = 2 * 2**20, 32
_RETRY_SECONDS, _RETRY_AT_LIMIT_SECONDS, _HEALTH_CHECK_SECONDS = 5, 0.2, 20

type GrpcCall = Callable[[str, bytes, float], Any]  # Takes the method, the serialized request and a timeout.


class SharedMemoryPool:
    def __init__(self, address: str, call: GrpcCall) -> None:
        """Start an empty pool, which is enabled only for a local `address` on Linux.

        `call(method, payload, timeout)` makes a gRPC call to that replica. ZOOGATE_SHARED_MEMORY=0 disables the pool,
        and a value other than 0 or 1 raises InvalidInput.
        """
        setting = os.environ.get("ZOOGATE_SHARED_MEMORY", "")
        if setting not in ("", "0", "1"):
            raise InvalidInput(
                f"ZOOGATE_SHARED_MEMORY must be 0 or 1; got {setting!r}.",
                code="invalid_shared_memory_setting",
                parameter="ZOOGATE_SHARED_MEMORY",
                value=setting,
                hint="Set it to 0 for off, or 1 for on.",
            )
        is_enabled = SUPPORTED and is_local_endpoint(address) and setting != "0"
        self._call, self._next_attempt_time = call, 0 if is_enabled else inf
        self._idle_connections: list[SharedMemoryConnection] = []
        self._connections, self._lock = WeakSet[SharedMemoryConnection](), Lock()

    def acquire_connection(self, buffer_size: int) -> SharedMemoryConnection | None:
        """Return a connection whose buffers hold `buffer_size` bytes, or None if the query must go over gRPC.

        Smaller idle connections are closed on the way.
        """
        with suppress(IndexError):
            while True:
                connection = self._idle_connections.pop()
                if connection.buffer_size >= buffer_size:
                    return connection
                connection.socket.close()
        if time.monotonic() < self._next_attempt_time:
            return None
        try:
            return self._open_connection(ceil(buffer_size / _BUFFER_SIZE_STEP) * _BUFFER_SIZE_STEP)
        except (grpc.RpcError, OSError) as error:  # The key is at its limit, or a tunnel or a container is in between.
            is_at_limit = isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            self._next_attempt_time = time.monotonic() + (_RETRY_AT_LIMIT_SECONDS if is_at_limit else _RETRY_SECONDS)
            return None

    def receive_reply(self, connection: SharedMemoryConnection) -> tuple[int, bytes]:
        """Wait for the reply on `connection`, and return its kind, `RESPONSE` or `REJECTION`, and its message.

        There is no timeout. A health check every `_HEALTH_CHECK_SECONDS` raises grpc.RpcError if the server is down,
        and a lost connection raises OSError.
        """
        poller = select.poll()
        poller.register(connection.socket, select.POLLIN)
        while not poller.poll(1000 * _HEALTH_CHECK_SECONDS):
            self._call("GetUsage", b"", _HEALTH_CHECK_SECONDS)
        kind, length = connection.receive_header()
        return kind, connection.receive_bytes(length)

    def release_connection(self, connection: SharedMemoryConnection) -> None:
        """Return `connection` to the idle pool, unless that is full or closed."""
        if len(self._idle_connections) < _MAX_IDLE_CONNECTIONS and self._next_attempt_time < inf:
            self._idle_connections.append(connection)

    def close_idle_connections(self) -> None:
        """Close the idle connections by dropping them. The pool can still open new ones."""
        self._idle_connections.clear()

    def close(self) -> None:
        """Shut down every connection, including those with a call in flight, and open no more."""
        self._next_attempt_time = inf
        self.close_idle_connections()
        with self._lock:
            for connection in self._connections:
                with suppress(OSError):
                    connection.socket.shutdown(socket.SHUT_RDWR)

    def _open_connection(self, buffer_size: int) -> SharedMemoryConnection:
        """Request an offer over gRPC, connect to its socket, and map buffers of `buffer_size` bytes.

        Raise ConnectionError if the socket's owner cannot prove that it is the gateway.
        """
        offer = self._call("OpenLink", pb.OpenLinkRequest(size=buffer_size).SerializeToString(), OFFER_TIMEOUT_SECONDS)
        with ExitStack() as cleanup:
            unix_socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            unix_socket.settimeout(OFFER_TIMEOUT_SECONDS)
            unix_socket.connect(get_socket_address(offer.name))
            unix_socket.sendall(offer.ticket, socket.MSG_NOSIGNAL)
            proof, descriptors, *_ = socket.recv_fds(unix_socket, len(offer.proof), 1, socket.MSG_CMSG_CLOEXEC)
            if not (descriptors and secrets.compare_digest(proof, offer.proof)):
                for descriptor in descriptors:
                    os.close(descriptor)
                raise ConnectionError("another process listens on the offered socket")
            connection = SharedMemoryConnection(unix_socket, descriptors[0], buffer_size)
            cleanup.pop_all()
        with self._lock:
            self._connections.add(connection)
        return connection
