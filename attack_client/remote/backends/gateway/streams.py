"""The gRPC streams to one replica. Where none can be used, a query is a unary call."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

import grpc

from attack_client.remote.backends.gateway.retry import RETRYABLE_CODES, parse_rpc_rejection

if TYPE_CHECKING:
    from attack_client.remote.backends.gateway.stream_call import StreamCall

type CallMetadata = tuple[tuple[str, str], ...]

# `StreamCall` uses a layer of grpcio that is not public, so it is imported only for the minor versions that are tested.
TESTED_GRPCIO_VERSIONS = ("1.86",)
_MAX_PAYLOAD_BYTES = 4 * 2**20  # A larger request gains nothing, and its upload could exceed the server's idle timeout.
_MAX_AGE_SECONDS = 1  # A load balancer assigns a replica to each stream, not to each request.
_RETRY_SECONDS = 5


def supports_streams(grpcio_version: str) -> bool:
    """Return whether `grpcio_version`, such as "1.86.1", belongs to one of `TESTED_GRPCIO_VERSIONS`."""
    return ".".join(grpcio_version.split(".")[:2]) in TESTED_GRPCIO_VERSIONS


class StreamPool:
    """A stream carries one request at a time, so concurrent requests each have their own."""

    def __init__(self, channel: grpc.Channel, service_name: str, metadata: CallMetadata) -> None:
        """Start without streams. None is ever opened if the installed gRPC version is unsupported."""
        self._channel, self._service_name, self._metadata = channel, service_name, metadata
        self._idle_streams: defaultdict[str, list[StreamCall]] = defaultdict(list)  # By the name of the unary method.
        self._next_attempt_time = 0 if supports_streams(grpc.__version__) else inf

    def send_request(self, method: str, payload: bytes) -> Callable[[], bytes | None] | None:
        """Send `payload` on a stream, and return the function that waits for the response; or None if none is usable.

        That function raises `grpc.RpcError` as a unary call of `method` does, or returns None if the request should be
        sent again as such a call.
        """
        now = time.monotonic()
        if len(payload) > _MAX_PAYLOAD_BYTES or now < self._next_attempt_time:
            return None
        stream = self._acquire_stream(method, now)
        stream.send_request(payload)
        return lambda: self._receive_response(method, stream)

    def close(self) -> None:
        """Cancel the idle streams. Closing the channel cancels the others."""
        self._next_attempt_time = inf
        self._idle_streams.clear()

    def _acquire_stream(self, method: str, now: float) -> StreamCall:
        """Return an idle stream for `method`, or a new one. `now` is the monotonic time.

        Idle streams that are older than `_MAX_AGE_SECONDS` are dropped until a newer one is found.
        """
        with suppress(IndexError):
            while True:
                stream = self._idle_streams[method].pop()
                if now < stream.start_time + _MAX_AGE_SECONDS:
                    return stream
        from attack_client.remote.backends.gateway import stream_call

        return stream_call.StreamCall(self._channel, f"/{self._service_name}/Stream{method}", self._metadata)

    def _receive_response(self, method: str, stream: StreamCall) -> bytes | None:
        """Return the response on `stream`, which is then reused; None if the server offers no stream now.

        After None, no stream is opened for a while. Other RPC errors are raised, and a retryable one drops the idle
        streams.
        """
        try:
            response = stream.receive_response()
        except grpc.RpcError as error:
            if error.code() in RETRYABLE_CODES:
                self._idle_streams.clear()  # They probably share the failed connection.
                raise
            rejection = parse_rpc_rejection(error)
            if rejection and rejection.code != "stream_limit_exceeded":
                raise
            # The server or a proxy has no streams, the key has too many, or the server is shutting down.
            self._next_attempt_time = max(self._next_attempt_time, time.monotonic() + _RETRY_SECONDS)
            return None
        if stream.is_open and self._next_attempt_time < inf:
            self._idle_streams[method].append(stream)
        return response
