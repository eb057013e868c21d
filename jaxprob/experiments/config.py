"""Reading a config, and checking its keys and the types of its values."""

import contextlib
import json
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxprob.errors import InputError, suggest
from jaxprob.files import read_bytes

_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class Section:
    """One table of a config, which knows its own place for messages."""

    def __init__(self, values: dict[str, Any], place: str = "") -> None:
        self.values, self.place = values, place

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def name(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def allow(self, *keys: str) -> "Section":
        for key in self.values:
            require_known(f"key in {self.place or 'the config'}", key, keys)
        return self

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = ...) -> Any:
        """A value of one of the kinds. With no default, the key is required."""
        if key not in self.values:
            if default is ...:
                raise InputError(f"The config needs {self.name(key)}.")
            return default
        value, kinds = self.values[key], kinds if isinstance(kinds, tuple) else (kinds,)
        if type(value) is int and float in kinds:
            return value
        if type(value) is float and int in kinds and value.is_integer():  # 1e6 is a float in TOML
            return int(value)
        if type(value) not in kinds:
            raise InputError(f"{self.name(key)} must be {' or '.join(map(_KINDS.__getitem__, kinds))}, not {value!r}.")
        return value

    def count(self, key: str, default: Any = ..., least: int = 1) -> Any:
        value = self.get(key, int, default)
        if key in self and value < least:
            raise InputError(f"{self.name(key)} must be at least {least}, not {value}.")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: Any = ...) -> str:
        return require_known(self.name(key), self.get(key, str, default), choices)

    def names(self, key: str) -> list[str]:
        """One name or a list of them, as a list."""
        value = self.get(key, (str, list), [])
        names = [value] if isinstance(value, str) else value
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f"{self.name(key)} must list different names, in quotes, not {value!r}.")
        return names

    def section(self, key: str) -> "Section":
        return Section(self.get(key, dict, {}), self.name(key))

    def named(self, key: str) -> "Section":
        """A table with a `name`, for which the name alone is short."""
        value = self.get(key, (str, dict))
        return Section({"name": value} if isinstance(value, str) else value, self.name(key))

    def without(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in keys}


def require_known(what: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    if name not in known:
        raise InputError(f"Unknown {what}: {name!r}. {suggest(name, known)}")
    return name


@contextlib.contextmanager
def blame(place: str) -> Iterator[None]:
    """Say which part of the config an InputError comes from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In {place}: {error}") from error.__cause__


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Section, Path]:
    """The config, and the path beside which the files it names are found."""
    if isinstance(source, Mapping):
        path, values = Path("experiment"), dict(source)
    else:
        path = Path(source)
        try:
            values = tomllib.loads(read_bytes(path).decode("utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
    return Section(json.loads(json.dumps(values, default=_to_plain))), path


def _to_plain(value: Any) -> Any:
    """A config is recorded and compared as JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(f"A config holds numbers, text, lists and tables, not {value!r:.80}.")
