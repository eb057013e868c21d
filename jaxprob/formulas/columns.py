"""Some rows of the user's data, as the pandas columns that formulas compute with."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas

from jaxprob.data.batched import Batched
from jaxprob.data.entries import Entry, is_frame, is_series, loaded, to_entry
from jaxprob.data.text import factorise
from jaxprob.errors import InputError, suggest

# With any separators, a currency, a percent sign, or a unit that stands apart or follows decimals.
NUMBER = re.compile(
    r"\s*[-+\u2212(]?[$€£]?\s*[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[-%$€£)]?\s*"
    r"|\s*[-+]?\d+([.,]\d+\s*|\s+)[^\W\d]{1,3}\s*"
)


class Columns:
    """Numbers have a NumPy dtype, with NaN where one is missing. Text is categorical."""

    def __init__(self, source: Any, rows: np.ndarray | None = None, members: int | None = None) -> None:
        """`rows` are the positions that are kept. With `members`, those of a batch stand one after the other."""
        self.source, self.rows, self.members = source, rows, members
        self.names = tuple(name for name in (source.columns if is_frame(source) else source) if isinstance(name, str))
        self.length = len(source) if is_frame(source) else 0  # of the source, or of one member
        self.first_row = 0  # the number of the source's first row, for messages
        self._whole: dict[str, Any] = {}
        self._declared: set[str] = set()  # the columns that came as categories

    def measure(self, wanted: Iterable[str]) -> "Columns":
        """Take a mapping's number of rows from the columns that will be read; for an intercept alone, from all."""
        if not is_frame(self.source):
            values = (self.source[name] for name in [name for name in wanted if name in self.names] or self.names)
            shapes = (
                v.shape[1:] if isinstance(v, Batched) else (len(v),) if isinstance(v, list) else np.shape(v)
                for v in values
            )
            lengths = Counter(shape[0] for shape in shapes if shape)
            self.length = max(lengths, key=lambda length: (lengths[length], length), default=0)
        return self

    def take(self, positions: np.ndarray) -> "Columns":
        """Some of these rows. What was converted is shared."""
        other = copy.copy(self)
        other.rows = positions if self.rows is None else self.rows[positions]
        return other

    def __len__(self) -> int:
        return self.length * (self.members or 1) if self.rows is None else len(self.rows)

    def __getitem__(self, name: str) -> Any:
        if name not in self._whole:
            self._whole[name] = self._convert(name)
        column = self._whole[name]
        return column if self.rows is None else column.take(self.rows).reset_index(drop=True)

    def require(self, name: str) -> None:
        if name not in self.names:
            raise InputError(
                f"The formula reads {name!r}, but the data has no such column. {suggest(name, self.names)}"
            )
        if self.names.count(name) > 1:
            raise InputError(f"The data has {self.names.count(name)} columns named {name!r}.")

    def place(self, row: Any) -> str:
        """A row, as the user counts."""
        row = int(row if self.rows is None else self.rows[row])
        if self.members is not None:
            return f"member {row // self.length}, row {row % self.length}"
        return f"row {row + self.first_row}"

    def complete(self, names: Iterable[str]) -> np.ndarray:
        """Marks the rows that have a value in each of these columns."""
        present = [self[name].notna().to_numpy() for name in names]
        return np.logical_and.reduce(present) if present else np.ones(len(self), bool)

    def require_complete(self, name: str, column: Any) -> None:
        if column.hasnans:
            raise InputError(
                f"Column {name!r} is missing (NaN) in {self.place(np.argmax(column.isna()))}. Fill it in, or pass "
                'missing="drop" to leave such rows out of a fit.'
            )

    def require_no_stray_text(self, name: str, column: Any, may_be_labels: bool = False) -> None:
        """Refuse text that is mostly numbers, which would otherwise become a factor with a level for each."""
        if name in self._declared or not isinstance(column.dtype, pandas.CategoricalDtype):
            return
        codes, levels = column.array.codes, column.array.categories.tolist()
        is_number = np.array([isinstance(text, str) and bool(NUMBER.fullmatch(text)) for text in levels], bool)
        counts = np.bincount(codes[codes >= 0], minlength=len(levels)) if is_number.any() else np.zeros(0)
        if not counts.any() or max(counts @ is_number / counts.sum(), is_number[counts > 0].mean()) < 0.5:
            return
        is_stray = ~is_number[codes] & (codes >= 0)
        if is_stray.any():
            row = int(np.argmax(is_stray))
            fault = f"holds numbers, but {column[row]!r} in {self.place(row)}. Correct that cell"
        elif may_be_labels:
            return
        else:
            fault = f"holds numbers as text, such as {column.dropna().iloc[0]!r}. Convert it to numbers"
        quoted = name if name.isidentifier() else f"`{name}`"
        raise InputError(f"Column {name!r} {fault}, or write C({quoted}) if the column is a factor.")

    def _convert(self, name: str) -> Any:
        self.require(name)
        value = loaded(self.source[name])
        is_batched = isinstance(value, Batched)
        if is_series(value) and (found := factorise(value)) is not None:
            column = pandas.Series(pandas.Categorical.from_codes(found.codes, found.levels))
            self._declared |= {name} if found.is_declared else set()
        elif isinstance(value, pandas.Categorical):
            column = pandas.Series(value)
            self._declared.add(name)
        else:
            entry = value.entry if is_batched else to_entry(value, f"Column {name!r}")
            shape = entry.values.shape[is_batched:]
            if not shape or np.prod(shape[1:]) != 1:
                raise InputError(f"A formula reads {name!r}, which must have one value per row, not shape {shape}.")
            column = _to_series(entry)
        length = value.shape[1] if is_batched else len(column)
        if length != self.length:
            raise InputError(f"Column {name!r} has {length} rows, but others have {self.length}.")
        if self.members is not None and not is_batched:
            column = column.take(np.tile(np.arange(length), self.members)).reset_index(drop=True)
        return column


def _to_series(entry: Entry) -> Any:
    values, kind = np.asarray(entry.values).ravel(), entry.values.dtype.kind
    if kind in "fiu":  # narrow numbers would overflow or round in a formula's arithmetic
        values = values.astype(float if kind == "f" else np.int64, copy=False)
    elif kind in "OUST":
        values = pandas.Categorical(values.astype(str))
    column = pandas.Series(values, copy=False)
    if entry.absent is None or not entry.absent.any():
        return column
    return (column.astype(float) if kind == "b" else column).mask(entry.absent.ravel())


def batched_names(source: Any) -> set[str]:
    return {name for name, v in source.items() if isinstance(v, Batched)} if isinstance(source, Mapping) else set()
