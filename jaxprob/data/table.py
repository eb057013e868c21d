"""The user's data as a mapping of arrays, converted on first use."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxprob.data.classes import Classes
from jaxprob.data.entries import Entry, Lazy, is_array, is_frame, take_rows, to_entry
from jaxprob.data.parquet import open_data
from jaxprob.errors import InputError, suggest

if TYPE_CHECKING:
    from jaxprob.formulas.binding import Binding

_SETTINGS = int, str, type(None)


class Table(Mapping[str, Any]):
    """Entries by name, with class labels coded and dropped rows left out. A `params` function is given one."""

    def __init__(self, data: Any, coding: Classes | None = None, traced: bool = False) -> None:
        """`traced` lets entries be JAX tracers."""
        data = open_data(data)
        if data is None:
            data = {}
        elif is_frame(data):
            self.given = dict.fromkeys(data.columns)
        elif isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        elif not isinstance(data, Mapping):
            raise InputError(
                f'data must be a mapping of arrays, such as {{"y": y}}, or a frame, not a {type(data).__name__}.'
            )
        if not is_frame(data):
            self.given = dict.fromkeys(data)
        self._names = self.given  # the user's entries, and then those that formulas build
        self.formulas: Binding | None = None
        self.source, self.coding, self.traced = data, coding, traced
        self._is_mapping = isinstance(data, Mapping)
        self.rows: np.ndarray | None = None  # the numbers of the rows that are kept, if not all are
        self.source_length = 0
        self._whole: dict[str, Entry] = {}
        self._entries: dict[str, Entry] = {}

    def with_formulas(self, formulas: Any, context: Mapping[str, Any] | None = None) -> "Table":
        """This new table with the entries that a model's formulas, or a fit's coding, build from its columns."""
        if formulas:
            from jaxprob.formulas.binding import Binding

            self.formulas = Binding.open(formulas, context, self.source, self.coding.entry if self.coding else None)
            plan = self.formulas.plan
            self._names = dict.fromkeys([*(name for name in self.given if name not in plan.hidden), *plan])
            if "y" in plan.parts and plan.parts["y"].is_learnt and not self.given.keys() >= set(plan.columns(["y"])):
                del self._names["y"]  # new rows have no outcome
        return self

    @property
    def built(self) -> list[str]:
        """The entries that formulas build."""
        return [] if self.formulas is None else [name for name in self.formulas.plan if name in self]

    def to_dict(self, converted: Iterable[str]) -> dict[str, Any]:
        """Plain data, with these entries and the built ones as the model sees them, and the others as given."""
        names = {*converted, *self.built}
        return {name: self[name] if name in names else self.source[name] for name in self}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return self.source[name] if self.is_setting(name) else self.entry(name).values

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def column_names(self, name: str) -> list[str] | None:
        """The names of an entry's columns, if it is a frame or a formula's design matrix."""
        if self.formulas is not None and name in self.built:
            return self.formulas.learnt(name).column_names(name)
        value: Any = self.source[name] if self._is_mapping else None
        columns = value.columns if is_frame(value) else value.labels if isinstance(value, Lazy) else None
        return None if columns is None else [str(column) for column in columns]

    def levels(self, name: str) -> list[Any]:
        """The levels behind the codes of an entry that a formula such as "factor(subject)" builds."""
        if self.formulas is None or name not in self.built or not (found := self.formulas.learnt(name).levels(name)):
            raise InputError(f'data[{name!r}] has no levels. Build it with formulas={{"{name}": "factor(column)"}}.')
        return found

    def frame_columns(self, names: Iterable[str]) -> dict[str, list[str]]:
        return {name: columns for name in self._from_mapping(names) if (columns := self.column_names(name))}

    def _from_mapping(self, names: Iterable[str]) -> list[str]:
        """Those that the user gave as they are, in a mapping."""
        return [name for name in names if self._is_mapping and name in self and name not in self.built]

    def is_setting(self, name: str) -> bool:
        """Whether an entry is a Python value, such as a number of groups, that functions see as it is."""
        return (
            self._is_mapping
            and name in self.given
            and isinstance(self.source[name], _SETTINGS)
            and name not in self.built
        )

    def is_ready(self, name: str) -> bool:
        """Whether an entry is a numeric array that can be offered to a function at no cost."""
        if name in self._entries:
            return self._entries[name].is_numeric
        is_plain = self.rows is None and isinstance(self.source, dict) and name not in self.built
        return is_plain and is_array(self.source[name]) and not (self.coding and name == self.coding.entry)

    @property
    def converted(self) -> list[str]:
        return list(self._entries)

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            entry = self._kept(name)
            if self.coding and name == self.coding.entry:
                entry = self.coding.encode(entry, self.classes, self.rows)
            self._entries[name] = entry
        return self._entries[name]

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels behind the codes of the model's class entry."""
        if self.coding is None:
            raise InputError("The model has no class labels. Declare them with Model(..., classes=jp.Classes()).")
        name = self.coding.entry
        return self.coding.find(self._convert(name) if self.coding.keep_empty else self._kept(name))

    def make_dense(self, name: str, use: str) -> None:
        self._entries[name] = Entry(self[name].to_dense(use))

    def keep(self, mask: np.ndarray) -> "Table":
        """This table with only the marked rows, in every entry that is as long as the mask."""
        table = Table(self.source, self.coding, self.traced)
        table._whole, table._names = self._whole, self._names
        table.formulas = self.formulas and self.formulas.keep(mask)
        table.source_length = len(mask) if self.rows is None else self.source_length
        table.rows = np.flatnonzero(mask) if self.rows is None else self.rows[mask]
        return table

    def has_dropped(self, name: str) -> bool:
        """Whether rows are left out of this entry."""
        return self.rows is not None and (
            name in self.built or self._convert(name).values.shape[:1] == (self.source_length,)
        )

    def take(self, name: str, rows: np.ndarray) -> Any:
        """Some rows of an entry, by an array of positions of any shape."""
        return take_rows(self[name], rows)

    def row_number(self, name: str, row: int) -> int:
        """The user's number for a row of an entry."""
        return int(self.rows[row]) if self.rows is not None and self.has_dropped(name) else row

    def require_aligned(self, names: Iterable[str]) -> None:
        """Rows are paired by position, which pandas objects with the same index in another order would not expect."""
        names = [*self._from_mapping(names), *(self.formulas.plan.columns() if self.formulas else ())]
        sources: dict[str, Any] = {name: self.source.get(name) for name in names} if self._is_mapping else {}
        indexes = [(name, value.index) for name, value in sources.items() if hasattr(value, "iloc")]
        for name, index in indexes[1:]:
            first, other = indexes[0]
            if len(index) == len(other) and not index.equals(other) and index.isin(other).all() and index.is_unique:
                raise InputError(
                    f"data[{first!r}] and data[{name!r}] have the same index in different orders. Sort them alike, or "
                    "pass .to_numpy() to pair their rows by position."
                )

    def lengths(self, names: Iterable[str]) -> dict[str, int]:
        return {name: len(self[name]) for name in names if np.ndim(self[name])}

    def _convert(self, name: str) -> Entry:
        if name not in self._names:
            raise InputError(f"The model reads data[{name!r}], which is not there. {suggest(name, self._names)}")
        if self.formulas is not None and name in self.built:  # from the rows that are kept
            return to_entry(self.formulas.build(name), f"data[{name!r}]")
        if name not in self._whole:
            self._whole[name] = to_entry(self.source[name], f"data[{name!r}]", self.traced)
        return self._whole[name]

    def _kept(self, name: str) -> Entry:
        entry = self._convert(name)
        return entry.take(self.rows) if name not in self.built and self.has_dropped(name) else entry
