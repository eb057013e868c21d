"""Log probabilities of binary outcomes and counts."""

import jax.numpy as jnp
from jax import Array

from .arguments import Values, as_floats, jitted
from .elementary import log1p_over, log_sigmoids, times_log, xlog1my, xlogy
from .factorials import log_choose, log_factorial, log_rising_excess
from .partials import forward_partials
from .support import SUPPORTS, admit, is_probability, mark, require


@jitted
def bernoulli(y: Values, p: Values) -> Array:
    """y log(p) + (1 - y) log(1 - p), for y in {0, 1}."""
    y, p = as_floats(y, p)
    y, outside = admit(y, "binary")
    return xlogy(y, p) + xlog1my(1 - y, p) + outside + require(is_probability(p))


@jitted
def bernoulli_logit(y: Values, logit: Values) -> Array:
    """`bernoulli` with p = 1 / (1 + exp(-logit)): y logit - log(1 + exp(logit))."""
    y, logit = as_floats(y, logit)
    y, outside = admit(y, "binary")
    return log_sigmoids((2 * y - 1) * logit)[0] + outside


def _admit_successes(y: Array, n: Array) -> tuple[Array, Array]:
    """Return y, and the terms that depend on y and n alone."""
    n = mark(n, "count")
    y, outside = admit(y, "count", also=y <= n)
    return y, log_choose(n, y) + outside + require(SUPPORTS["count"].contains(n))


@jitted
def binomial(y: Values, n: Values, p: Values) -> Array:
    """log C(n, y) + y log(p) + (n - y) log(1 - p), for y successes in n trials."""
    y, n, p = as_floats(y, n, p)
    y, constant = _admit_successes(y, n)
    return xlogy(y, p) + xlog1my(n - y, p) + constant + require(is_probability(p))


@jitted
def binomial_logit(y: Values, n: Values, logit: Values) -> Array:
    """`binomial` with p = 1 / (1 + exp(-logit))."""
    y, n, logit = as_floats(y, n, logit)
    y, constant = _admit_successes(y, n)
    log_success, log_failure = log_sigmoids(logit)
    return times_log(y, log_success) + times_log(n - y, log_failure) + constant


@jitted
def beta_binomial(y: Values, n: Values, a: Values, b: Values) -> Array:
    """log C(n, y) + log B(y + a, n - y + b) - log B(a, b): `binomial` with p drawn from Beta(a, b)."""
    y, n, a, b = as_floats(y, n, a, b)
    y, constant = _admit_successes(y, n)
    return _beta_binomial_kernel(y, n, a, b) + constant + require((a > 0) & (b > 0))


@forward_partials
def _beta_binomial_kernel(y: Array, n: Array, a: Array, b: Array) -> Array:
    # The binomial limit plus a correction that vanishes, so nothing large cancels as a + b grows.
    log_success, log_failure = -jnp.log1p(b / a), -jnp.log1p(a / b)
    correction = log_rising_excess(a, y) + log_rising_excess(b, n - y) - log_rising_excess(a + b, n)
    return y * log_success + (n - y) * log_failure + correction


def _admit_count(y: Array) -> tuple[Array, Array]:
    """Return y, and the terms that depend on y alone."""
    y, outside = admit(y, "count")
    return y, outside - log_factorial(y)


@jitted
def poisson(y: Values, rate: Values) -> Array:
    """y log(rate) - rate - log(y!), for rate >= 0."""
    y, rate = as_floats(y, rate)
    y, constant = _admit_count(y)
    return xlogy(y, rate) - rate + constant + require(rate >= 0)


@jitted
def poisson_log(y: Values, log_rate: Values) -> Array:
    """`poisson` with rate = exp(log_rate)."""
    y, log_rate = as_floats(y, log_rate)
    y, constant = _admit_count(y)
    return times_log(y, log_rate) - jnp.exp(log_rate) + constant


@jitted
def negative_binomial(y: Values, mean: Values, size: Values) -> Array:
    """log C(y + size - 1, y) + size log(q) + y log(1 - q), with q = size / (size + mean).

    The variance is mean + mean**2 / size, and size = inf is `poisson`.
    """
    y, mean, size = as_floats(y, mean, size)
    y, constant = _admit_count(y)
    return _negative_binomial_kernel(y, mean, size) + constant + require((mean >= 0) & (size > 0))


@forward_partials
def _negative_binomial_kernel(y: Array, mean: Array, size: Array) -> Array:
    k = 1 / size
    kernel = xlogy(y, mean) - log1p_over(mean, k) - y * jnp.log1p(k * mean)
    return kernel + log_rising_excess(size, y)


@jitted
def negative_binomial_log(y: Values, log_mean: Values, size: Values) -> Array:
    """`negative_binomial` with mean = exp(log_mean), which may lie far beyond the floating-point range."""
    y, log_mean, size = as_floats(y, log_mean, size)
    y, constant = _admit_count(y)
    return _negative_binomial_log_kernel(y, log_mean, size) + constant + require(size > 0)


@forward_partials
def _negative_binomial_log_kernel(y: Array, log_mean: Array, size: Array) -> Array:
    # Work with the smaller of mean / size and size / mean, written as factor * power, so neither overflows.
    large = log_mean > jnp.log(size)
    factor = jnp.where(large, size, 1 / size)
    power = jnp.exp(jnp.where(large, -log_mean, log_mean))
    log1p_ratio = jnp.log1p(factor * power)
    log_size = jnp.where(large, jnp.log(size), 0.0)
    log_q = log_size - jnp.where(large, log_mean, 0.0) - log1p_ratio
    kernel = jnp.where(large, y * log_size + factor * log_q, times_log(y, log_mean) - log1p_over(power, factor))
    return kernel - y * log1p_ratio + log_rising_excess(size, y)
