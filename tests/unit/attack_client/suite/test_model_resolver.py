"""A suite cannot choose where the default token is sent, or import code."""

from pathlib import Path

import pytest

from attack_client.suite.loader import SuiteFile
from attack_client.suite.model_resolver import resolve_models
from attack_client.suite.overrides import ConnectionOptions
from attack_client.suite.schema import ModelEntry
from tests.support.input_errors import raises_error


def resolve_address(**entry):
    """Return the address of one served model. Resolving an address opens no connection."""
    models = {0: ModelEntry(name="m", **entry)}
    with resolve_models(
        SuiteFile("suite.toml", "", Path()), models, ConnectionOptions(token="default"), Path()
    ) as result:
        return result.addresses["m"]


def test_model_on_the_default_endpoint_gets_the_default_token():
    assert resolve_address().token == "default"


def test_model_on_another_host_requires_its_own_token_variable(monkeypatch):
    with raises_error("token_variable_required"):
        resolve_address(endpoint="gateway.invalid:1")
    monkeypatch.setenv("ZOOGATE_KEY_B", "other")
    assert resolve_address(endpoint="gateway.invalid:1", key="ZOOGATE_KEY_B").token == "other"


def test_external_endpoint_of_a_suite_gets_no_token():
    assert resolve_address(endpoint="oip://gateway.invalid:1").token == ""


@pytest.mark.parametrize(
    ("entry", "code"),
    [({"endpoint": "python:module"}, "python_endpoint_not_allowed"), ({"key": "ZOOGATE_KEY_UNSET"}, "missing_token")],
)
def test_unusable_model_entry_is_rejected(entry, code):
    with raises_error(code):
        resolve_address(**entry)
