"""Calls to a gateway: each carries the key, goes to the next healthy replica, and is retried under the same id."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from attack_client.remote.arrays import AnyArray, concatenate_on_host
from attack_client.remote.backends.gateway.retry import RETRYABLE_CODES, Backoff, convert_rpc_error, parse_rejection
from attack_client.remote.backends.gateway.shared_memory import SharedMemoryPool
from attack_client.remote.backends.gateway.streams import CallMetadata, StreamPool
from attack_client.remote.backends.gateway.tls import TlsConfig, close_channel, open_channel
from zoogate.endpoints import parse_replicas
from zoogate.errors import BadKey, RateLimitError, Unavailable, ZoogateError
from zoogate.shared_memory import METHODS, RESPONSE
from zoogate.tensors import describe_tensor, pack_tensor, serialize_with_data
from zoogate.v1 import gateway_pb2 as pb

log = logging.getLogger(__name__)

_GATEWAY = pb.DESCRIPTOR.services_by_name["Gateway"]
_PARSERS = {method.name: GetMessageClass(method.output_type).FromString for method in _GATEWAY.methods}
_QUERY_DATA_PATH = (pb.Query.IMAGES_FIELD_NUMBER, pb.Tensor.DATA_FIELD_NUMBER)
_IMAGE_DATA_PATHS = {
    pb.Query: _QUERY_DATA_PATH,
    pb.GradientsRequest: (pb.GradientsRequest.QUERY_FIELD_NUMBER, *_QUERY_DATA_PATH),
}
_CONNECT_TIMEOUT_SECONDS = 5  # Long enough for a server that is starting, and short for a wrong address.
_UNHEALTHY_SECONDS = 2


def build_authorization(token: str) -> CallMetadata:
    """Return the gRPC metadata with the bearer `token`. Raise BadKey if it is not printable ASCII."""
    if not (token.isascii() and token.isprintable()):
        raise BadKey(
            "the key contains a character that is not printable ASCII.",
            code="malformed_key",
            parameter="ZOOGATE_KEY",
            hint="Copy the token again from the output of `model-server keys create`.",
        )
    return (("authorization", f"Bearer {token}"),)


class _Replica:
    def __init__(self, address: str, tls: TlsConfig, metadata: CallMetadata) -> None:
        """Create the gRPC channel, stubs, stream pool and shared-memory pool of the replica at `address`."""
        self.address, self.uses_tls, self.unhealthy_until = address, tls.is_used_for(address), 0.0
        self.channel = open_channel(address, tls if self.uses_tls else None)
        stubs: dict[str, Any] = {
            method.name: self.channel.unary_unary(f"/{_GATEWAY.full_name}/{method.name}", None, _PARSERS[method.name])
            for method in _GATEWAY.methods
            if not method.client_streaming
        }
        self.stubs = stubs
        self.streams = StreamPool(self.channel, _GATEWAY.full_name, metadata)
        self.pool = SharedMemoryPool(
            address, lambda method, payload, timeout: stubs[method](payload, timeout, metadata)
        )


class Channel:
    def __init__(self, endpoint: str, token: str, retry_timeout: float, tls: TlsConfig) -> None:
        """Create a channel to each comma-separated replica of `endpoint`; the round-robin starts at a random one.

        `retry_timeout` is the number of seconds for which a failed call is retried.
        """
        self.endpoint, self._retry_timeout, self._metadata = endpoint, retry_timeout, build_authorization(token)
        self._replicas = [_Replica(address, tls, self._metadata) for address in parse_replicas(endpoint)]
        self._round_robin = count(random.randrange(len(self._replicas)))
        self._has_connected = self._is_closed = False
        self._next_warning_time = 0.0

    def call_rpc(self, method: str, request: Message) -> Any:
        """Call `method` of gateway.proto, such as "GetUsage", on the next healthy replica, and return the response.

        Transient failures are retried until the retry timeout. A failure is raised as a ZoogateError.
        """
        return self._call_with_retries(method, request.SerializeToString(), self._select_replica())

    def start_query[Output](
        self,
        method: str,
        request: pb.Query | pb.GradientsRequest,
        image_parts: Sequence[AnyArray],
        parse_response: Callable[[Any, memoryview | None], Output],
        buffer_size: int,
        blocking: bool,
    ) -> Callable[[], Output]:
        """Send `request` with `image_parts` to `method`. Return a function that waits, and gives the parsed response.

        `parse_response` receives the response, and the shared buffer with its gradients or None over gRPC.
        `buffer_size` is the bytes to reserve for each shared buffer. With `blocking`, a unary call is left to the
        returned function.
        """
        replica = self._select_replica()
        tensor = request.images if isinstance(request, pb.Query) else request.query.images
        connection = replica.pool.acquire_connection(buffer_size)
        if connection is None:
            images = concatenate_on_host(image_parts)
            images = images.astype(describe_tensor(images, tensor), copy=False)
            payload = serialize_with_data(request, _IMAGE_DATA_PATHS[type(request)], images)
            receive = self._start_grpc_call(method, payload, replica, blocking)
            return lambda: parse_response(self._call_with_retries(method, payload, replica, receive), None)

        if getattr(image_parts[0], "is_cuda", False):
            connection.pin_memory(str(image_parts[0].device))
        images = concatenate_on_host(image_parts, connection.buffers.request)
        describe_tensor(images, tensor)
        with suppress(OSError):  # The wait for the reply then fails too.
            connection.send_message(METHODS.index(method), request.SerializeToString())

        def receive_output() -> Output:
            """Wait for the shared-memory reply, and parse it.

            Retry over gRPC after a lost connection or a rate limit. Any other rejection is raised.
            """
            rejection = None
            try:
                kind, reply = replica.pool.receive_reply(connection)
            except OSError, grpc.RpcError:
                replica.pool.close_idle_connections()
            else:
                if kind == RESPONSE:
                    output = parse_response(_PARSERS[method](reply), connection.buffers.response)
                    replica.pool.release_connection(connection)
                    return output
                rejection = parse_rejection(reply)
                if not isinstance(rejection, RateLimitError | Unavailable):
                    connection.socket.close()
                    raise rejection or ZoogateError(f"the call to {replica.address} failed.", code="rpc_failed")
            pack_tensor(images, tensor)  # The retry goes over gRPC, with the images as they were sent.
            if rejection:
                replica.pool.release_connection(connection)
                time.sleep(rejection.retry_delay if isinstance(rejection, RateLimitError) else 0)
            return parse_response(self.call_rpc(method, request), None)

        return receive_output

    def close(self) -> None:
        """Close every replica's shared-memory connections, streams and gRPC channel."""
        self._is_closed = True
        for replica in self._replicas:
            replica.pool.close()
            replica.streams.close()
            close_channel(replica.channel)

    def _start_grpc_call(
        self, method: str, payload: bytes, replica: _Replica, blocking: bool
    ) -> Callable[[], Any] | None:
        """Send `payload`, on a stream if possible, and return the function that waits for the response.

        With `blocking`, return None instead of starting a unary call, because a blocking call spares gRPC a thread.
        """
        receive_reply = replica.streams.send_request(method, payload)
        if receive_reply is None:
            return None if blocking else replica.stubs[method].future(payload, metadata=self._metadata).result

        def receive_response() -> Any:
            """Wait for the stream's response, and parse it. If the server offers no stream, make a unary call."""
            reply = receive_reply()
            return replica.stubs[method](payload, None, self._metadata) if reply is None else _PARSERS[method](reply)

        return receive_response

    def _select_replica(self) -> _Replica:
        """Return the next healthy replica in turn, or any if none is healthy. Raise Unavailable after `close`."""
        if self._is_closed:
            raise Unavailable(
                "the connection is closed.",
                code="connection_closed",
                hint="Use its models inside the `with connect(...)` block.",
            )
        candidates = self._get_healthy_replicas() or self._replicas
        return candidates[next(self._round_robin) % len(candidates)]

    def _get_healthy_replicas(self) -> list[_Replica]:
        """Return the replicas that have had no transient failure in the last `_UNHEALTHY_SECONDS`."""
        now = time.monotonic()
        return [replica for replica in self._replicas if replica.unhealthy_until <= now]

    def _call_with_retries(
        self, method: str, payload: bytes, replica: _Replica, receive: Callable[[], Any] | None = None
    ) -> Any:
        """Return the response to `method` from `replica`, retrying transient failures on the next healthy replica.

        `receive`, if set, waits for a first attempt that is in flight. A retry has the same `payload` and request id,
        so it is idempotent. A rate limit is always waited out. Any other error, or the retry timeout, raises a
        ZoogateError.
        """
        backoff = None
        while True:
            try:
                timeout = None if self._has_connected else _CONNECT_TIMEOUT_SECONDS
                response = receive() if receive else replica.stubs[method](payload, timeout, self._metadata)
            except grpc.RpcError as rpc_error:
                error = convert_rpc_error(rpc_error, replica.address, replica.uses_tls)
                if isinstance(error, RateLimitError):
                    time.sleep(error.retry_delay)
                    backoff = None
                elif rpc_error.code() in RETRYABLE_CODES:
                    replica.unhealthy_until = time.monotonic() + _UNHEALTHY_SECONDS
                    backoff = backoff or self._create_backoff()
                    if backoff.has_expired:
                        raise error from None
                    if not self._get_healthy_replicas():
                        self._warn_of_outage(backoff)
                        backoff.wait_before_retry()
                else:
                    raise error from None
                replica, receive = self._select_replica(), None
            else:
                self._has_connected = True
                return response

    def _create_backoff(self) -> Backoff:
        """Return a backoff for the retry timeout, which is short until the first successful call."""
        if self._has_connected:
            return Backoff(self._retry_timeout)
        return Backoff(min(self._retry_timeout, _CONNECT_TIMEOUT_SECONDS))

    def _warn_of_outage(self, backoff: Backoff) -> None:
        """Log one warning for each outage, once the retry delay has reached its maximum."""
        if self._has_connected and backoff.is_at_max_delay and time.monotonic() > self._next_warning_time:
            self._next_warning_time = backoff.deadline
            log.warning("note: %s does not answer; trying for %g s.", self.endpoint, backoff.timeout)
