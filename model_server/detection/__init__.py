"""Detection of black-box attacks from near-duplicate queries."""
