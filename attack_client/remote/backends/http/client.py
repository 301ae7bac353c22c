"""Sends JSON requests within an endpoint's limits, retries the transient failures, and reports the others."""

import logging
import random
import ssl
import time
from http import HTTPStatus
from threading import Event
from typing import Any, NamedTuple

from pydantic_core import from_json
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ProxyError, SSLError

from attack_client.remote.backends.gateway.tls import TlsConfig
from attack_client.remote.backends.http.limits import HttpLimits
from attack_client.remote.backends.http.meter import RequestMeter
from attack_client.remote.backends.http.server import HttpServer
from attack_client.remote.backends.http.transport import HttpRequest, HttpResponse, HttpTransport, format_origin
from attack_client.remote.backends.http.usage_file import RequestCounts
from zoogate.errors import BadKey, InvalidInput, NotFound, Unavailable, ZoogateError

log = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 10
# Until the first prediction, a refused connection or a 500 is most likely a wrong setting, which should fail soon.
_INITIAL_RETRY_TIMEOUT_SECONDS = 5
_MIN_LOGGED_PAUSE_SECONDS = 5
_PERMANENT_SERVER_ERRORS = (HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED)
_NOT_FOUND_ERROR = (NotFound, "http_not_found", "Check the URL and --model.")
_REDIRECT_ERROR = (ZoogateError, "http_redirect", "Redirects are not followed. Use the final URL.")
_REJECTION_ERROR = (InvalidInput, "http_request_rejected", "Check the size, and how the request carries the image.")


class _TransientFailure(NamedTuple):
    description: str
    retry_after: float | None = None  # Set if the server asked for a pause, and 0 if it did not say for how long.
    suggests_wrong_setting: bool = False


class HttpClient:
    """Sends requests to one server, within its limits and with retries. Thread-safe."""

    def __init__(self, server: HttpServer, limits: HttpLimits, tls: TlsConfig, credentials_hint: str) -> None:
        """Create the transport and the request meter for `server`. `credentials_hint` is the hint of a 401 or a 403."""
        self.origin, self.limits, self.meter = format_origin(server.url), limits, RequestMeter(limits)
        self.redactor = server.redactor
        self._transport = HttpTransport(server.url, server.headers, limits, tls)
        self._closed, self._has_prediction = Event(), False
        credentials_error = (BadKey, "http_unauthorized", credentials_hint)
        self._errors: dict[int, tuple[type[ZoogateError], str, str]] = {
            HTTPStatus.UNAUTHORIZED: credentials_error,
            HTTPStatus.FORBIDDEN: credentials_error,
            HTTPStatus.NOT_FOUND: _NOT_FOUND_ERROR,
        }

    def close(self) -> None:
        """Close the connections. A request that is waiting to be sent or retried, or a later one, raises an error."""
        self._closed.set()
        self._transport.close()

    def fetch_json(self, request: HttpRequest, max_response_bytes: int) -> Any:
        """Send `request` with retries, and return its parsed JSON response.

        NaN and Infinity are numbers, as TensorFlow Serving writes them. Raise ZoogateError if the request fails, or if
        the response is too large or is not JSON.
        """
        response = self._send_with_retries(request, max_response_bytes)
        if response.is_truncated:
            problem = f"exceeds the limit of {max_response_bytes // 2**20} MiB"
            raise self.create_response_error(problem, "Check the URL, or lower `batch`.", "http_response_too_large")
        try:
            return from_json(response.body.removeprefix(b"\xef\xbb\xbf"))  # It rejects more than 200 levels of nesting.
        except ValueError as error:
            problem = f"is not valid JSON ({error}): {response.body.decode(errors='replace')}"
            raise self.create_response_error(problem, "Check the URL.") from None

    def create_response_error(self, problem: str, hint: str, code: str = "invalid_http_response") -> ZoogateError:
        """Return the error "the response of ORIGIN `problem`." for a 2xx response that is unusable.

        `problem` may quote the response: it is truncated, and its secrets are redacted.
        """
        message = f"the response of {self.origin} {self.redactor.format_excerpt(problem)}."
        return ZoogateError(message, code=code, parameter="--endpoint", value=self.origin, hint=hint)

    def _send_with_retries(self, request: HttpRequest, max_response_bytes: int) -> HttpResponse:
        """Send `request` until it gets a 2xx response, and return that. Each attempt is metered.

        Raise an error for a failure that is not retryable, or once failures exceed `retry_timeout`. Pauses that the
        server asks for count towards `max_wait` instead.
        """
        backoff, paused_seconds, failed_seconds = _FIRST_DELAY_SECONDS, 0.0, 0.0
        cost = RequestCounts(requests=1, queries=request.query_count)
        while True:
            with self.meter.acquire_slot():
                self._wait_for_admission(cost)
                start_time = time.monotonic()
                outcome = self._send_once(request, max_response_bytes, cost)
                if isinstance(outcome, HttpResponse):
                    self._has_prediction |= request.query_count > 0
                    return outcome
                delay = backoff * random.uniform(0.5, 1)
                backoff = min(2 * backoff, _MAX_DELAY_SECONDS)
                if outcome.retry_after is not None:
                    delay = max(delay, outcome.retry_after)
                    paused_seconds += delay
                    self._pause_requests(delay, paused_seconds, outcome.description)
                    continue
            failed_seconds += time.monotonic() - start_time + delay
            self._check_retry_timeout(failed_seconds, outcome)
            self._sleep_unless_closed(delay)

    def _send_once(
        self, request: HttpRequest, max_response_bytes: int, cost: RequestCounts
    ) -> HttpResponse | _TransientFailure:
        """Send `request` once, and return its 2xx response, or a failure that may be retried.

        Raise for any other. The caller has counted `cost`. Once the request may have arrived, `cost` is changed in
        place to that of a retry.
        """
        try:
            response = self._transport.send_request(request, max_response_bytes)
        except (HTTPError, TimeoutError) as error:
            return self._classify_exception(error, cost)
        cost.retries = 1
        if 200 <= response.status < 300:
            return response
        description = f"answered with status {response.status}"
        error_class, code, hint = (
            _REDIRECT_ERROR if response.status < 400 else self._errors.get(response.status, _REJECTION_ERROR)
        )
        # The body of a redirect, or of an authentication error, may hold a credential in a form that is not redacted.
        if response.status >= 400 and error_class is not BadKey and response.body and not response.is_truncated:
            description += f": {self.redactor.format_excerpt(response.body.decode(errors='replace'))}"
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            return _TransientFailure(description, response.parse_retry_after() or 0)
        is_server_error = response.status >= 500 and response.status not in _PERMANENT_SERVER_ERRORS
        if is_server_error or response.status == HTTPStatus.REQUEST_TIMEOUT:
            is_internal_error = response.status == HTTPStatus.INTERNAL_SERVER_ERROR
            return _TransientFailure(description, response.parse_retry_after(), is_internal_error)
        raise error_class(
            f"{self.origin} {description}.", code=code, parameter="--endpoint", value=self.origin, hint=hint
        )

    def _classify_exception(self, error: Exception, cost: RequestCounts) -> _TransientFailure:
        """Return the transient failure for a request that got no response.

        Raise ZoogateError if the TLS handshake failed. If the request was never sent, its `cost` is refunded.
        """
        cause = error.args[0] if isinstance(error, SSLError) and error.args else error.__cause__ or error
        reason = self.redactor.format_excerpt(str(cause))
        is_handshake_error = isinstance(cause, ssl.SSLCertVerificationError) or (
            isinstance(cause, ssl.SSLError) and not self._has_prediction
        )
        if is_handshake_error:
            self.meter.refund_request(cost)
            raise ZoogateError(
                f"the TLS handshake with {self.origin} failed: {reason}.",
                code="tls_handshake_failed",
                parameter="--endpoint",
                value=self.origin,
                hint="Check that the port has TLS. ZOOGATE_TLS_CA names a private authority's certificate, and "
                "ZOOGATE_TLS_CERT and ZOOGATE_TLS_KEY a client certificate.",
            ) from None
        if isinstance(error, ConnectTimeoutError | ProxyError):  # A refused connection is a ConnectTimeoutError too.
            self.meter.refund_request(cost)
            return _TransientFailure(f"cannot be reached ({reason})", suggests_wrong_setting=True)
        cost.retries = 1
        return _TransientFailure(f"sent no complete response ({reason})", suggests_wrong_setting=True)

    def _wait_for_admission(self, cost: RequestCounts) -> None:
        """Wait for the rate limit and for any pause that the server asked for, then add `cost` to the counts.

        Raise Unavailable if a pause exceeds `max_wait`, and BudgetSpent if `cost` would exceed `max_queries`.
        """
        self._sleep_unless_closed(0)
        while delay := self.meter.admit_request(cost):
            if delay.is_pause and delay.seconds > self.limits.max_wait:
                raise self._create_wait_error(f"asked for a pause, of which {delay.seconds:,.0f} s remain")
            self._sleep_unless_closed(delay.seconds)

    def _pause_requests(self, delay: float, total_seconds: float, description: str) -> None:
        """Pause all requests for `delay` seconds.

        Raise Unavailable if that or `total_seconds` exceeds `max_wait`. `total_seconds` is the sum of the pauses that
        one request has caused.
        """
        if delay > self.limits.max_wait:  # It is not stored, so that a wrong Retry-After cannot block a resume.
            raise self._create_wait_error(f"asks for a pause of {delay:,.0f} s, and {description}")
        if total_seconds > self.limits.max_wait:
            raise self._create_wait_error(f"still {description}")
        self.meter.pause_requests(delay)
        if delay >= _MIN_LOGGED_PAUSE_SECONDS:
            log.warning("note: %s is rate-limited or unavailable; waiting %.0f s.", self.origin, delay)

    def _create_wait_error(self, description: str) -> Unavailable:
        """Return the error for a pause that exceeds `max_wait`."""
        return Unavailable(
            f"{self.origin} {description}.",
            code="http_rate_limited",
            parameter="max_wait",
            value=self.limits.max_wait,
            hint=f"Try again later, set a lower `rate`, or raise `max_wait` from {self.limits.max_wait:g} s.",
        )

    def _check_retry_timeout(self, failed_seconds: float, failure: _TransientFailure) -> None:
        """Raise Unavailable for `failure` if `failed_seconds`, one request's time in retries, exceeds the timeout.

        That is `retry_timeout`, or at most 5 seconds if `failure` suggests a wrong setting and no query has succeeded
        yet.
        """
        timeout, hint = self.limits.retry_timeout, "Check the server, or raise `retry_timeout`."
        if failure.suggests_wrong_setting and not self._has_prediction:
            timeout = min(timeout, _INITIAL_RETRY_TIMEOUT_SECONDS)
            hint = "Check that this is the server's HTTP port, and check the model's size and layout."
        if failed_seconds > timeout:
            message = f"{self.origin} {failure.description}."
            raise Unavailable(message, code="http_unavailable", parameter="--endpoint", value=self.origin, hint=hint)

    def _sleep_unless_closed(self, seconds: float) -> None:
        """Wait for `seconds`. Raise ZoogateError as soon as the client is closed."""
        if self._closed.wait(seconds):
            raise ZoogateError(f"the connection to {self.origin} is closed.", code="connection_closed")
