"""The export of a key's chain, as JSON lines: a header with the public key and the signed head, then the entries."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from zoogate.chain import Entry, create_empty_chain, verify_entries
from zoogate.challenge import ChainUsage
from zoogate.errors import CheckFailed, InvalidInput
from zoogate.files import check_format_version
from zoogate.receipts import Receipt

FORMAT = 1
_MAX_HEADER_BYTES = 2**16


def format_export_lines(public_key: str, head: Receipt, entries: Iterable[Entry]) -> Iterator[str]:
    """Yield the JSON lines of an export: the header with `public_key` and `head`, then one for each entry."""
    yield json.dumps({"format": FORMAT, "public_key": public_key, "receipt": head._asdict()})
    yield from (json.dumps(entry._asdict()) for entry in entries)


@dataclass(frozen=True)
class LedgerExport:
    """A file from `model-server audit export`. `head` is the signed receipt for its last entry."""

    path: Path
    public_key: str
    head: Receipt

    @staticmethod
    def from_file(path: Path) -> LedgerExport:
        """Return the export at `path`, of which only the header is read. The entries are streamed by `read_entries`.

        Raise InvalidInput if the header is damaged, or its format is unsupported.
        """
        with _open_export(path) as file:
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
            check_format_version(path, header["format"], FORMAT)
            return LedgerExport(path, str(header["public_key"]), Receipt(**header["receipt"]))

    def read_entries(self, after: int = 0) -> Iterator[Entry]:
        """Yield the entries whose sequence number is greater than `after`, without verifying them."""
        with _open_export(self.path) as file:
            entries = (Entry(**json.loads(line)) for line in islice(file, 1, None) if line.strip())
            yield from (entry for entry in entries if entry.sequence > after)

    def verify_chain(self, receipts: Iterable[Receipt] = ()) -> LedgerExport:
        """Verify the entries' hash chain, and return self.

        Raise CheckFailed unless the chain passes through `receipts`, ends at the signed head, and keeps every image of
        its challenge within its budget.
        """
        self.verify_usage(receipts)
        return self

    def verify_usage(self, receipts: Iterable[Receipt] = ()) -> ChainUsage:
        """Verify the chain, and return the key's access level, policy, revocation, challenge rules and usage by image.

        Raise CheckFailed unless the chain passes through `receipts`, ends at `head`, and keeps to its challenge's
        rules. Signatures are checked with the file's own `public_key`.
        """
        key = self.head.key
        usage = ChainUsage()
        try:
            receipts = [receipt.verify_signature(self.public_key) for receipt in (self.head, *receipts)]
            entry_count = 0
            for entry in verify_entries(create_empty_chain(key), self.read_entries(), receipts):
                entry_count += 1
                usage.add_entry(entry)
        except TypeError:
            raise CheckFailed(f"key {key!r}: a value was edited; it has the wrong type.", code="entry_edited") from None
        if entry_count != self.head.sequence:
            message = f"key {key!r}: the entries after {self.head.sequence} are not covered by a signature."
            raise CheckFailed(message, code="entries_unsigned", value=self.head.sequence)
        return usage


@contextmanager
def _open_export(path: Path) -> Iterator[IO[bytes]]:
    """Open `path`, and raise a parsing error in the block as an InvalidInput for a damaged file."""
    try:
        with path.open("rb") as file:
            yield file
    except InvalidInput:
        raise
    except ValueError, TypeError, KeyError, RecursionError:
        message = f"{path} is damaged, or is not the output of `model-server audit export`."
        raise InvalidInput(message, code="file_damaged", value=path, hint="Export it again.") from None
