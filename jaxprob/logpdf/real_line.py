"""Log densities of location-scale families. Throughout, z = (x - loc) / scale."""

import math

import jax.numpy as jnp
from jax import Array

from .arguments import Values, as_floats, jitted
from .elementary import LOG_2, LOG_SQRT_2PI, log1p_over, log_sigmoids
from .factorials import log_rising_excess
from .partials import forward_partials
from .support import admit, exclude, require


def _log_scale(scale: Array) -> Array:
    return jnp.log(scale) + require(scale > 0)


@jitted
def normal(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-z**2 / 2 - log(scale) - log(2 pi) / 2, with z = (x - loc) / scale."""
    x, loc, scale = as_floats(x, loc, scale)
    # The fitter recognises Gaussian models by this trace being a plain polynomial in x and loc.
    z = (x - loc) / scale
    return -0.5 * z * z - (jnp.log(scale) + LOG_SQRT_2PI)


@jitted
def student_t(x: Values, df: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-(df + 1) / 2 log(1 + z**2 / df) - log(scale sqrt(df) B(df / 2, 1 / 2)); df = inf is `normal`."""
    x, df, loc, scale = as_floats(x, df, loc, scale)
    x, outside = admit(x, "real")
    return _standard_student_t((x - loc) / scale, df) + (require(df > 0) - _log_scale(scale)) + outside


@forward_partials
def _standard_student_t(z: Array, df: Array) -> Array:
    # Out here 1 + z**2 / df is z**2 / df, whose derivatives would overflow as the scale nears its bound of 0.
    far = jnp.abs(z) > 1e9 * jnp.sqrt(df)
    far_df = jnp.where(jnp.isinf(df), 1.0, df)
    power_law = (far_df + 1) * (jnp.log(jnp.where(far, jnp.abs(z), 1.0)) - 0.5 * jnp.log(far_df))
    square, k = jnp.square(jnp.where(far, 0.0, z)), 1 / df
    constant = log_rising_excess(df / 2, jnp.full((), 0.5, df.dtype)) - LOG_SQRT_2PI
    return constant - jnp.where(far, power_law, 0.5 * (log1p_over(square, k) + jnp.log1p(k * square)))


@jitted
def cauchy(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-log(1 + z**2) - log(pi scale), with z = (x - loc) / scale."""
    x, loc, scale = as_floats(x, loc, scale)
    return -jnp.log1p(jnp.square((x - loc) / scale)) - (_log_scale(scale) + math.log(math.pi))


@jitted
def laplace(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-|x - loc| / scale - log(2 scale). It has a kink, and so no derivative, at x = loc."""
    x, loc, scale = as_floats(x, loc, scale)
    # The fitter finds the kink by this plain `abs`.
    return -jnp.abs(x - loc) / scale - (jnp.log(scale) + LOG_2)


@jitted
def logistic(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-z - 2 log(1 + exp(-z)) - log(scale), with z = (x - loc) / scale."""
    x, loc, scale = as_floats(x, loc, scale)
    log_below, log_above = log_sigmoids((x - loc) / scale)
    return log_below + log_above - _log_scale(scale)


@jitted
def gumbel(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-z - exp(-z) - log(scale), with z = (x - loc) / scale: the distribution of maxima."""
    x, loc, scale = as_floats(x, loc, scale)
    _, outside = admit(x, "real")
    z = standardize(x, loc, scale)
    return -z - jnp.exp(-z) - _log_scale(scale) + outside


@jitted
def gev(x: Values, loc: Values = 0.0, scale: Values = 1.0, shape: Values = 0.0) -> Array:
    """The generalised extreme value density, whose CDF is exp(-(1 + shape z)**(-1 / shape)).

    The support is 1 + shape z > 0, and shape = 0 is `gumbel`. SciPy's `c` is -shape.
    """
    x, loc, scale, shape = as_floats(x, loc, scale, shape)
    _, outside = admit(x, "real")
    reduced, inside = gev_to_gumbel(standardize(x, loc, scale), shape)
    return -(1 + shape) * reduced - jnp.exp(-reduced) - _log_scale(scale) + outside + exclude(x, inside)


def standardize(x: Array, loc: Array, scale: Array) -> Array:
    """(x - loc) / scale, with 0 standing in where x is infinite."""
    return (jnp.where(jnp.isinf(x), loc, x) - loc) / scale


def gev_to_gumbel(z: Array, shape: Array) -> tuple[Array, Array]:
    """Return the Gumbel variate with the same CDF as z (0 outside the support), and whether z is inside."""
    inside = ~(shape * z <= -1)  # a NaN counts as inside, so that it reaches the result
    return log1p_over(jnp.where(inside, z, 0.0), shape), inside
