"""Data that is read a run of rows at a time: Parquet columns, memory maps, or one process's arrays."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxprob.data.entries import is_frame
from jaxprob.data.memory import memory_bytes
from jaxprob.data.parquet import Stored
from jaxprob.data.table import Table
from jaxprob.errors import InputError

PART_ELEMENTS = 2**22
_MOST_PART_ROWS = 2**18


def is_streamed(data: Any) -> bool:
    """Whether the data is in files, or in memory maps too large to copy."""
    values = list(data.values()) if isinstance(data, Mapping) else []
    mapped = sum(value.nbytes for value in values if isinstance(value, np.memmap))
    return any(isinstance(value, Stored) for value in values) or mapped > memory_bytes() / 2


class Source:
    """The entries that have a value per row, and the others, which every part shares."""

    def __init__(self, data: Any, more: Mapping[str, Any]) -> None:
        """`more` are further entries with a value per row, such as weights."""
        table = Table(data)
        entries = {name: table.source[name] for name in table}
        lengths = {name: _length(value) for name, value in entries.items()}
        files = {value.files for value in entries.values() if isinstance(value, Stored)}
        if len(files) > 1:
            raise InputError("The Parquet entries of the data must all come from one call of jp.parquet.")
        self.files, counts = files.pop() if files else None, Counter(filter(None, lengths.values()))
        self.rows = self.files.rows if self.files else max(counts, default=0)
        self.shared = {name: value for name, value in entries.items() if lengths[name] != self.rows}
        self.entries = {name: value for name, value in entries.items() if name not in self.shared} | dict(more)
        for name, value in more.items():
            if _length(value) != self.rows:
                raise InputError(f"{name.strip('<>')} has {_length(value)} values, but there are {self.rows} rows.")

    def labels(self, name: str) -> list[Any] | None:
        value = self.entries[name]
        return list(value.columns) if is_frame(value) else list(getattr(value, "labels", None) or ()) or None

    def read(self, names: Sequence[str], width: float | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
        """The number of each part's first row, and its entries. `width` counts the numbers that a row will become."""
        chosen = {name: self.entries[name] for name in names}
        width = max(width or 0, sum(np.prod(np.shape(v)[1:]) for v in chosen.values() if not hasattr(v, "nnz")), 1)
        rows = 1 << (int(np.clip(PART_ELEMENTS // width, 64, _MOST_PART_ROWS)).bit_length() - 1)
        stored = list(dict.fromkeys(n for v in chosen.values() if isinstance(v, Stored) for n in v.names))
        if self.files is None or not stored:
            for first in range(0, self.rows, rows):
                yield first, {name: _slice(value, first, rows) for name, value in chosen.items()}
            return
        for first, table in _ahead(self.files.read(stored, rows)):
            yield (
                first,
                {
                    name: value.convert(table) if isinstance(value, Stored) else _slice(value, first, len(table))
                    for name, value in chosen.items()
                },
            )


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) else (getattr(value, "shape", None) or [None])[0]


def _slice(value: Any, first: int, count: int) -> Any:
    rows = value.iloc if hasattr(value, "iloc") else value.tocsr() if hasattr(value, "tocsr") else value
    return rows[first : first + count]


def _ahead(items: Iterator[Any]) -> Iterator[Any]:
    """The same items, each read while the one before is used."""
    with ThreadPoolExecutor(1) as reader:
        waiting = reader.submit(next, items, None)
        while (item := waiting.result()) is not None:
            waiting = reader.submit(next, items, None)
            yield item
