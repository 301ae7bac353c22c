"""API files and endpoint schemes. Connecting validates them without opening a socket."""

import traceback

import pytest

from attack_client import connect
from attack_client.remote.backends.http.server import resolve_server
from attack_client.remote.backends.http.transport import HttpResponse
from attack_client.remote.backends.http.variables import Variables
from attack_client.remote.backends.schemes import is_external_endpoint
from zoogate.errors import ZoogateError

API_FILE = """url = "http://127.0.0.1:1/classify"
size = 8
classes = ["cat", "dog"]
[headers]
X-Key = "${ZOOGATE_KEY_API}"
[request]
encoding = "base64"
[response]
label = "label"
[limits]
max_queries = 500
"""


def assert_rejected(endpoint, code):
    with pytest.raises(ZoogateError) as raised:
        connect(endpoint)
    assert (raised.value.code, raised.value.exit_status) == (code, 2)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value, limit=0)) + str(raised.value.to_dict())


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOOGATE_KEY_API", "hunter2")
    monkeypatch.setenv("ZOOGATE_KEY_LINES", "hunter2\nX-Other: 1")
    monkeypatch.setenv("ZOOGATE_KEY", "hunter2")

    def write_text(text):
        (tmp_path / "api.toml").write_text(text, newline="")
        return f"api:{tmp_path / 'api.toml'}"

    return write_text


def test_the_endpoints_settings_override_those_of_the_file(write_file):
    endpoint = write_file("\ufeff" + API_FILE.replace("\n", "\r\n").replace("base64", "Base64"))
    with connect(endpoint) as gateway, connect(f"{endpoint}?max-queries=7") as other_gateway:
        assert (gateway.usage().remaining, other_gateway.usage().remaining) == (500, 7)


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ('url = "http://127.0.0.1:1/classify"', "", "missing_key"),
        ("http://127.0.0.1:1", "ftp://a:hunter2@127.0.0.1", "invalid_url"),
        ("127.0.0.1:1", "a:hunter2@127.0.0.1:port", "invalid_url"),
        ("127.0.0.1:1", "${ZOOGATE_KEY_API}", "invalid_url"),
        ("size = 8", "", "input_size_required"),
        ("size = 8", "sise = 8", "unknown_setting"),
        ("size = 8", "size = 8\nmean = 0.5", "setting_not_applicable"),
        ("size = 8", 'size = 8\nprotocol = "kserve"', "invalid_value"),
        ("size = 8", "size = " + "[" * 5000 + "]" * 5000, "invalid_toml"),
        ("size = 8", "#" * 2**18, "file_too_large"),
        ('["cat", "dog"]', '["cat"]', "invalid_classes"),
        ('["cat", "dog"]', "[1, 2]", "invalid_value"),
        ('["cat", "dog"]', '"absent.txt"', "file_not_found"),
        ('"${ZOOGATE_KEY_API}"', "hunter2", "invalid_toml"),
        ('"${ZOOGATE_KEY_API}"', '["hunter2"]', "invalid_value"),
        ("ZOOGATE_KEY_API", "ZOOGATE_KEY", "variable_not_allowed"),
        ("ZOOGATE_KEY_API", "ZOOGATE_KEY_FILE", "variable_not_allowed"),
        ("ZOOGATE_KEY_API", "HOME", "variable_not_allowed"),
        ("ZOOGATE_KEY_API", "hunter2", "variable_not_allowed"),
        ("ZOOGATE_KEY_API", "ZOOGATE_KEY_UNSET", "key_missing"),
        ("ZOOGATE_KEY_API", "ZOOGATE_KEY_LINES", "invalid_header"),
        ("X-Key", '"X-Key: hunter2"', "invalid_header"),
        ("X-Key", "Content-Length", "invalid_header"),
        ("[headers]", "[header]", "invalid_value"),
        ('"base64"', '"jpeg"', "invalid_value"),
        ('"base64"', '"base64"\nbody = {key = "hunter2"}', "image_placeholder_required"),
        ('"base64"', '"base64"\nbody = {day = 2020-01-01}', "invalid_value"),
        ('"base64"', '"raw"\nform = {key = "hunter2"}', "invalid_value"),
        ('label = "label"', 'lable = "label"', "unknown_key"),
        ('label = "label"', 'label = "a[["', "invalid_value"),
        ('label = "label"', "top_k = 5", "invalid_value"),
        ("max_queries = 500", "concurrency = 0", "invalid_setting"),
        ("max_queries = 500", "rate = 0", "invalid_setting"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_is_rejected_without_quoting_a_credential(write_file, old, new, code):
    assert old in API_FILE
    assert_rejected(write_file(API_FILE.replace(old, new)), code)


@pytest.mark.parametrize(
    ("endpoint", "code"),
    [
        ("https://alice:hunter2@127.0.0.1:1/predict?key=hunter2", "unknown_endpoint_scheme"),
        ("kserve+https://alice:hunter2@127.0.0.1:1", "credentials_in_endpoint"),
        ("oip://alice:hunter2@127.0.0.1:1", "credentials_in_endpoint"),
        ("tfserving+http://127.0.0.1:1?key=hunter2", "unknown_setting"),
        ("api:absent.toml", "file_not_found"),
    ],
)
def test_a_wrong_endpoint_is_rejected_without_quoting_a_credential(endpoint, code):
    assert_rejected(endpoint, code)


@pytest.mark.parametrize("endpoint", ["api:50051", "python:50051", "api:1,api:2", "unix:///run/a.sock", "localhost:1"])
def test_a_gateway_on_a_host_that_is_named_like_a_scheme_is_not_external(endpoint):
    assert not is_external_endpoint(endpoint)


@pytest.mark.parametrize(
    ("location", "headers"),
    [
        ("api.invalid", {"X-Custom": "${key}"}),
        ("api.invalid", {"Authorization": "Bearer literal"}),
        ("alice:password@api.invalid", {}),
        ("api.invalid/?api_key=literal", {}),
    ],
)
def test_credentials_require_https_outside_this_machine(location, headers):
    assert resolve_server(f"https://{location}", headers, Variables("token")).url.host == "api.invalid"
    with pytest.raises(ZoogateError) as raised:
        resolve_server(f"http://{location}", headers, Variables("token"))
    assert raised.value.code == "token_requires_tls"


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [  # RFC 9110, section 5.6.7, has the three formats of a date.
        ("120", 120),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sat, 05 Nov 1994 08:49:37 GMT", 0),
        ("-1", None),
        ("soon", None),
        ("", None),
    ],
)
def test_retry_after_is_seconds_or_a_date(text, expected_seconds):
    response = HttpResponse(429, {"Retry-After": text, "Date": "Sun, 06 Nov 1994 08:49:00 GMT"}, b"", False)
    assert response.parse_retry_after() == expected_seconds
