"""Format 1: keys, the entries of their chains, hourly totals and event counters."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    """Create the tables `signer`, `keys`, `entries`, `totals` and `tallies`, with their indexes."""
    op.create_table("signer", Column("public_key", Text, primary_key=True))
    op.create_table(
        "keys",
        Column("key", Text, primary_key=True),
        Column("sequence", BigInteger, nullable=False),
        Column("head", Text, nullable=False),
        Column("spent", BigInteger, nullable=False),
        Column("budget", BigInteger, nullable=False),
        Column("signature", Text, nullable=False),
        Column("token_hash", Text, nullable=False, unique=True),
        Column("access", Text, nullable=False),
        Column("models", Text, nullable=False),
        Column("revoked", Boolean, nullable=False),
        Column("expires", BigInteger, nullable=False),
        Column("rate", Double, nullable=False),
        Column("ready_at", BigInteger, nullable=False),
    )
    op.create_table(
        "entries",
        Column("key", Text, primary_key=True),
        Column("sequence", BigInteger, primary_key=True),
        Column("time", BigInteger, nullable=False),
        Column("kind", Text, nullable=False),
        Column("count", BigInteger, nullable=False),
        *(
            Column(name, Text, nullable=False)
            for name in ("model", "fingerprint", "access", "request_id", "digest", "run", "samples", "detail", "hash")
        ),
    )
    op.create_index("entries_by_request", "entries", ["key", "request_id"])
    op.create_index("entries_by_time", "entries", ["time"])
    for table, counts in (("totals", ("count", "requests")), ("tallies", ("count",))):
        op.create_table(
            table,
            Column("key", Text, primary_key=True),
            Column("time", BigInteger, primary_key=True),
            *(Column(name, Text, primary_key=True) for name in ("model", "access", "kind")),
            *(Column(name, BigInteger, nullable=False) for name in counts),
        )
