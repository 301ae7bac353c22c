"""The drivers, which run an attack on many samples through one `QueryExecutor`."""
