"""The processes of a mesh, and the messages between them.

Every exchange has the same form, so a process that fails can say so at whichever one the others have reached.
"""

import contextlib
import io
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxprob.data.sparse import SparseRows
from jaxprob.errors import InputError

_FAILED = "failed"


def local_devices(mesh: Any) -> tuple[Any, ...]:
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise InputError(f'mesh must be a jax.sharding.Mesh, such as Mesh(jax.devices(), "rows"), not {mesh!r:.80}.')
    return () if mesh is None else tuple(mesh.local_devices)


class Hosts:
    """This process alone, unless the mesh has devices of others."""

    def __init__(self, mesh: Any = None) -> None:
        processes = {device.process_index for device in mesh.devices.flat} if local_devices(mesh) else ()
        if mesh is not None and len(processes) not in (1, jax.process_count()):
            raise InputError("mesh must have devices of this process alone, or of every process.")
        self.count = max(len(processes), 1)
        self.index = jax.process_index() if self.count > 1 else 0
        self._error: Exception | None = None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error on any process within this is raised on all."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and self._error is None:
                cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                self._exchange(_pack([_FAILED, [cause, isinstance(error, InputError)]]))
            raise
        self.gather("end", None)

    def gather(self, topic: str, message: Any) -> list[Any]:
        """Each process's message: arrays, sparse rows and plain values, in lists and dicts."""
        if self.count == 1:
            return [message]
        if self._error is None:
            received = [_unpack(packed) for packed in self._exchange(_pack([topic, message]))]
            for index, (said, content) in enumerate(received):
                if said == _FAILED:
                    self._error = (InputError if content[1] else RuntimeError)(f"On process {index}: {content[0]}")
                    break
            else:
                if all(said == topic for said, _ in received):
                    return [content for _, content in received]
                self._error = _disagreement()
        raise self._error

    def add_up(self, topic: str, values: np.ndarray, point: np.ndarray) -> np.ndarray:
        """The sum of each process's values, in the same order on all. They must be from the same point."""
        mark = np.arctan(np.nan_to_num(point)) @ np.cos(np.arange(len(point)))
        parts, marks = zip(*self.gather(f"{topic} {len(values)}", [values, mark]), strict=True)
        if np.ptp(marks) > 1e-6:
            self._error = _disagreement()
            raise self._error
        return np.asarray(np.add.reduce(parts))

    def _exchange(self, packed: bytes) -> list[bytes]:
        try:
            with ThreadPoolExecutor(1) as outside:  # of any trace, since a column may first be read within one
                return outside.submit(_all_gather, packed).result()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._error = RuntimeError(f"Another process of the mesh was lost, so this fit cannot go on: {error}")
            raise self._error from None


def _all_gather(packed: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    lengths = np.asarray(process_allgather(np.array([len(packed)], np.int32), tiled=True))
    padded = np.zeros(1 << int(lengths.max()).bit_length(), np.uint8)  # so that few sizes are compiled
    padded[: len(packed)] = np.frombuffer(packed, np.uint8)
    return [row[:length].tobytes() for row, length in zip(np.asarray(process_allgather(padded)), lengths, strict=True)]


def _disagreement() -> InputError:
    return InputError(
        "The processes disagree. All must make the same call, with the same model and columns, on their own rows."
    )


def _pack(message: Any) -> bytes:
    """JSON, then the arrays that it refers to. Reading it runs no code."""
    arrays: list[np.ndarray] = []

    def refer(value: Any) -> Any:
        if isinstance(value, SparseRows):
            matrix = value.matrix
            return {"<sparse>": [matrix.data, matrix.indices, matrix.indptr, value.shape, value.what]}
        arrays.append(np.asarray(value))
        return {"<array>": None}

    text, buffer = json.dumps(message, default=refer), io.BytesIO()
    for array in (np.frombuffer(text.encode(), np.uint8), *arrays):
        np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _unpack(packed: bytes) -> Any:
    def follow(found: dict[str, Any]) -> Any:
        if "<sparse>" in found:
            from scipy.sparse import csr_array

            *parts, shape, what = found["<sparse>"]
            return SparseRows(csr_array(tuple(parts), shape=shape), what)
        return np.load(buffer) if "<array>" in found else found

    buffer = io.BytesIO(packed)
    return json.loads(np.load(buffer).tobytes(), object_hook=follow)
