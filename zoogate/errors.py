"""The errors that users see, each with its gRPC status, its exit status and a machine-readable description."""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

# A parent process sets this variable to make a command end its stderr with the error as one line of JSON.
JSON_ERRORS_VARIABLE = "ZOOGATE_JSON_ERRORS"

_MAX_METADATA_VALUE_LENGTH = 256  # gRPC sends error details in a trailer, which is limited to 8 KiB.
_MAX_LISTED_CHOICES = 20


class ZoogateError(Exception):
    """A failure that is reported to the user. `str(error)` is `message` followed by `hint`.

    `code` identifies the cause, and defaults to the class's `reason` in lower case. `parameter` and `value` are the
    input at fault, and `hint` says how to correct it.
    """

    status = "INTERNAL"
    reason = "FAULT"
    exit_status = 1

    def __init__(
        self,
        message: str = "",
        *,
        code: str | None = None,
        parameter: str | None = None,
        value: Any = None,
        hint: str | None = None,
    ) -> None:
        """Store `message`, and the details that programs read.

        `code` identifies the cause, and defaults to the class's `reason` in lower case. `parameter` and `value` name
        the faulty input, and `hint` says how to correct it.
        """
        super().__init__(message)
        self.message = message
        self.code = code or self.reason.lower()
        self.parameter = parameter
        self.value = value
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message

    def to_dict(self) -> dict[str, Any]:
        """Return the error as JSON-compatible data. A `value` that has no JSON form becomes its `str`."""
        return {
            "reason": self.reason,
            "code": self.code,
            "message": self.message,
            "parameter": self.parameter,
            "value": json.loads(json.dumps(self.value, default=_convert_to_json_value, skipkeys=True)),
            "hint": self.hint,
        }

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> ZoogateError:
        """Invert `to_dict`. The class is the one in this module that has the `reason`."""
        error_class = _ERROR_CLASSES_BY_REASON.get(fields["reason"], ZoogateError)
        details = {name: fields.get(name) for name in ("code", "parameter", "value", "hint")}
        error = error_class(fields["message"], **details)
        if isinstance(error, RateLimitError):
            error.retry_delay = fields.get("retry_delay", 0)
        return error

    def to_rpc_metadata(self) -> dict[str, str]:
        """Return the `metadata` of a `google.rpc.ErrorInfo`. `value` is JSON, and is omitted if it is long."""
        metadata = {"code": self.code, "parameter": self.parameter, "hint": self.hint}
        encoded_value = json.dumps(self.to_dict()["value"])
        if self.value is not None and len(encoded_value) <= _MAX_METADATA_VALUE_LENGTH:
            metadata["value"] = encoded_value
        return {name: text for name, text in metadata.items() if text}

    @staticmethod
    def from_rpc_status(status_message: str, reason: str, metadata: Mapping[str, str]) -> ZoogateError:
        """Rebuild an error from its `str`, and the `reason` and `metadata` of its `google.rpc.ErrorInfo`."""
        message = status_message.removesuffix(f" {metadata['hint']}") if "hint" in metadata else status_message
        try:
            value = json.loads(metadata.get("value", "null"))
        except ValueError:
            value = metadata["value"]
        return ZoogateError.from_dict({**metadata, "reason": reason, "message": message, "value": value})


class InvalidInput(ZoogateError, ValueError):
    status, reason, exit_status = "INVALID_ARGUMENT", "INVALID_INPUT", 2


class BadKey(ZoogateError):
    """The API key or another credential is missing, malformed or not accepted."""

    status, reason, exit_status = "UNAUTHENTICATED", "BAD_KEY", 2


class AccessDenied(ZoogateError):
    """The key or the model does not permit the request, such as a gradient query at the `scores` level."""

    status, reason, exit_status = "PERMISSION_DENIED", "ACCESS_DENIED", 2


class NotFound(ZoogateError):
    status, reason, exit_status = "NOT_FOUND", "NOT_FOUND", 2


class RequestIdUsed(ZoogateError):
    """The request id was already used for another payload or model, or has reached its limit of retries."""

    status, reason, exit_status = "ALREADY_EXISTS", "REQUEST_ID_USED", 2


class BudgetSpent(ZoogateError):
    """The request exceeds the key's query budget, an endpoint's `max_queries`, or a challenge's limit for one image."""

    status, reason, exit_status = "RESOURCE_EXHAUSTED", "BUDGET_SPENT", 3


class RateLimitError(ZoogateError):
    """The key exceeds its rate or concurrency limit. The request can be retried after `retry_delay` seconds."""

    status, reason, exit_status = "RESOURCE_EXHAUSTED", "SLOW_DOWN", 1

    def __init__(self, message: str, retry_delay: float = 0, **details: Any) -> None:
        super().__init__(message, **details)
        self.retry_delay = retry_delay

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"retry_delay": self.retry_delay}


class Unavailable(ZoogateError):
    status, reason, exit_status = "UNAVAILABLE", "UNAVAILABLE", 1


class CheckFailed(ZoogateError):
    """A ledger, a receipt, a query count or an accuracy threshold failed verification."""

    status, reason, exit_status = "DATA_LOSS", "CHECK_FAILED", 1


_ERROR_CLASSES_BY_REASON = {error_class.reason: error_class for error_class in ZoogateError.__subclasses__()}


def split_json_error(stderr: str) -> tuple[str, ZoogateError | None]:
    """Return the `stderr` of a command run with `JSON_ERRORS_VARIABLE` set, without its JSON line, and the error.

    The error is None if the command succeeded or crashed.
    """
    lines = stderr.split("\n")
    for index in reversed(range(len(lines))):
        try:
            error = ZoogateError.from_dict(json.loads(lines[index])["error"])
        except ValueError, KeyError, TypeError:
            continue
        return "\n".join(lines[:index] + lines[index + 1 :]), error
    return stderr, None


def suggest_choices(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return the hint for `unknown_name`: the most similar of `valid_names`, or else a list of them."""
    names = sorted(map(str, valid_names))
    close_matches = get_close_matches(unknown_name.lower(), names, n=1)
    if close_matches:
        return f"Did you mean {close_matches[0]!r}?"
    if not names:
        return "There are none."
    suffix = ", and more" if len(names) > _MAX_LISTED_CHOICES else ""
    return f"Choose from: {', '.join(names[:_MAX_LISTED_CHOICES])}{suffix}."


def _convert_to_json_value(value: Any) -> Any:
    """Convert NumPy and torch values to Python numbers or lists, and anything else to `str`."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
