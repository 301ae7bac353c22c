"""Credentials reach only their own server, and responses are bounded."""

import base64
import gzip
import logging
import select
import socket
import ssl
import traceback
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.parse import quote

import pytest

from attack_client import connect
from tests.support import toys
from tests.support.certificates import write_certificates
from tests.support.commands import run_command
from tests.support.http_servers import (
    Response,
    create_kserve_responder,
    predict_top_classes,
    run_http_server,
    write_api_file,
)
from zoogate.errors import BadKey, ZoogateError

SECRET = 's3cr3t/"&tok en'
SECRET_PARTS = ("s3cr3t", "hunter2", "l1teralquery", base64.b64encode(b"alice:hunter2").decode())


@pytest.fixture
def write_secret_api_file(tmp_path, monkeypatch):
    """A function from a server to an endpoint with credentials in its user-info, path, query string and headers."""
    monkeypatch.setenv("ZOOGATE_KEY_API", SECRET)

    def write_file(server, **options):
        url = server.url.replace("//", "//alice:hunter2@") + "/${ZOOGATE_KEY_API}?k=${ZOOGATE_KEY_API}&q=l1teralquery"
        return write_api_file(tmp_path / "api.toml", url, 'headers.X-Api-Key = "${ZOOGATE_KEY_API}"', **options)

    return write_file


def assert_no_secret(text):
    assert not [part for part in SECRET_PARTS if part in text]


def echo_request(request):
    return {"path": request.path, "headers": dict(request.headers)}


def test_credentials_reach_the_server_and_no_output(write_secret_api_file, write_toy_data, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    data_path = write_toy_data(toys.make_images(2), classes=10)

    def send_malformed_header(request):  # urllib3 logs a warning with the URL.
        return Response(predict_top_classes(request), headers={"A": "b\r\nmalformed"}) if request.number == 1 else None

    with run_http_server(predict_top_classes, send_malformed_header) as server:
        arguments = ["run", "rays", "--model=m", f"--data={data_path}", "--queries=5", f"--out={tmp_path / 'run'}"]
        result = run_command("attack-client", *arguments, f"--endpoint={write_secret_api_file(server)}")
    request, quoted_secret = server.requests[0], quote(SECRET, safe="")
    assert request.path == f"/{quoted_secret}?k={quoted_secret}&q=l1teralquery"
    assert (request.headers["X-Api-Key"], request.headers["Authorization"]) == (SECRET, f"Basic {SECRET_PARTS[-1]}")
    assert_no_secret(result.stdout + result.stderr + caplog.text)
    for path in (tmp_path / "run").rglob("*"):
        assert_no_secret(path.read_text(errors="replace") if path.is_file() else "")


@pytest.mark.parametrize(
    "respond",
    [
        lambda request: Response(echo_request(request), 400),
        lambda request: Response(echo_request(request), 503),
        lambda request: Response({"error": f"the key {SECRET[:8]}... is wrong"}, 401),
        lambda request: Response(b"x" * 290 + SECRET.encode(), 400),
        lambda request: Response(str(echo_request(request)).encode()),
        echo_request,
        lambda request: {"predictions": [{"label": request.headers["X-Api-Key"], "score": 1}]},
    ],
    ids=["400", "503", "partial key", "at the cut", "not JSON", "other JSON", "class name"],
)
def test_a_server_that_quotes_the_request_puts_no_credential_in_the_error(write_secret_api_file, respond):
    with (
        run_http_server(respond) as server,
        connect(write_secret_api_file(server), patience=0) as gateway,
        pytest.raises(ZoogateError) as raised,
    ):
        gateway.model("m")
    assert server.url in raised.value.message
    assert_no_secret("".join(traceback.format_exception(raised.value, limit=0)) + str(raised.value.to_dict()))


@pytest.mark.parametrize(
    "request_table",
    ['encoding = "multipart"\nform.api_key = "b0dy"', 'encoding = "base64"\nbody = {token = "b0dy", x = "${image}"}'],
)
def test_a_literal_credential_in_the_body_is_redacted(write_secret_api_file, request_table):
    with (
        run_http_server(lambda request: Response(request.body, 400)) as server,
        connect(write_secret_api_file(server, request=request_table)) as gateway,
        pytest.raises(ZoogateError) as raised,
    ):
        gateway.model("m")
    assert b"b0dy" in server.requests[0].body
    assert "[redacted]" in str(raised.value)
    assert "b0dy" not in str(raised.value)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_not_followed(write_secret_api_file, status):
    with (
        run_http_server(predict_top_classes) as other_server,
        run_http_server(lambda request: Response(b"", status, {"Location": other_server.url + request.path})) as server,
        connect(write_secret_api_file(server)) as gateway,
        pytest.raises(ZoogateError) as raised,
    ):
        gateway.model("m")
    assert (raised.value.code, other_server.requests) == ("http_redirect", [])
    assert_no_secret(str(raised.value))


def test_a_protocol_gets_the_external_token_and_an_api_file_only_what_it_names(monkeypatch, tmp_path):
    monkeypatch.setenv("ZOOGATE_KEY", "zg_gateway")
    monkeypatch.setenv("ZOOGATE_KEY_OIP", "external")
    with run_http_server(create_kserve_responder(lambda images: {"y": toys.compute_logits(images)})) as server:
        with connect(f"kserve+{server.url}") as gateway:
            gateway.model("m")
        assert {request.headers["Authorization"] for request in server.requests} == {"Bearer external"}
    with run_http_server(predict_top_classes) as server:
        with connect(write_api_file(tmp_path / "api.toml", server.url)) as gateway:
            gateway.model("m")
        assert "Authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (Response(b"[" + b"0," * 3 * 2**20 + b"0]"), "http_response_too_large"),
        (Response(gzip.compress(b" " * 2**25, 1), headers={"Content-Encoding": "gzip"}), "http_response_too_large"),
        (Response(b"[" * 100_000 + b"]" * 100_000), "invalid_http_response"),
        (Response(b"<html>\x1b[2J\xff"), "invalid_http_response"),
        (Response(status=204), "invalid_http_response"),
    ],
    ids=["large", "compressed", "nested", "not JSON", "empty"],
)
def test_an_oversized_or_malformed_response_is_rejected(tmp_path, response, code):
    with (
        run_http_server(lambda request: response) as server,
        connect(write_api_file(tmp_path / "api.toml", server.url) + "?concurrency=1") as gateway,
        pytest.raises(ZoogateError) as raised,
    ):
        gateway.model("m")
    assert raised.value.code == code
    assert len(str(raised.value)) < 500
    assert str(raised.value).isprintable()


class TunnelHandler(StreamRequestHandler):
    """A CONNECT proxy whose only destination is the port `server.target_port` on 127.0.0.1."""

    def handle(self):
        self.server.request_headers.append(b"".join(iter(self.rfile.readline, b"\r\n")))
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.server.target_port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                source = select.select([self.connection, upstream], [], [])[0][0]
                content = source.recv(2**16)
                if not content:
                    return
                (self.connection if source is upstream else upstream).sendall(content)


def test_https_verifies_the_server_sends_a_client_certificate_and_tunnels_through_a_proxy(tmp_path, monkeypatch):
    for variable in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    directory = write_certificates(tmp_path / "tls")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=directory / "ca.pem")
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_DEFAULT
    tls = {"tls_ca": directory / "ca.pem", "tls_cert": directory / "client.pem", "tls_key": directory / "client.key"}
    with run_http_server(predict_top_classes, tls_context=context) as server:
        endpoint = write_api_file(tmp_path / "api.toml", server.url)
        with connect(endpoint) as gateway, pytest.raises(ZoogateError) as raised:
            gateway.model("m")
        assert (raised.value.code, server.requests) == ("tls_handshake_failed", [])
        with ThreadingTCPServer(("127.0.0.1", 0), TunnelHandler) as proxy:
            proxy.daemon_threads, proxy.target_port, proxy.request_headers = True, server.server_port, []
            Thread(target=proxy.serve_forever, args=(0.005,), daemon=True).start()
            monkeypatch.setenv("HTTPS_PROXY", f"http://alice:hunter2@127.0.0.1:{proxy.server_address[1]}")
            with connect(endpoint, **tls) as gateway:
                assert gateway.model("m").description.top_k == 3
            proxy.shutdown()
    assert SECRET_PARTS[-1].encode() in proxy.request_headers[0]
    assert "Proxy-Authorization" not in server.requests[0].headers


@pytest.mark.parametrize("status", [401, 403])
def test_an_authentication_hint_names_only_the_endpoints_own_credentials(write_secret_api_file, tmp_path, status):
    def get_hint(endpoint):
        with pytest.raises(BadKey) as error_info, connect(endpoint) as gateway:
            gateway.model("m")
        return error_info.value.hint

    with run_http_server(lambda request: Response(status=status)) as server:
        assert (
            get_hint(write_secret_api_file(server))
            == "Check ZOOGATE_KEY_API, and how the API file sends the credentials."
        )
        assert get_hint(write_api_file(tmp_path / "plain.toml", server.url)).startswith("Check [headers]")
        assert get_hint(f"kserve+{server.url}") == "No credential was sent. Put the bearer token in ZOOGATE_KEY_OIP."
