"""The ledger enforces a key's expiry and rate limit at the time of the charge."""

from contextlib import closing

import pytest

from model_server.ledger.charge_writer import ChargeWriter
from model_server.ledger.keys import get_key_by_token
from model_server.ledger.store import Ledger, get_timestamp
from tests.support.gateway import build_charge, write_charge
from zoogate.errors import BadKey, RateLimitError

pytestmark = pytest.mark.both_databases


def test_charge_fails_if_the_key_expired_during_the_request(deployment):
    key = get_key_by_token(deployment.ledger, deployment.create_key(expires=get_timestamp() + 10**9))
    deployment.execute_sql("UPDATE keys SET expires = 1")
    with pytest.raises(BadKey) as raised:
        ChargeWriter(deployment.ledger).write_charge(build_charge(key, "late"))
    assert raised.value.code == "key_expired"


def test_replicas_share_the_rate_limit_and_retries_are_exempt(deployment):
    token = deployment.create_key(rate=2)
    write_charge(deployment.ledger, token, "first", 200)
    replica = Ledger(deployment.home)
    with closing(replica.database), pytest.raises(RateLimitError) as raised:
        write_charge(replica, token, "second")
    assert 60 < raised.value.retry_delay <= 99
    assert write_charge(deployment.ledger, token, "first", 200).kind == "replay"
