"""Reads Python objects: tensors, arrays, datasets, data loaders and other iterables. It never imports torch."""

from attack_client.data.memory.source import MemorySource, open_memory_source

__all__ = ["MemorySource", "open_memory_source"]
