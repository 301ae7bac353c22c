"""Creates and restores backups. A backup is a data directory whose ledger is always in SQLite."""

import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from model_server.challenges.store import ChallengeStore
from model_server.data_directory import DataDirectory
from model_server.ledger.copying import copy_ledger
from model_server.ledger.store import Ledger
from model_server.ledger.verification import VerificationResult, verify_ledger
from model_server.zoo.store import Zoo
from zoogate.errors import InvalidInput
from zoogate.files import write_atomically


def create_backup(source: DataDirectory, backup_path: Path) -> VerificationResult:
    """Copy the secret, zoo, ledger and challenges of `source` to the new directory `backup_path`, atomically.

    Return the verification of the copied ledger; a broken chain does not stop the backup. Servers can keep running.
    Raise InvalidInput if `backup_path` exists.
    """
    if backup_path.exists():
        raise InvalidInput(
            f"{backup_path} already exists.",
            code="backup_exists",
            parameter="DIR",
            value=backup_path,
            hint="Choose a new directory; a backup overwrites nothing.",
        )
    source_ledger = Ledger(source, create=False)
    backup_path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{backup_path.name}.", dir=backup_path.parent) as temporary_directory:
        staged = DataDirectory(Path(temporary_directory, "home"))
        _copy_secret(source, staged)
        Zoo(source).copy_to(Zoo(staged))
        staged_ledger = Ledger(staged)
        with closing(staged_ledger.database):
            copy_ledger(source_ledger, staged_ledger)
            result = verify_ledger(staged_ledger)
        ChallengeStore(source).copy_to(ChallengeStore(staged))  # After the ledger, so that every key has its challenge.
        staged.path.rename(backup_path)
    return result


def restore_backup(backup_path: Path, target: DataDirectory) -> VerificationResult:
    """Copy a backup into `target`, and return the verification of the restored ledger. A broken chain is not raised.

    Raise InvalidInput unless `target` is new, or has the same secret and an empty ledger.
    """
    backup = DataDirectory(backup_path)
    backup_ledger = Ledger(backup, create=False)
    target.check_ledger_location()
    if not target.secret_file.exists():
        _copy_secret(backup, target)
    elif target.secret_file.read_bytes() != backup.secret_file.read_bytes():
        raise InvalidInput(
            f"--home {target.path} belongs to another gateway: its secret differs from the backup's.",
            code="secret_mismatch",
            parameter="--home",
            value=target.path,
            hint="Choose a new directory.",
        )
    target_ledger = Ledger(target)
    copy_ledger(backup_ledger, target_ledger)
    Zoo(backup).copy_to(Zoo(target))
    ChallengeStore(backup).copy_to(ChallengeStore(target))
    return verify_ledger(target_ledger)


def _copy_secret(source: DataDirectory, target: DataDirectory) -> None:
    """Copy the server's secret to `target`, readable only by its owner. The directory is created if necessary."""
    target.create_directory()
    with write_atomically(target.secret_file) as temporary_path:
        temporary_path.touch(0o600)
        shutil.copyfile(source.secret_file, temporary_path)
