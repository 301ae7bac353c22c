"""Converts other libraries' exceptions to one-line errors, and builds the errors that several modules raise."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from zoogate.errors import InvalidInput, ZoogateError

_MAX_SUMMARY_LENGTH = 240
# ANSI color codes, ONNX Runtime's status prefix, and the C++ location and assertion that precede its message.
_INTERNAL_DETAILS = re.compile(
    r"\x1b\[[0-9;]*m|\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|cpp|h):\d+:? (?:.*? was false\. )?"
)


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, without internal details."""
    lines = _INTERNAL_DETAILS.sub("", str(error)).strip().splitlines() or [type(error).__name__]
    summary = lines[0].strip().rstrip(".:")
    return summary if len(summary) <= _MAX_SUMMARY_LENGTH else summary[:_MAX_SUMMARY_LENGTH] + "…"


@contextmanager
def convert_errors(message: str, *, code: str, hint: str) -> Iterator[None]:
    """Raise any third-party exception as InvalidInput, with its summary after `message`."""
    try:
        yield
    except ZoogateError:
        raise
    except Exception as error:  # ONNX Runtime, torch and the hubs share no narrower base class.
        raise InvalidInput(f"{message} ({summarize_error(error)}).", code=code, hint=hint) from error


def create_not_classifier_error(
    reason: str, hint: str = "Add a model that maps an image to one score for each class."
) -> InvalidInput:
    """Return the error for a model that is no image classifier. `reason` is a clause that completes its message."""
    return InvalidInput(f"The model is not an image classifier: {reason}.", code="not_a_classifier", hint=hint)


def create_multi_label_error(reason: str) -> InvalidInput:
    """Return the error for a multi-label model, which suggests --argmax. `reason` is a clause with the evidence."""
    return InvalidInput(
        f"The model is multi-label: {reason}. An image can then have several labels or none, and a change of the top "
        "class need not change them.",
        code="multi_label_model",
        parameter="--argmax",
        hint="If its prediction is the class with the highest score, pass --argmax.",
    )
