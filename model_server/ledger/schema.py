"""The current schema of the ledger. migrations/ upgrades each earlier revision to it."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, MetaData, Table, Text

REVISION = "2"

SECOND = 10**6  # Timestamps are microseconds since 1970, UTC.
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE

metadata = MetaData()

# One row, with which a replica detects that its secret does not match this ledger.
signer = Table("signer", metadata, Column("public_key", Text, primary_key=True))

# The columns from `key` to `signature` are the receipt for the head of the key's chain.
keys = Table(
    "keys",
    metadata,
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
    Column("top_k", BigInteger),
    Column("decimals", BigInteger),
    Column("challenge", Text),  # The challenge's rules, as JSON.
)

# The columns are the fields of zoogate.chain.Entry, in order.
entries = Table(
    "entries",
    metadata,
    Column("key", Text, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("time", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("count", BigInteger, nullable=False),
    *(
        Column(name, Text, nullable=False)
        for name in ("model", "fingerprint", "access", "request_id", "digest", "run", "samples", "detail", "hash")
    ),
    Index("entries_by_request", "key", "request_id"),
    Index("entries_by_time", "time"),
)

# Hourly sums of charges and replays, so that an audit need not read every entry. `audit verify` checks them.
totals = Table(
    "totals",
    metadata,
    Column("key", Text, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("model", "access", "kind")),
    Column("count", BigInteger, nullable=False),
    Column("requests", BigInteger, nullable=False),
)

# What a challenge key has used of each image, and its smallest verified distance. `audit verify` checks them.
sample_usage = Table(
    "sample_usage",
    metadata,
    Column("key", Text, primary_key=True),
    Column("sample", BigInteger, primary_key=True),
    Column("queries", BigInteger, nullable=False),
    Column("submissions", BigInteger, nullable=False),
    Column("distance", Double),
)

# Per-minute counts of the events that are not in a chain: rejections and detector results.
tallies = Table(
    "tallies",
    metadata,
    Column("key", Text, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("model", "access", "kind")),
    Column("count", BigInteger, nullable=False),
)
