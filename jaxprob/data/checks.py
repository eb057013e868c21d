"""Checks of values in the data and the weights."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.entries import Entry, to_entry
from jaxprob.data.sparse import SparseRows
from jaxprob.data.table import Table
from jaxprob.errors import InputError, suggest

_CHUNK = 2**19  # elements scanned at a time, so that no temporary is as large as the data


def require_finite(table: Table, names: Iterable[str]) -> None:
    """Refuse a missing or infinite value, naming the entry and the row."""
    for name in names:
        for start, missing, infinite in _suspect_chunks(table.entry(name)):
            at = np.unravel_index(np.argmax(missing | infinite), missing.shape)
            column = f", column {', '.join(map(str, at[1:]))}" if len(at) > 1 else ""
            where = f" in row {table.row_number(name, start + int(at[0]))}{column}" if np.ndim(table[name]) else ""
            if missing[at]:
                raise InputError(
                    f'data[{name!r}] is missing (NaN){where}. Fill it in, or pass missing="drop" to drop such rows.'
                )
            raise InputError(f"data[{name!r}] is infinite{where}. All values must be finite.")


def complete_rows(table: Table, names: Iterable[str], length: int) -> np.ndarray:
    """Marks the rows with no missing value in any of the named entries that have `length` rows."""
    complete = np.ones(length, bool)
    for name in names:
        if table[name].shape[:1] == (length,):
            for start, missing, _ in _suspect_chunks(table.entry(name)):
                complete[start : start + len(missing)] &= ~missing.reshape(len(missing), -1).any(axis=1)
    return complete


def per_row(values: Any, what: str, table: Table) -> Entry:
    """An argument with one value per row, given as an array or as the name of an entry."""
    if isinstance(values, str) and values not in table.given:
        advice = suggest(values, table.given)
        raise InputError(f"{what} names the entry {values!r}, which the data does not have. {advice}")
    entry = to_entry(table.source[values] if isinstance(values, str) else values, what)
    if entry.values.ndim != 1:
        raise InputError(f"{what} must have one value per row, not shape {entry.values.shape}.")
    return entry


def to_codes(ids: Any, what: str, table: Table, allow_missing: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, sorted, and each row's position among them; -1 where the id is missing."""
    entry = per_row(ids, what, table)
    values, absent = np.asarray(entry.values), entry.missing()
    if absent.any() and not allow_missing:
        raise InputError(f'{what} is missing in row {np.argmax(absent)}. Fill it in, or pass missing="drop".')
    if values.dtype == object:
        raise InputError(f"{what} mixes ids of different types. Make them all text or all numbers.")
    if (
        values.dtype.kind == "i"
        and values.size
        and not absent.any()
        and int(values.max()) - int(values.min()) < len(values)
    ):
        offsets = values.astype(np.intp, copy=False) - int(values.min())
        is_present = np.bincount(offsets) > 0  # small integers need no sort
        return (np.flatnonzero(is_present) + int(values.min())).astype(values.dtype), (np.cumsum(is_present) - 1)[
            offsets
        ]
    codes = np.full(len(values), -1)
    names, codes[~absent] = np.unique(values[~absent], return_inverse=True)
    return names, codes


def to_weights(weights: Any, table: Table, allow_missing: bool, what: str = "weights") -> np.ndarray:
    entry = per_row(weights, what, table)
    if not entry.is_numeric:
        raise InputError(f"{what} must be numbers, not {entry.values.dtype}.")
    values = np.asarray(entry.values, np.float64).view()
    if entry.absent is not None:
        values = np.where(entry.absent, np.nan, values)
    valid = ((values >= 0) & (values < np.inf)) | (np.isnan(values) & allow_missing)
    if not valid.all():
        row = int(np.argmin(valid))
        raise InputError(f"{what} is {values[row]} in row {row}. Weights must be finite and not negative.")
    return values


def _suspect_chunks(entry: Entry) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """(first row, missing, infinite) for each run of rows that has a bad value."""
    if isinstance(entry.values, SparseRows):
        matrix = entry.values.matrix
        bad = np.flatnonzero(~np.isfinite(matrix.data[: matrix.nnz]))
        for row in np.unique(np.searchsorted(matrix.indptr, bad, "right") - 1):
            yield int(row), np.isnan(entry.values[row])[None], np.isinf(entry.values[row])[None]
        return
    values, is_float = entry.values, entry.values.dtype.kind == "f" and not isinstance(entry.values, jax.core.Tracer)
    if not is_float and entry.absent is None:
        return
    if isinstance(values, jax.Array) and is_finite(values):
        return
    values = np.atleast_1d(np.asarray(values))
    step = max(1, _CHUNK * len(values) // max(values.size, 1))
    for start in range(0, len(values), step):
        chunk = values[start : start + step]
        absent = False if entry.absent is None else np.atleast_1d(entry.absent)[start : start + step]
        if (is_float and not np.isfinite(chunk).all()) or np.any(absent):
            chunk = chunk if is_float else np.zeros(chunk.shape)
            yield start, np.isnan(chunk) | absent, np.isinf(chunk)


@jax.jit
def _all_finite(values: jax.Array) -> jax.Array:
    return jnp.isfinite(values).all()


def is_finite(values: Any) -> bool:
    """Whether every value is. An array on a device is checked there, at its own precision, even under a `jit`."""
    if isinstance(values, np.ndarray):
        return bool(np.isfinite(values).all())
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return bool(_all_finite(values))
