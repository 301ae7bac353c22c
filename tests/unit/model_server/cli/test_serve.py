"""The options of `model-server serve` that are checked before it listens."""

import pytest

from model_server.cli.serve import parse_memory_limit
from model_server.gateway.listen_config import ListenConfig
from zoogate.errors import InvalidInput


@pytest.mark.parametrize(("text", "expected_bytes"), [("500MB", 500 * 10**6), ("4GiB", 2**32), (" 1.5 k", 1500)])
def test_memory_limit_accepts_decimal_and_binary_units(text, expected_bytes):
    assert parse_memory_limit(text) == expected_bytes


def test_memory_limit_needs_a_unit():
    with pytest.raises(InvalidInput) as raised:
        parse_memory_limit("500")
    assert raised.value.code == "invalid_size"


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "203.0.113.1:50051", "gateway.invalid:443"])
def test_non_loopback_address_needs_tls_or_a_proxy(address):
    with pytest.raises(InvalidInput) as raised:
        ListenConfig(address).create_credentials()
    assert raised.value.code == "tls_required"
    assert ListenConfig(address, behind_proxy=True).create_credentials() is None
