"""The validation of gateway addresses."""

import pytest

from zoogate.endpoints import parse_replicas, validate_endpoint
from zoogate.errors import InvalidInput


@pytest.mark.parametrize("endpoint", ["unix:/run/zoogate.sock", "unix:s", "127.0.0.1:50051", "[::1]:0"])
def test_a_socket_path_or_a_host_with_a_port_is_returned_unchanged(endpoint):
    assert validate_endpoint(endpoint) == endpoint


@pytest.mark.parametrize(("validate", "endpoint"), [(validate_endpoint, "unix:"), (parse_replicas, "unix:s, unix: ")])
def test_a_unix_address_with_an_empty_path_is_rejected(validate, endpoint):
    with pytest.raises(InvalidInput) as raised:
        validate(endpoint)
    assert (raised.value.code, raised.value.value) == ("invalid_address", "unix:")
