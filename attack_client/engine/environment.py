"""The environment variables that configure the engine."""

import os

from zoogate.errors import InvalidInput

_MAX_WORKERS_VARIABLE = "ZOOGATE_MAX_WORKERS"


def read_max_workers() -> int | None:
    """Return the limit on a black-box attack's worker processes, or None if ZOOGATE_MAX_WORKERS is not set.

    Raise InvalidInput unless it is a non-negative integer.
    """
    text = os.environ.get(_MAX_WORKERS_VARIABLE, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise InvalidInput(
            f"{_MAX_WORKERS_VARIABLE} must be a non-negative integer; got {text!r}.",
            code="invalid_max_workers",
            parameter=_MAX_WORKERS_VARIABLE,
            value=text,
            hint="Set it to the number of worker processes, or to 0 for none.",
        )
    return int(text)
