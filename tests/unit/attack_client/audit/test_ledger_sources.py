"""Which endpoints `reconcile` sends tokens to. The function under test opens no connection."""

import pytest

from attack_client.audit.ledger_sources import select_credentials
from attack_client.storage.manifest import GatewayReference

LOCAL, REMOTE, OTHER_REMOTE = "127.0.0.1:1", "a.invalid:1", "b.invalid:1"


@pytest.mark.parametrize(
    ("recorded", "endpoints", "expected"),
    [
        pytest.param([(LOCAL, "ZOOGATE_KEY")], [], [(LOCAL, "main")], id="local"),
        pytest.param([(REMOTE, "ZOOGATE_KEY")], [], [], id="remote-not-named-by-the-user"),
        pytest.param([(REMOTE, "ZOOGATE_KEY")], [REMOTE], [(REMOTE, "main")], id="remote-named-by-the-user"),
        pytest.param([(REMOTE, "ZOOGATE_KEY")], [OTHER_REMOTE], [(OTHER_REMOTE, "main")], id="moved"),
        pytest.param([(LOCAL, "ZOOGATE_KEY")], ["python:module"], [(LOCAL, "main")], id="external-model"),
        pytest.param([(LOCAL, "ZOOGATE_KEY_B")], [], [(LOCAL, "second")], id="second-variable"),
        pytest.param([(LOCAL, "UNRELATED_VARIABLE")], [], [], id="unrelated-variable"),
        pytest.param(
            [(REMOTE, "ZOOGATE_KEY"), (OTHER_REMOTE, "ZOOGATE_KEY_B")],
            [OTHER_REMOTE],
            [(OTHER_REMOTE, "second")],
            id="one-of-two",
        ),
    ],
)
def test_tokens_go_only_to_local_or_named_endpoints(monkeypatch, recorded, endpoints, expected):
    monkeypatch.setenv("ZOOGATE_KEY_B", "second")
    monkeypatch.setenv("UNRELATED_VARIABLE", "unrelated")
    gateways = [GatewayReference(endpoint=endpoint, token_variable=variable) for endpoint, variable in recorded]
    assert list(select_credentials(gateways, endpoints, ["main"])) == expected
