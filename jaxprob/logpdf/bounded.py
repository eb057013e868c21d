"""Log densities on an interval or a simplex."""

import jax.numpy as jnp
from jax import Array

from .arguments import Values, as_floats, jitted
from .elementary import xlog1my, xlogy
from .factorials import log_gamma
from .support import admit, exclude, is_simplex, require


@jitted
def uniform(x: Values, low: Values = 0.0, high: Values = 1.0) -> Array:
    """-log(high - low), for low <= x <= high."""
    x, low, high = as_floats(x, low, high)
    return exclude(x, (low <= x) & (x <= high)) - jnp.log(high - low) + require(low < high)


@jitted
def beta(x: Values, a: Values, b: Values) -> Array:
    """(a - 1) log(x) + (b - 1) log(1 - x) - log B(a, b), for 0 <= x <= 1."""
    x, a, b = as_floats(x, a, b)
    x, outside = admit(x, "unit")
    constant = log_gamma(a + b) - log_gamma(a) - log_gamma(b) + require((a > 0) & (b > 0))
    return xlogy(a - 1, x) + xlog1my(b - 1, x) + constant + outside


@jitted
def dirichlet(x: Values, alpha: Values) -> Array:
    """log Gamma(sum(alpha)) + sum((alpha - 1) log(x) - log Gamma(alpha)), for x on the simplex.

    The sums run over the last axis. A scalar alpha is shared by all components.
    """
    x, alpha = as_floats(x, alpha)
    if x.ndim == 0:
        raise ValueError("`x` must be an array whose last axis holds probabilities, not a scalar.")
    alpha = jnp.broadcast_to(alpha, alpha.shape[:-1] + x.shape[-1:])
    x, outside = admit(x, "unit", also=is_simplex(x)[..., None])
    terms = xlogy(alpha - 1, x) - log_gamma(alpha) + outside + require(alpha > 0)
    return jnp.sum(terms, axis=-1) + log_gamma(jnp.sum(alpha, axis=-1))
