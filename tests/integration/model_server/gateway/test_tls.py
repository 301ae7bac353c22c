"""TLS, mutual TLS and certificate rotation. A token is never sent to another machine in plaintext."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from attack_client import BadKey, InvalidInput, Unavailable, connect
from attack_client.remote.backends.gateway.tls import TlsConfig
from model_server.gateway.listen_config import ListenConfig
from tests.support import toys
from tests.support.certificates import write_certificates
from tests.support.gateway import run_client_command, serve_in_process
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub

TLS_HANDSHAKE_RECORD = 0x16


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


def get_named_endpoint(server):
    """Return the server's endpoint with the host name that its certificate has."""
    return server.endpoint.replace("127.0.0.1", "localhost")


def test_client_needs_the_servers_authority_and_host_name(isolated_server, certificates, monkeypatch):
    key = isolated_server.create_key()
    tls_files = {"certificate": certificates / "server.pem", "private_key": certificates / "server.key"}
    with serve_in_process(isolated_server, **tls_files):
        named_endpoint = get_named_endpoint(isolated_server)
        for endpoint, authority, expected_cause in (
            (named_endpoint, None, "ZOOGATE_TLS_CA"),
            (named_endpoint, certificates / "stranger.pem", "unknown authority"),
            (isolated_server.endpoint, certificates / "ca.pem", "for another name"),
        ):
            with pytest.raises(Unavailable, match=expected_cause):
                connect(endpoint, key, patience=0, tls_ca=authority)
        isolated_server.endpoint = named_endpoint
        monkeypatch.setenv("ZOOGATE_TLS_CA", str(certificates / "ca.pem"))
        assert "linear" in run_client_command(isolated_server, key, "models").stdout


def test_mutual_tls_needs_a_client_certificate_and_a_key(isolated_server, certificates):
    isolated_server.start(
        f"--tls-cert={certificates}/server.pem",
        f"--tls-key={certificates}/server.key",
        f"--tls-client-ca={certificates}/ca.pem",
    )

    def connect_as(name, token):
        key_pair = {"tls_cert": certificates / f"{name}.pem", "tls_key": certificates / f"{name}.key"} if name else {}
        endpoint = get_named_endpoint(isolated_server)
        return connect(endpoint, token, patience=0, tls_ca=certificates / "ca.pem", **key_pair)

    key = isolated_server.create_key()
    with connect_as("client", key) as gateway:
        assert len(gateway.model("linear").labels(toys.make_images(2))) == 2
    with pytest.raises(Unavailable, match="ZOOGATE_TLS_CERT"):
        connect_as(None, key)
    with pytest.raises(Unavailable):
        connect_as("stranger", key)
    with pytest.raises(BadKey):
        connect_as("client", "zg_unknown")
    isolated_server.server.terminate()
    assert isolated_server.server.wait(60) == 0


def test_replaced_certificate_is_used_for_new_connections(isolated_server, certificates, tmp_path, caplog):
    metadata = [("authorization", f"Bearer {isolated_server.create_key()}")]

    def open_channel(authority_name):
        credentials = grpc.ssl_channel_credentials((certificates / f"{authority_name}.pem").read_bytes())
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(get_named_endpoint(isolated_server), credentials, options)

    def can_call(channel):
        call = GatewayStub(channel).GetUsage.future(pb.GetUsageRequest(), metadata=metadata, timeout=60)
        return call.code() == grpc.StatusCode.OK

    certificate = shutil.copy2(certificates / "server.pem", tmp_path / "tls.crt")
    private_key = shutil.copy2(certificates / "server.key", tmp_path / "tls.key")
    with serve_in_process(isolated_server, certificate=certificate, private_key=private_key):
        assert not can_call(open_channel("stranger"))

        shutil.copy(certificates / "stranger.pem", certificate)  # It does not match the private key yet.
        existing_channel = open_channel("ca")
        assert can_call(existing_channel)
        assert caplog.messages.count("certificates not reloaded") == 1

        shutil.copy(certificates / "stranger.key", private_key)
        assert can_call(open_channel("stranger"))
        assert not can_call(open_channel("ca"))
        assert can_call(existing_channel)


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "203.0.113.1:50051", "gateway.invalid:443"])
def test_client_selects_tls_for_a_non_loopback_address(address):
    assert TlsConfig().is_used_for(address)


def test_non_loopback_host_gets_a_handshake_and_no_token(monkeypatch):
    """0.0.0.0 is not a loopback address, but connects to the test's own listener."""
    monkeypatch.setenv("no_grpc_proxy", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        _, port = listener.getsockname()
        attempt = executor.submit(connect, f"0.0.0.0:{port}", "zg_secret", patience=0)
        connection, _ = listener.accept()
        with connection:
            received_bytes = connection.recv(2**16)
        assert isinstance(attempt.exception(), Unavailable)
    assert received_bytes[0] == TLS_HANDSHAKE_RECORD
    assert b"zg_secret" not in received_bytes


@pytest.mark.parametrize(
    ("file_names", "expected_code"),
    [
        (["server.pem", "client.key"], "key_pair_mismatch"),
        (["server.pem"], "incomplete_key_pair"),
        (["server.pem", "server.key", "ca.key"], "invalid_ca_certificate"),
    ],
)
def test_invalid_tls_files_are_rejected_at_startup(certificates, file_names, expected_code):
    with pytest.raises(InvalidInput) as raised:
        ListenConfig("127.0.0.1:0", *(certificates / name for name in file_names)).create_credentials()
    assert raised.value.code == expected_code
