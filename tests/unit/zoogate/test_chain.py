import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from zoogate.chain import Entry, advance_chain, create_empty_chain, verify_entries
from zoogate.errors import CheckFailed, InvalidInput
from zoogate.exports import LedgerExport, format_export_lines
from zoogate.receipts import load_receipts, save_receipts

SIGNING_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
PUBLIC_KEY = SIGNING_KEY.public_key().public_bytes_raw().hex()


def build_chain(charges=(3, 4)):
    """Return the entries of a grant of 10 followed by `charges`, and the signed receipt after each."""
    state = create_empty_chain("key")
    entries, receipts = [], []
    for kind, count in [("grant", 10), *(("charge", count) for count in charges)]:
        entry = Entry("key", state.sequence + 1, 0, kind, count)
        entries.append(entry._replace(hash=entry.compute_hash(state.head)))
        state = advance_chain(state, entries[-1])
        receipts.append(state.add_signature(SIGNING_KEY))
    return entries, receipts


ENTRIES, RECEIPTS = build_chain()


def test_valid_chain_is_passed_through_and_sums_its_charges():
    assert list(verify_entries(create_empty_chain("key"), ENTRIES, RECEIPTS)) == ENTRIES
    assert (RECEIPTS[-1].spent, RECEIPTS[-1].remaining) == (7, 3)


@pytest.mark.parametrize(
    ("entries", "code", "sequence"),
    [
        ([ENTRIES[0], ENTRIES[2]], "entry_deleted", 2),
        ([ENTRIES[0], ENTRIES[1]._replace(count=1), ENTRIES[2]], "entry_edited", 2),
        (ENTRIES[:2], "chain_truncated", 2),
        (build_chain(charges=(1, 4))[0], "chain_rewritten", 2),
    ],
)
def test_tampering_is_reported_with_its_sequence_number(entries, code, sequence):
    with pytest.raises(CheckFailed) as raised:
        list(verify_entries(create_empty_chain("key"), entries, RECEIPTS))
    assert (raised.value.code, raised.value.value) == (code, sequence)


@pytest.mark.parametrize(
    ("head", "code"), [(RECEIPTS[1], "entries_unsigned"), (RECEIPTS[2]._replace(spent=0), "invalid_signature")]
)
def test_export_must_end_at_a_signed_head(tmp_path, head, code):
    path = tmp_path / "export.jsonl"
    path.write_text("\n".join(format_export_lines(PUBLIC_KEY, head, ENTRIES)))
    with pytest.raises(CheckFailed) as raised:
        LedgerExport.from_file(path).verify_chain()
    assert raised.value.code == code


@pytest.mark.parametrize("read", [load_receipts, lambda directory: LedgerExport.from_file(directory / "receipts.json")])
@pytest.mark.parametrize(
    ("content", "code"),
    [('{"format": 2}', "unsupported_format"), ('{"format": 1}', "file_damaged"), ("[", "file_damaged")],
)
def test_unreadable_file_is_reported_by_cause(tmp_path, read, content, code):
    (tmp_path / "receipts.json").write_text(content)
    with pytest.raises(InvalidInput) as raised:
        read(tmp_path)
    assert raised.value.code == code


def test_receipts_of_a_study_are_the_union_of_its_cells(tmp_path):
    for cell, receipts in (("a", RECEIPTS[:2]), ("b", RECEIPTS[1:])):
        (tmp_path / "cells" / cell).mkdir(parents=True)
        save_receipts(tmp_path / "cells" / cell, {PUBLIC_KEY: receipts})
    assert load_receipts(tmp_path) == {PUBLIC_KEY: RECEIPTS}
