"""Each row's first and second derivatives in the values at a cut: its predictors, and what all rows share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxprob.objective.program import Program, map_tangents, weigh
from jaxprob.tracing.graph import Slot
from jaxprob.tracing.predictors import Cut
from jaxprob.tracing.rows import Axes

_FEW_NUMBERS = 3


class RowDerivatives(NamedTuple):
    """Of the loss. The lists have an item per predictor, whose last two axes are (its width, rows)."""

    loss: Array
    slopes: list[Array]
    curvatures: list[Array]  # with a first axis over the whole cut: the predictors, then the shared values
    shared_slope: Array  # these two are summed over the rows
    shared_curvature: Array


def differentiate_rows(program: Program, cut: Cut, axes: Axes, known: dict[Slot, Any], weights: Any) -> RowDerivatives:
    """`known` holds the values at the cut."""
    graph = program.likelihood.graph
    slots = [*(p.output for p in cut.predictors), *(slot for slot in cut.shared if graph.is_float(slot))]

    def row_losses(values: list[Array]) -> Array:
        return -weigh(graph.evaluate(known | dict(zip(slots, values, strict=True)))[0], weights)

    values = [jnp.asarray(known[slot], float) for slot in slots]
    if len(slots) == cut.width <= _FEW_NUMBERS and "custom_vjp_call" not in program.operations:
        return _forward_twice(row_losses, values, len(cut.predictors))
    return _by_hessian_products(program, cut, axes, row_losses, values)


def _forward_twice(row_losses: Callable[[list[Array]], Array], values: list[Array], count: int) -> RowDerivatives:
    """For a few numbers per row. Each derivative touches only what depends on its number."""

    def along(i: int, function: Callable[[list[Array]], Any]) -> Callable[[list[Array]], Any]:
        return lambda at: jax.jvp(lambda v: function([*at[:i], v, *at[i + 1 :]]), (at[i],), (jnp.ones_like(at[i]),))

    first: list[Any] = []
    second: list[list[Any]] = [[None] * len(values) for _ in values]
    for i in range(len(values)):
        for j in range(i + 1):
            (losses, slope), (_, second[i][j]) = along(j, along(i, row_losses))(values)
            second[j][i] = second[i][j]
        first.append(slope)
    shared = len(values) - count
    return RowDerivatives(
        losses.sum(),
        [slope[None] for slope in first[:count]],
        [jnp.stack(column)[:, None] for column in second[:count]],
        jnp.array([slope.sum() for slope in first[count:]], losses.dtype),
        jnp.array([[part.sum() for part in row[count:]] for row in second[count:]], losses.dtype).reshape(
            shared, shared
        ),
    )


def _by_hessian_products(
    program: Program, cut: Cut, axes: Axes, row_losses: Callable[[list[Array]], Array], values: list[Array]
) -> RowDerivatives:
    predictors, count = cut.predictors, len(cut.predictors)
    shared, unravel = ravel_pytree(values[count:])
    starts = np.cumsum([0, *(p.width for p in predictors)])
    point = values[:count], shared.astype(values[0].dtype)
    loss, _, (slopes, shared_slope), product = program.differentiate(
        lambda at: (row_losses([*at[0], *unravel(at[1])]).sum(), None), point
    )

    def by_row(parts: list[Array]) -> list[Array]:
        return [
            jnp.moveaxis(a, axes[p.output], -1).reshape(p.width, -1) for a, p in zip(parts, predictors, strict=True)
        ]

    def along(tangent: Array) -> tuple[list[Array], Array]:
        """Rows are independent, so one tangent moves a predictor in all of them at once."""
        moves = []
        for p, start, like in zip(predictors, starts, values, strict=False):
            move = tangent[start : start + p.width]
            move = move[0] if like.ndim == 1 else jnp.expand_dims(move, axes[p.output])
            moves.append(jnp.broadcast_to(move, like.shape))
        curvatures, shared_curvature = product((moves, tangent[starts[-1] :]))
        return by_row(curvatures), shared_curvature

    curvatures, shared_curvature = map_tangents(along, jnp.eye(cut.width, dtype=loss.dtype), program.largest_value)
    return RowDerivatives(loss, by_row(slopes), curvatures, shared_slope, shared_curvature[starts[-1] :])
