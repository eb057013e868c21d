"""How much memory there is, for the limits that depend on it."""

import contextlib
import functools
import os
from pathlib import Path

from jaxprob.errors import InputError


@functools.cache
def memory_bytes() -> float:
    """The machine's, or a container's share of it."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34]
    with contextlib.suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(sizes))


def require_room(numbers: float, what: str, advice: str) -> None:
    """Refuse to make this many floats if they would take over half of the memory."""
    if 8 * numbers > memory_bytes() / 2:
        raise InputError(
            f"{what} would take {8 * numbers / 2**30:,.1f} GiB, and the limit is half of the machine's "
            f"{memory_bytes() / 2**30:,.1f}. {advice}"
        )
