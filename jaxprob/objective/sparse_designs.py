"""An objective whose sparse design matrices are multiplied by SciPy, which is several times faster than XLA on a CPU.

Compiled code differentiates each row in its linear predictors, and the parameters as far as the coefficients.
"""

import functools
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.sparse import SparseRows
from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.blocks import Objective
from jaxprob.objective.feed import Feed
from jaxprob.objective.predictor_hessian import Chain
from jaxprob.objective.program import Inputs, pack
from jaxprob.objective.row_curvature import RowDerivatives, differentiate_rows

_LEAST_PER_THREAD = 2**17  # stored elements
_MOST_TANGENTS = 2**22  # elements, over the rows and the directions of one product


class Design:
    """A matrix, followed by a column of ones if its predictor has an intercept."""

    def __init__(self, values: Any, has_ones: bool) -> None:
        from scipy import sparse

        self.matrix = values.matrix if isinstance(values, SparseRows) else sparse.csr_array(np.asarray(values, float))
        self.has_ones, self.width = has_ones, self.matrix.shape[1] + has_ones
        count = int(np.clip(self.matrix.nnz // _LEAST_PER_THREAD, 1, runtime.core_count()))
        edges = [0, *np.searchsorted(self.matrix.indptr, np.arange(1, count) * self.matrix.nnz // count), len(values)]
        self._runs = [self._run(slice(first, last)) for first, last in pairwise(edges)]

    def _run(self, rows: slice) -> tuple[slice, Any, Any]:
        """Some rows and their transpose, as views. SciPy's own slices and constructors would copy."""
        from scipy import sparse

        whole, shape = self.matrix, (rows.stop - rows.start, self.matrix.shape[1])
        starts, pair = (
            whole.indptr[rows.start : rows.stop + 1],
            (sparse.csr_array(shape), sparse.csc_array(shape[::-1])),
        )
        for view in pair:
            view.data, view.indices = (part[starts[0] : starts[-1]] for part in (whole.data, whole.indices))
            view.indptr = starts - starts[0]
        return rows, *pair

    def _each(self, function: Callable[..., np.ndarray]) -> list[np.ndarray]:
        return runtime.in_parallel(lambda runs: function(*runs[0]), self._runs, np.dtype(float))

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        """(k, width) to (k, rows)."""
        columns = np.ascontiguousarray(coefficients[:, : self.matrix.shape[1]].T)
        product = np.concatenate(self._each(lambda _, run, __: run @ columns)).T
        return np.asarray(product + coefficients[:, -1:] if self.has_ones else product)

    def gather(self, by_row: Any, is_squared: bool = False) -> np.ndarray:
        """(k, rows) to (k, width), through the matrix or the squares of its elements."""
        parts = self._each(lambda rows, _, run: (_squared(run) if is_squared else run) @ by_row[:, rows].T)
        return np.hstack([np.add.reduce(parts).T, by_row.sum(axis=1, keepdims=True)])[:, : self.width]

    @functools.cached_property
    def whole(self) -> Any:
        from scipy import sparse

        ones = sparse.csr_array(np.ones((self.matrix.shape[0], int(self.has_ones))))
        return sparse.hstack([self.matrix, ones], format="csr")


def _squared(matrix: Any) -> Any:
    squares = type(matrix)(matrix.shape)
    squares.data, squares.indices, squares.indptr = matrix.data**2, matrix.indices, matrix.indptr
    return squares


class SparseObjective(Objective):
    """Where `suits` is False, as for rounded kinks, it falls back on the compiled products."""

    @property
    def suits(self) -> bool:
        """Whether every product with a sparse entry is a linear predictor, and every design is an entry."""
        entries, graph = self.program.likelihood.entries, self.program.likelihood.graph
        designs = [p.design for p in self.cut.predictors] if self.cut else []
        sparse = {entries[name] for name, values in self.columns.items() if isinstance(values, SparseRows)}
        products = sum(not sparse.isdisjoint(node.inputs) for node in graph.nodes)
        return {entries[name] for name in self.columns}.issuperset(designs) and products == sum(
            d in sparse for d in designs
        )

    @property
    def has_threads(self) -> bool:
        return True

    @property
    def _extra_cost(self) -> float:
        per_row = sum(values.size / len(values) for values in self.columns.values())
        stored = per_row * self.rows
        return 0.0 if stored * self.size < 2**19 else per_row / 2 + self.size**3 / (100 * stored)

    def diagonal(self, x: np.ndarray) -> np.ndarray | None:
        return self._run("diagonal", x)[2][0] if self.suits else None

    def is_convex(self, x: np.ndarray) -> bool:
        """Whether the Hessian is plainly a sum of positive semi-definite terms."""
        return self.suits and not self._run("doubts", x)[2].any()

    def _add_up(self, feed: Feed, has_prior: bool, kind: str, x: np.ndarray, *directions: np.ndarray) -> np.ndarray:
        if not self.suits:
            return super()._add_up(feed, has_prior, kind, x, *directions)
        totals = []
        for span in feed.spans:
            block = feed.notes[span] = feed.notes.get(span) or _Block(self, *feed.rows_of(span))
            inputs = self.shared_inputs(None, has_prior and not span.start)
            head = block.move(x, inputs)
            lines = {
                "value": list,
                "gradient": list,
                "diagonal": block.diagonal,
                "doubts": block.doubts,
                "predictors": block.hessian,
            }.get(kind, block.products)
            totals.append(np.concatenate([head, np.ravel(lines(*directions))]))
        return functools.reduce(np.add, totals)


class _Block:
    """Some rows, and their derivatives at the last point."""

    x: np.ndarray
    rows: RowDerivatives
    slope: np.ndarray  # at the cut
    head: np.ndarray  # the loss, the log-likelihood and the gradient

    def __init__(self, loss: Objective, columns: Mapping[str, Any], weights: Any) -> None:
        assert loss.cut is not None
        assert loss.axes is not None
        self.program, self.cut, self.axes, self.compile = loss.program, loss.cut, loss.axes, loss.compile
        names, self.count = {slot: name for name, slot in loss.program.likelihood.entries.items()}, loss.block_rows
        self._designs = [Design(columns[names[p.design]], p.intercept is not None) for p in self.cut.predictors]
        dense = {name: to_working(values) for name, values in columns.items() if not isinstance(values, SparseRows)}
        self._dense, self._weights = place((dense, None if weights is None else to_working(weights)))
        self._shared: Inputs | None = None

    def move(self, x: np.ndarray, shared: Inputs) -> np.ndarray:
        if self._shared is shared and np.array_equal(self.x, x):
            return self.head
        entries = zip(self.program.likelihood.entries, shared.entries, strict=True)
        own = tuple(self._dense.get(name, other) for name, other in entries)
        self._shared, self.x, self._inputs = None, x.copy(), shared._replace(entries=own, weights=self._weights)
        coefficients, _ = self._split(self._call("cut", Chain.at_cut))
        predictors = [design.times(part) for design, part in zip(self._designs, coefficients, strict=True)]
        rows = self.rows = self._call("rows", self._differentiate_rows, predictors)
        slopes = [design.gather(part).ravel() for design, part in zip(self._designs, rows.slopes, strict=True)]
        self.slope = np.concatenate([*slopes, rows.shared_slope])
        outer = self._call("gradient", lambda chain, x, slope: pack(*chain.differentiate(x, slope)[1:3]), self.slope)
        self._shared, self.head = shared, np.concatenate([[rows.loss + outer[0], -rows.loss], outer[1:]])
        return self.head

    def diagonal(self) -> np.ndarray:
        """Exact where each coefficient is a multiple of one coordinate, and the prior's Hessian is diagonal."""
        parts = []
        for design, curvatures, start in zip(self._designs, self.rows.curvatures, self._starts, strict=False):
            own = np.arange(curvatures.shape[1])
            parts.append(design.gather(curvatures[start + own, own], is_squared=True).ravel())
        roots = np.sqrt(abs(np.concatenate([*parts, np.diagonal(self.rows.shared_curvature)])))
        pulled, outer = (self._back(np.full((1, len(self.x)), a), (1 - a) * roots[None])[0] for a in (0.0, 1.0))
        return np.asarray(pulled**2 + abs(outer))

    def doubts(self) -> np.ndarray:
        """0 where the rows curve upwards in their one predictor, and the prior does in each coordinate by itself."""
        moves = np.array([np.ones(len(self.x)), np.random.default_rng(0).uniform(1, 2, len(self.x))])
        diagonal, product = (self._back(move[None], np.zeros((1, len(self.slope))))[0] for move in moves)
        is_plain = self.cut.width == 1 and (self.rows.curvatures[0] >= 0).all()
        return np.asarray(~(is_plain & (diagonal >= 0) & np.isclose(product, diagonal * moves[1], 1e-9, 0)), float)

    def hessian(self) -> np.ndarray:
        return np.asarray(
            self._call("hessian", lambda chain, *at: chain.hessian(*at)[2], self.slope, self._block_hessian())
        )

    def products(self, directions: np.ndarray) -> np.ndarray:
        products, wanted = np.zeros(directions.shape), np.flatnonzero(directions.any(axis=1))
        count = int(np.clip(_MOST_TANGENTS // (self.count * self._starts[-1]), 1, min(len(directions), 64)))
        for part in np.split(wanted, range(count, len(wanted), count)) if wanted.size else ():
            products[part] = self._products(directions[np.resize(part, count)])[: len(part)]
        return products

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Of each predictor, among the numbers that a row is differentiated in."""
        return np.cumsum([0, *(p.width for p in self.cut.predictors)])

    def _split(self, at_cut: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Each predictor's coefficients, as (leading * width, features), and the shared values."""
        sizes = np.diff(self._starts) * [design.width for design in self._designs]
        *parts, shared = np.split(at_cut, np.cumsum(sizes), axis=-1)
        return [part.reshape(-1, design.width) for part, design in zip(parts, self._designs, strict=True)], shared

    def _call(self, name: str, function: Callable[..., Any], *more: Any) -> Any:
        program, cut = self.program, self.cut
        arguments = to_working(self.x), self._inputs, *jax.tree.map(to_working, more)
        executable = self.compile(
            f"sparse {name} {[np.shape(part) for part in jax.tree.leaves(more)]} {self._weights is None}",
            lambda x, inputs, *more: function(Chain(program, cut, inputs), x, *more),
            *arguments,
        )
        return jax.tree.map(lambda part: np.asarray(part, float), executable(*arguments))

    def _differentiate_rows(self, chain: Chain, x: Array, predictors: list[Array]) -> RowDerivatives:
        likelihood, axes = self.program.likelihood, self.axes
        known = chain.values_of(x, chain.cut.shared)
        for predictor, values in zip(chain.cut.predictors, predictors, strict=True):
            is_vector = len(likelihood.graph.shape(predictor.output)) == 1
            known[predictor.output] = values[0] if is_vector else jnp.moveaxis(values, 1, axes[predictor.output])
        return differentiate_rows(self.program, chain.cut, axes, known, chain.inputs.weights)

    def _products(self, directions: np.ndarray) -> np.ndarray:
        rows, count, last = self.rows, len(directions), self._starts[-1]
        moves, shared = self._split(self._call("push", Chain.push, directions))
        tangents = [d.times(move).reshape(count, -1, self.count) for d, move in zip(self._designs, moves, strict=True)]
        pulled, by_shared = [], shared @ rows.shared_curvature
        for design, curvatures, own in zip(self._designs, rows.curvatures, tangents, strict=True):
            by_row = np.einsum(
                "ckn,mcn->mkn", curvatures[:last], tangents[0] if len(tangents) == 1 else np.hstack(tangents)
            )
            if shared.size:
                by_row += np.tensordot(shared, curvatures[last:], 1)
                by_shared += np.einsum("skn,mkn->ms", curvatures[last:], own)
            pulled.append(design.gather(by_row.reshape(-1, self.count)).reshape(count, -1))
        return self._back(directions, np.hstack([*pulled, by_shared]))

    def _back(self, directions: np.ndarray, at_cut: np.ndarray) -> np.ndarray:
        return np.asarray(self._call("pull", Chain.products, self.slope, directions, at_cut))

    def _block_hessian(self) -> np.ndarray:
        """At the cut."""
        lines = [
            (d, c[:, k]) for d, c in zip(self._designs, self.rows.curvatures, strict=True) for k in range(c.shape[1])
        ]
        borders = [
            design.gather(curvatures[len(lines) :]) if len(curvatures) > len(lines) else np.zeros((0, design.width))
            for design, curvatures in lines
        ]
        blocks: list[list[Any]] = [[None] * len(lines) + [border.T] for border in borders]
        for i, (left, curvatures) in enumerate(lines):
            for j, (right, _) in enumerate(lines[: i + 1]):
                blocks[i][j] = (left.whole.T @ (right.whole * curvatures[j][:, None]).tocsr()).toarray()
                blocks[j][i] = blocks[i][j].T
        return np.block([*blocks, [*borders, self.rows.shared_curvature]])
