"""Keeps one device's networks loaded under a memory limit: each loads on first use, with LRU eviction."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Condition, Lock

from model_server.runtime.allocator import trim_heap
from model_server.runtime.loader import ModelKey
from zoogate.host_memory import read_host_memory_bytes

# Resident bytes for each byte of a graph's file, once loaded and at the peak of loading.
_LOADED_RATIO, _LOADING_RATIO = 1.15, 4
_OVERHEAD_BYTES = 2 * 2**20


class MemoryLimitError(Exception):
    """A model does not fit in the memory limit or the device. Only the operator may see the message, with its size."""


def get_default_memory_limit() -> int:
    """Return half of the host's memory, or of the container's limit if that is lower."""
    return read_host_memory_bytes() // 2


@dataclass
class CacheEntry[Network]:
    loaded_bytes: int
    size_bytes: int  # Its current charge against the limit: more than `loaded_bytes` until it has loaded.
    user_count: int = 0
    network: Network | None = None
    load_lock: Lock = field(default_factory=Lock)


class ModelCache[Network]:
    """A thread-safe LRU cache of networks. An entry's charge is the bytes that it counts against the limit."""

    def __init__(
        self,
        get_path: Callable[[str], Path],
        limit_bytes: int,
        load: Callable[[ModelKey, Path], Network],
        get_size: Callable[[Network], int] | None = None,
        unload: Callable[[Network], None] | None = None,
    ) -> None:
        """Cache the networks that `load` returns within `limit_bytes`. `get_path` maps a graph's digest to its file.

        `get_size` returns the bytes that a network holds now; without it, they are estimated from its file. `unload` is
        called for each evicted network.
        """
        self._get_path, self._limit_bytes = get_path, limit_bytes
        self._load, self._get_size, self._unload = load, get_size, unload
        self._entries: OrderedDict[ModelKey, CacheEntry[Network]] = OrderedDict()  # Least recently used first.
        self._condition = Condition()

    @contextmanager
    def acquire_models(self, keys: Collection[ModelKey]) -> Iterator[dict[ModelKey, Network]]:
        """Yield the network of each of `keys`, loading it if needed. None is evicted until the block ends.

        It evicts idle networks or waits until all `keys` fit at once, so no two callers deadlock. Raise
        MemoryLimitError if they alone exceed the limit.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._reserve_memory(keys))
            entries = {key: self._entries[key] for key in keys}
            for key, entry in entries.items():
                entry.user_count += 1
                self._entries.move_to_end(key)
        networks: dict[ModelKey, Network] = {}
        try:
            for key, entry in entries.items():
                networks[key] = entry.network or self._load_entry(key, entry)
            yield networks
        finally:
            networks.clear()  # An evicted network must have no reference left.
            with self._condition:
                for entry in entries.values():
                    entry.user_count -= 1
                if self._get_size:
                    self._update_sizes(entries, self._get_size)
                self._condition.notify_all()

    @contextmanager
    def reserve_file_memory(self, key: ModelKey) -> Iterator[None]:
        """Reserve the memory that loading the graph of `key` takes until the block ends, without loading it.

        It is for a caller that parses the file itself, and evicts, waits or raises as `acquire_models` does.
        """
        key = replace(key, engine="parser")
        with self._condition:
            self._condition.wait_for(lambda: self._reserve_memory([key]))
            entry = self._entries[key]
            entry.user_count += 1
        try:
            yield
        finally:
            trim_heap()
            with self._condition:
                entry.user_count -= 1
                if not entry.user_count:
                    del self._entries[key]
                self._condition.notify_all()

    def evict_idle_models(self, excluded_keys: Collection[ModelKey]) -> None:
        """Unload every network that is not in use, except those of `excluded_keys`."""
        with self._condition:
            self._evict_idle_models(self._get_idle_keys(excluded_keys), self._count_bytes())
            self._condition.notify_all()

    def _update_sizes(self, entries: dict[ModelKey, CacheEntry[Network]], get_size: Callable[[Network], int]) -> None:
        """Measure `entries` again, and evict other idle networks if the cache is then over its limit.

        A network on a GPU grows as it captures graphs, which can put the cache over its limit.
        """
        for entry in entries.values():
            if entry.network:
                entry.size_bytes = get_size(entry.network)
        excess_bytes = self._count_bytes() - self._limit_bytes
        if excess_bytes > 0:
            self._evict_idle_models(self._get_idle_keys(entries), excess_bytes)

    def _reserve_memory(self, keys: Collection[ModelKey]) -> bool:
        """Add entries for the missing `keys`, evicting idle networks as needed. Return False if that must wait.

        Raise MemoryLimitError if `keys` alone exceed the limit.
        """
        new_entries = {key: self._create_entry(key) for key in keys if key not in self._entries}
        if not new_entries:
            return True
        new_bytes = sum(entry.size_bytes for entry in new_entries.values())
        model_bytes = new_bytes + sum(self._entries[key].size_bytes for key in keys if key not in new_entries)
        if model_bytes > self._limit_bytes:
            limit = f"--memory-limit of {self._limit_bytes / 1e6:,.1f} MB"
            raise MemoryLimitError(f"loading the model takes {model_bytes / 1e6:,.1f} MB, which exceeds the {limit}")
        excess_bytes = new_bytes + self._count_bytes() - self._limit_bytes
        idle_keys = self._get_idle_keys(keys)
        if excess_bytes > sum(self._entries[key].size_bytes for key in idle_keys):
            return False
        if excess_bytes > 0:
            self._evict_idle_models(idle_keys, excess_bytes)
        self._entries.update(new_entries)
        return True

    def _count_bytes(self) -> int:
        """Return the bytes that all entries count against the limit."""
        return sum(entry.size_bytes for entry in self._entries.values())

    def _get_idle_keys(self, excluded_keys: Collection[ModelKey]) -> list[ModelKey]:
        """Return the keys that no caller is using, least recently used first."""
        return [key for key, entry in self._entries.items() if not entry.user_count and key not in excluded_keys]

    def _evict_idle_models(self, idle_keys: list[ModelKey], excess_bytes: int) -> None:
        """Unload `idle_keys` in order, until `excess_bytes` are freed."""
        for key in idle_keys:
            entry = self._entries.pop(key)
            if self._unload and entry.network:
                self._unload(entry.network)
            entry.network = None
            excess_bytes -= entry.size_bytes
            if excess_bytes <= 0:
                break
        if idle_keys:
            trim_heap()

    def _create_entry(self, key: ModelKey) -> CacheEntry[Network]:
        """Return an unloaded entry, charged at the peak of loading as estimated from the file's size."""
        file_bytes = self._get_path(key.graph.digest).stat().st_size
        return CacheEntry(
            int(file_bytes * _LOADED_RATIO) + _OVERHEAD_BYTES, int(file_bytes * _LOADING_RATIO) + _OVERHEAD_BYTES
        )

    def _load_entry(self, key: ModelKey, entry: CacheEntry[Network]) -> Network:
        """Return the entry's network, which the first caller loads. Its charge then falls to the loaded size."""
        with entry.load_lock:
            if entry.network is None:
                entry.network = self._load(key, self._get_path(key.graph.digest))
                trim_heap()
                with self._condition:
                    entry.size_bytes = entry.loaded_bytes
                    self._condition.notify_all()
            return entry.network
