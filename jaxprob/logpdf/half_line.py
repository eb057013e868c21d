"""Log densities of positive quantities."""

import jax.numpy as jnp
from jax import Array

from .arguments import Values, as_floats, jitted
from .elementary import LOG_2, log_power_of_zero, safe_log, xlogy
from .factorials import log_gamma
from .real_line import cauchy, normal
from .support import SUPPORTS, admit, require


@jitted
def half_normal(x: Values, scale: Values = 1.0) -> Array:
    """log(2) + normal(x, 0, scale), for x >= 0."""
    x, scale = as_floats(x, scale)
    x, outside = admit(x, "non_negative")
    return normal(x, 0.0, scale) + LOG_2 + outside


@jitted
def half_cauchy(x: Values, scale: Values = 1.0) -> Array:
    """log(2) + cauchy(x, 0, scale), for x >= 0."""
    x, scale = as_floats(x, scale)
    x, outside = admit(x, "non_negative")
    return cauchy(x, 0.0, scale) + LOG_2 + outside


@jitted
def log_normal(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """normal(log(x), loc, scale) - log(x), for x > 0."""
    x, loc, scale = as_floats(x, loc, scale)
    x, outside = admit(x, "positive")
    log_x = jnp.log(x)
    return normal(log_x, loc, scale) - log_x + outside


@jitted
def exponential(x: Values, rate: Values = 1.0) -> Array:
    """log(rate) - rate x, for x >= 0."""
    x, rate = as_floats(x, rate)
    x, outside = admit(x, "non_negative")
    return safe_log(rate) - rate * x + outside


@jitted
def gamma(x: Values, shape: Values, rate: Values = 1.0) -> Array:
    """shape log(rate) + (shape - 1) log(x) - rate x - log Gamma(shape), for x >= 0."""
    x, shape, rate = as_floats(x, shape, rate)
    x, outside = admit(x, "non_negative")
    constant = xlogy(shape, rate) - log_gamma(shape) + require(shape > 0)
    return xlogy(shape - 1, x) - rate * x + constant + outside


@jitted
def inverse_gamma(x: Values, shape: Values, scale: Values = 1.0) -> Array:
    """shape log(scale) - (shape + 1) log(x) - scale / x - log Gamma(shape), for x > 0."""
    x, shape, scale = as_floats(x, shape, scale)
    x, outside = admit(x, "positive")
    constant = shape * jnp.log(scale) - log_gamma(shape) + require((shape > 0) & (scale > 0))
    return -(shape + 1) * jnp.log(x) - scale / x + constant + outside


@jitted
def weibull(x: Values, shape: Values, scale: Values = 1.0) -> Array:
    """log(shape / scale) + (shape - 1) log(x / scale) - (x / scale)**shape, for x >= 0."""
    x, shape, scale = as_floats(x, shape, scale)
    _, outside = admit(x, "non_negative")
    log_z = log_ratio(x, scale)
    kernel = (shape - 1) * log_z - jnp.exp(shape * log_z)
    at_zero = log_power_of_zero(shape - 1) - jnp.where(shape == 1, jnp.where(x == 0, x, 0.0) / scale, 0.0)
    constant = jnp.log(shape) - jnp.log(scale) + require((shape > 0) & (scale > 0))
    return jnp.where(x == 0, at_zero, kernel) + constant + outside


def log_ratio(x: Array, scale: Array) -> Array:
    """log(x / scale), with 0 standing in unless 0 < x < inf.

    A density and its tails call this on the same inputs, so XLA computes it once for a censored likelihood.
    """
    interior = SUPPORTS["positive"].contains(x)
    return jnp.where(interior, jnp.log(jnp.where(interior, x, 1.0)) - jnp.log(scale), 0.0)
