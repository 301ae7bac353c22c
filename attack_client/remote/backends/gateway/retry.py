"""Which failed calls are retried, after how long, and the errors that the others become."""

import random
import time
from typing import Any

import grpc

from attack_client.remote.backends.gateway.tls import diagnose_tls_error
from zoogate.errors import RateLimitError, Unavailable, ZoogateError

RETRYABLE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 1


class Backoff:
    """Exponential backoff with jitter, for `timeout` seconds from its creation."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.deadline = timeout, time.monotonic() + timeout
        self._delay = _FIRST_DELAY_SECONDS

    @property
    def has_expired(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def is_at_max_delay(self) -> bool:
        """Whether the delay between retries has grown to `_MAX_DELAY_SECONDS`."""
        return self._delay == _MAX_DELAY_SECONDS

    def wait_before_retry(self) -> None:
        """Sleep for a random 50% to 100% of the current delay, and double the delay up to its maximum."""
        time.sleep(self._delay * random.uniform(0.5, 1))
        self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS)


def parse_rejection(serialized_status: bytes) -> ZoogateError | None:
    """Return the error in a serialized google.rpc.Status, or None if it has no error details."""
    from google.rpc import status_pb2

    return _convert_status(status_pb2.Status.FromString(serialized_status))


def parse_rpc_rejection(error: grpc.RpcError) -> ZoogateError | None:
    """Return the gateway's error in the status of `error`, or None if gRPC or a proxy produced that status."""
    from grpc_status import rpc_status

    status = rpc_status.from_call(error)
    return _convert_status(status) if status else None


def convert_rpc_error(error: grpc.RpcError, address: str, uses_tls: bool) -> ZoogateError:
    """Return the gateway's own error in `error`; or else Unavailable if none answers, or a plain ZoogateError."""
    rejection = parse_rpc_rejection(error)
    if rejection:
        return rejection
    if error.code() in (*RETRYABLE_CODES, grpc.StatusCode.UNIMPLEMENTED):
        hint = "Start one with `model-server serve`, or give its address with --endpoint or ZOOGATE_ENDPOINT."
        return Unavailable(
            f"no gateway answers at {address}.",
            code="gateway_unreachable",
            parameter="--endpoint",
            value=address,
            hint=diagnose_tls_error(error, uses_tls) or hint,
        )
    return ZoogateError(f"the call to {address} failed with {error.code().name}: {error.details()}", code="rpc_failed")


def _convert_status(status: Any) -> ZoogateError | None:
    """Return the error that the details of a google.rpc.Status describe, or None if it has none."""
    from google.rpc import error_details_pb2

    error_info, retry_info = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    has_error_info = any(detail.Unpack(error_info) for detail in status.details)
    if any(detail.Unpack(retry_info) for detail in status.details):
        error_info.reason = RateLimitError.reason
    elif not has_error_info:
        return None
    error = ZoogateError.from_rpc_status(status.message, error_info.reason, dict(error_info.metadata))
    if isinstance(error, RateLimitError):
        error.retry_delay = max(retry_info.retry_delay.ToNanoseconds() / 1e9, 0.001)
    return error
