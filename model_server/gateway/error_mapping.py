"""Converts exceptions into errors that are safe to send to a client, and those into gRPC statuses."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from model_server.ledger.database import LedgerUnavailableError
from model_server.request_context import RequestCancelled
from model_server.runtime.model_cache import MemoryLimitError
from zoogate.errors import InvalidInput, RateLimitError, Unavailable, ZoogateError

log = logging.getLogger(__name__)

_ERROR_LOG_INTERVAL_SECONDS = 5
_MAX_RETRY_DELAY_SECONDS = 1e9


class RequestRejectedError(Exception):
    """Carries `error` to a transport, with its `google.rpc.Status`."""

    def __init__(self, error: ZoogateError) -> None:
        """Build the gRPC status of `error`, with its reason and metadata, and the retry delay of a rate limit."""
        self.error = error
        status_code, _ = grpc.StatusCode[error.status].value
        self.status = status_pb2.Status(code=status_code, message=str(error))
        metadata = error.to_rpc_metadata()
        error_info = error_details_pb2.ErrorInfo(reason=error.reason, domain="zoogate", metadata=metadata)
        self.status.details.add().Pack(error_info)
        if isinstance(error, RateLimitError):
            retry_delay = timedelta(seconds=min(error.retry_delay, _MAX_RETRY_DELAY_SECONDS))
            self.status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=retry_delay))


class ErrorMapper:
    def __init__(self) -> None:
        self._next_ledger_log_time = 0.0

    def convert_error(
        self, error: Exception, method: MethodDescriptor, is_connected: Callable[[], bool]
    ) -> ZoogateError:
        """Return the error to send to the client for `error`, which `method` raised, and log a server-side cause.

        A ZoogateError is returned unchanged, unless it describes the database or the model's memory. Those and any
        other exception get a generic message. An unexpected exception is logged only while `is_connected()`.
        """
        log_extra = {"fields": {"call": method.name, "cause": str(error)}}
        if isinstance(error, DecodeError):
            message_type = method.input_type
            return InvalidInput(
                f"the request is not a valid {message_type.name} message of {message_type.file.name}.",
                code="malformed_message",
            )
        if isinstance(error, LedgerUnavailableError):
            if time.monotonic() > self._next_ledger_log_time:  # During an outage, every request fails this way.
                self._next_ledger_log_time = time.monotonic() + _ERROR_LOG_INTERVAL_SECONDS
                log.error("ledger down", extra=log_extra)
            return Unavailable(
                "the gateway cannot answer, because its ledger is unavailable.",
                code="ledger_unavailable",
                hint="Try again later.",
            )
        if isinstance(error, MemoryLimitError):
            log.error("model too large", extra=log_extra)
            return ZoogateError(
                "the model does not fit in the server's memory or --memory-limit.",
                code="model_too_large",
                hint="Contact the operator.",
            )
        if isinstance(error, ZoogateError):
            is_server_error = error.exit_status == 1 and not isinstance(error, RateLimitError | RequestCancelled)
            if is_server_error:
                log.error("failed", extra=log_extra)
            return error
        if is_connected():  # Otherwise the error is probably the result of a shutdown that interrupted the request.
            log.error("failed", exc_info=error, extra=log_extra)
        return ZoogateError("internal server error; the server's log has the cause. Nothing was charged.")
