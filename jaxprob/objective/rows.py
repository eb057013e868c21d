"""Some rows of the data that a likelihood reads, and how data in parts gives them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxprob.data.entries import join_rows, take_rows

_SAMPLED_SHARE = 16  # a sample has at least one row in this many
_SAMPLED_PER_PARAMETER = 24  # and enough for its Hessian to be within about 40% in every direction


class Rows(NamedTuple):
    columns: Mapping[str, Any]
    weights: Any = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(next(iter(self.columns.values())))

    def take(self, at: np.ndarray) -> "Rows":
        """`at` may have any shape."""
        columns = {name: take_rows(values, at) for name, values in self.columns.items()}
        return Rows(columns, None if self.weights is None else self.weights[at])

    def weighted(self, factor: Any = 1.0) -> "Rows":
        return self._replace(weights=factor * (np.ones(self.count) if self.weights is None else self.weights))

    def sample(self, count: int) -> "Rows":
        """One row from each stretch, so that sorted or periodic data is sampled fairly, weighted to stand for it."""
        edges = np.arange(count + 1) * self.count // count
        return self.take(np.random.default_rng(0).integers(edges[:-1], edges[1:])).weighted(self.count / count)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        columns = {name: join_rows([rows.columns[name] for rows in parts]) for name in parts[0].columns}
        return Rows(columns, np.concatenate([rows.weighted().weights for rows in parts]))


def count_observations(weights: Any, extras: Mapping[str, np.ndarray], rows: int) -> Any:
    """Rows, counted by their frequencies. Sampling weights are no frequencies."""
    if weights is None:
        return rows
    sampling = extras.get("sampling_weights", np.ones(1))
    return (weights / np.where(sampling > 0, sampling, 1)).sum(axis=-1)


def sample_size(rows: int, parameters: int) -> int:
    return max(rows // _SAMPLED_SHARE, _SAMPLED_PER_PARAMETER * parameters)


class Parts(Protocol):
    """Data that is read from files at each pass, or held by several processes. Counts are over all of those."""

    rows: int  # that count
    absent: np.ndarray  # the numbers of the others
    observations: float
    rows_key: dict[str, bytes]
    sample: list[Rows]  # this process's
    sample_rows: int
    is_kept: bool  # in memory
    is_first: bool  # whether this process has the first row that counts

    def load(self) -> Iterator[Any]:
        """A problem for each of this process's parts."""

    def take(self, positions: np.ndarray) -> Rows: ...

    def numbering(self, part: Any) -> AbstractContextManager[None]: ...
