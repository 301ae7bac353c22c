"""Black-box attacks in worker processes, against a real server."""

from dataclasses import replace

import pytest

from attack_client import ZoogateError, run_attack, wrap
from attack_client.attacks import ATTACKS
from attack_client.audit import reconciliation
from attack_client.audit.ledger_sources import LedgerSources
from attack_client.engine.drivers import black_box
from attack_client.engine.drivers.worker_pool import WorkerPool
from attack_client.storage.directories import RunDirectory
from tests.support import toys
from tests.support.deployment import wait_until

IMAGES = toys.make_images(14)


@pytest.fixture
def pools(monkeypatch):
    """Makes a run client-bound at once, and blocks it until a worker has started. Returns the pools."""
    started_pools, start_workers = [], WorkerPool.start_workers

    def start_and_wait(pool, count):
        start_workers(pool, count)
        started_pools.append(pool)
        wait_until(lambda: pool.has_ready_worker or pool.has_failed_to_start)

    monkeypatch.setenv("ZOOGATE_MAX_WORKERS", "2")
    monkeypatch.setattr(black_box, "_measure_compute_fraction", lambda loop: 1.0)
    monkeypatch.setattr(WorkerPool, "start_workers", start_and_wait)
    return started_pools


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("auto-label", {"target": "random", "pixels": "uint8"}),
        ("guided", {"eps": 0.02, "surrogates": "convolutional"}),
        ("auto-label", {"surrogates": "convolutional"}),
    ],
)
@pytest.mark.default_cases("auto-label")
def test_workers_give_the_rows_of_one_process_and_the_ledger_agrees(
    shared_server, write_toy_data, tmp_path, request, name, options
):
    options |= {"model": "linear", "data": write_toy_data(IMAGES), "queries": 60}
    with shared_server.connect() as gateway:
        expected = run_attack(gateway, name, out=tmp_path / "one", **options)
        pools = request.getfixturevalue("pools")
        actual = run_attack(gateway, name, out=tmp_path / "several", **options)
        assert (
            reconciliation.reconcile_queries(RunDirectory(tmp_path / "several"), LedgerSources([gateway])).problems
            == []
        )
    assert pools[0].has_ready_worker
    for column in ("status", "queries", "surrogate_queries", "distance"):
        assert [row[column] for row in actual] == pytest.approx([row[column] for row in expected])
    assert all(process.poll() is not None for process in pools[0]._processes)


def test_a_killed_worker_is_reported_and_the_run_resumes(shared_server, write_toy_data, tmp_path, pools, monkeypatch):
    options = {"model": "linear", "data": write_toy_data(IMAGES), "eps": 1e-5, "queries": 60, "out": tmp_path / "out"}

    def kill_workers(pool, connection, slot):
        connection.poll(None)
        for process in pool._processes:
            process.kill()

    with shared_server.connect() as gateway:
        with monkeypatch.context() as patches, pytest.raises(ZoogateError) as error:
            patches.setattr(WorkerPool, "_relay_queries", kill_workers)
            run_attack(gateway, "square", **options)
        assert error.value.code == "worker_exited"
        monkeypatch.setenv("ZOOGATE_MAX_WORKERS", "0")
        assert [row["status"] for row in run_attack(gateway, "square", **options)] == ["survived"] * len(IMAGES)


def test_an_attack_that_no_worker_can_load_runs_in_one_process(write_toy_data, tmp_path, pools, monkeypatch, caplog):
    square = ATTACKS["square"]
    monkeypatch.setitem(ATTACKS._loaded, "square", replace(square, search=lambda task: square.search(task)))
    rows = run_attack(
        wrap(toys.compute_logits, size=8), "square", model="m", data=write_toy_data(IMAGES), eps=0.2, out=tmp_path / "o"
    )
    assert all(row["success"] for row in rows)
    assert "runs in one process" in caplog.text
