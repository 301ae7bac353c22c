"""A soak test: sixteen clients on two replicas and PostgreSQL, while a replica is killed and the database crashes."""

import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx.parser
from sqlalchemy import select

from attack_client import BudgetSpent, connect
from benchmarks.harness import Harness, ServerProcess, print_header, print_row
from model_server.data_directory import DataDirectory
from model_server.ledger.keys import create_key
from model_server.ledger.schema import entries
from model_server.ledger.store import Ledger
from model_server.ledger.verification import verify_ledger
from tests.support.postgres import run_postgres
from zoogate.access import Access

_CLIENT_COUNT = 16
_KEY_COUNT = 4
_BUDGET_PER_KEY = 300_000
_MAX_REQUEST_SIZE = 64
_REPLICA_KILL_PERCENT = 30
_DATABASE_CRASH_PERCENT = 60
_EVENTS = {_REPLICA_KILL_PERCENT: "`kill -9` of replica 1", _DATABASE_CRASH_PERCENT: "PostgreSQL crash"}
_MODEL = """<ir_version: 8, opset_import: ["": 17]>
tiny (float[N,3,32,32] x) => (float[N,3] y) { means = GlobalAveragePool(x)\n y = Flatten(means) }"""


def run_soak_test(harness: Harness, row_filter: str) -> None:
    """Spend every key's budget through the failures, print the progress, and check the ledger at the end."""
    directory = Path(mkdtemp(dir=harness.directory))
    onnx.save(onnx.parser.parse_model(_MODEL), directory / "tiny.onnx")
    harness.run_command("model-server", "add", "tiny", directory / "tiny.onnx", f"--home={directory}")
    with run_postgres(fsync=True) as postgres, ProcessPoolExecutor(_CLIENT_COUNT, get_context("spawn")) as pool:
        home = DataDirectory(directory, postgres.create_database())
        ledger = Ledger(home)
        tokens = [create_key(ledger, f"key-{index}", _BUDGET_PER_KEY, Access.LABEL, "*") for index in range(_KEY_COUNT)]
        server_options = f"--home={directory}", f"--ledger={home.ledger_url}"
        replicas = [ServerProcess(*server_options) for _ in range(2)]
        endpoint = ",".join(replica.address for replica in replicas)
        start_time = time.perf_counter()
        clients = [pool.submit(_run_client, endpoint, tokens[seed % _KEY_COUNT], seed) for seed in range(_CLIENT_COUNT)]
        print_header("queries charged", "seconds", "MB per replica", "next event")
        for percent in range(10, 101, 10):
            while _count_charged_queries(ledger) < _KEY_COUNT * _BUDGET_PER_KEY * percent / 100:
                if all(client.done() for client in clients):
                    break
                time.sleep(0.2)
            memory = ", ".join(f"{_read_resident_megabytes(replica.process.pid):.0f}" for replica in replicas)
            seconds = time.perf_counter() - start_time
            print_row(f"{_count_charged_queries(ledger):,}", f"{seconds:.0f}", memory, _EVENTS.get(percent, ""))
            if percent == _REPLICA_KILL_PERCENT:
                replicas[0].process.kill()
                time.sleep(3)
                replicas[0] = ServerProcess(*server_options, address=replicas[0].address)
            if percent == _DATABASE_CRASH_PERCENT:
                ledger.database.close()
                postgres.simulate_crash()
                postgres.start()
        response_sizes = {request_id: size for client in clients for request_id, size in client.result().items()}
        for replica in replicas:
            replica.stop()
        _check_ledger(ledger, response_sizes)


def _count_charged_queries(ledger: Ledger) -> int:
    """Return the queries that all keys of `ledger` have spent."""
    return sum(key.state.spent for key in ledger.list_keys())


def _read_resident_megabytes(process_id: int) -> float:
    page_count = int(Path(f"/proc/{process_id}/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6


def _run_client(endpoint: str, token: str, seed: int) -> dict[str, int]:
    """Query until the shared budget of `token` is spent. Return the image count of each response, by request id.

    Exit if a response has wrong labels.
    """
    rng = np.random.default_rng(seed)
    images = rng.integers(256, size=(_MAX_REQUEST_SIZE, 3, 32, 32), dtype=np.uint8)
    expected_labels = images.mean(axis=(2, 3)).argmax(axis=1)
    request_ids: list[str] = []
    response_sizes = {}
    max_size = _MAX_REQUEST_SIZE
    with connect(endpoint, token, patience=180) as gateway:
        model = gateway.model("tiny").tagged("soak", lambda request_id, samples, cost: request_ids.append(request_id))
        while max_size > 0:
            try:
                labels = model.labels(images[: rng.integers(1, max_size + 1)])
            except BudgetSpent:
                max_size //= 2
                continue
            if (labels != expected_labels[: len(labels)]).any():
                raise SystemExit(f"Request {request_ids[-1]} returned incorrect labels.")
            response_sizes[request_ids.pop()] = len(labels)
    return response_sizes


def _check_ledger(ledger: Ledger, response_sizes: dict[str, int]) -> None:
    """Compare the ledger with the responses that the clients received, and exit with an error if they differ."""
    with ledger.database.connect() as connection:
        stored_entries = connection.fetch_all(select(entries.c.kind, entries.c.request_id, entries.c.count))
    charges = {request_id: count for kind, request_id, count in stored_entries if kind == "charge"}
    kind_counts = Counter(kind for kind, _, _ in stored_entries)
    violations = {
        "keys over budget": sum(key.state.remaining < 0 for key in ledger.list_keys()),
        "responses without a charge": len(response_sizes.items() - charges.items()),
        "charges without a response": len(charges.items() - response_sizes.items()),
        "duplicate charges": kind_counts["charge"] - len(charges),
        "invalid chains": len(verify_ledger(ledger).problems),
    }
    print()
    print_header("images", "requests", "replays", *violations)
    image_count = sum(response_sizes.values())
    print_row(f"{image_count:,}", f"{len(response_sizes):,}", kind_counts["replay"], *violations.values())
    if any(violations.values()):
        raise SystemExit(f"The soak test failed: {violations}.")
