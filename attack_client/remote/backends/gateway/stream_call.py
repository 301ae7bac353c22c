"""A bidirectional gRPC call that runs on its caller's thread.

grpcio's public streaming API passes each message through two more threads, which nearly triples the client's CPU time.
This module uses `cygrpc`, the layer below it, as grpcio's blocking unary calls do. That layer is not public, so
streams.py imports this module only for `TESTED_GRPCIO_VERSIONS`.
"""

import time
from collections.abc import Sequence
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

_NO_FLAGS = 0
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


class StreamEndedError(grpc.RpcError):
    """A stream ended without the response. It has the status methods of a failed unary call, and its code can be OK."""

    def __init__(self, status_operation: Any) -> None:
        super().__init__()
        self._status_operation = status_operation

    def code(self) -> grpc.StatusCode:
        return _STATUS_CODES.get(self._status_operation.code(), grpc.StatusCode.UNKNOWN)

    def details(self) -> str:
        return str(self._status_operation.details())

    def trailing_metadata(self) -> Any:
        return self._status_operation.trailing_metadata()


class StreamCall:
    """It carries one request at a time, and one thread at a time may use it. Dropping it cancels the call."""

    _pending_event_count = 0

    def __init__(self, channel: Any, path: str, metadata: Sequence[tuple[str, str]]) -> None:
        """Start a call of the method `path` on a `grpc.Channel`. `metadata` is sent with the first request."""
        self.start_time = time.monotonic()
        self._status_operation = cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS)
        self._receive_operation: Any = None
        self._initial_operations: tuple[Any, ...] = (
            cygrpc.SendInitialMetadataOperation(metadata, _NO_FLAGS),
            cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),
        )
        self._call = channel._channel.segregated_call(
            cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            path.encode(),
            host=None,
            deadline=None,
            metadata=metadata,
            credentials=None,
            operationses_and_tags=[((self._status_operation,), None)],
        )
        self._pending_event_count = 1  # The status, whose event comes when the call ends.

    @property
    def is_open(self) -> bool:
        """Whether the call is open: False once an event has shown that it has ended."""
        return self._pending_event_count > 0

    def send_request(self, payload: bytes) -> None:
        """Start sending `payload` and receiving its response, without waiting for either."""
        self._receive_operation = cygrpc.ReceiveMessageOperation(_NO_FLAGS)
        send_operation = cygrpc.SendMessageOperation(payload, _NO_FLAGS)
        operations, self._initial_operations = (*self._initial_operations, send_operation, self._receive_operation), ()
        if self._call.operate(operations, self._receive_operation):
            self._pending_event_count += 1

    def receive_response(self) -> bytes:
        """Return the response to the last request, or raise StreamEndedError."""
        receive_operation, self._receive_operation = self._receive_operation, None  # It will hold the response.
        response: bytes | None = None
        while receive_operation and self._pending_event_count and response is None:
            if self._wait_for_event().tag is receive_operation:
                response = receive_operation.message()
        if response is None:
            raise StreamEndedError(self._status_operation)
        return response

    def __del__(self) -> None:
        """Cancel the call, and consume its events, after the last of which gRPC frees it."""
        if self._pending_event_count:
            self._call.cancel(cygrpc.StatusCode.cancelled, "The client closed the stream.")
        while self._pending_event_count:
            self._wait_for_event()

    def _wait_for_event(self) -> Any:
        """Block until the call's next gRPC event, and return it."""
        # If a signal handler raises during the wait, gRPC frees the call and its queue. The count must then stay 0.
        event_count, self._pending_event_count = self._pending_event_count, 0
        event = self._call.next_event()
        self._pending_event_count = event_count - 1
        return event
