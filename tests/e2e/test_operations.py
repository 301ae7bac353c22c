"""Replicas, monitoring, shutdown, a full disk, a database outage, and backups."""

import http.client
import json
import resource
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from attack_client import connect
from model_server.backups import create_backup, restore_backup
from model_server.data_directory import DataDirectory
from model_server.ledger.store import Ledger
from model_server.ledger.verification import verify_ledger
from tests.support import toys
from tests.support.deployment import Deployment, build_query, wait_until
from tests.support.gateway import RawSharedMemoryClient, run_client_command, run_server_command, serve_in_process
from zoogate import shared_memory
from zoogate.errors import InvalidInput
from zoogate.v1 import gateway_pb2 as pb

IMAGES = toys.make_images(3)
on_postgresql = pytest.mark.parametrize("ledger_url", ["postgresql"], indirect=True)


class MetricsClient:
    def __init__(self, address):
        self._address = address

    def fetch_page(self, path):
        """Return the HTTP status and the body."""
        with closing(http.client.HTTPConnection(self._address, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def fetch_status(self, path):
        return self.fetch_page(path)[0]

    def fetch_metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch_page("/metrics")[1])
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if (sample.name, sample.labels) == (name, labels)
        )
        return value

    def fetch_query_count(self, kind):
        return self.fetch_metric("zoogate_queries_total", access="label", kind=kind, model="linear")


def start_with_metrics(deployment):
    stdout = deployment.start("--metrics=127.0.0.1:0", "--log-json").server.stdout
    metrics_line = next(line for line in stdout if line.startswith("Metrics on "))
    return MetricsClient(urlsplit(metrics_line.split()[-1]).netloc)


def test_metrics_and_log_record_the_requests_and_no_token(isolated_server):
    metrics = start_with_metrics(isolated_server)
    key = isolated_server.create_key(budget=7)
    client = isolated_server.create_raw_client(key)
    retried_query = build_query("linear", IMAGES)
    for query in (retried_query, retried_query, build_query("linear", IMAGES)):
        client.call_rpc("Labels", query)
    client.get_rejection("Labels", build_query("linear", IMAGES))
    isolated_server.create_raw_client(key + "0").get_rejection("Labels", retried_query)

    assert (metrics.fetch_query_count("charge"), metrics.fetch_query_count("replay")) == (6, 3)
    assert metrics.fetch_metric("zoogate_refusals_total", reason="BUDGET_SPENT") == 1
    assert metrics.fetch_metric("zoogate_refusals_total", reason="BAD_KEY") == 1
    assert metrics.fetch_metric("zoogate_call_seconds_count", call="Labels") == 3
    assert metrics.fetch_metric("zoogate_batch_images_sum", engine="onnx") == 9
    assert [metrics.fetch_status(path) for path in ("/livez", "/readyz", "/other")] == [200, 200, 404]
    isolated_server.stop()
    records = {record["event"]: record for record in map(json.loads, isolated_server.log.splitlines())}
    assert records.keys() == {"listening", "refused", "stopping"}
    assert (records["refused"]["key"], records["refused"]["reason"]) == (key.name, "BUDGET_SPENT")
    assert key not in isolated_server.log


def test_token_is_read_from_a_file_and_is_never_echoed(shared_server, tmp_path):
    key = shared_server.create_key()
    (tmp_path / "token").write_text(f"{key}\r\n", encoding="utf-8-sig")
    assert key.name in run_client_command(shared_server, "", "models", f"--key-file={tmp_path}/token").stdout
    result = run_client_command(shared_server, "", "models", f"--key-file={key}", expected_status=2)
    assert key not in result.stderr + str(result.error.to_dict())


def test_sigterm_finishes_the_requests_in_flight(isolated_server):
    isolated_server.add_model("slow", "zoo:linear", "smooth:passes=300", expose="scores")
    metrics = start_with_metrics(isolated_server)
    key = isolated_server.create_key()
    client = isolated_server.create_raw_client(key)
    connection = RawSharedMemoryClient(client) if shared_memory.SUPPORTED else None
    request_count = 2 if connection else 1
    with ThreadPoolExecutor(1) as executor:
        grpc_call = executor.submit(client.call_rpc, "Labels", build_query("slow", toys.make_images(50)))
        if connection:
            connection.send_request("Labels", build_query("slow", toys.make_images(50)))
        wait_until(lambda: metrics.fetch_metric("zoogate_calls_under_way") == request_count)
        isolated_server.server.send_signal(signal.SIGTERM)
        assert len(grpc_call.result().labels) == 50
    if connection:
        with closing(connection):
            _, response_bytes = connection.receive_reply()
        assert len(pb.LabelsResponse.FromString(response_bytes).labels) == 50
    assert isolated_server.server.wait(60) == 0
    assert isolated_server.get_spent_queries(key) == 50 * request_count


def test_full_disk_fails_requests_and_leaves_no_response_uncharged(isolated_server):
    key = isolated_server.create_key()
    client = isolated_server.start().create_raw_client(key)
    server_pid = isolated_server.server.pid
    resource.prlimit(server_pid, resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))
    label_count = 0
    with pytest.raises(grpc.RpcError) as raised:
        for _ in range(200):
            label_count += len(client.call_rpc("Labels", build_query("linear", IMAGES)).labels)
    assert raised.value.code().name == "UNAVAILABLE"
    assert str(isolated_server.home.path) not in raised.value.details()
    assert isolated_server.get_spent_queries(key) == label_count
    resource.prlimit(server_pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert client.call_rpc("Labels", build_query("linear", IMAGES)).receipt.spent == label_count + 3
    assert not verify_ledger(isolated_server.ledger).problems


@on_postgresql
def test_requests_fail_during_a_database_outage_and_succeed_after_it(isolated_server, postgres):
    metrics = start_with_metrics(isolated_server)
    key = isolated_server.create_key()
    with isolated_server.connect(key) as gateway, ThreadPoolExecutor(1) as executor:
        model = gateway.model("linear")
        model.labels(IMAGES)
        postgres.simulate_crash()
        try:
            error = isolated_server.create_raw_client(key).get_error("Labels", build_query("linear", IMAGES))
            assert error.code == "ledger_unavailable"
            retrying_call = executor.submit(model.labels, IMAGES)
            wait_until(lambda: metrics.fetch_status("/readyz") == 503)
            assert metrics.fetch_status("/livez") == 200
            assert not retrying_call.done()
        finally:
            postgres.start()
        assert len(retrying_call.result()) == 3
    assert isolated_server.get_spent_queries(key) == 6
    wait_until(lambda: metrics.fetch_status("/readyz") == 200)


@on_postgresql
def test_client_balances_its_load_and_survives_the_loss_of_a_replica(isolated_server, tmp_path):
    shutil.copytree(isolated_server.home.path, tmp_path / "replica/home")
    key = isolated_server.create_key()
    with closing(Deployment(tmp_path / "replica", isolated_server.home.ledger_url)) as replica:
        metrics_clients = [start_with_metrics(isolated_server), start_with_metrics(replica)]
        with connect(f"{isolated_server.endpoint},{replica.endpoint}", key) as gateway:
            model = gateway.model("linear")
            for _ in range(10):
                model.labels(IMAGES)
            assert [metrics.fetch_query_count("charge") for metrics in metrics_clients] == [15, 15]
            pending_results = [model.start_labels(IMAGES) for _ in range(10)]
            replica.stop(signal.SIGKILL)
            assert [len(get_labels()) for get_labels in pending_results] == [3] * 10
            assert [len(model.labels(IMAGES)) for _ in range(10)] == [3] * 10
    assert isolated_server.get_spent_queries(key) == 90


@on_postgresql
def test_replica_with_another_secret_is_rejected_and_errors_omit_the_password(isolated_server, tmp_path):
    url = isolated_server.home.ledger_url.replace("zoogate@", "zoogate:hunter2@")
    with pytest.raises(InvalidInput) as raised:
        Ledger(DataDirectory(tmp_path / "replica", url))
    assert raised.value.code == "secret_mismatch"
    assert not (tmp_path / "replica/secret").exists()
    result = run_server_command(isolated_server, "keys", "list", f"--ledger={url}/absent", expected_status=1)
    assert result.error.code == "ledger_unavailable"
    assert "hunter2" not in f"{raised.value.to_dict()} {result.error.to_dict()} {result.stderr}"


@on_postgresql
def test_data_directory_is_never_used_with_a_second_ledger(isolated_server, tmp_path):
    create_backup(isolated_server.home, tmp_path / "backup")
    with pytest.raises(InvalidInput) as raised:
        Ledger(DataDirectory(tmp_path / "backup", isolated_server.home.ledger_url))
    assert raised.value.code == "ledger_is_sqlite"
    with pytest.raises(InvalidInput) as raised:
        Ledger(DataDirectory(isolated_server.home.path))
    assert raised.value.code == "ledger_is_postgresql"


@pytest.mark.both_databases
def test_backup_of_a_running_gateway_restores_into_the_other_database(isolated_server, postgres, tmp_path):
    key = isolated_server.create_key(budget=10, rate=1e6)
    query = build_query("linear", IMAGES)
    backup_path = tmp_path / "backup"
    with serve_in_process(isolated_server):
        original_logits = isolated_server.create_raw_client(key).call_rpc("Scores", query).logits
        assert "queries: 3" in run_server_command(isolated_server, "backup", backup_path).stdout
    with pytest.raises(InvalidInput) as raised:
        create_backup(isolated_server.home, backup_path)
    assert raised.value.code == "backup_exists"
    with pytest.raises(InvalidInput) as raised:
        restore_backup(backup_path, isolated_server.home)
    assert raised.value.code == "ledger_not_empty"

    url = None if isolated_server.home.ledger_url else postgres.create_database()
    run_server_command(isolated_server, "restore", backup_path, f"--home={tmp_path}/new/home", f"--ledger={url or ''}")
    with closing(Deployment(tmp_path / "new", url)) as restored, serve_in_process(restored):
        client = restored.create_raw_client(key)
        assert client.call_rpc("Scores", query).logits == original_logits
        assert client.call_rpc("Scores", build_query("linear", IMAGES)).receipt.spent == 6
        assert not verify_ledger(restored.ledger).problems


def test_grpcurl_finds_the_methods_by_reflection(shared_server):
    grpcurl = shutil.which("grpcurl")
    if not grpcurl:
        pytest.skip("grpcurl is not installed")
    header_options = ["-expand-headers", "-H", "authorization: Bearer ${ZOOGATE_KEY}"]
    command = [grpcurl, "-plaintext", *header_options, shared_server.endpoint, "zoogate.v1.Gateway/ListModels"]
    environment = {"ZOOGATE_KEY": shared_server.create_key(models="linear")}
    stdout = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert [model["name"] for model in json.loads(stdout)["models"]] == ["linear"]
