"""Log tail areas of the standard normal, gamma and Student distributions.

JAX's `gammainc` and `betainc` underflow in far tails and lack derivatives in their shape parameters, and the
second derivative of `log_ndtr` cancels. Here a tail is the density at its edge times a well-scaled integral,
taken by a fixed rule. There are no loops, so every mode of differentiation works, to any order.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .elementary import LOG_2, LOG_SQRT_2PI, log1m_exp, log1p_over, polynomial
from .factorials import log_gamma, log_gamma_1p
from .real_line import student_t

# The trapezoid rule after s = exp(v - exp(-v)), for integrands on (0, inf) that decay on a scale of about 1.
# The nodes run from 1e-18 to 70, and the step gives an error near 1e-15 for a Gaussian or an exponential.
_STEP, _FIRST, _LAST = 0.125, -29, 34

# The gamma series is used below this. Its 24th term is then below 1e-16, and it cancels one digit at most.
_SERIES_END, _SERIES_TERMS = 2.0, 24

# From here on Student's tail is light enough for the rule without a change of variable.
_LIGHT_DF = 50.0


def _rule(width: Array) -> tuple[Array, Array]:
    """Nodes and weights on a new last axis. The integral does not depend on `width`, so it is held fixed."""
    v = _STEP * np.arange(_FIRST, _LAST + 1)
    nodes = np.exp(v - np.exp(-v))
    weights = _STEP * nodes * (1 + np.exp(-v))
    width = lax.stop_gradient(width)[..., None]
    return width * jnp.asarray(nodes, width.dtype), width * jnp.asarray(weights, width.dtype)


def _log_integral(log_integrand: Array, weights: Array) -> Array:
    return jnp.log(jnp.sum(weights * jnp.exp(log_integrand), axis=-1))


def normal_tail(z: Array) -> Array:
    """log P(Z > z) for z >= 0."""
    # The switch is where ten terms of the asymptotic series reach the precision of the type.
    far = z > (15.0 if z.dtype == jnp.float64 else 6.0)
    big = jnp.where(far, z, 15.0)
    odd_factorials = [(-1.0) ** j * math.prod(range(1, 2 * j, 2)) for j in range(10)]
    mills_ratio = polynomial(jnp.square(1 / big), odd_factorials) / big
    area = jnp.where(far, mills_ratio, 0.5 * lax.erfc(jnp.where(far, 0.0, z) * math.sqrt(0.5)))
    return jnp.log(area) - jnp.where(far, 0.5 * z * z + LOG_SQRT_2PI, 0.0)


def gamma_tails(x: Array, shape: Array) -> tuple[Array, Array]:
    """log P(X <= x) and log P(X > x) for x > 0 and rate 1."""
    small = x < _SERIES_END
    series = _gamma_by_series(jnp.where(small, x, 1.0), shape)
    integral = _gamma_by_integral(jnp.where(small, _SERIES_END, x), shape)
    return jnp.where(small, series[0], integral[0]), jnp.where(small, series[1], integral[1])


def _gamma_by_series(x: Array, shape: Array) -> tuple[Array, Array]:
    """P = x**shape / Gamma(shape + 1) (1 + shape sum((-x)**n / (n! (shape + n)))), over n >= 1."""
    n = jnp.arange(1, _SERIES_TERMS + 1, dtype=x.dtype)
    factors = jnp.asarray([(-1) ** j / math.factorial(j) for j in range(1, _SERIES_TERMS + 1)], x.dtype)
    log_x = jnp.log(x)
    terms = factors * jnp.exp(n * log_x[..., None]) / (shape[..., None] + n)
    rest = jnp.log1p(shape * jnp.sum(terms, axis=-1)) - log_gamma_1p(shape)
    lower = shape * log_x + rest
    # A power, unlike exp(shape log(x)), has an exact second derivative at shape = 1 and a tiny x.
    direct = (lower < -LOG_2) & (x < 1)
    area = jnp.where(direct, x, 0.5) ** shape * jnp.exp(jnp.where(direct, rest, -1.0))
    return lower, jnp.where(direct, jnp.log1p(-area), log1m_exp(lower))


def _gamma_by_integral(x: Array, shape: Array) -> tuple[Array, Array]:
    """Integrate over t = x exp(+-s), away from the mode; the other tail is the complement."""
    above = x >= shape
    nodes, weights = _rule(1 / (jnp.abs(x - shape) + jnp.sqrt(x)))
    # Above the mode the integrand falls like exp(-exp(s)), too sharply for the rule, so space the nodes in t.
    s = jnp.where(above[..., None], jnp.log1p(nodes), -nodes)
    weights = jnp.where(above[..., None], weights / (1 + nodes), weights)
    log_integrand = shape[..., None] * s - x[..., None] * jnp.expm1(s)
    tail = shape * jnp.log(x) - x - log_gamma(shape) + _log_integral(log_integrand, weights)
    complement = log1m_exp(tail)
    return jnp.where(above, complement, tail), jnp.where(above, tail, complement)


def student_tail(z: Array, df: Array) -> Array:
    """log P(T > z) for z >= 0."""
    light = df >= _LIGHT_DF
    ratio_light = _light_student_ratio(z, 1 / jnp.where(light, df, _LIGHT_DF))
    ratio_heavy = _heavy_student_ratio(z, jnp.where(light, _LIGHT_DF, df))
    return student_t(z, df) + jnp.where(light, ratio_light, ratio_heavy)


def _light_student_ratio(z: Array, k: Array) -> Array:
    """log(tail / density), integrating over t = z + spread s. It is smooth in k = 1 / df through 0."""
    spread = jnp.sqrt(1 + k * z * z)
    slope = z / spread
    s, weights = _rule(1 / (1 + slope))
    growth, k = s * (2 * slope[..., None] + s), k[..., None]
    return jnp.log(spread) + _log_integral(-0.5 * (1 + k) * log1p_over(growth, k), weights)


def _heavy_student_ratio(z: Array, df: Array) -> Array:
    """log(tail / density) over t = sqrt(df) sinh(u + s), which turns the power law into cosh(u + s)**-df."""
    radius = jnp.sqrt(df + z * z)
    tanh = z / radius
    s, weights = _rule(1 / (df * tanh + jnp.minimum(df, jnp.sqrt(df)) * (1 - tanh)))
    log_cosh_ratio = s + jnp.log1p(0.5 * (1 - tanh[..., None]) * jnp.expm1(-2 * s))
    return jnp.log(radius) + _log_integral(-df[..., None] * log_cosh_ratio, weights)
