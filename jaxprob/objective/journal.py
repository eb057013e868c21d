"""A checkpoint: the results of a fit's costly steps, filed under a digest of what went into each.

Solvers are deterministic, so a fit that is run again asks the same questions, and is answered from the file until it
reaches new ground. No solver has any state to save.
"""

import contextlib
import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError
from jaxprob.objective.hosts import Hosts

VERSION = 1
_APPLICATION = 0x4A505242  # "JPRB"
_INTERVAL = 0.25  # seconds between commits


class Journal:
    """An SQLite file of NumPy arrays. Each commit is atomic, and reading runs no code."""

    def __init__(self, path: Any) -> None:
        import sqlite3

        self.path, self._committed = os.fspath(path), 0.0
        try:
            self._file = sqlite3.connect(self.path, timeout=1)
            found = [self._file.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")]
            if not self._file.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                self._file.executescript(
                    f"BEGIN; PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {VERSION};"
                    "CREATE TABLE records (key BLOB PRIMARY KEY, arrays BLOB); COMMIT;"
                )
            elif found != [_APPLICATION, VERSION]:
                raise sqlite3.DatabaseError("it is not a checkpoint of this version of jaxprob")
        except sqlite3.Error as error:
            if hasattr(self, "_file"):
                self._file.close()
            raise InputError(f"checkpoint cannot use {self.path}: {error}.") from None

    def close(self) -> None:
        self._file.commit()
        self._file.close()

    def require_same(self, name: str, *values: Any) -> None:
        """Refuse a file in which these were different."""
        arrays = [np.asarray(value) for value in jax.tree.leaves(values)]
        before = self.read(name)
        if before is None:
            self.write(name, arrays)
        elif len(before) != len(arrays) or not all(map(_agree, before, arrays)):
            raise InputError(
                f"The checkpoint {self.path} is of another fit: the {name} differ. Delete it, or name another file."
            )

    def recall(self, question: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
        found = self.read(question)
        if found is None:
            self.write(question, found := [compute()])
        return found[0]

    def read(self, question: Any) -> list[np.ndarray] | None:
        row = self._file.execute("SELECT arrays FROM records WHERE key = ?", [digest(question)]).fetchone()
        if row is None:
            return None
        with np.load(io.BytesIO(row[0])) as arrays:
            return list(arrays.values())

    def write(self, question: Any, arrays: list[Any]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, *map(np.asarray, arrays))
        self._file.execute("REPLACE INTO records VALUES (?, ?)", [digest(question), buffer.getvalue()])
        if time.monotonic() > self._committed + _INTERVAL:
            self._file.commit()
            self._committed = time.monotonic()


@contextlib.contextmanager
def open_journal(path: Any, hosts: Hosts) -> Iterator[Journal | None]:
    """Each of several processes has its own, with its number after the path."""
    if path is None:
        yield None
        return
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"checkpoint must be the path of a file, not {path!r:.80}.")
    with contextlib.closing(Journal(os.fspath(path) + f".{hosts.index}" * (hosts.count > 1))) as journal:
        yield journal


def digest(question: Any) -> bytes:
    hashed = hashlib.blake2b(digest_size=20)
    for part in jax.tree.leaves(question):
        array = np.asarray(part)
        hashed.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return hashed.digest()


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.dtype.kind != "f":
        return np.array_equal(a, b)
    tolerance = float(np.finfo(a.dtype).eps) ** 0.75  # another machine may round differently
    return bool(np.allclose(a, b, tolerance, tolerance * np.nanmax(abs(a), initial=0, where=abs(a) < np.inf), True))
