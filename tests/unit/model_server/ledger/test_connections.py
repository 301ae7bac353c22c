"""A ledger's connections are closed, and not left to the driver, which warns."""

import gc
import shutil
import warnings

import pytest

from model_server.data_directory import DataDirectory
from model_server.ledger.database import SecretMismatchError
from model_server.ledger.store import Ledger
from tests.support.commands import run_command


def run_key_commands(home):
    run_command("model-server", "keys", "create", "team", "--budget=1", f"--home={home}")
    run_command("model-server", "audit", "verify", f"--home={home}")


def fail_to_open_ledger(home):
    other_directory, directory = DataDirectory(home / "other"), DataDirectory(home / "home")
    for data_directory in (other_directory, directory):
        Ledger(data_directory).database.close()
    shutil.copyfile(other_directory.secret_file, directory.secret_file)
    with pytest.raises(SecretMismatchError):
        Ledger(DataDirectory(directory.path))


@pytest.mark.parametrize("use_ledger", [run_key_commands, fail_to_open_ledger])
def test_no_connection_is_left_open(tmp_path, use_ledger, request):
    gc.freeze()  # The collections below skip the objects, and the garbage, of earlier tests.
    request.addfinalizer(gc.unfreeze)
    with warnings.catch_warnings(record=True, action="always", category=ResourceWarning) as recorded:
        use_ledger(tmp_path)
        for _ in range(2):  # The engine becomes garbage only once its finalizer has run.
            gc.collect()
    assert [str(warning.message) for warning in recorded if warning.category is ResourceWarning] == []
