"""Builds the request that carries one image to a JSON API: as a multipart form, inside JSON, or as the body."""

import json
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from urllib3 import encode_multipart_formdata

from attack_client.remote.backends.http.api_file import RequestTable
from attack_client.remote.backends.http.credentials import is_credential_name
from attack_client.remote.backends.http.png import encode_base64_png, encode_png
from attack_client.remote.backends.http.transport import HttpRequest
from attack_client.remote.backends.http.variables import Variables
from zoogate.arrays import Floats
from zoogate.errors import InvalidInput

_PNG_TYPE = "image/png"

type RequestBuilder = Callable[[Floats], HttpRequest]


def create_request_builder(table: RequestTable, path: str, variables: Variables, model_name: str) -> RequestBuilder:
    """Return the function from a C×H×W image in [0,1] to a POST request for `path` that carries it as a PNG file.

    The placeholders in `table` are substituted now, which records their secrets in `variables`. Raise InvalidInput
    unless a JSON body contains ${image} exactly once.
    """
    if table.encoding == "raw":
        return lambda image: HttpRequest(path, encode_png(image), _PNG_TYPE, query_count=1)
    marker = secrets.token_hex(16)  # Stands for the image.

    def substitute_field(name: str, text: str, parameter: str, **values: str) -> str:
        """Return `text` with its placeholders replaced. If `name` is that of a credential, record it as a secret."""
        resolved_text = variables.substitute_placeholders(text, parameter, str, model=model_name, **values)
        if is_credential_name(name):
            variables.secrets.add(resolved_text)
        return resolved_text

    if table.encoding == "multipart":
        fields: list[tuple[str, Any]] = [
            (name, substitute_field(name, value, "request.form") if isinstance(value, str) else json.dumps(value))
            for name, value in table.form.items()
        ]
        form, content_type = encode_multipart_formdata([*fields, (table.field, ("image.png", marker, _PNG_TYPE))])
        form_parts = form.split(marker.encode())
        return lambda image: HttpRequest(path, encode_png(image).join(form_parts), content_type, query_count=1)
    template = {table.field: "${image}"} if table.body is None else table.body
    body = _map_strings("", template, partial(substitute_field, parameter="request.body", image=marker))
    body_parts = json.dumps(body).split(marker)
    if len(body_parts) != 2:
        raise InvalidInput(
            f"request.body in the API file must contain ${{image}} once; it does {len(body_parts) - 1} times.",
            code="image_placeholder_required",
            parameter="request.body",
            hint='Write "${image}" where the base64 text goes.',
        )
    return lambda image: HttpRequest(path, encode_base64_png(image).join(body_parts).encode(), query_count=1)


def _map_strings(name: str, value: Any, function: Callable[[str, str], str]) -> Any:
    """Return the JSON `value`, whose key is `name`, with each string replaced by `function` of its key and itself."""
    if isinstance(value, dict):
        return {key: _map_strings(key, item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(name, item, function) for item in value]
    return function(name, value) if isinstance(value, str) else value
