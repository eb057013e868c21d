"""The Hessian as X' D X, for any likelihood whose parameters reach the rows through linear predictors.

Differentiating each row twice in its few predictors, not in the many coefficients, leaves one matrix product
per pair of predictors.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxprob.objective.program import Inputs, Program, map_tangents, pack
from jaxprob.tracing.predictors import Cut, Predictor
from jaxprob.tracing.rows import Axes

_MANY_PAIRS, _FEW_COLUMNS, _CHUNK_ROWS = 10, 128, 256


def predictor_kernel(program: Program, cut: Cut, axes: Axes, x: Array, inputs: Inputs) -> Array:
    """Loss, log-likelihood, gradient and Hessian, packed."""
    graph, predictors = program.likelihood.graph, cut.predictors
    shared = [slot for slot in cut.shared if graph.is_float(slot)]
    outputs = [predictor.output for predictor in predictors]

    def at_cut(point: Array) -> Array:
        """Each predictor's coefficients as (width, features), then the shared values, in one vector."""
        values = graph.evaluate(program.known(point, inputs), [*(p.coefficients for p in predictors), *shared])
        coefficients = [jnp.moveaxis(w, p.feature_axis, -1) for p, w in zip(predictors, values, strict=False)]
        return pack(*coefficients, *values[len(predictors) :]).astype(x.dtype)

    known = program.known(x, inputs)
    wanted = [*outputs, *cut.shared, *(p.design for p in predictors)]
    known |= dict(zip(wanted, graph.evaluate(known, wanted), strict=True))
    designs = [jnp.moveaxis(known[p.design], axes[p.design], 0).astype(x.dtype) for p in predictors]
    rows = len(designs[0])
    shared_values, unravel = ravel_pytree([known[slot] for slot in shared])

    def row_loss(point: tuple[list[Array], Array]) -> tuple[Array, None]:
        moved = dict(zip([*outputs, *shared], [*point[0], *unravel(point[1])], strict=True))
        return -program.log_likelihood(known | moved, inputs.weights), None

    def by_row(parts: list[Array]) -> list[Array]:
        """Arrays shaped like the predictors, as (width, rows)."""
        return [jnp.moveaxis(a, axes[slot], -1).reshape(-1, rows) for a, slot in zip(parts, outputs, strict=True)]

    starts = np.cumsum([0, *(p.width for p in predictors)])
    point = [known[slot] for slot in outputs], shared_values.astype(x.dtype)
    value, _, (row_slopes, shared_slope), product = program.differentiate(row_loss, point)

    def along(tangent: Array) -> tuple[list[Array], Array]:
        """Rows are independent, so one tangent moves a predictor in all of them at once."""
        moves = [
            _spread(tangent[start : start + p.width], p, known[p.output], axes)
            for p, start in zip(predictors, starts, strict=False)
        ]
        row_curvature, shared_curvature = product((moves, tangent[starts[-1] :]))
        return by_row(row_curvature), shared_curvature

    curvatures, shared_block = map_tangents(along, jnp.eye(cut.width, dtype=x.dtype), program.largest_value)

    blocks: list[list[Any]] = [[None] * (len(predictors) + 1) for _ in range(len(predictors) + 1)]
    blocks[-1][-1], slopes = shared_block[starts[-1] :], []
    for a, (design, slope) in enumerate(zip(designs, by_row(row_slopes), strict=True)):
        # The gradient and the terms with shared values take one product between them.
        linear = jnp.concatenate([slope[None], curvatures[a][starts[-1] :]]).reshape(-1, rows) @ design
        linear = linear.reshape(1 + len(shared_values), -1)
        slopes.append(linear[0])
        blocks[-1][a], blocks[a][-1] = linear[1:], linear[1:].T
        for b in range(a + 1):
            block = _weighted_products(designs[b], curvatures[a][starts[b] : starts[b + 1]], design, a == b)
            blocks[a][b], blocks[b][a] = block.T, block
    slope_at_cut = pack(*slopes, shared_slope)

    def outer(point: Array) -> tuple[Array, Array]:
        penalty = program.penalty(point, inputs)
        return penalty + slope_at_cut @ at_cut(point), penalty

    _, penalty, gradient, outer_product = program.differentiate(outer, x)
    pull = jax.vmap(lambda cotangent: jax.vjp(at_cut, x)[1](cotangent)[0])
    hessian = pull(pull(jnp.block(blocks)).T) + jax.vmap(outer_product)(jnp.eye(len(x), dtype=x.dtype))
    return pack(value + penalty, -value, gradient, hessian)


def _spread(move: Array, predictor: Predictor, like: Array, axes: Axes) -> Array:
    move = move.reshape(()) if like.ndim == 1 else jnp.expand_dims(move, axes[predictor.output])
    return jnp.broadcast_to(move, like.shape).astype(like.dtype)


def _weighted_products(left: Array, weights: Array, right: Array, symmetric: bool) -> Array:
    """The matrix whose block (k, l) is left' diag(weights[k, l]) right."""
    shape = weights.shape[:2]
    pairs = np.triu_indices(shape[0]) if symmetric else tuple(np.indices(shape).reshape(2, -1))
    if len(pairs[0]) == 1:
        return left.T @ (weights[0, 0, :, None] * right)
    if symmetric and len(pairs[0]) >= _MANY_PAIRS and left.shape[1] <= _FEW_COLUMNS:
        products = _through_column_pairs(left, weights[pairs])
    else:
        products = jax.lax.map(lambda weight: left.T @ (weight[:, None] * right), weights[pairs])
    index = _triangle_index(shape[0]) if symmetric else np.arange(len(pairs[0])).reshape(shape)
    return products[index].transpose(0, 2, 1, 3).reshape(shape[0] * left.shape[1], -1)


def _through_column_pairs(design: Array, weights: Array) -> Array:
    """design' diag(w) design for each row w of `weights`, as one wide product that uses the symmetry of each."""
    first, second = np.triu_indices(design.shape[1])

    def in_chunks(by_row: Array) -> Array:
        padded = jnp.pad(by_row, ((0, 0), (0, -len(design) % _CHUNK_ROWS)))
        return padded.reshape(len(by_row), -1, _CHUNK_ROWS).transpose(1, 0, 2)

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (chunk[0][first] * chunk[0][second]) @ chunk[1].T, None

    zeros = jnp.zeros((len(first), len(weights)), design.dtype)
    return jax.lax.scan(add, zeros, (in_chunks(design.T), in_chunks(weights)))[0].T[:, _triangle_index(design.shape[1])]


def _triangle_index(size: int) -> np.ndarray:
    """For each element of a symmetric matrix, its place in the upper triangle."""
    index = np.zeros((size, size), int)
    index[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(index, index.T)
