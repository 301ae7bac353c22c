"""The budget is exact under concurrent clients, several servers, and server crashes."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier, Event

import grpc
import numpy as np
import pytest

from attack_client import BudgetSpent
from model_server.ledger.verification import verify_ledger
from tests.support import toys
from tests.support.deployment import Deployment, build_query, wait_until

pytestmark = pytest.mark.both_databases

IMAGES = toys.make_images(2)


def test_eight_clients_on_two_servers_get_exactly_the_budget(isolated_server):
    key = isolated_server.create_key(budget=1501)
    start_barrier = Barrier(8, timeout=60)

    def spend_budget(server, batch_size):
        """Query until even one image exceeds the budget, and return the number of labels after the barrier."""
        label_count = 0
        with server.connect(key) as gateway:
            model = gateway.model("linear")
            model.labels(toys.make_images(1))  # The server loads the model.
            start_barrier.wait()
            while batch_size:
                try:
                    label_count += len(model.labels(toys.make_images(batch_size)))
                except BudgetSpent:
                    batch_size -= 1
        return label_count

    with closing(Deployment(isolated_server.directory, isolated_server.home.ledger_url)) as replica:
        servers = [isolated_server.start(), replica.start()]
        with ThreadPoolExecutor(8) as executor:
            label_counts = list(executor.map(spend_budget, servers * 4, range(1, 9)))
    assert 8 + sum(label_counts) == isolated_server.get_spent_queries(key) == 1501
    assert any(label_counts[::2]) and any(label_counts[1::2])
    assert not verify_ledger(isolated_server.ledger).problems


def query_without_retries(server, key, stop_requested):
    """Return the sequence number in each response's receipt, by request id. A retry would restore a lost charge."""
    sequences = {}
    client = server.create_raw_client(key)
    while not stop_requested.is_set():
        query = build_query("linear", IMAGES)
        try:
            sequences[query.request_id] = client.call_rpc("Labels", query).receipt.sequence
        except grpc.RpcError:
            time.sleep(0.05)
            client = server.create_raw_client(key)
    return sequences


def query_with_retries(gateway, stop_requested):
    """Return the number of labels that the Python client received."""
    expected_labels = toys.compute_logits(IMAGES).argmax(axis=1)
    label_count = 0
    with gateway:
        model = gateway.model("linear")
        while not stop_requested.is_set():
            assert np.array_equal(model.labels(IMAGES), expected_labels)
            label_count += len(IMAGES)
    return label_count


def wait_for_traffic(server, keys):
    """Wait until each of `keys` has spent another 100 queries."""
    thresholds = {key: server.get_spent_queries(key) + 100 for key in keys}
    wait_until(lambda: all(server.get_spent_queries(key) >= threshold for key, threshold in thresholds.items()))


@pytest.mark.default_cases("sqlite")
def test_sigkill_neither_loses_nor_duplicates_a_charge(isolated_server, monkeypatch):
    server = isolated_server.start()
    raw_key, grpc_key, shared_memory_key = keys = [server.create_key() for _ in range(3)]
    stop_requested = Event()
    with ThreadPoolExecutor(9) as executor:
        try:
            raw_futures = [executor.submit(query_without_retries, server, raw_key, stop_requested) for _ in range(3)]
            client_futures = {}
            for key, setting in ((grpc_key, "0"), (shared_memory_key, "1")):
                monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", setting)
                gateways = [server.connect(key) for _ in range(3)]
                client_futures[key] = [
                    executor.submit(query_with_retries, gateway, stop_requested) for gateway in gateways
                ]
            wait_for_traffic(server, keys)
            for _ in range(2):
                server.stop(signal.SIGKILL)
                server.start()
                wait_for_traffic(server, keys)
        finally:
            stop_requested.set()

    charges = server.execute_sql("SELECT request_id, sequence FROM entries WHERE kind = 'charge'")
    assert len(dict(charges)) == len(charges)
    acknowledged_charges = {charge for future in raw_futures for charge in future.result().items()}
    assert len(acknowledged_charges) > 100
    assert acknowledged_charges <= set(charges)
    for key, futures in client_futures.items():
        assert sum(future.result() for future in futures) == server.get_spent_queries(key)
    assert not verify_ledger(server.ledger).problems
