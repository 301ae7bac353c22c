"""A writer that begins one transaction after another does not starve the others."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from model_server.data_directory import DataDirectory
from model_server.ledger.store import Ledger
from model_server.ledger.turnstile import hold_turnstile
from tests.support.deployment import wait_until


def test_a_waiting_writer_is_next_although_another_never_pauses(tmp_path):
    busy_ledger, other_ledger = (Ledger(DataDirectory(tmp_path)) for _ in range(2))
    stop_requested, transaction_count, overtake_counts = Event(), 0, []

    def write_continuously():
        nonlocal transaction_count
        while not stop_requested.is_set():
            with busy_ledger.database.begin_write():
                transaction_count += 1
                time.sleep(0.02)  # A slow disk.

    with ThreadPoolExecutor(1) as executor:
        writer = executor.submit(write_continuously)
        try:
            for _ in range(5):
                wait_until(lambda previous_count=transaction_count: transaction_count > previous_count)
                start_count = transaction_count
                with other_ledger.database.begin_write():
                    overtake_counts.append(transaction_count - start_count)
        finally:
            stop_requested.set()
        writer.result()
    assert sorted(overtake_counts)[3] <= 1  # The scheduler may delay one attempt before it reaches the turnstile.


def test_a_frozen_holder_of_the_turnstile_only_delays_a_write(tmp_path):
    ledger = Ledger(DataDirectory(tmp_path))
    with hold_turnstile(tmp_path), ledger.database.begin_write() as connection:
        assert connection.driver_connection.in_transaction
