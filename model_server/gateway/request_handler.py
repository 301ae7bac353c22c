"""The path of every authenticated request, over gRPC or shared memory: authenticate, admit, parse, call, serialize."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc_status import rpc_status

from model_server.gateway.admission import HANDLER_THREAD_COUNT, AdmissionController
from model_server.gateway.catalog import ModelCatalog
from model_server.gateway.error_mapping import ErrorMapper, RequestRejectedError
from model_server.ledger.database import LedgerUnavailableError
from model_server.ledger.event_counters import EventCounters
from model_server.ledger.keys import get_key_by_token_hash, hash_token, refresh_key, require_active_key
from model_server.ledger.store import Key, Ledger
from model_server.observability import metrics
from model_server.request_context import RequestContext, current_request
from zoogate.access import Access
from zoogate.errors import BadKey, ZoogateError

_ACCESS_BY_METHOD = {"Labels": Access.LABEL.value, "Scores": Access.SCORES.value, "Gradients": Access.GRADIENT.value}
_BEARER_PREFIX = "bearer "

ServiceMethod = Callable[[Any, Key], Message]  # From a request and the key that sent it, to the response.


class MethodHandler(Protocol):
    def __call__(
        self,
        get_token_hash: Callable[[], str],
        read_request: Callable[[], bytes | None],
        is_connected: Callable[[], bool],
    ) -> bytes:
        """Return the serialized response, or raise RequestRejectedError. The request is read after authentication.

        `read_request` returns the serialized request, or None if there is none. `is_connected` returns False once the
        client is gone.
        """


class RequestHandler:
    def __init__(self, ledger: Ledger, catalog: ModelCatalog, event_counters: EventCounters) -> None:
        """Create the admission controller and the handlers' thread pool, and publish the in-flight metric."""
        self._ledger = ledger
        self._catalog = catalog
        self._event_counters = event_counters
        self._admission = AdmissionController()
        self._error_mapper = ErrorMapper()
        self._thread_pool = ThreadPoolExecutor(HANDLER_THREAD_COUNT)
        metrics.IN_FLIGHT_REQUESTS.set_function(self._admission.get_in_flight_count)

    def build_handler(self, method: MethodDescriptor, service_method: ServiceMethod) -> MethodHandler:
        """Return the transport-independent handler of `method`, which `service_method` implements."""
        request_class = GetMessageClass(method.input_type)
        latency = metrics.LATENCY.labels(method.name)
        is_charged = method.name in _ACCESS_BY_METHOD

        def handle_request(
            get_token_hash: Callable[[], str],
            read_request: Callable[[], bytes | None],
            is_connected: Callable[[], bool],
        ) -> bytes:
            """Authenticate and admit one request, call `service_method`, and return the serialized response.

            Any failure is counted, and raised as RequestRejectedError.
            """
            start_time = time.perf_counter()
            key = request = None
            try:
                token_hash = get_token_hash()
                cached_key = self._ledger.key_cache.get_key(token_hash) if is_charged else None
                key = cached_key or get_key_by_token_hash(self._ledger, token_hash)
                require_active_key(key)
                with self._admission.admit_request(key.name):
                    request_bytes = read_request()
                    if request_bytes is None:
                        raise DecodeError
                    with self._admission.admit_bytes(key.name, len(request_bytes)):
                        request = request_class.FromString(request_bytes)
                        response_bytes = _call_service_method(service_method, request, key, is_connected)
                latency.observe(time.perf_counter() - start_time)
                return response_bytes
            except grpc.RpcError:  # The client has disconnected, or gRPC has rejected the message for its size.
                raise
            except Exception as error:
                client_error = self._record_rejection(error, method, key, request, is_connected)
            raise RequestRejectedError(client_error)

        return handle_request

    def admit_stream(
        self, method: MethodDescriptor, context: grpc.ServicerContext, acquire_permit: Callable[[str], object]
    ) -> str:
        """Authenticate a new stream of `method` requests, and return the token's hash, or raise RequestRejectedError.

        `acquire_permit` takes the key's name, and raises RateLimitError if the key may open no more streams.
        """
        key = None
        try:
            key = get_key_by_token_hash(self._ledger, hash_token(_get_bearer_token(context)))
            acquire_permit(require_active_key(key).name)
            return key.token_hash
        except Exception as error:
            client_error = self._record_rejection(error, method, key, None, context.is_active)
        raise RequestRejectedError(client_error)

    def build_grpc_handler(self, method: MethodDescriptor, service_method: ServiceMethod) -> Any:
        """Return the `grpc.RpcMethodHandler` that answers `method` with `service_method`, on the handlers' threads.

        It authenticates the call before it reads the request, and aborts it with the status of a rejection.
        """
        handle_request = self.build_handler(method, service_method)

        def handle_rpc(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            """Return the serialized response to one gRPC call, or abort the call with the status of its rejection."""
            try:
                return handle_request(
                    lambda: hash_token(_get_bearer_token(context)), lambda: next(messages, None), context.is_active
                )
            except RequestRejectedError as rejection:
                status = rpc_status.to_status(rejection.status)
            return context.abort_with_status(status)

        # Health checks and reflection need no key, so anyone can occupy the server's default thread pool.
        handle_rpc.experimental_thread_pool = self._thread_pool  # type: ignore[attr-defined]
        # This is wire-compatible with a unary handler, which would block a thread on an unauthenticated message.
        return grpc.stream_unary_rpc_method_handler(handle_rpc)

    def _record_rejection(
        self,
        error: Exception,
        method: MethodDescriptor,
        key: Key | None,
        request: Any,
        is_connected: Callable[[], bool],
    ) -> ZoogateError:
        """Count `error`, log it if it is the server's, and return the error for the client.

        A cached `key` is evicted and read again. If it has been revoked or has expired, that error replaces `error`.
        """
        if key and key.is_cached and not isinstance(error, LedgerUnavailableError):
            self._ledger.key_cache.evict_key(key.token_hash)
            try:
                refresh_key(self._ledger, key)
            except (BadKey, LedgerUnavailableError) as key_error:
                error = key_error
        client_error = self._error_mapper.convert_error(error, method, is_connected)
        self._count_rejection(client_error, method, key, request)
        # A traceback would form a reference cycle that keeps the request's memory allocated.
        return client_error.with_traceback(None)

    def _count_rejection(self, error: ZoogateError, method: MethodDescriptor, key: Key | None, request: Any) -> None:
        """Count `error` in the metrics and, if the key is known, in the ledger's event counters."""
        metrics.REJECTIONS.labels(error.reason).inc()
        if key is None:
            return
        model_name = _get_model_name(request)
        if not self._catalog.has_model(model_name, key):
            model_name = ""  # Otherwise a client could create a row for each name that it makes up.
        self._event_counters.increment_count(key.name, model_name, _ACCESS_BY_METHOD.get(method.name, ""), error.reason)


def _call_service_method(
    service_method: ServiceMethod, request: Message, key: Key, is_connected: Callable[[], bool]
) -> bytes:
    """Return the serialized response of `service_method`, which runs with `current_request` set.

    Work items that are still queued afterwards are cancelled.
    """
    context = RequestContext(key.name, is_connected)
    context_token = current_request.set(context)
    try:
        return service_method(request, key).SerializeToString()
    finally:
        context.cancel_request()  # A request that failed can still have work items in a queue.
        current_request.reset(context_token)


def _get_model_name(request: Any) -> str:
    """Return the model that any type of request names, or ""."""
    query = getattr(request, "query", request)
    for field in ("model", "model_name", "name"):
        if hasattr(query, field):
            return str(getattr(query, field))
    return ""


def _get_bearer_token(context: grpc.ServicerContext) -> str:
    """Return the token in the call's `authorization` metadata, or raise BadKey."""
    for name, value in context.invocation_metadata():
        if name == "authorization" and isinstance(value, str) and value.lower().startswith(_BEARER_PREFIX):
            return value[len(_BEARER_PREFIX) :].strip()
    raise BadKey(
        "the request has no token.", code="missing_token", hint="Send the metadata `authorization: Bearer TOKEN`."
    )
