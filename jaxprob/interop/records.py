"""Values as JSON and one block of array bytes. Reading builds only plain data and the classes that it is given."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

_ARRAY_KINDS = "biufUSMm"  # none holds a Python object


class Unsaveable(Exception):
    """A value that is no plain data, such as a function."""


class Kind(NamedTuple):
    """How a class is taken apart into named fields, and made from them again."""

    type: type
    fields: Callable[[Any], dict[str, Any]]
    make: Callable[..., Any]


def fields_of(value: Any) -> dict[str, Any]:
    """Of a dataclass or a named tuple."""
    names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value) if f.init]
    return {name: getattr(value, name) for name in names}


class Writer:
    """A record that occurs many times, as a batch's structure does, is written once."""

    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self.kinds = {kind.type: (name, kind) for name, kind in kinds.items()}
        self.records: list[Any] = []
        self.block = bytearray()
        self._seen: dict[int, tuple[int, Any]] = {}  # it keeps each value, so that no id is used again

    def write(self, value: Any) -> Any:
        if type(value) in self.kinds:
            return {"record": self._record(value)}
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | range):
            return list(map(self.write, value))
        if type(value) is tuple:
            return {"tuple": list(map(self.write, value))}
        if isinstance(value, dict):
            return {"dict": [[self.write(key), self.write(item)] for key, item in value.items()]}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, slice):
            return {"slice": [value.start, value.stop]}
        if hasattr(value, "__array__") and not callable(value):
            return self._array(np.asarray(value))
        raise Unsaveable(type(value).__name__)

    def _record(self, value: Any) -> int:
        if id(value) not in self._seen:
            name, kind = self.kinds[type(value)]
            self.records.append({"kind": name, "fields": {k: self.write(v) for k, v in kind.fields(value).items()}})
            self._seen[id(value)] = len(self.records) - 1, value
        return self._seen[id(value)][0]

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype == object:  # a million messages are a few texts
            distinct: dict[Any, int] = {}
            positions = np.array([distinct.setdefault(item, len(distinct)) for item in array.flat], int)
            return {"objects": [self.write(list(distinct)), self._array(positions.reshape(array.shape))]}
        if array.dtype.kind not in _ARRAY_KINDS:
            raise Unsaveable(f"array of {array.dtype}")
        start = len(self.block)
        self.block += array.tobytes()
        return {"array": [array.dtype.str, list(array.shape), start]}


class Reader:
    def __init__(self, kinds: Mapping[str, Kind], records: list[Any], block: bytes) -> None:
        self.block = block
        self.records: list[Any] = []
        for record in records:  # each refers to earlier ones only
            fields = {name: self.read(value) for name, value in record["fields"].items()}
            self.records.append(kinds[record["kind"]].make(**fields))

    def read(self, value: Any) -> Any:
        match value:
            case list():
                return list(map(self.read, value))
            case {"record": int(number)}:
                return self.records[number]
            case {"float": str(text)}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(map(self.read, items))
            case {"dict": list(pairs)}:
                return dict(map(self.read, pairs))
            case {"bytes": str(text)}:
                return bytes.fromhex(text)
            case {"slice": [int(start), int(stop)]}:
                return slice(start, stop)
            case {"objects": [distinct, positions]}:
                return np.array(self.read(distinct), object)[self.read(positions)]
            case {"array": [str(dtype), list(shape), int(start)]} if np.dtype(dtype).kind in _ARRAY_KINDS:
                array = np.frombuffer(self.block, dtype, math.prod(shape), start).reshape(shape)
                return array.astype(array.dtype.newbyteorder("="))
            case dict():
                raise ValueError(f"unknown value {value!r:.60}")
        return value


def is_plain(value: Any, kinds: Mapping[str, Kind] | None = None) -> bool:
    """Whether a value can be written."""
    try:
        Writer(kinds or {}).write(value)
    except Unsaveable:
        return False
    return True
