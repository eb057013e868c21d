"""Log survival functions, log P(X > x), and log CDFs, log P(X <= x), for censoring and truncation.

Each takes the arguments of its density. Every x is allowed: beyond either end of the support, infinity
included, the result is 0 or -inf with zero derivatives, which is what an open-ended interval needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .arguments import Values, as_floats, jitted
from .elementary import LOG_2, log1m_exp, log_sigmoids, polynomial
from .half_line import log_ratio
from .real_line import gev_to_gumbel, standardize
from .support import SUPPORTS, require
from .tail_areas import gamma_tails, normal_tail, student_tail


class _Tails(NamedTuple):
    """Both tails of a distribution. The compiler drops whichever is not used."""

    logcdf: Array
    logsf: Array


def _with_ends(tails: tuple[Array, Array], interior: Array, side: Array, valid: Array) -> _Tails:
    """Use `tails` in the `interior`; elsewhere x is above the support if side > 0, and below it if not."""
    invalid = require(valid & ~jnp.isnan(side))
    return _Tails(
        jnp.where(interior, tails[0], jnp.where(side > 0, 0.0, -jnp.inf)) + invalid,
        jnp.where(interior, tails[1], jnp.where(side > 0, -jnp.inf, 0.0)) + invalid,
    )


def _symmetric(z: Array, log_tail: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Both tails, given log P(Z > z) for z >= 0."""
    negative = z < 0
    small = log_tail(jnp.where(negative, -z, z))
    large = jnp.log1p(-jnp.exp(small))
    return jnp.where(negative, small, large), jnp.where(negative, large, small)


def _location_scale(standard: Callable[[Array], tuple[Array, Array]], *arguments: Values) -> _Tails:
    x, loc, scale = as_floats(*arguments)
    return _with_ends(standard(standardize(x, loc, scale)), jnp.isfinite(x), x, (scale > 0) & ~jnp.isnan(loc))


def _unit_exponential(log_x: Array) -> tuple[Array, Array]:
    """log(1 - exp(-x)) and -x, given log(x), so that x may underflow or overflow."""
    x = jnp.exp(jnp.where(log_x > 7, 7.0, log_x))  # exp(-exp(7)) is already 0 in float64
    near = x < 0.1
    # log((1 - exp(-x)) / x) = -x / 2 + log(sinh(x / 2) / (x / 2)); at 0.1 the next term is 2e-19.
    square = jnp.square(jnp.where(near, x, 0.0))
    series = log_x - x / 2 + polynomial(square, (0.0, 1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800))
    return jnp.where(near, series, jnp.log1p(-jnp.exp(-jnp.where(near, 1.0, x)))), -jnp.exp(log_x)


def _standard_normal(z: Array) -> tuple[Array, Array]:
    return _symmetric(z, normal_tail)


def _standard_cauchy(z: Array) -> tuple[Array, Array]:
    return _symmetric(z, lambda distance: jnp.log(jnp.arctan2(1.0, distance) / math.pi))


def _standard_laplace(z: Array) -> tuple[Array, Array]:
    return _symmetric(z, lambda distance: -distance - LOG_2)


def _standard_gumbel(z: Array) -> tuple[Array, Array]:
    logsf, logcdf = _unit_exponential(-z)
    return logcdf, logsf


def _student_t(*arguments: Values) -> _Tails:
    x, df, loc, scale = as_floats(*arguments)
    tails = _location_scale(lambda z: _symmetric(z, lambda t: student_tail(t, df)), x, loc, scale)
    return _Tails(*(tail + require(df > 0) for tail in tails))


def _gev(*arguments: Values) -> _Tails:
    x, loc, scale, shape = as_floats(*arguments)
    z = standardize(x, loc, scale)
    reduced, inside = gev_to_gumbel(z, shape)
    valid = (scale > 0) & ~jnp.isnan(loc) & ~jnp.isnan(shape)
    return _with_ends(_standard_gumbel(reduced), inside & jnp.isfinite(x), jnp.where(inside, x, z), valid)


def _log_normal(*arguments: Values) -> _Tails:
    x, loc, scale = as_floats(*arguments)
    tails = _location_scale(_standard_normal, log_ratio(x, jnp.ones((), x.dtype)), loc, scale)
    return _with_ends(tails, SUPPORTS["positive"].contains(x), x, (scale > 0) & ~jnp.isnan(loc))


def _exponential(*arguments: Values) -> _Tails:
    x, rate = as_floats(*arguments)
    interior = SUPPORTS["non_negative"].contains(x)
    logsf = -rate * jnp.where(interior, x, 1.0)
    return _with_ends((log1m_exp(logsf), logsf), interior, x, rate >= 0)


def _weibull(*arguments: Values) -> _Tails:
    x, shape, scale = as_floats(*arguments)
    tails = _unit_exponential(shape * log_ratio(x, scale))
    return _with_ends(tails, SUPPORTS["positive"].contains(x), x, (shape > 0) & (scale > 0))


def _gamma(*arguments: Values) -> _Tails:
    x, shape, rate = as_floats(*arguments)
    interior = SUPPORTS["positive"].contains(rate * x)
    tails = gamma_tails(jnp.where(interior, rate, 1.0) * jnp.where(interior, x, 1.0), shape)
    side = jnp.where(jnp.isinf(x), x, rate * x)
    return _with_ends(tails, interior, side, (shape > 0) & (rate >= 0))


def _poisson(*arguments: Values) -> _Tails:
    y, rate = as_floats(*arguments)
    interior = SUPPORTS["non_negative"].contains(y)
    count = jnp.floor(jnp.where(interior, y, 0.0))
    # At most `count` events by time `rate` means that event number count + 1 comes later.
    arrival = _gamma(rate, count + 1, 1.0)
    # A rate of 0 is a bound that fits reach, so the log CDF gets its Taylor expansion there.
    zero = jnp.where(rate == 0, rate, 0.0)
    expansion = jnp.where(count == 0, zero, jnp.where(count == 1, zero * zero / 2, 0.0))
    return _with_ends((arrival.logsf - expansion, arrival.logcdf), interior, y, rate >= 0)


@jitted
def normal_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log Phi((x - loc) / scale), for the standard normal CDF Phi."""
    return _location_scale(_standard_normal, x, loc, scale).logcdf


@jitted
def normal_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log Phi((loc - x) / scale), for the standard normal CDF Phi."""
    return _location_scale(_standard_normal, x, loc, scale).logsf


@jitted
def logistic_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-log(1 + exp(-z)), with z = (x - loc) / scale."""
    return _location_scale(log_sigmoids, x, loc, scale).logcdf


@jitted
def logistic_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-log(1 + exp(z)), with z = (x - loc) / scale."""
    return _location_scale(log_sigmoids, x, loc, scale).logsf


@jitted
def cauchy_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log(1 / 2 + arctan(z) / pi), with z = (x - loc) / scale."""
    return _location_scale(_standard_cauchy, x, loc, scale).logcdf


@jitted
def cauchy_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log(1 / 2 - arctan(z) / pi), with z = (x - loc) / scale."""
    return _location_scale(_standard_cauchy, x, loc, scale).logsf


@jitted
def laplace_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """z - log(2) for z < 0, and log(1 - exp(-z) / 2) otherwise, with z = (x - loc) / scale."""
    return _location_scale(_standard_laplace, x, loc, scale).logcdf


@jitted
def laplace_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-z - log(2) for z >= 0, and log(1 - exp(z) / 2) otherwise, with z = (x - loc) / scale."""
    return _location_scale(_standard_laplace, x, loc, scale).logsf


@jitted
def gumbel_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """-exp(-z), with z = (x - loc) / scale."""
    return _location_scale(_standard_gumbel, x, loc, scale).logcdf


@jitted
def gumbel_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log(1 - exp(-exp(-z))), with z = (x - loc) / scale."""
    return _location_scale(_standard_gumbel, x, loc, scale).logsf


@jitted
def gev_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0, shape: Values = 0.0) -> Array:
    """-(1 + shape z)**(-1 / shape), with z = (x - loc) / scale."""
    return _gev(x, loc, scale, shape).logcdf


@jitted
def gev_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0, shape: Values = 0.0) -> Array:
    """log(1 - exp(-(1 + shape z)**(-1 / shape))), with z = (x - loc) / scale."""
    return _gev(x, loc, scale, shape).logsf


@jitted
def student_t_logcdf(x: Values, df: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log P(T <= (x - loc) / scale), for Student's T with df degrees of freedom, up to df = inf."""
    return _student_t(x, df, loc, scale).logcdf


@jitted
def student_t_logsf(x: Values, df: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """log P(T > (x - loc) / scale), for Student's T with df degrees of freedom, up to df = inf."""
    return _student_t(x, df, loc, scale).logsf


@jitted
def log_normal_logcdf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """normal_logcdf(log(x), loc, scale)."""
    return _log_normal(x, loc, scale).logcdf


@jitted
def log_normal_logsf(x: Values, loc: Values = 0.0, scale: Values = 1.0) -> Array:
    """normal_logsf(log(x), loc, scale)."""
    return _log_normal(x, loc, scale).logsf


@jitted
def exponential_logcdf(x: Values, rate: Values = 1.0) -> Array:
    """log(1 - exp(-rate x))."""
    return _exponential(x, rate).logcdf


@jitted
def exponential_logsf(x: Values, rate: Values = 1.0) -> Array:
    """-rate x."""
    return _exponential(x, rate).logsf


@jitted
def weibull_logcdf(x: Values, shape: Values, scale: Values = 1.0) -> Array:
    """log(1 - exp(-(x / scale)**shape))."""
    return _weibull(x, shape, scale).logcdf


@jitted
def weibull_logsf(x: Values, shape: Values, scale: Values = 1.0) -> Array:
    """-(x / scale)**shape."""
    return _weibull(x, shape, scale).logsf


@jitted
def gamma_logcdf(x: Values, shape: Values, rate: Values = 1.0) -> Array:
    """log P(shape, rate x), for the regularised lower incomplete gamma function P."""
    return _gamma(x, shape, rate).logcdf


@jitted
def gamma_logsf(x: Values, shape: Values, rate: Values = 1.0) -> Array:
    """log Q(shape, rate x), for the regularised upper incomplete gamma function Q."""
    return _gamma(x, shape, rate).logsf


@jitted
def poisson_logcdf(y: Values, rate: Values) -> Array:
    """log P(Y <= y) = log Q(floor(y) + 1, rate), with Q as in `gamma_logsf`."""
    return _poisson(y, rate).logcdf


@jitted
def poisson_logsf(y: Values, rate: Values) -> Array:
    """log P(Y > y), which leaves out y itself: pass y - 1 for a count recorded as "y or more"."""
    return _poisson(y, rate).logsf
