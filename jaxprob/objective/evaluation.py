"""Evaluating a user's function at given parameters: predictions, and derived quantities with their Jacobians."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.checks import require_finite
from jaxprob.data.table import Table
from jaxprob.objective import runtime
from jaxprob.objective.indexing import require_indices_in_range
from jaxprob.objective.problem import constants_of, to_working
from jaxprob.parameters.structure import Structure
from jaxprob.tracing.trace import trace


def evaluate(
    function: Callable[..., Any], what: str, structure: Structure, leaves: Sequence[np.ndarray], data: Any
) -> Any:
    """`function(params, data)` as NumPy, with the data checked as it is for a fit."""
    table = Table(data)
    traced = trace(function, what, structure, table)
    require_finite(table, traced.entries)
    require_indices_in_range(traced, table, lambda: leaves)
    arguments = (
        list(map(to_working, leaves)),
        [to_working(table[name]) for name in traced.entries],
        constants_of(traced),
    )
    run = runtime.compiled(("call", traced.key), lambda *a: traced.graph.evaluate(traced.known(*a)), *arguments)
    return traced.tree.unflatten([np.array(result) for result in run(*arguments)])


def linearise(function: Callable[[Any], Any], structure: Structure, leaves: Sequence[np.ndarray]) -> tuple[Any, Any]:
    """`function(params)` as NumPy, and its Jacobian, whose last axis runs over all elements."""
    traced = trace(
        lambda params, _: jax.tree.map(lambda v: jnp.asarray(v, float), function(params)), "fn", structure, Table({})
    )

    def both(leaves: list[Array], constants: tuple[Any, ...]) -> tuple[list[Array], list[Array]]:
        def call(point: list[Array]) -> list[Array]:
            return traced.graph.evaluate(traced.known(point, (), constants))

        values = call(leaves)
        return values, [
            jnp.concatenate([part.reshape(*value.shape, -1) for part in parts], axis=-1)
            for value, parts in zip(values, jax.jacrev(call)(leaves), strict=True)
        ]

    arguments = list(map(to_working, leaves)), constants_of(traced)
    results = runtime.compiled(("linearise", traced.key), both, *arguments)(*arguments)
    values, jacobians = (traced.tree.unflatten([np.array(part) for part in parts]) for parts in results)
    return values, jacobians
