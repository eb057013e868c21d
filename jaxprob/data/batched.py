"""The mark of a leading axis of independent fits."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxprob.data.entries import Entry, to_entry
from jaxprob.errors import InputError, name_some


class Batched:
    """An array whose first axis runs over the members of a batch. `np.asarray` gives the array back."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.entry.values.shape)

    def take(self, members: np.ndarray) -> Entry:
        """Some members. Consecutive ones are a view."""
        is_run = members[-1] - members[0] == len(members) - 1 and (np.diff(members) == 1).all()
        at: Any = slice(members[0], members[-1] + 1) if is_run else members
        return self.entry.take(at)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return self.entry.values[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.entry.values, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"batched({self.entry.values!r})"


def batched(array: Any) -> Any:
    """Mark the first axis of a data entry, `weights`, or a value in `init` or `fixed` as one of independent fits.

    Marked inputs are zipped. Unmarked ones are shared by all members, and never copied. A dict of arrays, as
    for a pytree parameter, has each of them marked.
    """
    if isinstance(array, Batched):
        return array
    if isinstance(array, Mapping):
        return {name: batched(value) for name, value in array.items()}
    entry = to_entry(array, "The argument of jp.batched")
    if entry.values.ndim == 0 or len(entry.values) == 0:
        raise InputError(f"jp.batched needs a first axis with at least one member, not shape {entry.values.shape}.")
    if entry.absent is not None and entry.is_numeric:
        entry = Entry(np.where(entry.absent, np.nan, entry.values))
    return Batched(entry)


def find_batched(**arguments: Any) -> Iterator[tuple[str, Batched]]:
    """Each marked input among the arguments of a call, with its name."""
    for argument, given in arguments.items():
        if isinstance(given, Batched):
            yield argument, given
        elif isinstance(given, Mapping):
            for key, value in given.items():
                parts = jax.tree.leaves(value) if isinstance(value, Mapping) else [value]
                yield from ((f"{argument}[{key!r}]", part) for part in parts if isinstance(part, Batched))


def count_members(**arguments: Any) -> int | None:
    """The length of the marked axis, or None if nothing is marked."""
    counts = {name: len(value) for name, value in find_batched(**arguments)}
    if len(set(counts.values())) > 1:
        lengths = name_some(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"Batched inputs are zipped, so they need the same number of members: {lengths}.")
    return next(iter(counts.values()), None)


def member_of(given: Any, member: int) -> Any:
    """An argument with each marked input replaced by one member."""
    if isinstance(given, Batched):
        return given.take(np.array([member])).values[0]
    if isinstance(given, Mapping) and any(True for _ in find_batched(given=given)):
        return {key: member_of(value, member) for key, value in given.items()}
    return given
