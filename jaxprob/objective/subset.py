"""Derivatives where most coordinates are zero, for sparse fits. No number of the others compiles anything."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.sparse import SparseRows
from jaxprob.objective import runtime
from jaxprob.objective.arguments import to_working
from jaxprob.objective.blocks import Objective
from jaxprob.objective.program import Inputs
from jaxprob.objective.split_rows import SplitRows
from jaxprob.solvers.protocols import Subsets

_CHUNK = 32  # Hessian-vector products in one call
_MOST_OTHERS = 32  # coordinates besides the coefficients
_ZERO = 1e-29  # a coefficient at zero stands a hair to one side
_LEAST_PER_THREAD = 2**21  # elements of a product


def subsets_of(loss: Objective) -> Subsets:
    return _ByColumns.attempt(loss) or _ByProducts(loss)


class _ByProducts:
    """For any likelihood: the Hessian times the wanted unit vectors."""

    def __init__(self, loss: Objective) -> None:
        self.loss, self.gradient = loss, loss.gradient

    def cost(self, count: int) -> float:
        return 1.0 if self.loss.hessian_cost == 1 else 1 + count / 3

    def exact(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        if len(x) <= 2 * _CHUNK:
            return self.loss.hessian(x)[2][np.ix_(index, index)]
        rows = []
        for part in np.split(index, range(_CHUNK, len(index), _CHUNK)):
            directions = np.zeros((_CHUNK, len(x)))
            directions[np.arange(len(part)), part] = 1
            rows.append(self.loss.products(x, directions)[: len(part), index])
        return np.concatenate(rows)

    estimate = exact


class _ByColumns:
    """For coefficients that reach independent rows through `X @ w` alone: X' D X over the wanted columns.

    The products of columns are kept. They stay exact while D changes only by a factor, as in a Gaussian model,
    and otherwise serve as an estimate.
    """

    def __init__(self, loss: Objective, name: str, span: slice) -> None:
        self.loss, self.span, self.rows, self.size = loss, span, SplitRows(loss, name, span), loss.size
        self.design = design = loss.columns[name]
        problem = loss.problem
        is_local = runtime.on_cpu() and len(problem.devices) <= 1 and problem.journal is None
        self._has_blas = is_local and isinstance(design, np.ndarray) and design.flags.forc and design.dtype == float
        count = min(design.size // _LEAST_PER_THREAD + 1, runtime.core_count())
        self._runs = [slice(i * len(design) // count, (i + 1) * len(design) // count) for i in range(count)]
        self._predicted: tuple[np.ndarray, np.ndarray] = np.empty(0), np.empty(0)  # some w, and X @ w
        self._last: Any = None, None, None  # held values, a point, and the loss with its gradient
        self.others = np.r_[: span.start, span.stop : loss.size]
        self.columns: Any = np.empty((0, len(design)))  # those seen so far, as rows
        self.position, self.count = np.full(design.shape[1], -1), 0
        self.weights, self.gram = np.ones(len(design)), np.empty((0, 0))
        self.by_x = self.by_row = self.border = np.empty((0, 0))
        self.factor, self.is_steady = 1.0, False

    @classmethod
    def attempt(cls, loss: Objective) -> "_ByColumns | None":
        if loss.cut is None or len(loss.cut.predictors) != 1 or loss.problem.parts or loss.size <= 2 * _CHUNK:
            return None
        (predictor,), traced, layout = loss.cut.predictors, loss.program.likelihood, loss.problem.layout
        names = [name for name, slot in traced.entries.items() if slot == predictor.design]
        if (
            not names
            or predictor.coefficients not in traced.leaves
            or len(traced.graph.shape(predictor.coefficients)) != 1
        ):
            return None
        design, span = loss.columns[names[0]], layout.places[traced.leaves.index(predictor.coefficients)].span
        readers = [
            node
            for node in traced.graph.nodes
            if not {predictor.coefficients, predictor.design}.isdisjoint(node.inputs)
        ]
        if (
            len(readers) != 1
            or not isinstance(design, np.ndarray | SparseRows)
            or loss.size - design.shape[1] > _MOST_OTHERS
        ):
            return None
        route = (_BySparseColumns if isinstance(design, SparseRows) else cls)(loss, names[0], span)
        return route if route._has_diagonal_prior(loss) else None

    def cost(self, count: int) -> float:
        return 1.0 if self.is_steady else 1 + count**2 / (10 * self.design.shape[1])

    def gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """By BLAS, which is several times faster than XLA at one product with a matrix."""
        if not self._has_blas:
            return self.loss.gradient(x)
        if self._last[0] is not self.loss.held or not np.array_equal(self._last[1], x):
            value, slopes = self.rows.gradient(x, self._predictor(x))
            gradient, by_row = slopes[: self.size].copy(), slopes[self.size :]
            gradient[self.span] += np.add.reduce(self._by_runs(lambda run: by_row[run] @ self.design[run]))
            if not np.isfinite(gradient).all():  # the objective looks for the cause in the data
                return self.loss.gradient(x)
            self._last = self.loss.held, x.copy(), (value, gradient)
        return self._last[2][0], self._last[2][1].copy()

    def _by_runs(self, function: Callable[[slice], np.ndarray]) -> list[np.ndarray]:
        return runtime.in_parallel(lambda own: function(own[0]), self._runs, np.dtype(float))

    def _predictor(self, x: np.ndarray) -> np.ndarray:
        w = np.where(abs(x[self.span]) > _ZERO, x[self.span], 0)
        if not np.array_equal(w, self._predicted[0]):
            active = np.flatnonzero(w)
            if self._has_blas and 2 * max(len(active), self.count) > len(w):  # then X alone need stay in cache
                predictor = np.concatenate(self._by_runs(lambda run: self.design[run] @ w))
            else:
                self._add_columns(active)
                spread = np.zeros(self.count)
                spread[self.position[active]] = w[active]
                predictor = spread @ self.columns[: self.count]
            self._predicted = w, predictor
        return self._predicted[1]

    def exact(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        is_needed = abs(x[self.span]) > _ZERO
        is_needed[self._wanted(index)] = True
        if self.count > 1.3 * np.count_nonzero(is_needed) + 16:  # many that were tried have left again
            self._keep_columns(np.flatnonzero(is_needed))
        curvature = self.rows.curvature(x, self._predictor(x))
        self.by_x, self.by_row = curvature[:, : self.size], curvature[:, self.size :]
        weights, self.border = self.by_row[0], np.empty((len(self.others), 0))
        self.factor = weights.sum() / self.weights.sum()
        self.is_steady = bool(
            0 < self.factor < np.inf and abs(weights - self.factor * self.weights).max() <= 1e-13 * weights.max()
        )
        if not self.is_steady:
            self.weights, self.gram, self.factor = weights, np.empty((0, 0)), 1.0
        return self.estimate(x, index)

    def estimate(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        """With the rows' curvatures of the last exact one."""
        if not self.by_x.size:
            return self.exact(x, index)
        wanted, is_column = self._wanted(index), (index >= self.span.start) & (index < self.span.stop)
        self._add_columns(wanted)
        self._extend_gram()
        self.border = np.hstack([self.border, self.by_row[2:] @ self.columns[self.border.shape[1] : self.count].T])
        at, rest = self.position[wanted], np.searchsorted(self.others, index[~is_column])
        hessian, first = np.empty((len(index), len(index))), int(np.argmax(is_column))
        block = hessian[first : first + len(at), first : first + len(at)]
        np.multiply(self.gram.take(at, axis=0).take(at, axis=1), self.factor, out=block)
        block[np.diag_indices(len(at))] += self.by_x[1, index[is_column]]
        border = self.by_x[2 + rest][:, index]
        border[:, is_column] += self.border[rest][:, at]
        hessian[~is_column], hessian[:, ~is_column] = border, border.T
        return hessian

    def _wanted(self, index: np.ndarray) -> np.ndarray:
        return np.asarray(index[(index >= self.span.start) & (index < self.span.stop)] - self.span.start)

    def _keep_columns(self, wanted: np.ndarray) -> None:
        kept = wanted[self.position[wanted] >= 0]
        kept = kept[np.argsort(self.position[kept])]
        at, self.count = self.position[kept], len(kept)
        self._retain(at)
        in_gram = at[at < len(self.gram)]
        self.gram = self.gram[np.ix_(in_gram, in_gram)]
        self.position[:], self.position[kept] = -1, np.arange(self.count)

    def _retain(self, at: np.ndarray) -> None:
        self.columns[: len(at)] = self.columns[at]

    def _add_columns(self, wanted: np.ndarray) -> None:
        new = wanted[self.position[wanted] < 0]
        self._append(new)
        self.position[new], self.count = self.count + np.arange(len(new)), self.count + len(new)

    def _append(self, new: np.ndarray) -> None:
        if self.count + len(new) > len(self.columns):
            room = min(2 * (self.count + len(new)), len(self.position))
            self.columns, old = np.empty((room, len(self.design))), self.columns
            self.columns[: self.count] = old[: self.count]
        for start in range(0, len(self.design) if len(new) else 0, 1024):  # a transpose in pieces stays in cache
            self.columns[self.count : self.count + len(new), start : start + 1024] = self.design[
                start : start + 1024, new
            ].T

    def _extend_gram(self) -> None:
        done, columns = len(self.gram), self.columns[: self.count]
        if done == 0 and (self.weights >= 0).all():
            scaled = columns * np.sqrt(self.weights)
            self.gram = scaled @ scaled.T
        elif done < self.count:
            border = (columns[done:] * self.weights) @ columns.T
            self.gram = np.block([[self.gram, border[:, :done].T], [border]])

    def _has_diagonal_prior(self, loss: Objective) -> bool:
        layout, random = loss.problem.layout, np.random.default_rng(0)
        x, directions = layout.start.copy(), np.zeros((2, self.size))
        x[self.span], directions[0, self.span] = random.uniform(0.5, 1, self.design.shape[1]), 1
        directions[1, self.span] = random.normal(size=self.design.shape[1])
        program = loss.program

        def products(x: Array, directions: Array, inputs: Inputs) -> Array:
            return jnp.asarray(
                jax.vmap(program.differentiate(lambda p: (program.penalty(p, inputs), None), x).product)(directions)
            )

        arguments = to_working(x), to_working(directions), loss.prior_inputs
        found = np.asarray(loss.compile("prior products", products, *arguments)(*arguments))
        return bool(
            np.allclose(found[1, self.span], (found[0] * directions[1])[self.span], rtol=1e4 * loss.eps, atol=0)
        )


class _BySparseColumns(_ByColumns):
    """The columns that are kept stay sparse."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.transposed = self.design.matrix.T.tocsr()
        self.columns = self.transposed[:0]

    def cost(self, count: int) -> float:
        return 1.0 if self.is_steady else 1 + count**2 / (self.design.size + 1)

    def _retain(self, at: np.ndarray) -> None:
        self.columns = self.columns[at]

    def _append(self, new: np.ndarray) -> None:
        from scipy import sparse

        self.columns = sparse.vstack([self.columns, self.transposed[new]], format="csr") if len(new) else self.columns

    def _extend_gram(self) -> None:
        if (done := len(self.gram)) < self.count:
            border = ((self.columns[done:] * self.weights).tocsr() @ self.columns.T).toarray()
            self.gram = np.block([[self.gram, border[:, :done].T], [border]])
