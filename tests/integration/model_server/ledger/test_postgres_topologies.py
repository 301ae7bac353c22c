"""The ledger behind PgBouncer, on a standby, and at a multi-host URL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote

import psycopg
import pytest
from sqlalchemy import text

from model_server.data_directory import DataDirectory
from model_server.gateway.health import HealthMonitor
from model_server.ledger.database import LedgerUnavailableError
from model_server.ledger.keys import add_key_budget, create_key, get_key_by_token
from model_server.ledger.store import Ledger
from model_server.ledger.verification import verify_ledger
from tests.support.deployment import wait_until
from tests.support.postgres import run_postgres
from tests.support.postgres_topologies import run_pgbouncer, run_standby
from zoogate.access import Access

SELECT_TIMEOUTS = "SELECT current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout')"


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_ledger(tmp_path, cleanup):
    """Return a function that opens the ledger at a URL until the test ends."""

    def open_url(url):
        ledger = Ledger(DataDirectory(tmp_path, url))
        cleanup.callback(ledger.database.close)
        return ledger

    return open_url


def test_concurrent_clients_share_pgbouncers_connections(postgres, cleanup, open_ledger):
    socket_directory = cleanup.enter_context(run_pgbouncer(postgres, pool_size=2))
    ledger = open_ledger(postgres.create_database().replace(str(postgres.directory), str(socket_directory)))

    def create_and_top_up_key(name):
        token = create_key(ledger, name, 0, Access.LABEL, "*")
        for _ in range(12):  # psycopg prepares a statement at its sixth execution.
            add_key_budget(ledger, get_key_by_token(ledger, token).name, 1)
        return get_key_by_token(ledger, token).state.budget

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(create_and_top_up_key, "abcd")) == [12] * 4
    assert not verify_ledger(ledger).problems


def test_timeouts_apply_to_each_transaction_and_not_to_pgbouncers_other_clients(postgres, cleanup, open_ledger):
    socket_directory = cleanup.enter_context(run_pgbouncer(postgres, pool_size=1))
    direct_url = postgres.create_database()
    pooled_url = direct_url.replace(str(postgres.directory), str(socket_directory))
    for url in (direct_url, pooled_url):
        with open_ledger(url).database.begin_write() as connection:
            assert connection.fetch_all(text(SELECT_TIMEOUTS)) == [("20s", "10s")]
    with psycopg.connect(pooled_url) as other_client:
        assert other_client.execute(SELECT_TIMEOUTS).fetchall() == [("0", "0")]


@pytest.mark.usefixtures("postgres")  # It skips the test without PostgreSQL.
def test_standby_is_not_ready_and_a_multi_host_url_follows_its_promotion(cleanup, open_ledger, caplog):
    # A base backup of the `postgres` fixture would copy the database of every other test.
    primary = cleanup.enter_context(run_postgres(fsync=False))
    create_key(open_ledger(f"postgresql://zoogate@/postgres?host={primary.directory}"), "a", 1, Access.LABEL, "*")
    standby = cleanup.enter_context(run_standby(primary))
    hosts = ",".join(f"{quote(str(server.directory), safe='')}:5432" for server in (standby, primary))
    multi_host_ledger = open_ledger(f"postgresql://zoogate@{hosts}/postgres")
    standby_ledger = open_ledger(f"postgresql://zoogate@/postgres?host={standby.directory}")

    assert add_key_budget(multi_host_ledger, "a", 1).budget == 2
    wait_until(lambda: standby_ledger.list_keys()[0].state.budget == 2)
    assert not verify_ledger(standby_ledger).problems
    with pytest.raises(LedgerUnavailableError) as raised:
        add_key_budget(standby_ledger, "a", 1)
    assert raised.value.code == "ledger_read_only"
    health_monitor = HealthMonitor(standby_ledger, [])
    health_monitor.start()
    cleanup.callback(health_monitor.stop)
    assert not health_monitor.is_ready
    assert "read-only" in caplog.records[-1].fields["cause"]

    primary.simulate_crash()
    standby.run_program("pg_ctl", "promote", "--pgdata=data")
    primary.start()
    with pytest.raises(LedgerUnavailableError):  # Its connection was to the former primary.
        multi_host_ledger.list_keys()
    assert add_key_budget(multi_host_ledger, "a", 1).budget == 3
    assert standby_ledger.list_keys()[0].state.budget == 3
    wait_until(lambda: health_monitor.is_ready)
