"""Serves queries over shared-memory connections, with the same handlers as gRPC but without serializing tensors."""

import ctypes
import os
import secrets
import select
import socket
import time
from contextlib import ExitStack, suppress
from functools import partial
from threading import Lock, Thread, current_thread

from model_server.gateway.admission import AdmissionController, get_max_key_bytes
from model_server.gateway.error_mapping import RequestRejectedError
from model_server.gateway.request_handler import RequestHandler
from model_server.gateway.service import GatewayService
from model_server.ledger.store import Key
from zoogate import shared_memory
from zoogate.errors import BadKey, InvalidInput, Unavailable
from zoogate.limits import MAX_MESSAGE_BYTES, MAX_TENSOR_BYTES
from zoogate.shared_memory import SharedMemoryConnection
from zoogate.v1 import gateway_pb2 as pb

_METHOD_DESCRIPTORS = pb.DESCRIPTOR.services_by_name["Gateway"].methods_by_name
_MAX_NON_TENSOR_BYTES = MAX_MESSAGE_BYTES - MAX_TENSOR_BYTES
# From sys/mman.h and fcntl.h.
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL = 1
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4


class SharedMemoryServer:
    """A connection is offered over gRPC, so its client is already authenticated. No token is sent on it."""

    def __init__(self, request_handler: RequestHandler, service: GatewayService, gpu_count: int = 0) -> None:
        """Start without connections. The bytes that a key may map depend on `gpu_count`."""
        self._request_handler = request_handler
        self._service = service
        self._admission = AdmissionController(get_max_key_bytes(gpu_count))
        self._threads_by_socket: dict[socket.socket, Thread] = {}
        self._lock = Lock()
        self._is_stopping = False

    def OpenLink(self, request: pb.OpenLinkRequest, key: Key) -> pb.LinkOffer:
        """Listen for one connection on a new abstract Unix socket, and return its name, a ticket and a proof.

        The client sends the ticket, and receives the proof with two buffers of `request.size` bytes. Raise Unavailable
        on an unsupported platform, InvalidInput for a size out of range, and RateLimitError at the key's limits.
        """
        if not shared_memory.SUPPORTED:
            raise Unavailable(
                "the server's operating system does not support shared-memory connections.",
                code="shared_memory_unsupported",
                hint="Send the queries over gRPC.",
            )
        if not 0 < request.size <= MAX_TENSOR_BYTES:
            raise InvalidInput(
                f"size must be from 1 to {MAX_TENSOR_BYTES:,} bytes; got {request.size:,}.",
                code="size_out_of_range",
                parameter="size",
                value=request.size,
            )
        offer = pb.LinkOffer(name=secrets.token_hex(16), ticket=secrets.token_bytes(16), proof=secrets.token_bytes(16))
        with ExitStack() as resources:
            resources.enter_context(self._admission.admit_request(key.name))
            resources.enter_context(self._admission.admit_bytes(key.name, request.size))
            listener = resources.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(shared_memory.get_socket_address(offer.name))
            listener.listen(1)
            arguments = listener, offer, request.size, key.token_hash, resources.pop_all()
            Thread(target=self._accept_connection, args=arguments, daemon=True).start()
        return offer

    def stop(self, timeout_seconds: float) -> None:
        """Accept no more requests, and wait for those in flight. Cancel them after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        for thread in self._shut_down_sockets(socket.SHUT_RD):
            thread.join(max(deadline - time.monotonic(), 0))
        for thread in self._shut_down_sockets(socket.SHUT_RDWR):
            thread.join()

    def _shut_down_sockets(self, direction: int) -> list[Thread]:
        """Shut down every client socket in `direction`, and return the threads that serve them.

        No connection is accepted afterwards.
        """
        with self._lock:
            self._is_stopping = True
            for client_socket in self._threads_by_socket:
                with suppress(OSError):  # The client has just disconnected.
                    client_socket.shutdown(direction)
            return list(self._threads_by_socket.values())

    def _accept_connection(
        self, listener: socket.socket, offer: pb.LinkOffer, buffer_size: int, token_hash: str, resources: ExitStack
    ) -> None:
        """Serve the client that presents the offer's ticket, and release `resources` when it disconnects."""
        with resources, suppress(OSError):  # The client has disconnected, or never connected.
            listener.settimeout(shared_memory.OFFER_TIMEOUT_SECONDS)
            with listener:
                client_socket, _ = listener.accept()
            resources.enter_context(client_socket)
            client_socket.settimeout(shared_memory.OFFER_TIMEOUT_SECONDS)
            if not secrets.compare_digest(client_socket.recv(len(offer.ticket)), offer.ticket):
                return
            with self._lock:
                if self._is_stopping:
                    return
                self._threads_by_socket[client_socket] = current_thread()
            resources.callback(self._unregister_socket, client_socket)
            self._serve_requests(_share_memory(client_socket, offer.proof, buffer_size), token_hash)

    def _unregister_socket(self, client_socket: socket.socket) -> None:
        with self._lock:
            del self._threads_by_socket[client_socket]

    def _serve_requests(self, connection: SharedMemoryConnection, token_hash: str) -> None:
        """Answer the requests on `connection` in turn, until a malformed header, a rejected key or a disconnect."""
        handlers = []
        for name in shared_memory.METHODS:
            service_method = partial(getattr(self._service, name), connection=connection)
            handlers.append(self._request_handler.build_handler(_METHOD_DESCRIPTORS[name], service_method))
        is_connected = partial(_is_connected, connection.socket)
        while True:
            method_index, length = connection.receive_header()
            if method_index >= len(handlers) or length > connection.buffer_size + _MAX_NON_TENSOR_BYTES:
                return
            request_bytes = connection.receive_bytes(length)
            try:
                response_bytes = handlers[method_index](lambda: token_hash, lambda: request_bytes, is_connected)  # noqa: B023
            except RequestRejectedError as rejection:
                connection.send_message(shared_memory.REJECTION, rejection.status.SerializeToString())
                if isinstance(rejection.error, BadKey):
                    return
            else:
                connection.send_message(shared_memory.RESPONSE, response_bytes)
                del response_bytes  # An idle connection must not hold a large response.


def _is_connected(client_socket: socket.socket) -> bool:
    """Return False once the client has hung up.

    POLLHUP needs both directions closed, so a server that has only stopped reading still responds.
    """
    poller = select.poll()
    poller.register(client_socket, select.POLLHUP)
    return not poller.poll(0)


def _share_memory(client_socket: socket.socket, proof: bytes, buffer_size: int) -> SharedMemoryConnection:
    """Create a request and a response buffer of `buffer_size` bytes each, and return the connection that uses them.

    The client receives their file descriptor with `proof`. The memory is sealed against resizing: shrinking it would
    crash the server at its next read. The calls go to libc, because Python's portable builds, such as those that uv
    installs, omit them.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = _check_libc_result(libc.memfd_create(b"zoogate", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    try:
        os.ftruncate(descriptor, 2 * buffer_size)
        _check_libc_result(libc.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW))
        socket.send_fds(client_socket, [proof], [descriptor])
        return SharedMemoryConnection(client_socket, os.dup(descriptor), buffer_size)
    finally:
        os.close(descriptor)


def _check_libc_result(result: int) -> int:
    """Return `result`, or raise OSError from errno if it is negative."""
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result
