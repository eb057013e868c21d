"""Timing one contestant on one workload, in a process of its own."""

import resource
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Data = dict[str, np.ndarray]
# Given the data, a contestant imports and sets up whatever it needs, and returns the call to be timed.
Contestant = Callable[[Data], Callable[[], Any]]


class Timed(NamedTuple):
    """What a contestant returns if it times itself."""

    seconds: float
    answer: Any


@dataclass(frozen=True)
class Workload:
    title: str
    target: str
    data: Callable[[float, int], Data]  # from a factor on the size, and a seed
    loss: Callable[[Data, Any], Any]  # at a contestant's answer, computed in NumPy; a list along a path
    contestants: dict[str, Contestant]  # ours have names that start with "jaxprob"
    tolerance: float = 1e-3  # how far above the best loss a peer may be, and still count
    notes: list[str] = field(default_factory=list)


def measure(workload: Workload, name: str, scale: float, seed: int, seconds: float) -> dict[str, float]:
    """The first call, the median of later ones, the memory used beyond the data, and the loss reached."""
    data = workload.data(scale, seed)
    call = workload.contestants[name](data)
    with _PeakMemory() as memory:
        first, answer = _timed(call)
    later = [_timed(call)[0]]
    while sum(later) < seconds and len(later) < 200:
        later.append(_timed(call)[0])
    return {
        "first": first,
        "later": float(np.median(later)),
        "memory": memory.extra,
        "loss": workload.loss(data, answer),
    }


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = call()
    return answer if isinstance(answer, Timed) else (time.perf_counter() - start, answer)


class _PeakMemory:
    """Polls resident memory, since the process's own peak is that of making the data."""

    def __enter__(self) -> "_PeakMemory":
        self.extra, self._base, self._done = 0.0, _resident(), threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(0.005):
            self.extra = max(self.extra, _resident() - self._base)


def _resident() -> float:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * resource.getpagesize() if statm.exists() else float("nan")
