"""The options that several subcommands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from model_server.data_directory import DataDirectory

if TYPE_CHECKING:
    from model_server.ledger.store import Ledger

HomeOption = Annotated[
    Path | None,
    Option(
        "--home",
        envvar="ZOOGATE_HOME",
        help="The directory of the zoo, the ledger and the secret. Default: zoogate in the user's data directory.",
    ),
]
LedgerOption = Annotated[
    str | None,
    Option(
        "--ledger",
        envvar="ZOOGATE_LEDGER",
        metavar="URL",
        help="The postgresql:// URL of the ledger. Default: SQLite in --home.",
    ),
]


def open_existing_ledger(home: Path | None, ledger_url: str | None) -> Ledger:
    """Open the ledger that `--home` and `--ledger` select, or raise NotFound."""
    from model_server.ledger.store import Ledger

    return Ledger(DataDirectory.from_options(home, ledger_url), create=False)
