"""Serves queries over bidirectional gRPC streams, with the same handlers as unary calls."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event, Lock, Thread
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from grpc_status import rpc_status

from model_server.gateway.admission import HANDLER_THREAD_COUNT, AdmissionController
from model_server.gateway.error_mapping import RequestRejectedError
from model_server.gateway.request_handler import MethodHandler, RequestHandler, ServiceMethod

IDLE_TIMEOUT_SECONDS = 10

type SendResponse = Callable[[bytes | None], None]  # None ends the stream with the status OK.


class StreamServer:
    """An open stream holds a thread, so streams have their own thread pool, their own limits and an idle timeout."""

    def __init__(self, request_handler: RequestHandler) -> None:
        """Create the streams' thread pool, and start the thread that ends idle streams."""
        self._request_handler = request_handler
        self._admission = AdmissionController()
        self._thread_pool = ThreadPoolExecutor(HANDLER_THREAD_COUNT)
        # The time since which each idle stream has waited. Whichever thread removes a stream decides what it does next.
        self._idle_streams: dict[SendResponse, float] = {}
        self._lock = Lock()
        self._closed = Event()
        Thread(target=self._enforce_idle_timeout, daemon=True).start()

    def build_grpc_handler(self, method: MethodDescriptor, service_method: ServiceMethod) -> Any:
        """Return the `grpc.RpcMethodHandler` of a stream of requests for the unary `method`."""
        handle_request = self._request_handler.build_handler(method, service_method)

        def handle_rpc(messages: Iterator[bytes], context: grpc.ServicerContext, send_response: SendResponse) -> None:
            """Admit one stream and answer its requests. A rejection aborts the stream with that status."""
            try:
                with ExitStack() as permits:
                    token_hash = self._request_handler.admit_stream(
                        method, context, lambda key_name: permits.enter_context(self._admission.admit_stream(key_name))
                    )
                    self._serve_requests(handle_request, token_hash, messages, context.is_active, send_response)
                return
            except RequestRejectedError as rejection:
                status = rpc_status.to_status(rejection.status)
            context.abort_with_status(status)

        handle_rpc.experimental_thread_pool = self._thread_pool  # type: ignore[attr-defined]
        # gRPC then passes `send_response`, with which another thread can end a stream that waits for a request.
        handle_rpc.experimental_non_blocking = True  # type: ignore[attr-defined]
        return grpc.stream_stream_rpc_method_handler(handle_rpc)

    def close(self) -> None:
        """End the idle streams now, and each of the others after its response."""
        self._closed.set()
        self._end_idle_streams(idle_before=math.inf)

    def _serve_requests(
        self,
        handle_request: MethodHandler,
        token_hash: str,
        messages: Iterator[bytes],
        is_connected: Callable[[], bool],
        send_response: SendResponse,
    ) -> None:
        """Respond to each of `messages` until the stream ends, or raise RequestRejectedError."""
        while True:
            request_bytes = self._receive_request(messages, send_response)
            if request_bytes is None:
                return
            send_response(handle_request(lambda: token_hash, lambda: request_bytes, is_connected))  # noqa: B023
            request_bytes = None  # An idle stream must not hold a large request.

    def _receive_request(self, messages: Iterator[bytes], send_response: SendResponse) -> bytes | None:
        """Return the next of `messages`, or None once the client, the idle timeout or `close` has ended the stream.

        The stream counts as idle meanwhile. If it is still open without a request, this ends it.
        """
        request_bytes = None
        with self._lock:
            self._idle_streams[send_response] = time.monotonic()
        try:
            if not self._closed.is_set():
                request_bytes = next(messages, None)
        except grpc.RpcError as cancellation:
            # gRPC's state of the call keeps this error, so its traceback would keep the call allocated until a garbage
            # collection. Such calls count against the connection's limit on concurrent streams.
            cancellation.__traceback__ = None
        finally:
            with self._lock:
                is_open = self._idle_streams.pop(send_response, None) is not None
        if is_open and request_bytes is None:
            send_response(None)
        return request_bytes if is_open else None

    def _enforce_idle_timeout(self) -> None:
        """Loop until `close`, and end each stream that has waited `IDLE_TIMEOUT_SECONDS` for a request."""
        while not self._closed.wait(IDLE_TIMEOUT_SECONDS / 10):
            self._end_idle_streams(idle_before=time.monotonic() - IDLE_TIMEOUT_SECONDS)

    def _end_idle_streams(self, idle_before: float) -> None:
        """End each stream that has waited for a request since before the monotonic time `idle_before`."""
        with self._lock:
            expired_streams = [stream for stream, idle_since in self._idle_streams.items() if idle_since < idle_before]
            for send_response in expired_streams:
                del self._idle_streams[send_response]
                send_response(None)
