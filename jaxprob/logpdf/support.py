"""Where a density is defined: -inf for a value outside the support, NaN for an invalid parameter.

Both verdicts are terms added to the formula, which is itself evaluated at a harmless stand-in. Derivatives
then stay finite, so a row that a mixture or a `where` discards cannot poison the gradient with 0 * NaN.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

MARK_PREFIX = "jaxprob:"

# How far a sum of probabilities may be from 1, or a matrix from symmetry: wide enough for numbers that
# were computed in float32 or printed to six decimals.
TOLERANCE = 1e-4


class Support(NamedTuple):
    """A set of values: its name in an error message, and an elementwise test for NumPy or JAX arrays."""

    description: str
    contains: Callable[[Any], Any]


SUPPORTS: dict[str, Support] = {
    "binary": Support("0 or 1", lambda v: (v == 0) | (v == 1)),
    # `v % 1` would be a slow library call in XLA, and warns about infinity in NumPy.
    "count": Support("a count (0, 1, 2, ...)", lambda v: (v >= 0) & (v < math.inf) & ((v * 1.0).round() == v)),
    "non_negative": Support("a finite number that is 0 or more", lambda v: (v >= 0) & (v < math.inf)),
    "positive": Support("a finite number above 0", lambda v: (v > 0) & (v < math.inf)),
    "real": Support("a finite number", lambda v: abs(v) < math.inf),
    "unit": Support("a number from 0 to 1", lambda v: (v >= 0) & (v <= 1)),
}

_STAND_INS = {"binary": 0.0, "count": 0.0, "non_negative": 1.0, "positive": 1.0, "real": 0.0, "unit": 0.5}


def mark(value: Array, key: str) -> Array:
    """Label `value` in the jaxpr with its support, so that input checks can name the row at fault."""
    marked: Array = checkpoint_name(value, MARK_PREFIX + key)  # type: ignore[no-untyped-call,unused-ignore]
    return marked


def admit(value: Array, key: str, also: Array | None = None) -> tuple[Array, Array]:
    """Return `value` with stand-ins outside `SUPPORTS[key]`, and the term to add to the log density.

    `also` is a further condition that depends on the parameters, such as `y <= n`.
    """
    value = mark(value, key)
    inside = SUPPORTS[key].contains(value)
    if also is not None:
        inside &= also
    return jnp.where(inside, value, _STAND_INS[key]), exclude(value, inside)


def exclude(value: Array, inside: Array) -> Array:
    """0 where `inside`, NaN where `value` is NaN, and -inf elsewhere."""
    return jnp.where(inside, 0.0, jnp.where(jnp.isnan(value), jnp.nan, -jnp.inf))


def require(valid: Array) -> Array:
    """0 where the parameters are `valid`, and NaN elsewhere."""
    return jnp.where(valid, 0.0, jnp.nan)


def is_probability(p: Array) -> Array:
    """Whether each element lies in [0, 1]."""
    inside: Array = SUPPORTS["unit"].contains(p)
    return inside


def is_simplex(p: Array) -> Array:
    """Whether the last axis holds probabilities that sum to 1."""
    return jnp.all(p >= 0, axis=-1) & (jnp.abs(jnp.sum(p, axis=-1) - 1) <= TOLERANCE)
