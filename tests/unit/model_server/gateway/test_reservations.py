"""A key's work in flight stays within its budget, its rate limit and its limit on output bytes."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from model_server.gateway.reservations import ReservationManager
from model_server.ledger.charge_writer import ChargeWriter
from model_server.ledger.keys import get_key_by_token
from model_server.request_context import RequestCancelled, RequestContext
from tests.support import toys
from tests.support.deployment import build_query
from tests.support.gateway import build_charge
from zoogate.errors import BudgetSpent

TIMEOUT_SECONDS = 30


class ReservationClient:
    """Reads the key only once, like a request that was authenticated before the others were charged."""

    def __init__(self, gateway, **key_options):
        self.key = get_key_by_token(gateway.ledger, gateway.create_key(**key_options))
        self.charge_writer = ChargeWriter(gateway.ledger)
        self.manager = ReservationManager(gateway.ledger, self.charge_writer, max_output_bytes_per_key=100)
        self.context = RequestContext()
        self.executor = ThreadPoolExecutor(4)

    def start_acquiring(self, request_id, query_count, output_bytes=0):
        charge = build_charge(self.key, request_id, query_count)
        return self.executor.submit(
            self.manager.acquire_reservation, charge, lambda: charge.digest, output_bytes, self.context
        )

    def acquire_reservation(self, *arguments):
        return self.start_acquiring(*arguments).result(TIMEOUT_SECONDS)

    def charge_and_release(self, reservation):
        reservation.spent_queries = self.charge_writer.write_charge(reservation.charge).receipt.spent
        self.manager.release_reservation(reservation)


def is_waiting(future):
    return not wait([future], 0.05).done


def test_request_over_the_unreserved_budget_is_never_computed(gateway):
    client = ReservationClient(gateway, budget=5)
    first = client.acquire_reservation("first", 3)
    second = client.start_acquiring("second", 3)
    assert is_waiting(second)
    client.charge_and_release(first)
    assert isinstance(second.exception(TIMEOUT_SECONDS), BudgetSpent)
    with pytest.raises(BudgetSpent):
        client.acquire_reservation("third", 3)
    assert client.acquire_reservation("fourth", 2).kind == "charge"


@pytest.mark.parametrize(
    ("key_options", "output_bytes"), [({"budget": 5}, 0), ({"rate": 2}, 0), ({}, 60)], ids=["budget", "rate", "bytes"]
)
def test_waiting_request_starts_when_an_uncharged_one_is_released(gateway, key_options, output_bytes):
    client = ReservationClient(gateway, **key_options)
    first = client.acquire_reservation("first", 3, output_bytes)
    second = client.start_acquiring("second", 3, output_bytes)
    assert is_waiting(second)
    client.manager.release_reservation(first)
    assert second.result(TIMEOUT_SECONDS).kind == "charge"


def test_retry_waits_for_its_original_and_needs_no_budget(gateway):
    client = ReservationClient(gateway, budget=3)
    original = client.acquire_reservation("same", 3)
    retry = client.start_acquiring("same", 3)
    assert is_waiting(retry)
    client.charge_and_release(original)
    assert retry.result(TIMEOUT_SECONDS).kind == "replay"


def test_waiting_request_can_be_cancelled(gateway):
    client = ReservationClient(gateway, budget=3)
    client.acquire_reservation("first", 3)
    client.context.cancel_request()
    with pytest.raises(RequestCancelled):
        client.acquire_reservation("second", 3)


def test_concurrent_requests_that_exactly_fit_the_budget_all_succeed(gateway):
    key = gateway.create_key(budget=48)
    queries = [build_query("linear", toys.make_images(2)) for _ in range(24)]
    with ThreadPoolExecutor(24) as executor:
        list(executor.map(lambda query: gateway.call_rpc(key, "Labels", query), queries))
    assert gateway.get_spent_queries(key) == 48
