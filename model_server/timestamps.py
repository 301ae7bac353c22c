"""Parses and formats timestamps, which are integer microseconds since 1970-01-01 UTC."""

import re
from datetime import UTC, datetime, timedelta

from zoogate.errors import InvalidInput

_DURATION_PATTERN = re.compile(r"(?P<count>\d+) *(?P<unit>[smhdw])")
_DURATION_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def parse_timestamp(text: str, option: str, *, in_future: bool) -> int:
    """Return the timestamp for `text`: an ISO 8601 date or time (UTC by default), or a duration such as 7d.

    A duration is added to the current time if `in_future`, and is subtracted otherwise. Any other text raises
    InvalidInput, which names `option`.
    """
    duration_match = _DURATION_PATTERN.fullmatch(text.strip().lower())
    try:
        if duration_match:
            duration = timedelta(**{_DURATION_UNITS[duration_match["unit"]]: int(duration_match["count"])})
            time = datetime.now(UTC) + (duration if in_future else -duration)
        else:
            time = datetime.fromisoformat(text.strip())
        utc_time = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except ValueError, OverflowError:
        raise InvalidInput(
            f"{option} must be a date, a time or a duration; got {text!r}.",
            code="invalid_timestamp",
            parameter=option,
            value=text,
            hint="Write 2030-01-31, 2030-01-31T18:00+01:00, 12h or 7d.",
        ) from None
    return (utc_time - _EPOCH) // _MICROSECOND


def format_timestamp(timestamp: int, date_format: str = "%Y-%m-%d %H:%M UTC") -> str:
    """Return `timestamp`, in microseconds since 1970-01-01, as UTC text in `date_format`."""
    return (_EPOCH + timestamp * _MICROSECOND).strftime(date_format)
