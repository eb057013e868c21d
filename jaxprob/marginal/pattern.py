"""Where the latent Hessian has its values, and how to read them off a few products with it.

Elements have colours. The Hessian times a colour's indicator gives, in row i, the value that joins i to the one
element of that colour which it meets. Where two colours are crossed, each term of the loss gives its own share instead.
A colour with one element, such as a fixed effect, gives a whole row: those rows are the border.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxprob.marginal.elimination import DenseFactor, Elimination, SparseFactor


class Matrix(NamedTuple):
    """A symmetric matrix on a pattern."""

    values: np.ndarray  # the diagonal, then the edges; as the identity in the border's rows
    border: np.ndarray  # those rows in full


@dataclass(frozen=True, eq=False)
class Pattern:
    colours: np.ndarray  # numbered from 0, with the border's last and in its order
    border: np.ndarray
    crossed: np.ndarray  # pairs of colours
    first: np.ndarray  # the two ends of each edge
    second: np.ndarray
    sources: np.ndarray  # positions in the products, followed by the terms of each crossed pair
    targets: np.ndarray  # and the values that they add to

    @property
    def size(self) -> int:
        return len(self.colours)

    @cached_property
    def count(self) -> int:
        return int(self.colours.max()) + 1

    @cached_property
    def elimination(self) -> Elimination:
        """The commonest colour goes first, which leaves the least of crossed factors."""
        rank = np.argsort(np.argsort(-np.bincount(self.colours), kind="stable"))
        return Elimination(self.first, self.second, rank[self.colours])

    @cached_property
    def blocks(self) -> np.ndarray | None:
        """The number of each element's independent block; None if there is a border."""
        if self.border.size or not self.first.size:
            return None if self.border.size else np.arange(self.size)
        from scipy.sparse import coo_array, csgraph

        edges = coo_array((np.ones(len(self.first)), (self.first, self.second)), shape=(self.size, self.size))
        return np.asarray(csgraph.connected_components(edges, directed=False)[1])

    def describe(self) -> str:
        if len(self.border) == self.size:
            return "dense"
        kind = "crossed" if self.crossed.size else "sparse" if self.first.size else "diagonal"
        if kind == "sparse" and self.blocks is not None and np.bincount(self.blocks).max() < self.size:
            kind = "block diagonal"
        return kind + f" with a border of {len(self.border):,}" * bool(self.border.size)

    def assemble(self, readings: np.ndarray) -> Matrix:
        values = np.bincount(self.targets, readings[self.sources], self.size + len(self.first)).astype(float)
        values[self.border] = 1
        return Matrix(values, readings[self._border_span].reshape(-1, self.size))

    def spread(self, weights: Matrix, length: int) -> np.ndarray:
        """The factor on each reading in trace(weights @ Hessian) / 2."""
        factors = np.zeros(length)
        factors[self.sources] = self._halved(weights.values)[self.targets]
        factors[self._border_span] = (weights.border * np.where(self._is_border, 0.5, 1.0)).ravel()
        return factors

    def diagonal(self, matrix: Matrix) -> np.ndarray:
        diagonal = matrix.values[: self.size].copy()
        diagonal[self.border] = matrix.border[np.arange(len(self.border)), self.border]
        return diagonal

    def with_diagonal(self, matrix: Matrix, diagonal: np.ndarray) -> Matrix:
        border = matrix.border.copy()
        border[np.arange(len(self.border)), self.border] = diagonal[self.border]
        return Matrix(np.concatenate([np.where(self._is_border, 1.0, diagonal), matrix.values[self.size :]]), border)

    def multiply(self, matrix: Matrix, vector: np.ndarray) -> np.ndarray:
        edges, product = matrix.values[self.size :], matrix.values[: self.size] * vector
        for rows, columns in ((self.first, self.second), (self.second, self.first)):
            product += np.bincount(rows, edges * vector[columns], self.size)
        product += vector[self.border] @ matrix.border
        product[self.border] = matrix.border @ vector
        return product

    def _halved(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([values[: self.size] / 2, values[self.size :]])

    @cached_property
    def _is_border(self) -> np.ndarray:
        return self.colours >= self.count - len(self.border)

    @property
    def _border_span(self) -> slice:
        return slice((self.count - len(self.border)) * self.size, self.count * self.size)


class Factor:
    """Of a matrix on a pattern. Raises LinAlgError unless it is positive definite, as `SparseFactor` does."""

    def __init__(self, pattern: Pattern, matrix: Matrix, is_lenient: bool = False) -> None:
        self.pattern, self.matrix = pattern, matrix
        self._sparse = SparseFactor(pattern.elimination, matrix.values, is_lenient)
        self._rest = np.setdiff1d(np.arange(pattern.size), pattern.border, True) if pattern.border.size else None
        self.log_determinant = self._sparse.log_determinant
        if self._rest is not None:
            coupling = matrix.border.T.copy()
            coupling[pattern.border] = 0
            self._carried = self._sparse.solve(coupling)
            schur = matrix.border[:, pattern.border] - coupling[self._rest].T @ self._carried[self._rest]
            self._schur = DenseFactor(np.ascontiguousarray(schur))
            self.log_determinant += self._schur.log_determinant

    def is_of(self, matrix: Matrix) -> bool:
        return all(map(np.array_equal, self.matrix, matrix))

    def solve(self, right: np.ndarray) -> np.ndarray:
        x = self._sparse.solve(right)
        if self._rest is not None:
            on_border = self._schur.solve(right[self.pattern.border] - self._carried.T @ right)
            x -= self._carried @ on_border
            x[self.pattern.border] = on_border
        return x

    @cached_property
    def inverse(self) -> Matrix:
        """On the pattern alone."""
        pattern, values = self.pattern, self._sparse.inverse()
        if self._rest is None:
            return Matrix(values, self.matrix.border)
        corner, rows = self._schur.lower_inverse(), np.zeros(self.matrix.border.shape)
        rows[:, pattern.border] = corner = corner + np.tril(corner, -1).T
        rows[:, self._rest] = -corner @ self._carried[self._rest].T
        for row, carried in zip(rows, self._carried.T, strict=True):
            values -= np.concatenate([row * carried, row[pattern.first] * carried[pattern.second]])
        return Matrix(values, rows)
