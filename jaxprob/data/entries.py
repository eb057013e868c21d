"""Turning one entry of the data into an array, without copying it where that can be avoided."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.data.sparse import SparseRows
from jaxprob.data.text import factorise
from jaxprob.errors import TRACER_ADVICE, InputError, name_some


class Lazy:
    """An entry that is read on first use."""

    shape: tuple[int, ...]
    labels: Sequence[str] | None  # of its columns

    def load(self) -> Any:
        raise NotImplementedError


class Entry(NamedTuple):
    values: Any  # a NumPy array, or a JAX array that lives on an accelerator
    absent: np.ndarray | None = None  # marks missing values where the dtype has no NaN to do so

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "fiub"

    def missing(self) -> np.ndarray:
        values = np.asarray(self.values)
        absent = np.isnan(values) if values.dtype.kind in "fM" else np.zeros(values.shape, bool)
        return absent if self.absent is None else absent | self.absent

    def take(self, rows: Any) -> "Entry":
        return Entry(self.values[rows], None if self.absent is None else self.absent[rows])


def is_array(value: Any) -> bool:
    """Whether a value is a numeric array already, so that looking at it costs nothing."""
    return isinstance(value, float) or (
        isinstance(value, np.ndarray | np.generic | jax.Array)
        and not isinstance(value, np.ma.MaskedArray)
        and getattr(value.dtype, "kind", "O") in "fiub"
    )


def take_rows(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, np.ndarray) and values.flags.c_contiguous:
        return values.take(rows, axis=0)  # faster than indexing, but it would copy another layout whole
    return values[rows]


def join_rows(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], SparseRows):
        return np.concatenate(parts)
    from scipy import sparse

    return SparseRows(sparse.vstack([part.matrix for part in parts]), parts[0].what)


def loaded(value: Any) -> Any:
    """An entry that is still in a file, read; any other as it is."""
    return value.load() if isinstance(value, Lazy) else value


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "dtypes") and hasattr(value, "columns")  # asking the frame would build its dtypes


def is_series(value: Any) -> bool:
    return hasattr(value, "to_frame") and hasattr(value, "name")


def to_entry(value: Any, what: str, traced: bool = False) -> Entry:
    """Convert an array, list, series, frame or sparse matrix. `what` names it in errors."""
    value = loaded(value)
    if isinstance(value, SparseRows):
        return Entry(value)
    if isinstance(value, jax.core.Tracer):
        if traced:
            return Entry(value)
        raise InputError(f"{what} is a JAX tracer, but the drivers take concrete arrays. {TRACER_ADVICE}")
    if isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu":
        return Entry(value)
    if isinstance(value, np.ma.MaskedArray):
        return Entry(np.asarray(value.filled(0)), np.ma.getmaskarray(value))
    if is_frame(value):
        return _from_frame(value, what)
    if is_series(value):
        return _from_series(value)
    if hasattr(value, "tocsr"):
        return Entry(SparseRows(value, what) if value.ndim == 2 else value.toarray())
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not a rectangular array: {error}") from None
    if array.dtype.kind == "U" and not isinstance(value, np.ndarray):
        array = np.asarray(value, dtype=object)  # NumPy would turn a NaN among strings into "nan"
    return _from_objects(array) if array.dtype == object else Entry(array)


def _from_series(series: Any) -> Entry:
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return Entry(series.to_numpy())
    if (found := factorise(series)) is not None and (
        levels := _from_objects(np.array(found.levels, object))
    ).values.size:
        return Entry(levels.values[found.codes], found.codes < 0 if found.codes.min(initial=0) < 0 else None)
    import narwhals  # only frames need it

    column = narwhals.from_native(series.to_series() if hasattr(series, "to_series") else series, series_only=True)
    absent = column.is_null().to_numpy()
    present = np.asarray(column.drop_nulls().to_numpy())
    if present.dtype == object:
        present = _from_objects(present).values
    return _fill(present, absent)


def _from_frame(frame: Any, what: str) -> Entry:
    if all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in frame.dtypes):
        return Entry(frame.to_numpy())
    if len(set(frame.columns)) < len(frame.columns):
        raise InputError(f"{what} has two columns with the same name.")
    values = np.empty(frame.shape)
    for j, name in enumerate(frame.columns):
        column = _from_series(frame[name])
        if not column.is_numeric:
            raise InputError(f"Column {name!r} of {what} does not hold numbers. Code it as dummies first.")
        values[:, j] = column.values if column.absent is None else np.where(column.absent, np.nan, column.values)
    return Entry(values)


def _from_objects(array: np.ndarray) -> Entry:
    absent = np.array([_is_missing(item) for item in array.flat], bool).reshape(array.shape)
    items = array[~absent].tolist()
    if all(isinstance(item, Number | np.bool_) for item in items):
        present = np.array(items)
        return _fill(present.astype(float) if present.dtype == object else present, absent)
    if all(isinstance(item, str) for item in items):
        return _fill(np.array(items), absent)
    return Entry(array, absent)


def _is_missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType" or (isinstance(item, float) and item != item)


def _fill(present: np.ndarray, absent: np.ndarray) -> Entry:
    if not absent.any():
        return Entry(present.reshape(absent.shape))
    values = np.zeros(absent.shape, present.dtype)
    values[~absent] = present
    return Entry(values, absent)


def in_fitted_order(columns: Mapping[str, list[str]], data: Any) -> Any:
    """Frames matched by their column names to those that were fitted."""
    for name, fitted in columns.items():
        frame: Any = data.get(name) if isinstance(data, Mapping) else None
        if is_frame(frame):
            given = {str(column): column for column in frame.columns}
            if absent := [column for column in fitted if column not in given]:
                raise InputError(f"data[{name!r}] lacks the fitted column {name_some(map(repr, absent))}.")
            data = {**data, name: frame[[given[column] for column in fitted]]}
    return data
