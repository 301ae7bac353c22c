import json
import lzma
import shutil
from pathlib import Path

import pytest

from tests.released.inputs import MAIN_KEY
from tests.support.deployment import Deployment


def copy_fixtures(directory):
    shutil.copytree(Path(__file__).parent / "fixtures", directory, dirs_exist_ok=True)
    for path in list(directory.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
    return directory


@pytest.fixture
def released_files(tmp_path, monkeypatch):
    """A copy of `fixtures/` as the working directory, with ZOOGATE_HOME at its home and no server."""
    monkeypatch.chdir(copy_fixtures(tmp_path))
    monkeypatch.setenv("ZOOGATE_HOME", str(tmp_path / "home"))
    for name in ("ZOOGATE_ENDPOINT", "ZOOGATE_KEY", "ZOOGATE_KEY_FILE", "ZOOGATE_LEDGER"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture(scope="session")
def released_server(tmp_path_factory):
    """The current server, on a copy of the released home."""
    deployment = Deployment(copy_fixtures(tmp_path_factory.mktemp("released")))
    yield deployment.start()
    deployment.close()


@pytest.fixture
def tokens(released_files):
    return json.loads((released_files / "test-only-tokens.json").read_text())


@pytest.fixture
def server_environment(released_files, released_server, tokens, monkeypatch):
    """As `released_files`, with the ZOOGATE_ variables pointing at `released_server`."""
    monkeypatch.setenv("ZOOGATE_HOME", str(released_server.home.path))
    monkeypatch.setenv("ZOOGATE_ENDPOINT", released_server.endpoint)
    monkeypatch.setenv("ZOOGATE_KEY", tokens[MAIN_KEY])
