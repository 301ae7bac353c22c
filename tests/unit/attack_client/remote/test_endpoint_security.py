"""A token for an external server is rejected before any connection unless the endpoint is local or has TLS."""

import pytest

from attack_client import InvalidInput, connect


def test_no_token_goes_to_another_host_without_tls():
    with pytest.raises(InvalidInput) as error:
        connect("oip://triton.invalid:8001", "token")
    assert error.value.code == "token_requires_tls"
