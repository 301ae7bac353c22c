"""A key's expiry, rate limit and concurrency limit, as a gRPC client sees them."""

import time
from contextlib import ExitStack
from threading import Event

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from model_server.gateway.admission import HANDLER_THREAD_COUNT
from model_server.ledger.keys import get_key_by_token
from model_server.ledger.store import get_timestamp
from tests.support import toys
from tests.support.deployment import build_query, wait_until
from tests.support.gateway import run_server_command
from zoogate.limits import MAX_REQUESTS_PER_KEY
from zoogate.v1 import gateway_pb2 as pb

IMAGES = toys.make_images(10)


def test_expired_key_is_rejected_and_the_rejection_is_counted(shared_server):
    key = shared_server.create_key(expires=get_timestamp() + 200_000)
    wait_until(lambda: get_key_by_token(shared_server.ledger, key).is_expired)
    error = shared_server.create_raw_client(key).get_error("Labels", build_query("linear", IMAGES))
    assert (error.status, error.code) == ("UNAUTHENTICATED", "key_expired")
    assert shared_server.get_spent_queries(key) == 0
    events = wait_until(lambda: shared_server.execute_sql("SELECT kind FROM tallies WHERE key = ?", key.name))
    assert events == [("BAD_KEY",)]


def test_rate_limit_status_has_the_retry_delay(shared_server):
    options = ["--budget=99", "--rate=6/60", "--expires=1h"]
    token = run_server_command(shared_server, "keys", "create", "slow", *options).stdout.strip()
    client = shared_server.create_raw_client(token)
    client.call_rpc("Labels", build_query("linear", IMAGES))
    with pytest.raises(grpc.RpcError) as raised:
        client.call_rpc("Labels", build_query("linear", IMAGES))
    assert raised.value.code().name == "RESOURCE_EXHAUSTED"
    retry_info = error_details_pb2.RetryInfo()
    rpc_status.from_call(raised.value).details[1].Unpack(retry_info)
    assert 60 < retry_info.retry_delay.seconds < 100
    assert client.call_rpc("GetUsage", pb.GetUsageRequest()).expires == pytest.approx(
        get_timestamp() + 3600e6, abs=300e6
    )


def test_python_client_waits_for_the_rate_limit(shared_server):
    key = shared_server.create_key(rate=100)
    with shared_server.connect(key) as gateway:
        model = gateway.model("linear")
        start_time = time.monotonic()
        label_count = sum(len(model.labels(IMAGES)) for _ in range(16))
        elapsed_seconds = time.monotonic() - start_time
    assert label_count == shared_server.get_spent_queries(key) == 160
    assert elapsed_seconds >= 0.5  # Before the last request, 150 queries less a burst of 100.


@pytest.mark.parametrize(
    ("has_key", "expected_pending_count", "expected_status"),
    [(True, MAX_REQUESTS_PER_KEY, "RESOURCE_EXHAUSTED"), (False, 0, "UNAUTHENTICATED")],
)
def test_calls_that_never_send_their_message_do_not_block_other_keys(
    shared_server, has_key, expected_pending_count, expected_status
):
    test_finished = Event()

    def yield_message_after_test():
        test_finished.wait()
        yield b""

    token = shared_server.create_key() if has_key else "zg_unknown"
    metadata = [("authorization", f"Bearer {token}")]
    calls = []
    with ExitStack() as cleanup:
        for _ in range(6):  # The server limits the concurrent streams of each connection.
            channel = grpc.insecure_channel(shared_server.endpoint, [("grpc.use_local_subchannel_pool", 1)])
            call_labels = cleanup.enter_context(channel).stream_unary("/zoogate.v1.Gateway/Labels")
            calls += [call_labels.future(yield_message_after_test(), metadata=metadata) for _ in range(100)]
        cleanup.callback(test_finished.set)
        assert len(calls) > HANDLER_THREAD_COUNT
        wait_until(lambda: sum(not call.done() for call in calls) == expected_pending_count)
        assert {call.code().name for call in calls if call.done()} == {expected_status}
        other_client = shared_server.create_raw_client(shared_server.create_key())
        assert len(other_client.call_rpc("Labels", build_query("linear", IMAGES)).labels) == len(IMAGES)
