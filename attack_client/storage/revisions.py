"""Infers an attack's revision for runs whose manifest does not record it."""

from pathlib import Path

from attack_client.storage.journal import RequestEntry, read_journal

# These attacks changed before manifests recorded a revision. Their algorithms of version 0.1.0 are revision 0.
_ATTACKS_WITH_REVISION_ZERO = frozenset({"auto", "auto-score", "auto-label", "guided", "boundary", "evolutionary"})
# Both algorithms wrote the same manifest, but clients with revision 0 wrote shorter request ids to the journal.
_REVISION_ZERO_REQUEST_ID_LENGTH = 24


def infer_revision(attack_name: str, journal_path: Path) -> int:
    """Return the revision, 0 or 1, of a run whose manifest has none, from the length of its first request id."""
    if attack_name not in _ATTACKS_WITH_REVISION_ZERO:
        return 1
    request_ids = (entry.id for entry in read_journal(journal_path) if isinstance(entry, RequestEntry))
    return 0 if len(next(request_ids, "")) == _REVISION_ZERO_REQUEST_ID_LENGTH else 1
