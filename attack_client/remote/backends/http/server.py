"""Resolves the URL and the headers of an API file into where requests go, and what authenticates them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from urllib3 import make_headers
from urllib3.util import Url

from attack_client.remote.backends.http.credentials import Redactor, is_credential_name, require_encrypted_transport
from attack_client.remote.backends.http.transport import parse_http_url, quote_segment
from attack_client.remote.backends.http.variables import PLACEHOLDER, Variables
from zoogate.errors import InvalidInput

_HEADER_NAME, _HEADER_VALUE = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile(r"[ -~\t]*")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_MIN_QUERY_SECRET_LENGTH = 8  # Redacting a shorter value, such as the 5 of top_k=5, would garble messages.


@dataclass(frozen=True)
class HttpServer:
    url: Url = field(repr=False)  # Each placeholder is a dollar sign.
    headers: Mapping[str, str] = field(repr=False)
    redactor: Redactor


def resolve_server(url_template: str, header_templates: Mapping[str, str], variables: Variables) -> HttpServer:
    """Return the URL with "$" for each placeholder, the substituted headers, and a redactor for the credentials.

    Those are the secrets of `variables`, the URL's user-info, which becomes a Basic authorization header, and values
    with a name such as `token`. Raise InvalidInput if one would go to another host in clear text.
    """
    public_url = parse_http_url(PLACEHOLDER.sub("$", url_template))  # The host, which errors show, has no placeholder.
    url = resolve_url(url_template, variables, model_name="model")
    headers = {name: _resolve_header(name, template, variables) for name, template in header_templates.items()}
    credentials = set(variables.secrets)
    if url.auth:
        user_name, _, password = unquote(url.auth).partition(":")
        basic_value = make_headers(basic_auth=f"{user_name}:{password}", basic_auth_encoding="utf-8")["authorization"]
        headers = {"Authorization": basic_value} | headers
        credentials |= {password or user_name, basic_value.removeprefix("Basic ")}
    query_items = parse_qsl(url.query or "", keep_blank_values=True)
    for name, value in (*headers.items(), *query_items):
        if is_credential_name(name) and value.strip():
            credentials.add(value.split()[-1])  # A header's value may begin with a scheme, such as Bearer.
    if credentials:
        require_encrypted_transport(url)
    query_values = {value for _, value in query_items if len(value) >= _MIN_QUERY_SECRET_LENGTH}
    return HttpServer(public_url, headers, Redactor({*credentials, *query_values, url.query or ""}))


def resolve_url(url_template: str, variables: Variables, model_name: str) -> Url:
    """Return the URL of one model. Each value is percent-encoded, so it cannot change the URL's structure."""
    return parse_http_url(variables.substitute_placeholders(url_template, "url", quote_segment, model=model_name))


def _resolve_header(name: str, template: str, variables: Variables) -> str:
    """Return the value of the header `name`: `template` with its variables substituted.

    Raise InvalidInput for a malformed or reserved name, or a value that is not printable ASCII. The error omits the
    value, and also a malformed `name`, which may be a pasted credential.
    """
    if not _HEADER_NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
        raise InvalidInput(
            "[headers] has a name that is malformed, or that only the client may set.",
            code="invalid_header",
            parameter="headers",
            hint='Write each as Name = "value", and omit Content-Length and Transfer-Encoding.',
        )
    value = variables.substitute_placeholders(template, f"headers.{name}").strip()
    if not _HEADER_VALUE.fullmatch(value):
        raise InvalidInput(
            f"the value of the header {name} has a line break, or a character that is not printable ASCII.",
            code="invalid_header",
            parameter=f"headers.{name}",
            hint="Check the API file, and the variables or the token that the header uses.",
        )
    return value
