"""The files that runs and studies store, and their typed models."""
