"""Parsing of --ledger. No test connects to a database."""

import pytest

from model_server.data_directory import DataDirectory
from model_server.ledger.backends import create_postgresql_backend
from zoogate.errors import InvalidInput


def get_driver_options(backend):
    _, options = backend.engine.dialect.create_connect_args(backend.engine.url)
    return options


@pytest.mark.parametrize(
    ("url", "host", "port", "target_session_attrs"),
    [
        ("postgresql://u:secret@a:1,b:2/db", "a,b", "1,2", "read-write"),
        ("postgres://u:secret@a,b:2/db?sslmode=require", "a,b", ",2", "read-write"),
        ("postgresql://u:secret@[::1]:1,[::2]:2/db?target_session_attrs=any", "::1,::2", "1,2", "any"),
        ("postgresql://u:secret@a,b/db?port=7", "a,b", "7,7", "read-write"),
        ("postgresql://u:secret@/db?host=a:1&host=b:2", "a,b", "1,2", "read-write"),
        ("postgresql://u:secret,x/y@a:1/db", "a", "1", None),
    ],
)
def test_url_gives_the_driver_its_hosts_and_ports(url, host, port, target_session_attrs):
    backend = create_postgresql_backend(url)
    options = get_driver_options(backend)
    assert (options["host"], str(options["port"]), options["dbname"]) == (host, port, "db")
    assert options.get("target_session_attrs") == target_session_attrs
    assert options["password"].startswith("secret")
    assert "secret" not in backend.name


def test_trailing_newline_is_not_part_of_the_database_name(tmp_path):
    directory = DataDirectory.from_options(tmp_path, "postgresql://u@a/db\n")
    assert get_driver_options(create_postgresql_backend(directory.ledger_url))["dbname"] == "db"


def test_error_for_an_invalid_url_omits_the_password():
    with pytest.raises(InvalidInput) as raised:
        create_postgresql_backend("mysql://u:secret@a/db")
    assert raised.value.code == "invalid_ledger_url"
    assert "secret" not in str(raised.value.to_dict())
