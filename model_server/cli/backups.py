"""`model-server backup` and `model-server restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from model_server.cli.options import HomeOption, LedgerOption
from model_server.cli.verification_summary import report_verification
from model_server.data_directory import DataDirectory

BackupArgument = Annotated[Path, Argument(metavar="DIR", help="The directory of the backup.")]


def create_backup(backup_path: BackupArgument, home: HomeOption = None, ledger_url: LedgerOption = None) -> None:
    """Copy the secret, zoo, ledger and challenges to a new directory, and verify it. Servers can keep running."""
    from model_server import backups

    result = backups.create_backup(DataDirectory.from_options(home, ledger_url), backup_path)
    print(f"Backed up to {backup_path}.")
    report_verification(result)


def restore_backup(backup_path: BackupArgument, home: HomeOption = None, ledger_url: LedgerOption = None) -> None:
    """Restore a backup into --home, whose ledger must be empty."""
    from model_server import backups

    result = backups.restore_backup(backup_path, DataDirectory.from_options(home, ledger_url))
    print("Restored. Keys and their spending are as in the backup, so repeat any revocation made after it.")
    report_verification(result)
