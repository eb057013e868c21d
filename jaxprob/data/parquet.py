"""Parquet files as a mapping of columns that are read when needed: whole, or a part at a time."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from jaxprob.data.entries import Lazy
from jaxprob.data.memory import require_room
from jaxprob.errors import InputError, suggest
from jaxprob.extras import require

_BUFFER = 2**18  # bytes of each column that are read at a time, whatever the size of a row group


def parquet(source: Any) -> "Parquet":
    """The columns of a Parquet file, a folder, a list of files or a pyarrow Dataset, none of which is read yet.

    A list of names gives a matrix, so `{"X": table[["age", "dose"]], "y": table["died"]}` is data for any model.
    """
    return source if isinstance(source, Parquet) else Parquet(source)


def open_data(data: Any) -> Any:
    """Data that names Parquet files as their columns, and any other data as it is."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    is_named = all(isinstance(path, str | os.PathLike) for path in paths) or hasattr(data, "get_fragments")
    return Parquet(data) if is_named else data


@dataclass(frozen=True)
class Stored(Lazy):
    """One entry that is still in the files: a column, or with `labels` a matrix of several."""

    files: "Files"
    names: tuple[str, ...]
    shape: tuple[int, ...]
    labels: tuple[str, ...] | None = None

    def load(self) -> Any:
        self.files.require_room(self)
        tables = [table for _, table in self.files.read(self.names, 2**20)]
        if not tables:
            return np.empty(self.shape)
        return self.convert(require("pyarrow").concat_tables(tables))

    def convert(self, table: Any) -> Any:
        """From some rows of the files."""
        if self.labels is None:
            return self.files.to_array(table, self.names[0])
        matrix = np.empty((len(table), len(self.names)))
        columns = [_to_floats(table[name], name) for name in self.names]
        for start in range(0, len(matrix), 1024):  # a transpose in pieces stays in cache
            matrix[start : start + 1024] = np.array([column[start : start + 1024] for column in columns]).T
        return matrix


class Parquet(Mapping[str, Stored]):
    def __init__(self, source: Any) -> None:
        self.files = Files(source)

    def __iter__(self) -> Iterator[str]:
        return iter(self.files.names)

    def __len__(self) -> int:
        return len(self.files.names)

    def __contains__(self, name: object) -> bool:
        return name in self.files.names

    def __getitem__(self, key: str | Sequence[str]) -> Stored:
        names, files = (key,) if isinstance(key, str) else tuple(key), self.files
        for name in names:
            if name not in self:
                raise _Absent(f"The Parquet data has no column {name!r}. {suggest(name, self)}")
        if not isinstance(key, str):
            return Stored(files, names, (files.rows, len(names)), names)
        width = files.width(key)
        return Stored(files, names, (files.rows, *([width] if width else [])))


class _Absent(InputError, KeyError):
    __str__ = InputError.__str__


class Files:
    def __init__(self, source: Any) -> None:
        self._loaded: set[Stored] = set()
        datasets = require("pyarrow.dataset")
        with _reading(source):
            if not hasattr(source, "get_fragments"):
                paths = list(map(os.fspath, source)) if isinstance(source, list | tuple) else os.fspath(source)
                source = datasets.dataset(paths, format="parquet", partitioning="hive")
            fragments = list(source.get_fragments())
            if not fragments or not all(isinstance(one, datasets.ParquetFileFragment) for one in fragments):
                raise ValueError("there are no Parquet files in it")
            self.fragments = [one for one in fragments if one.metadata.num_rows] or fragments
            self.rows = sum(fragment.metadata.num_rows for fragment in self.fragments)
            # A dataset has the types of its first file, which may be too narrow for the others.
            schemas = [fragment.physical_schema for fragment in self.fragments]
            self.schema = require("pyarrow").unify_schemas([*schemas, source.schema], promote_options="permissive")
        about = schemas[0].pandas_metadata or {}
        self.names = {name: None for name in self.schema.names if name not in about.get("index_columns", ())}
        self._factors = {one["field_name"] for one in about.get("columns", ()) if one["pandas_type"] == "categorical"}
        self.width = functools.cache(self._width)

    def _width(self, name: str) -> int:
        """Of a column of lists; 0 for any other."""
        kind = self.schema.field(name).type
        if not (require("pyarrow").types.is_nested(kind) and hasattr(kind, "value_type")):
            return 0
        present = (table[name].drop_null() for _, table in self.read([name], 64))
        return getattr(kind, "list_size", None) or next((len(lists[0]) for lists in present if len(lists)), 1)

    def to_array(self, table: Any, name: str) -> Any:
        """NumPy for numbers, with missing ones masked; a pandas series for text and categories."""
        arrow, column = require("pyarrow"), table[name]
        if width := self.width(name):
            return _to_matrix(column.combine_chunks(), name, width)
        kind = column.type
        if name in self._factors:  # Parquet itself keeps only categories of text
            return column.to_pandas().astype("category")
        if (
            arrow.types.is_dictionary(kind)
            and not kind.ordered
            and b"ENUM" not in b"".join(self.schema.field(name).metadata or ())
        ):
            kind = (column := column.cast(kind.value_type)).type  # whose order is only that of appearance
        if arrow.types.is_floating(kind) or arrow.types.is_decimal(kind):
            return _to_floats(column, name)
        if not (arrow.types.is_integer(kind) or arrow.types.is_boolean(kind)):
            return column.to_pandas()
        if not column.null_count:
            return column.to_numpy()
        return np.ma.MaskedArray(column.fill_null(arrow.scalar(0).cast(kind)).to_numpy(), column.is_null().to_numpy())

    def require_room(self, entry: Stored) -> None:
        numbers = sum(prod(one.shape) for one in {*self._loaded, entry})
        advice = "Only one fit, its profiles and a path are streamed: give this call fewer files."
        require_room(numbers, "The Parquet data, which this call needs in memory,", advice)
        self._loaded.add(entry)

    def read(self, names: Sequence[str], rows: int) -> Iterator[tuple[int, Any]]:
        """The number of the first row, and a table of about this many. Small files are joined."""
        first, waiting = 0, []
        for table in itertools.chain(self._batches(names, rows), [None]):
            waiting += [] if table is None else [table]
            if (count := sum(map(len, waiting))) >= (1 if table is None else rows // 2):
                yield first, require("pyarrow").concat_tables(waiting)
                first, waiting = first + count, []

    def _batches(self, names: Sequence[str], rows: int) -> Iterator[Any]:
        arrow = require("pyarrow")
        for fragment in self.fragments:
            keys = require("pyarrow.dataset").get_partition_keys(fragment.partition_expression)
            with _reading(fragment.path), fragment.filesystem.open_input_file(fragment.path) as stream:
                file = require("pyarrow.parquet").ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False)
                own = [name for name in names if name not in keys]
                if absent := set(own) - set(file.schema_arrow.names):
                    raise ValueError(f"it has no column {min(absent)!r}")
                for batch in file.iter_batches(rows, columns=own):
                    columns = [arrow.repeat(keys[name], len(batch)) if name in keys else batch[name] for name in names]
                    typed = [
                        column.cast(self.schema.field(name).type) for name, column in zip(names, columns, strict=True)
                    ]
                    yield arrow.table(typed, list(names))


@contextlib.contextmanager
def _reading(source: Any) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"data names Parquet files, but there is none at {source}.") from None
    except (OSError, ValueError, NotImplementedError, TypeError) as error:
        raise InputError(f"{source!s:.200} cannot be read as Parquet: {error}") from None


def _to_matrix(lists: Any, name: str, width: int) -> np.ndarray:
    lengths = np.asarray(require("pyarrow.compute").list_value_length(lists).fill_null(-1))
    if not ((lengths == width) | (lengths < 0)).all():
        raise InputError(f"Column {name!r} holds lists of different lengths, so it is no matrix.")
    values = _to_floats(lists.flatten(), name).reshape(-1, width)
    if lists.null_count:
        values, present = np.full((len(lists), width), np.nan), values
        values[lengths >= 0] = present
    return values


def _to_floats(column: Any, name: str) -> np.ndarray:
    types = require("pyarrow").types
    if not any(test(column.type) for test in (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal)):
        raise InputError(f"Column {name!r} holds {column.type}, not numbers. Code it with a formula.")
    return np.asarray(column.cast("float64", safe=False).to_numpy(zero_copy_only=False))
