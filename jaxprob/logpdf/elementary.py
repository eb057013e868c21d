"""Logs and exponentials whose first two derivatives are right at zeros and in far tails.

Wherever `jnp.where` picks between formulas, each formula is exact on a neighbourhood of the switch, and the
unused one is fed a harmless input. `abs`, `maximum` and `clip` would give wrong derivatives at ties.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

LOG_2 = math.log(2)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """c[0] + c[1] x + ..., unrolled, because `jnp.polyval` traces to a loop."""
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def safe_log(x: Array) -> Array:
    """log(x), with zero derivatives where it is -inf."""
    zero = x == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1.0, x)))


def log_power_of_zero(a: Array) -> Array:
    """log(0**a), with 0**0 = 1."""
    return jnp.where(a > 0, -jnp.inf, jnp.where(a < 0, jnp.inf, 0.0))


def xlogy(a: Array, x: Array) -> Array:
    """a log(x), with 0 log(0) = 0. JAX's own has a NaN derivative there."""
    zero = x == 0
    return jnp.where(zero, log_power_of_zero(a), a * jnp.log(jnp.where(zero, 1.0, x)))


def xlog1my(a: Array, x: Array) -> Array:
    """a log(1 - x), with 0 log(0) = 0."""
    one = x == 1
    return jnp.where(one, log_power_of_zero(a), a * jnp.log1p(-jnp.where(one, 0.0, x)))


def times_log(count: Array, log_value: Array) -> Array:
    """count * log_value, with 0 * -inf = 0."""
    return count * jnp.where((count == 0) & (log_value == -jnp.inf), 0.0, log_value)


def log_sigmoids(x: Array) -> tuple[Array, Array]:
    """log(p) and log(1 - p) for p = 1 / (1 + exp(-x)). One exp and one log1p serve all derivatives too."""
    negative = x < 0
    shared = jnp.log1p(jnp.exp(jnp.where(negative, x, -x)))
    return jnp.where(negative, x, 0.0) - shared, jnp.where(negative, 0.0, -x) - shared


def log_add_exp(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)). The second derivative of `jnp.logaddexp` cancels when a and b are far apart."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + jnp.log1p(jnp.exp(jnp.where(low == -jnp.inf, -jnp.inf, low - high)))


def log1m_exp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0."""
    near = x > -LOG_2
    return jnp.where(near, safe_log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(near, -1.0, x))))


def log1p_over(x: Array, k: Array) -> Array:
    """log(1 + k x) / k, which is x at k = 0. Derivatives in k keep their relative accuracy as k -> 0."""
    t = k * x
    # Beyond 0.1 the quotient's second derivative loses two digits at most. Within it, seven terms of
    # log(1 + t) = 2 atanh(t / (2 + t)) leave an error of 1e-15 in the second derivative.
    near = jnp.abs(t) < 0.1
    small = jnp.where(near, t, 0.0)
    inverse = 1 / (2 + small)
    series = inverse * polynomial(jnp.square(small * inverse), [2 / (2 * j + 1) for j in range(7)])
    return jnp.where(near, x * series, jnp.log1p(t) / jnp.where(near, 1.0, k))
