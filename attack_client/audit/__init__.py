"""Compares the query counts of runs and studies with the servers' ledgers."""
