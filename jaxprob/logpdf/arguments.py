"""How the arguments of a density become JAX arrays of one floating type."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Values: TypeAlias = ArrayLike | Sequence[Any]
P = ParamSpec("P")


def jitted(function: Callable[P, Array]) -> Callable[P, Array]:
    """Apply `jax.jit`, so that a likelihood traced again reuses this function's trace."""
    compiled = jax.jit(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Array:
        result: Array = compiled(*map(as_array, args), **{k: as_array(v) for k, v in kwargs.items()})
        return result

    return call


def as_array(value: Any) -> Any:
    """Make one `jit` argument of a list or a column; left alone, a list is traced number by number."""
    if isinstance(value, Array | np.ndarray | np.generic | float):
        return value
    if isinstance(value, int):
        return float(value)  # a Python int may not fit in int32
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    return np.asarray(value)


def as_floats(*values: Any) -> tuple[Array, ...]:
    """Cast to the common floating type: at least float32, and JAX's default if none is a float array."""
    dtype = jnp.promote_types(jnp.result_type(float, *values), jnp.float32)
    return tuple(jnp.asarray(value, dtype) for value in values)
