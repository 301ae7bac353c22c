"""Keeps an HTTP endpoint's credentials out of error messages, logs and clear-text connections."""

import html
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote, quote_plus

from urllib3.util import Url

from zoogate.endpoints import is_local_endpoint
from zoogate.errors import InvalidInput

_MAX_EXCERPT_LENGTH = 300
_URL_LOGGERS = ("urllib3.connectionpool", "urllib3.connection")  # They log a request's path and query string.
_CREDENTIAL_NAME = re.compile(r"auth(?!or$)|key$|token(?!s)|secret|passw|cookie|signature$|^sig$", re.IGNORECASE)
_is_sending = ContextVar("is_sending", default=False)


class Redactor:
    """Removes secrets from text that a server wrote, since it may quote the request."""

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {spelling for secret in secrets if secret for spelling in _list_spellings(secret)}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def format_excerpt(self, text: str) -> str:
        """Return `text` with each secret replaced by "[redacted]", then cut to one printable line of 300 characters."""
        for secret in self._secrets:
            text = re.sub(re.escape(secret), "[redacted]", text, flags=re.IGNORECASE)
        characters = (character if character.isprintable() else " " for character in text[:_MAX_EXCERPT_LENGTH])
        return " ".join("".join(characters).split())


def _list_spellings(secret: str) -> set[str]:
    """Return `secret` as it may appear in a URL, in JSON, in HTML or in a Python `repr`."""
    json_text = json.dumps(secret)[1:-1]
    url_spellings = {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    return {secret, json_text, json_text.replace("/", r"\/"), repr(secret)[1:-1], html.escape(secret), *url_spellings}


def is_credential_name(name: str) -> bool:
    """Return whether a header, parameter or field called `name` conventionally holds a credential."""
    return bool(_CREDENTIAL_NAME.search(name))


def require_encrypted_transport(url: Url) -> None:
    """Raise InvalidInput unless a credential for `url` would travel over TLS, or stay on this machine."""
    if url.scheme == "https" or is_local_endpoint(f"[{str(url.host).strip('[]')}]:80"):
        return
    raise InvalidInput(
        f"the credentials would be sent to {url.host} in clear text.",
        code="token_requires_tls",
        parameter="--endpoint",
        hint="Use https, or a tunnel that listens on 127.0.0.1.",
    )


def install_log_filter() -> None:
    """Add the filter that `suppress_request_logs` needs to urllib3's loggers. It drops nothing outside that context."""
    for name in _URL_LOGGERS:
        logging.getLogger(name).addFilter(_is_loggable)


@contextmanager
def suppress_request_logs() -> Iterator[None]:
    """Drop what urllib3 logs in this thread, because a URL may contain a credential."""
    with _is_sending.set(True):
        yield


def _is_loggable(record: logging.LogRecord) -> bool:
    """Return False while this thread is inside `suppress_request_logs`."""
    return not _is_sending.get()
