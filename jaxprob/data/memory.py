"""How much memory there is, for the limits that depend on it."""

import contextlib
import functools
import os
from pathlib import Path


@functools.cache
def memory_bytes() -> float:
    """The machine's, or a container's share of it."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34]
    with contextlib.suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(sizes))
