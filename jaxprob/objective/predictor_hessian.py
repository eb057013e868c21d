"""The Hessian as X' D X, for any likelihood whose parameters reach the rows through linear predictors.

Differentiating each row twice in its few predictors, not in the many coefficients, leaves one matrix product
per pair of predictors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.sparse import Triplets
from jaxprob.objective.program import Derivatives, Inputs, Program, pack
from jaxprob.objective.row_curvature import differentiate_rows
from jaxprob.tracing.graph import Slot
from jaxprob.tracing.predictors import Cut, Predictor
from jaxprob.tracing.rows import Axes

_MANY_PAIRS, _FEW_COLUMNS, _CHUNK_ROWS = 10, 128, 256


class Chain(NamedTuple):
    """From the coordinates to the values at a cut, and derivatives at the cut back to the coordinates."""

    program: Program
    cut: Cut
    inputs: Inputs

    def values_of(self, x: Array, slots: list[Slot]) -> dict[Slot, Any]:
        known = self.program.known(x, self.inputs)
        return known | dict(zip(slots, self.program.likelihood.graph.evaluate(known, slots), strict=True))

    def at_cut(self, x: Array) -> Array:
        """Each predictor's coefficients as (width, features), then the shared values, in one vector."""
        predictors, shared = self.cut.predictors, list(filter(self.program.likelihood.graph.is_float, self.cut.shared))
        slots = [slot for p in predictors for slot in (p.coefficients, p.intercept) if slot is not None]
        values = self.values_of(x, slots + shared)
        return pack(*(_coefficients(p, values) for p in predictors), *(values[s] for s in shared)).astype(x.dtype)

    def differentiate(self, x: Array, slope: Array) -> Derivatives:
        """Of the penalty, which is the extra, plus rows that are linear in the cut with this slope."""

        def outer(point: Array) -> tuple[Array, Array]:
            penalty = self.program.penalty(point, self.inputs)
            return penalty + slope @ self.at_cut(point), penalty

        return self.program.differentiate(outer, x)

    def push(self, x: Array, directions: Array) -> Array:
        return jax.vmap(jax.linearize(self.at_cut, x)[1])(directions)

    def pull(self, x: Array, at_cut: Array) -> Array:
        return jax.vmap(lambda cotangent: jax.vjp(self.at_cut, x)[1](cotangent)[0])(at_cut)

    def products(self, x: Array, slope: Array, directions: Array, at_cut: Array) -> Array:
        """The Hessian times `directions`, given the rows' Hessian at the cut times where they are pushed to."""
        return self.pull(x, at_cut) + jax.vmap(self.differentiate(x, slope).product)(directions)

    def hessian(self, x: Array, slope: Array, curvature: Array) -> tuple[Array, Array, Array]:
        """The penalty, and the gradient and Hessian of the whole loss, given the rows' at the cut."""
        _, penalty, gradient, product = self.differentiate(x, slope)
        outer = jax.vmap(product)(jnp.eye(len(x), dtype=x.dtype))
        return penalty, gradient, self.pull(x, self.pull(x, curvature).T) + outer


def predictor_kernel(program: Program, cut: Cut, axes: Axes, x: Array, inputs: Inputs, narrow: bool = False) -> Array:
    """Loss, log-likelihood, gradient and Hessian, packed. `narrow` suits one predictor of a few columns."""
    chain, predictors = Chain(program, cut, inputs), cut.predictors
    known = chain.values_of(x, [*(p.output for p in predictors), *cut.shared, *(p.design for p in predictors)])
    rows = differentiate_rows(program, cut, axes, known, inputs.weights)
    known |= {slot: value.to_dense() for slot, value in known.items() if isinstance(value, Triplets)}
    designs = [jnp.moveaxis(known[p.design], axes[p.design], 0).astype(x.dtype) for p in predictors]
    designs = [
        design if p.intercept is None else jnp.pad(design, ((0, 0), (0, 1)), constant_values=1)
        for p, design in zip(predictors, designs, strict=True)
    ]
    starts = np.cumsum([0, *(p.width for p in predictors)])
    blocks: list[list[Any]] = [[None] * (len(predictors) + 1) for _ in range(len(predictors) + 1)]
    blocks[-1][-1], slopes = rows.shared_curvature, []
    for a, design in enumerate(designs):
        # The gradient and the terms with shared values take one product between them.
        by_row = jnp.concatenate([rows.slopes[a][None], rows.curvatures[a][starts[-1] :]])
        if narrow:
            linear, blocks[a][a] = _in_one_pass(design, by_row[:, 0], rows.curvatures[a][0, 0])
        else:
            linear = (by_row.reshape(-1, len(design)) @ design).reshape(len(by_row), -1)
            for b in range(a + 1):
                block = _weighted_products(designs[b], rows.curvatures[a][starts[b] : starts[b + 1]], design, a == b)
                blocks[a][b], blocks[b][a] = block.T, block
        slopes.append(linear[0])
        blocks[-1][a], blocks[a][-1] = linear[1:], linear[1:].T
    penalty, gradient, hessian = chain.hessian(x, pack(*slopes, rows.shared_slope), jnp.block(blocks))
    return pack(rows.loss + penalty, -rows.loss, gradient, hessian)


def _coefficients(predictor: Predictor, values: dict[Slot, Any]) -> Array:
    matrix = jnp.moveaxis(values[predictor.coefficients], predictor.feature_axis, -1).reshape(predictor.width, -1)
    if predictor.intercept is None:
        return matrix
    intercept = jnp.broadcast_to(jnp.reshape(values[predictor.intercept], (-1, 1)), (predictor.width, 1))
    return jnp.concatenate([matrix, intercept], axis=1)


def _in_one_pass(design: Array, vectors: Array, weights: Array) -> tuple[Array, Array]:
    """vectors @ design and design' diag(weights) design, as one reduction that stores none of its terms.

    A library's matrix product works on tiles that are far wider than a few columns.
    """
    columns, count = list(design.T), len(vectors) * design.shape[1]
    terms = [vector * column for vector in vectors for column in columns]
    terms += [weights * left * right for i, left in enumerate(columns) for right in columns[i:]]
    zeros = [np.zeros((), design.dtype)] * len(terms)
    sums = jnp.stack(jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (0,)))
    return sums[:count].reshape(len(vectors), -1), sums[count:][_triangle_index(len(columns))]


def _weighted_products(left: Array, weights: Array, right: Array, symmetric: bool) -> Array:
    """The matrix whose block (k, l) is left' diag(weights[k, l]) right."""
    shape = weights.shape[:2]
    pairs = np.triu_indices(shape[0]) if symmetric else tuple(np.indices(shape).reshape(2, -1))
    if symmetric and len(pairs[0]) >= _MANY_PAIRS and left.shape[1] <= _FEW_COLUMNS:
        products = _through_column_pairs(left, weights[pairs])
    elif len(pairs[0]) == 1:
        products = (left.T @ (weights[0, 0, :, None] * right))[None]
    else:
        products = jax.lax.map(lambda weight: left.T @ (weight[:, None] * right), weights[pairs])
    if len(products) == 1:
        return products[0]
    index = _triangle_index(shape[0]) if symmetric else np.arange(len(pairs[0])).reshape(shape)
    return products[index].transpose(0, 2, 1, 3).reshape(shape[0] * left.shape[1], -1)


def _through_column_pairs(design: Array, weights: Array) -> Array:
    """design' diag(w) design for each row w of `weights`, as one wide product that uses the symmetry of each."""
    first, second = np.triu_indices(design.shape[1])

    def add(total: Any, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (chunk[0][first] * chunk[0][second]) @ chunk[1].T, None

    def in_chunks(by_row: Array) -> Array:
        padded = jnp.pad(by_row, ((0, 0), (0, -len(design) % _CHUNK_ROWS)))
        return padded.reshape(len(by_row), -1, _CHUNK_ROWS).transpose(1, 0, 2)

    zeros = jnp.zeros((len(first), len(weights)), design.dtype)
    total = jax.lax.scan(add, zeros, (in_chunks(design.T), in_chunks(weights)))[0]
    return total.T[:, _triangle_index(design.shape[1])]


def _triangle_index(size: int) -> np.ndarray:
    """For each element of a symmetric matrix, its place in the upper triangle."""
    index = np.zeros((size, size), int)
    index[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(index, index.T)
