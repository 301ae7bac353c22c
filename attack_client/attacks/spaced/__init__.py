"""The searches that take over when a detector rejects near-duplicate queries, after OARS (Feng et al. 2023)."""
