"""Format 2: a key's output policy and challenge, and its usage of each challenge image. No stored value changes."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    """Add the keys' columns for output policies and challenges, and the table `sample_usage`."""
    op.add_column("keys", Column("top_k", BigInteger))
    op.add_column("keys", Column("decimals", BigInteger))
    op.add_column("keys", Column("challenge", Text))
    op.create_table(
        "sample_usage",
        Column("key", Text, primary_key=True),
        Column("sample", BigInteger, primary_key=True),
        Column("queries", BigInteger, nullable=False),
        Column("submissions", BigInteger, nullable=False),
        Column("distance", Double),
    )
