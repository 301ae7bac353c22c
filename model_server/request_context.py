"""The state of a request in flight that scheduling and cancellation need."""

import time
from collections.abc import Callable
from contextvars import ContextVar

from zoogate.errors import ZoogateError

# Polling a connection can be a system call. A request shorter than this interval never polls.
_POLL_INTERVAL_SECONDS = 0.01


class RequestCancelled(ZoogateError):
    status, reason = "CANCELLED", "CANCELLED"

    def __init__(self) -> None:
        super().__init__("the request was cancelled, and was not charged.")


class RequestContext:
    __slots__ = ("_is_cancelled", "_is_connected", "_poll_time", "key_name", "start_time")

    def __init__(self, key_name: str = "", is_connected: Callable[[], bool] = lambda: True) -> None:
        """Start the clock of a request by `key_name`.

        `is_connected` returns False once the client has cancelled, timed out or disconnected.
        """
        self.key_name = key_name
        self.start_time = time.monotonic()
        self._is_connected = is_connected
        self._poll_time = self.start_time
        self._is_cancelled = False

    def cancel_request(self) -> None:
        """Mark the request as cancelled, so that its remaining work is dropped and it is not charged."""
        self._is_cancelled = True

    def is_cancelled(self) -> bool:
        """Return whether the request was cancelled or its client is gone. The connection is polled at intervals.

        A lost connection cancels the request.
        """
        if self._is_cancelled:
            return True
        now = time.monotonic()
        if now >= self._poll_time + _POLL_INTERVAL_SECONDS:
            self._poll_time = now
            if not self._is_connected():
                self.cancel_request()
        return self._is_cancelled

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled():
            raise RequestCancelled


current_request: ContextVar[RequestContext] = ContextVar("current_request")  # Set while a service method runs.
