"""The typed model of account.json: the result of the latest reconciliation."""

import json
from dataclasses import asdict, dataclass, field

from attack_client.storage.directories import FORMAT_VERSION, OutputDirectory
from zoogate.files import read_versioned_json, write_atomically

_MAX_PROBLEMS = 1000


@dataclass
class ReconciliationResult:
    """Query counts. Without problems, server + unaudited = client + redone + dropped + interrupted.

    Field names are the stored keys of account.json.
    """

    client: int = 0  # In the current rows.
    redone: int = 0  # In unfinished rows that a later attempt replaced.
    dropped: int = 0  # In the rows of cells that the suite no longer has.
    interrupted: int = 0  # Journalled for samples that were in flight when an attempt was killed.
    server: int = 0  # Charged by the ledgers.
    replayed: int = 0  # In idempotent retries, which are not charged.
    unaudited: int = 0  # Journalled for models that have no ledger.
    problems: list[str] = field(default_factory=list)
    chain_holds: bool = True  # If False, the ledger's counts are incomplete.

    def format_ledger_count(self, count: int) -> str:
        """Return `count` as text, or "not known" if the ledger's hash chain failed its verification."""
        return f"{count:,}" if self.chain_holds else "not known"

    def add_problem(self, problem: str) -> None:
        """Append `problem` to `problems`, unless the limit of 1,000 is reached."""
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)


def save_reconciliation(directory: OutputDirectory, result: ReconciliationResult) -> None:
    """Write `result` to account.json in `directory`, atomically."""
    with write_atomically(directory.reconciliation_path) as temporary_path:
        temporary_path.write_text(json.dumps({"format": FORMAT_VERSION, "account": asdict(result)}, indent=1))


def load_reconciliation(directory: OutputDirectory) -> ReconciliationResult | None:
    """Return the contents of account.json in `directory`, or None if it has not been reconciled."""
    if not directory.reconciliation_path.exists():
        return None
    hint = "`attack-client reconcile` writes it again."
    with read_versioned_json(directory.reconciliation_path, hint, version=FORMAT_VERSION) as fields:
        return ReconciliationResult(**fields["account"])
