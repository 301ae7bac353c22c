"""The memory that this process may use, from which the client and the server derive their default limits."""

import os
from contextlib import suppress
from pathlib import Path

# A container's memory limit, under cgroup v2 and v1.
_CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def read_host_memory_bytes() -> int:
    """Return the host's physical memory, or the container's limit if that is lower."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or holds "max".
            memory_bytes = min(memory_bytes, int(path.read_text()))
    return memory_bytes
