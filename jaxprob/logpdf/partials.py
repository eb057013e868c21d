"""Cheaper derivatives for long elementwise formulas."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


def forward_partials(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Differentiate an elementwise `formula` as sum(partial * tangent), each partial found in forward mode.

    Plain reverse mode stores every intermediate, and sums over the rows at each use of a shared parameter.
    This leaves one product and one sum per argument, which halves the time of a negative binomial Hessian.
    """

    def partial(index: int, primals: tuple[Array, ...]) -> Array:
        def along(value: Array) -> Array:
            return formula(*primals[:index], value, *primals[index + 1 :])

        slope: Array = jax.jvp(along, (primals[index],), (jnp.ones_like(primals[index]),))[1]
        return slope

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        value = formula(*primals)
        terms = (partial(i, primals) * t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
        return value, sum(terms, jnp.zeros_like(value))

    wrapped = jax.custom_jvp(formula)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
