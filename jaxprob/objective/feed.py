"""Rows, handed to kernels of one shape a block at a time, on one device or several."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.rows import Rows


class Feed:
    def __init__(self, rows: Rows, block_rows: int, devices: Sequence[Any] = (), is_part: bool = False) -> None:
        """With no `devices`, blocks go to the default one. Blocks have weights, unless one is all of the rows."""
        self.count = rows.count if rows.columns else block_rows
        if self.count < block_rows:
            numbers = np.arange(block_rows)
            rows = rows.take(numbers % self.count).weighted(numbers < self.count)
        (self.columns, self.weights), self.block_rows, columns = rows, block_rows, rows.columns
        self.rows = max(self.count, block_rows)
        self.spans = _cut_into_blocks(self.rows, block_rows, columns.values())
        self.is_blocked = len(self.spans) > 1
        self.notes: dict[range, Any] = {}  # whatever an objective keeps of each block
        self.devices = list(devices[: len(self.spans)]) or [None]
        self._ones = np.ones(block_rows) if (self.is_blocked or is_part) and self.weights is None else None
        self._resident: dict[range, tuple[dict[str, Any], Any]] = {}
        # On a CPU a block is a view. An accelerator keeps those that it is sent, if it has room for all.
        is_sent = bool(devices) or not any(isinstance(values, jax.Array) for values in columns.values())
        size = sum(values.nbytes for values in columns.values()) / len(self.devices)
        self._is_kept = not self.is_blocked or (is_sent and size < runtime.room_on(self.devices[0]))

    def device_of(self, span: range) -> Any:
        return self.devices[span.start * len(self.devices) // self.rows]

    def skipped(self, span: range) -> int:
        """A short block at either end overlaps its neighbour, with weight 0 there. This many of its rows come first."""
        return span.start - min(span.start, self.rows - self.block_rows)

    def rows_of(self, span: range) -> Rows:
        first = span.start - self.skipped(span)
        rows = slice(first, first + self.block_rows)
        weights: Any = self._ones if self.weights is None else self.weights[rows]
        if len(span) < self.block_rows:
            numbers = np.arange(first, rows.stop)
            weights = weights * ((numbers >= span.start) & (numbers < span.stop))
        return Rows({name: values[rows] for name, values in self.columns.items()}, weights)

    def block(self, span: range) -> tuple[dict[str, Any], Any]:
        """The entries and the weights, as a kernel takes them."""
        if span in self._resident:
            return self._resident[span]
        columns, weights = self.rows_of(span)
        block = (
            {name: to_working(values) for name, values in columns.items()},
            None if weights is None else to_working(weights),
        )
        if self._is_kept or self.devices[0] is not None:
            block = place(block, self.device_of(span))
        if self._is_kept:
            self._resident[span] = block
        return block


def _cut_into_blocks(rows: int, block_rows: int, columns: Iterable[Any]) -> list[range]:
    """Where there are many, blocks start on a 64-byte boundary of the widest entry, which JAX reads in place."""
    widest, first = max(columns, key=lambda values: values.nbytes, default=None), 0
    if rows >= 16 * block_rows and isinstance(widest, np.ndarray) and rows % block_rows:
        first = next((row for row in range(16) if (widest.ctypes.data + row * widest.strides[0]) % 64 == 0), 0)
    return [range(*edges) for edges in pairwise([0, *range(first or block_rows, rows, block_rows), rows])]
