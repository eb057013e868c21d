"""Class labels, and their codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.entries import Entry
from jaxprob.errors import InputError, name_some


@dataclass(frozen=True)
class Classes:
    """Says that an entry holds class labels. The model's functions see codes 0..C-1 in their place.

    A `params` function finds the labels in `data.classes`, and the result has them as `fit.classes`.

    Attributes:
        entry: the name of the entry.
        values: the labels in the order of their codes. By default, those in the data, sorted.
        count: how many classes there must be.
        keep_empty: keep a class all of whose rows have weight 0.
    """

    entry: str = "y"
    values: Sequence[Any] | None = None
    count: int | None = None
    keep_empty: bool = False

    def find(self, labels: Entry) -> np.ndarray:
        """The classes, in the order of their codes."""
        if self.values is not None:
            classes = np.array(list(self.values))
            if len(np.unique(classes)) != len(classes) or self.count not in (None, len(classes)):
                raise InputError(f"classes must be {self.count or 'all'} different labels, not {self.values!r}.")
            return classes
        if isinstance(labels.values, jax.core.Tracer):
            if self.count is None:
                raise InputError(f"The classes cannot be read off a traced data[{self.entry!r}]. Pass classes=.")
            return np.arange(self.count)
        if self._is_on_device(labels):
            labels = _shortened(labels)
        classes = _distinct(self._vector(labels)[~labels.missing().ravel()])
        if classes.dtype.kind == "f":
            if not (classes == np.round(classes)).all():
                return classes[classes == np.round(classes)]  # `encode` reports the first row that is left out
            classes = classes.astype(np.int64)
        if classes.dtype.kind in "iub" and 0 < len(classes) < (self.count or 2):
            classes = _complete(classes, self.count or 2)
        if self.count not in (None, len(classes)) and len(classes):
            raise InputError(
                f"data[{self.entry!r}] must have {self.count} classes, but has {len(classes)}: "
                f"{name_some(map(repr, classes.tolist()))}."
                + (" Pass classes= to name them all." if len(classes) < (self.count or 0) else "")
            )
        return classes

    def encode(self, labels: Entry, classes: np.ndarray, rows: np.ndarray | None) -> Entry:
        """Codes in place of labels. `rows` has the row numbers for messages, if some were dropped."""
        if isinstance(labels.values, jax.core.Tracer):
            return Entry(self._encode_traced(labels.values.ravel(), classes))
        if self._is_on_device(labels) and len(classes) and classes.dtype.kind in "fiub":
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                if (placed := _positions(labels.values, classes.view())).min() >= 0:
                    return Entry(placed)
        values, absent = self._vector(labels), labels.missing().ravel()
        codes, known = np.zeros(len(values), np.int64), absent.copy()
        if len(classes) and (values.dtype.kind == "U") == (classes.dtype.kind == "U"):
            if len(classes) == 2:
                codes[:] = values == classes[1]
            else:
                order = np.argsort(classes)
                codes = order[np.minimum(np.searchsorted(classes[order], values), len(classes) - 1)]
            known |= classes[codes] == values
        if not known.all():
            row = int(np.argmin(known))
            cause = "not one of the classes" if self.values is not None else "not a class label"
            raise InputError(
                f"data[{self.entry!r}] is {values[row].item()!r} in row {row if rows is None else rows[row]}, "
                f"which is {cause} ({name_some(map(repr, classes.tolist())) or 'labels are whole numbers or text'})."
            )
        return Entry(codes, absent if absent.any() else None)

    def _encode_traced(self, values: Any, classes: Any) -> Any:
        """An unknown label gets the code -1, which no likelihood accepts."""
        if self.values is None and self.count == 2:  # the same rule as for concrete labels
            low, high = values.min(), values.max()
            is_positive = jnp.where(low == high, values == 1, values == high)
            return jnp.where(
                ((values == low) | (values == high)) & ((low < high) | (abs(1.0 * values) <= 1)), is_positive, -1
            )
        return _positions(values, classes)

    @staticmethod
    def _is_on_device(labels: Entry) -> bool:
        """Such labels are copied to the host only to sort them, or to find what is wrong with them."""
        values = labels.values
        return isinstance(values, jax.Array) and values.ndim > 0 and values.size == len(values) > 0

    def _vector(self, labels: Entry) -> np.ndarray:
        values = np.asarray(labels.values)
        if values.ndim == 0 or values.size != len(values):
            raise InputError(f"data[{self.entry!r}] must hold one label per row, but has shape {values.shape}.")
        if values.dtype == object:
            raise InputError(f"data[{self.entry!r}] mixes labels of different types. Make them all text or numbers.")
        return values.ravel()


@jax.jit
def _positions(values: Any, classes: Any) -> Any:
    """Of each value among the classes, or -1."""
    return jnp.where(values.reshape(-1, 1) == classes, jnp.arange(len(classes)), -1).max(axis=1)


def _shortened(labels: Entry) -> Entry:
    """The least and the greatest label, if there are no others."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        ends = jnp.stack([labels.values.min(), labels.values.max()])
        return Entry(np.asarray(ends)) if _positions(labels.values, ends).min() >= 0 else labels


def _distinct(values: np.ndarray) -> np.ndarray:
    if values.size and values.dtype.kind in "fiub":  # two classes need no sort
        ends = np.array([values.min(), values.max()])
        if ((values == ends[0]) | (values == ends[1])).all():
            values = ends
    values = np.unique(values)
    return values[np.isfinite(values)] if values.dtype.kind == "f" else values


def _complete(seen: np.ndarray, count: int) -> np.ndarray:
    """The usual coding (0..C-1, 1..C or -1/+1) that the labels seen are a part of, if there is one."""
    if seen.dtype == bool:
        return np.array([False, True])
    codings = [np.arange(count), np.arange(1, count + 1)] if count > 2 else [np.array([0, 1]), np.array([-1, 1])]
    return next((coding for coding in codings if np.isin(seen, coding).all()), seen)
