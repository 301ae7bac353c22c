"""Signed receipts for the head of a key's chain, and the file in which a run stores them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from zoogate.errors import CheckFailed
from zoogate.files import read_versioned_json, write_atomically

RECEIPTS_FILE = "receipts.json"

_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def encode_canonical_json(fields: object) -> bytes:
    """Return `fields` as the bytes that are hashed or signed: ASCII JSON without spaces."""
    return _encode_json(fields).encode()


class Receipt(NamedTuple):
    """A key's `spent` and `budget` after `sequence` ledger entries, of which the last has the hash `head`.

    The fields, and their order, are those of `Receipt` in gateway.proto.
    """

    key: str
    sequence: int
    head: str
    spent: int
    budget: int
    signature: str = ""

    @property
    def remaining(self) -> int:
        """The number of queries left in the budget."""
        return self.budget - self.spent

    def encode_message(self) -> bytes:
        """Return the bytes that are signed: every field except `signature`."""
        return encode_canonical_json(["zoogate-receipt-1", *self[:-1]])

    def add_signature(self, private_key: Ed25519PrivateKey) -> Receipt:
        """Return a copy whose `signature` is made with `private_key`."""
        return Receipt._make((*self[:-1], private_key.sign(self.encode_message()).hex()))

    def verify_signature(self, public_key: str) -> Receipt:
        """Return self, or raise CheckFailed unless the hexadecimal `public_key` verifies the signature."""
        try:
            verifier = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
            verifier.verify(bytes.fromhex(self.signature), self.encode_message())
        except InvalidSignature, ValueError, TypeError:
            raise CheckFailed(
                f"key {self.key!r}: the state at entry {self.sequence} does not have this ledger's signature. "
                "It was edited, or it comes from another gateway.",
                code="invalid_signature",
                value=self.sequence,
            ) from None
        return self


Receipts = dict[str, list[Receipt]]  # By the public key of their gateway.


def merge_receipts(receipt_sets: Iterable[Receipts]) -> Receipts:
    """Return the receipts of all `receipt_sets` by gateway public key, without duplicates, in order of appearance."""
    merged: Receipts = {}
    for receipts in receipt_sets:
        for public_key, gateway_receipts in receipts.items():
            merged.setdefault(public_key, []).extend(gateway_receipts)
    return {public_key: list(dict.fromkeys(gateway_receipts)) for public_key, gateway_receipts in merged.items()}


def save_receipts(directory: Path, receipts: Receipts) -> None:
    """Write `receipts` atomically to receipts.json in `directory`, replacing its content."""
    gateways = {
        public_key: [receipt._asdict() for receipt in gateway_receipts]
        for public_key, gateway_receipts in receipts.items()
    }
    with write_atomically(directory / RECEIPTS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps({"format": 1, "gateways": gateways}, indent=1))


def load_receipts(directory: Path) -> Receipts:
    """Return the receipts of the run in `directory`, or of all cells of a study, by gateway public key.

    Their signatures are not checked. Raise InvalidInput if receipts.json is missing or damaged.
    """
    paths = sorted(directory.glob(f"cells/*/{RECEIPTS_FILE}")) or [directory / RECEIPTS_FILE]
    return merge_receipts(map(_read_receipts_file, paths))


def _read_receipts_file(path: Path) -> Receipts:
    """Return the receipts in a receipts.json by public key. Raise InvalidInput if it is missing or damaged."""
    with read_versioned_json(path, "Pass the --out directory of an `attack-client` command.", version=1) as document:
        return {
            public_key: [Receipt(**fields) for fields in records]
            for public_key, records in dict(document["gateways"]).items()
        }
