"""The connection to a model: its backends, the query executor, and the public `Gateway` and `RemoteModel`."""
