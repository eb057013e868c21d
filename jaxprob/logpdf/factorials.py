"""The log gamma function and its ratios, from Stirling's series.

XLA's `lgamma`, `digamma` and `polygamma` also serve negative arguments, at the price of sines and a dozen
powers per element. This one takes two logs, derivatives included, and exposes the series' remainder, which
is what keeps ratios of gamma functions accurate for huge arguments.
"""

import jax.numpy as jnp
from jax import Array, lax

from .elementary import LOG_SQRT_2PI, log1p_over, polynomial

# B(2j) / (2j (2j - 1)) for the Bernoulli numbers B. From x = 8 on, the next term is below 1e-15.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SHIFT = 8.0

# log Gamma(1 + x) = -euler x + sum((-x)**j zeta(j) / j). Up to x = 0.01, the next term is below 1e-20.
_TAYLOR = (
    0.0,
    -0.5772156649015329,
    0.8224670334241132,
    -0.40068563438653143,
    0.27058080842778454,
    -0.207385551028674,
    0.16955717699740822,
    -0.14404989676884614,
    0.12550966952474304,
    -0.11133426586956469,
)


def _leading_terms(x: Array) -> Array:
    return (x - 0.5) * jnp.log(x) - x + LOG_SQRT_2PI


def _series(x: Array) -> Array:
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, _STIRLING)


def _shift_up(x: Array) -> tuple[Array, Array, Array]:
    """Return (x < 8, s, log(Gamma(s) / Gamma(x))), where s is x or x + 8, whichever the series needs."""
    small = x < _SHIFT
    low = jnp.where(small, x, 1.0)
    ends = low * (low + 7)
    product = ends * (ends + 6) * (ends + 10) * (ends + 12)  # x (x + 1) ... (x + 7), paired from the outside
    return small, jnp.where(small, x + _SHIFT, x), jnp.where(small, jnp.log(product), 0.0)


def _log_gamma(x: Array) -> Array:
    _, shifted, log_product = _shift_up(x)
    return _leading_terms(shifted) - log_product + _series(shifted)


def _remainder(x: Array) -> Array:
    """log Gamma(x) less the leading terms of Stirling's series: about 1 / (12 x), and 0 at infinity."""
    small, shifted, log_product = _shift_up(x)
    low = jnp.where(small, x, 1.0)
    steps = _leading_terms(low + _SHIFT) - _leading_terms(low) - log_product
    return _series(shifted) + jnp.where(small, steps, 0.0)


def log_gamma(x: Array) -> Array:
    """log Gamma(x) for x > 0."""
    value = _log_gamma(x)
    # Removing the rounding error at the two roots makes a flat Beta(1, 1) prior exactly 0.
    return value - lax.stop_gradient(jnp.where((x == 1) | (x == 2), value, 0.0))


def log_factorial(count: Array) -> Array:
    """log(count!)."""
    return jnp.where(count <= 1, 0.0, _log_gamma(count + 1))


def log_choose(n: Array, k: Array) -> Array:
    """log(n! / (k! (n - k)!))."""
    return jnp.where((k == 0) | (k == n), 0.0, log_factorial(n) - log_factorial(k) - log_factorial(n - k))


def log_rising_excess(x: Array, steps: Array) -> Array:
    """log(Gamma(x + steps) / (Gamma(x) x**steps)), which falls to 0 like steps (steps - 1) / (2 x).

    No term's derivative in x is of a larger order than the result's, so they hold up to x = inf.
    """
    k = 1 / x
    leading = log1p_over(steps, k) - steps + (steps - 0.5) * jnp.log1p(k * steps)
    # With no steps and a tiny x, two derivatives of size 1 / x would cancel and swamp the caller's terms.
    return jnp.where(steps == 0, 0.0, leading + (_remainder(x + steps) - _remainder(x)))


def log_gamma_1p(x: Array) -> Array:
    """log Gamma(1 + x) for x >= 0, to full relative accuracy near 0."""
    near = x < 0.01
    return jnp.where(near, polynomial(jnp.where(near, x, 0.0), _TAYLOR), _log_gamma(1 + x))
