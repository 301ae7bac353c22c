"""One `ModelBackend` for each way to reach a model."""
