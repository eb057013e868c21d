"""Factoring a sparse positive definite matrix, and its inverse on the same pattern.

Nodes with no edge between them are eliminated together, a level at a time: one level for a diagonal matrix, k for
blocks of k, one per factor for nested ones. What is left of crossed factors is factored densely.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.errors import InputError

MAX_CORE = 6000  # nodes left to factor densely: 290 MB, and seconds for each evaluation
MAX_UPDATES = 2**27  # products in one factorisation, each of which has 12 bytes of indices
_SMALL_CORE = 64


class _Level(NamedTuple):
    nodes: np.ndarray
    starts: np.ndarray  # of each node's edges, which are consecutive in the next three
    owner: np.ndarray  # a position in `nodes`
    other: np.ndarray
    position: np.ndarray  # among the values
    reach: np.ndarray  # each edge is paired with this many: itself, and those of its node before it
    partner: np.ndarray  # for each such pair, the earlier edge
    target: np.ndarray  # and the value that their product updates


class Elimination:
    """The order of work for one pattern. Values are the diagonal, then one for each edge (first, second)."""

    def __init__(self, first: np.ndarray, second: np.ndarray, rank: np.ndarray) -> None:
        """Nodes of lower `rank` go first."""
        size = self.size = len(rank)
        self.given = self.count = size + len(first)
        self.levels: list[_Level] = []
        position, is_left, updates = size + np.arange(len(first)), np.ones(size, bool), 0
        priority = rank + np.random.default_rng(0).random(size)
        while is_left.any():
            chosen = is_left.copy()
            chosen[np.where(priority[first] > priority[second], first, second)] = False
            degrees = np.bincount(np.concatenate([first, second]), minlength=size)[chosen]
            left, work = np.count_nonzero(is_left), int(degrees @ (degrees + 1) // 2)
            is_slow = 20 * len(degrees) < left or 600 * work > len(degrees) * left**2  # than BLAS would be
            if work and (left <= _SMALL_CORE or (left <= MAX_CORE and is_slow)):
                break
            if (updates := updates + work) > MAX_UPDATES or 100 * len(degrees) < left:
                raise InputError(
                    f"{left:,} of the integrated elements are coupled too closely to factor sparsely, and the limit "
                    f"for a dense factor is {MAX_CORE:,}. Drop a crossed factor, or use jp.sample or map_estimate."
                )
            is_left &= ~chosen
            touched, left = chosen[first] | chosen[second], left - len(degrees)
            level, high, low = _pair_edges(chosen, first[touched], second[touched], position[touched])
            first, second, position = first[~touched], second[~touched], position[~touched]
            if left <= MAX_CORE and 10 * work > left**2:  # the rest fills in, so there is no pattern to keep
                place = np.cumsum(is_left) - 1
                self.levels.append(level._replace(target=self.count + place[high] * left + place[low]))
                break
            first, second, position, target = self._fill(first, second, position, high, low)
            self.levels.append(level._replace(target=target))
        self.core, place = np.flatnonzero(is_left), np.cumsum(is_left) - 1
        rows, columns = (place[np.concatenate([self.core, f(first, second)])] for f in (np.maximum, np.minimum))
        self.core_sources = np.concatenate([self.core, position])
        self.core_targets = self.count + rows * len(self.core) + columns

    def _fill(
        self, first: np.ndarray, second: np.ndarray, position: np.ndarray, high: np.ndarray, low: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The edges with those between `high` and `low` added, and the position of each of the latter."""
        old, is_edge = np.maximum(first, second) * self.size + np.minimum(first, second), high != low
        keys, at = np.unique(np.concatenate([old, high[is_edge] * self.size + low[is_edge]]), return_inverse=True)
        positions, target = np.full(len(keys), -1), high.copy()
        positions[at[: len(old)]] = position
        positions[positions < 0] = self.count + np.arange(len(keys) - len(old))
        target[is_edge], self.count = positions[at[len(old) :]], self.count + len(keys) - len(old)
        return keys // self.size, keys % self.size, positions, target


def _pair_edges(
    chosen: np.ndarray, first: np.ndarray, second: np.ndarray, position: np.ndarray
) -> tuple[_Level, np.ndarray, np.ndarray]:
    """The level that eliminates the chosen nodes, and the two far ends of each of its pairs."""
    own, other = np.where(chosen[first], first, second), np.where(chosen[first], second, first)
    order = np.argsort(own * len(chosen) + other)
    nodes, owner, other = np.flatnonzero(chosen), (np.cumsum(chosen) - 1)[own[order]], other[order]
    starts = np.concatenate([[0], np.cumsum(np.bincount(owner, minlength=len(nodes)))])
    reach = np.arange(len(owner)) - starts[owner] + 1
    partner = (np.arange(reach.sum()) - np.repeat(np.cumsum(reach) - reach - starts[owner], reach)).astype(np.int32)
    level = _Level(nodes, starts, owner, other, position[order], reach, partner, partner)
    return level, np.repeat(other, reach), other[partner]


class SparseFactor:
    """Raises LinAlgError unless the matrix is positive definite. If `is_lenient`, a negative pivot changes its sign."""

    def __init__(self, plan: Elimination, given: np.ndarray, is_lenient: bool = False) -> None:
        self.plan, size = plan, len(plan.core)
        values = np.zeros(plan.count + size**2)
        values[: plan.given] = given
        self.steps: list[tuple[_Level, np.ndarray, Any]] = []
        for level in plan.levels:
            pivots, edges = values[level.nodes], values[level.position]
            pivots = abs(pivots) if is_lenient else pivots
            if not (pivots > 0).all():
                raise np.linalg.LinAlgError
            ratios, multipliers = edges / pivots[level.owner], None
            if edges.size:
                products = np.repeat(ratios, level.reach)
                products *= edges.take(level.partner)
                values -= np.bincount(level.target, products, len(values))
                multipliers = _rows(ratios, level.other, level.starts, plan.size)
            self.steps.append((level, pivots, multipliers))
        values[plan.core_targets] += values[plan.core_sources]
        self.core = DenseFactor(values[plan.count :].reshape(size, size))
        self.log_determinant = self.core.log_determinant + sum(np.log(pivots).sum() for _, pivots, _ in self.steps)

    def solve(self, right: np.ndarray) -> np.ndarray:
        x = np.array(right)
        for level, _, multipliers in self.steps:
            if multipliers is not None:
                x -= multipliers.T @ x[level.nodes]
        x[self.plan.core] = self.core.solve(x[self.plan.core])
        for level, pivots, multipliers in reversed(self.steps):
            x[level.nodes] = (x[level.nodes].T / pivots).T - (0 if multipliers is None else multipliers @ x)
        return x

    def inverse(self) -> np.ndarray:
        """The inverse's values on the pattern, by Takahashi's recursion."""
        plan = self.plan
        values = np.concatenate([np.zeros(plan.count), self.core.lower_inverse().ravel()])
        values[plan.core_sources] = values[plan.core_targets]
        for level, pivots, multipliers in reversed(self.steps):
            values[level.nodes] = 1 / pivots
            if multipliers is not None:
                ratios, ends = multipliers.data, np.concatenate([[0], np.cumsum(level.reach)])
                pairs = _rows(values.take(level.target), level.partner, ends, len(ratios))
                edges = values[level.position] = pairs.data[ends[1:] - 1] * ratios - pairs @ ratios - ratios @ pairs
                values[level.nodes] -= np.bincount(level.owner, ratios * edges, len(pivots))
        return values[: plan.given]


class DenseFactor:
    """Reads the lower triangle, and overwrites it. Raises LinAlgError unless the matrix is positive definite."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.upper, self.log_determinant = matrix, 0.0
        if matrix.size:
            self.upper, fault = _lapack().dpotrf(matrix.T, overwrite_a=True)
            if fault:
                raise np.linalg.LinAlgError
            self.log_determinant = 2 * float(np.log(np.diagonal(self.upper)).sum())

    def solve(self, right: np.ndarray) -> np.ndarray:
        return np.asarray(_lapack().dpotrs(self.upper, right)[0]) if right.size else right

    def lower_inverse(self) -> np.ndarray:
        return np.asarray(_lapack().dpotri(self.upper)[0].T) if self.upper.size else self.upper


def _rows(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array((values, columns, starts.astype(columns.dtype, copy=False)), shape=(len(starts) - 1, width))


def _lapack() -> Any:
    from scipy.linalg import lapack

    return lapack
