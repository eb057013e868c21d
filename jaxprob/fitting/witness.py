"""A few rows that stand for data in parts: they hold every class and level, and each column's least and greatest value.

A model learns its classes, its formulas' levels and the shapes of its parameters from them, and nothing else.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxprob.data.entries import Entry, Lazy, is_series, join_rows, to_entry
from jaxprob.data.source import Source
from jaxprob.data.sparse import SparseRows
from jaxprob.data.text import factorise
from jaxprob.errors import InputError, NoRows, renumber
from jaxprob.objective.hosts import Hosts

MAX_LEVELS = 2**20  # of a column of text
_MOST_WHOLE, _MOST_FRACTIONS = 2**17, 256  # different numbers, beyond which a column is taken for no factor
_NUMBER = "<row>"


class TooShort(BaseException):
    """The witness needs more rows. It passes through a user's function untouched."""


class _Found(NamedTuple):
    columns: dict[str, Any]
    categories: dict[str, list[Any]]  # of the columns whose type orders their levels


class Witness(Mapping[str, Any]):
    """Each entry is found on first use. Those that the formulas of `coding` combine keep their rows."""

    def __init__(self, source: Source, hosts: Hosts, coding: Any, weights: str | None, offset: int) -> None:
        self.source, self.hosts, self.weights, self.offset = source, hosts, weights, offset
        self.coding, together = coding, coding.columns() if coding else []
        self.together, self.length = [name for name in together if name in source.entries], self._unused(251)
        self.found: dict[str, _Found] = {}

    def __iter__(self) -> Iterator[str]:
        return iter([*self.source.entries, *self.source.shared])

    def __len__(self) -> int:
        return len(self.source.entries) + len(self.source.shared)

    def __getitem__(self, name: str) -> Any:
        return self.source.shared[name] if name in self.source.shared else _Pending(self, name)

    def column(self, name: str) -> Any:
        if name not in self.found:
            names = self.together if name in self.together else [name]
            self.found |= dict.fromkeys(names, self._find(names))
        values, categories = self.found[name].columns[name], self.found[name].categories.get(name)
        if 2 * len(values) > self.length:
            self.length = self._unused(2 * len(values) + 1)
            raise TooShort
        values = values[np.arange(self.length) % len(values)]
        if categories is None:
            return values
        import pandas

        return pandas.Series(pandas.Categorical(values, categories))

    def renumber(self, message: str) -> str:
        """A message about a row of the witness, as one about that row of the data."""
        names = [name for name in self.found if repr(name) in message] or self.together or list(self.found)
        if not names or names[0] not in self.found:
            return message
        numbers = self.found[names[0]].columns[_NUMBER]
        return renumber(message, lambda row: numbers[row % len(numbers)])

    def _unused(self, length: int) -> int:
        """A number of rows that no shared entry has."""
        taken = {np.shape(value)[:1] for value in self.source.shared.values()}
        return next(count for count in itertools.count(length) if (count,) not in taken)

    def _find(self, names: list[str]) -> _Found:
        kept: list[dict[str, Any]] = []
        categories: dict[str, list[Any]] = {}
        is_crowded = dict.fromkeys(names, False)
        for first, part in self.source.read([*names, *filter(None, [self.weights])]):
            entries = {name: to_entry(part[name], f"data[{name!r}]") for name in part}
            is_used = np.logical_and.reduce([_is_usable(entry) for entry in entries.values()])
            if self.weights is not None and entries[self.weights].is_numeric:
                is_used &= np.asarray(entries[self.weights].values) != 0
            for name in names:
                if is_series(part[name]) and (found := factorise(part[name])) and found.is_declared:
                    categories[name] = _merge_levels([categories.get(name, []), found.levels])
            if is_used.any():
                rows = {name: entries[name].values for name in names}
                rows[_NUMBER] = self.offset + first + np.arange(len(is_used))
                rows = (
                    rows if is_used.all() else {name: values[np.flatnonzero(is_used)] for name, values in rows.items()}
                )
                if names is self.together:
                    rows |= self.coding.computed_levels({name: rows[name] for name in names})
                    is_crowded |= {name: False for name in rows if name not in (_NUMBER, *is_crowded)}
                kept = [_thin(_join([*kept, _thin(rows, is_crowded)]), is_crowded)]
                if all(rows[name].ndim > 1 for name in names):  # a matrix has only its shape to tell
                    break
        everyone = self.hosts.gather(f"witness {names}", [kept, categories])
        if not (kept := [rows for theirs, _ in everyone for rows in theirs]):
            raise NoRows(f"The data has no row with a finite value of {', '.join(map(repr, names))} and a weight.")
        declared = dict.fromkeys(name for _, theirs in everyone for name in theirs)
        merged = {name: _merge_levels([theirs.get(name, []) for _, theirs in everyone]) for name in declared}
        return _Found(_join(kept), merged)


def _merge_levels(lists: list[list[Any]]) -> list[Any]:
    """In the order that all parts declare, or else sorted, as pandas would join them."""
    orders = set(map(tuple, filter(None, lists)))
    return list(orders.pop()) if len(orders) == 1 else sorted(set().union(*orders))


class _Pending(Lazy):
    def __init__(self, witness: Witness, name: str) -> None:
        self.witness, self.name, self.labels = witness, name, witness.source.labels(name)
        self.shape = witness.length, *np.shape(witness.source.entries[name])[1:]

    def load(self) -> Any:
        return self.witness.column(self.name)


def _is_usable(entry: Entry) -> np.ndarray:
    values = entry.values
    if isinstance(values, SparseRows):
        return np.isfinite(values.matrix.sum(axis=1))
    is_bad = entry.missing() | (np.isinf(values) if values.dtype.kind == "f" else False)
    return np.asarray(~is_bad.reshape(len(values), -1).any(axis=1))


def _join(parts: list[dict[str, Any]]) -> dict[str, Any]:
    names = [name for name in parts[0] if all(name in part for part in parts)]
    for name in names:
        if len({(part[name].dtype.kind == "U", part[name].shape[1:]) for part in parts}) > 1:
            raise InputError(
                f"data[{name!r}] has different types or numbers of columns in different parts of the data."
            )
    return {name: join_rows([part[name] for part in parts]) for name in names}


def _thin(rows: dict[str, Any], is_crowded: dict[str, bool]) -> dict[str, Any]:
    """The first few rows, and those that add a value or an extreme."""
    chosen = [np.arange(min(len(rows[_NUMBER]), 16))]
    for name in is_crowded.keys() & rows.keys():
        values, kind = np.asarray(rows[name]) if rows[name].ndim == 1 else np.zeros(1), rows[name].dtype.kind
        if kind == "O":
            raise InputError(f"data[{name!r}] mixes values of different types. Make them all text or all numbers.")
        if not is_crowded[name]:
            distinct, firsts = np.unique(values, return_index=True)
            if kind == "U" and len(distinct) > MAX_LEVELS:
                raise InputError(f"data[{name!r}] has over {MAX_LEVELS:,} different values. Is it an id of each row?")
            is_crowded[name] = kind != "U" and len(distinct) > (
                _MOST_FRACTIONS if kind == "f" and (distinct % 1).any() else _MOST_WHOLE
            )
        chosen.append(np.array([values.argmin(), values.argmax()]) if is_crowded[name] else firsts)
    at = np.unique(np.concatenate(chosen))
    return {name: values[at] for name, values in rows.items()}
