"""The per-key limits on requests and bytes in flight."""

from contextlib import ExitStack

import pytest

from model_server.gateway.admission import HANDLER_THREAD_COUNT, AdmissionController
from zoogate.errors import RateLimitError


def test_new_key_is_admitted_when_other_keys_overload_the_server():
    admission = AdmissionController()
    with ExitStack() as permits:
        for key_index in range(20):
            with pytest.raises(RateLimitError):
                for _ in range(HANDLER_THREAD_COUNT):
                    permits.enter_context(admission.admit_request(f"key-{key_index}"))
        permits.enter_context(admission.admit_request("new key"))
        assert admission.get_in_flight_count() == 4 * 64 + 16 * 2 + 1
    assert admission.get_in_flight_count() == 0


def test_streams_of_many_keys_leave_threads_to_reject_further_streams():
    admission = AdmissionController()
    with ExitStack() as permits, pytest.raises(RateLimitError) as rejection:
        for key_index in range(HANDLER_THREAD_COUNT):
            permits.enter_context(admission.admit_stream(f"key-{key_index}"))
    assert (key_index, rejection.value.code) == (384, "stream_limit_exceeded")


def test_byte_limit_applies_to_the_sum_of_each_keys_requests():
    admission = AdmissionController(max_bytes_per_key=100)
    with admission.admit_bytes("a", 60), admission.admit_bytes("b", 100):
        with pytest.raises(RateLimitError) as rejection, admission.admit_bytes("a", 41):
            pass
        assert rejection.value.code == "concurrency_limit_exceeded"
        with admission.admit_bytes("a", 40):
            pass
