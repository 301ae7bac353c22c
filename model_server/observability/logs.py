"""Structured logging to stderr: one event per line, as JSON or text. Pass fields as `extra={"fields": {...}}`."""

import json
import logging
from datetime import UTC, datetime


class _EventFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one line of JSON, or as text with NAME=VALUE fields and any traceback below it."""
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        header = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields = getattr(record, "fields", {})
        traceback = {"trace": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps(header | fields | traceback)
        formatted_fields = [f"{name}={json.dumps(value)}" for name, value in fields.items()]
        line = " ".join([*header.values(), *formatted_fields])
        return "\n".join([line, *traceback.values()])


def configure_logging(as_json: bool, quiet: bool) -> None:
    """Send the server's log to stderr. If `quiet`, log only warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EventFormatter(as_json))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("model_server").setLevel(logging.WARNING if quiet else logging.INFO)
