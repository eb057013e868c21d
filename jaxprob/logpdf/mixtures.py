"""Ways to combine log densities: mixtures, extra zeros and censoring."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arguments import Values, as_array, as_floats, jitted
from .elementary import log_add_exp, log_sigmoids, safe_log
from .support import admit, exclude, require


def mixture(log_densities: Values, weights: Values) -> Array:
    """log(sum(weights exp(log_densities))) over the components.

    Each argument is an array with the components on its last axis, or a list with one entry per component.
    Weights are used as given, so they may be the yields of an extended likelihood. They may be exactly 0.
    """
    return _mixture(_stack(log_densities), _stack(weights))


def _stack(components: Values) -> Values:
    if isinstance(components, list | tuple):
        return jnp.stack(jnp.broadcast_arrays(*as_floats(*map(as_array, components))), axis=-1)
    return components


@jitted
def _mixture(log_densities: Values, weights: Values) -> Array:
    log_densities, weights = as_floats(log_densities, weights)
    if log_densities.ndim == 0 or weights.shape[-1:] not in ((), log_densities.shape[-1:]):
        raise ValueError(
            f"`log_densities` (shape {log_densities.shape}) and `weights` (shape {weights.shape}) "
            "must both have the components on their last axis."
        )
    absent = weights == 0
    peak = jnp.max(lax.stop_gradient(jnp.where(absent, -jnp.inf, log_densities + jnp.log(weights))), axis=-1)
    peak = jnp.where(jnp.isfinite(peak), peak, 0.0)
    shifted = log_densities - peak[..., None]
    # The weights multiply outside the exp, which gives the right derivative at a weight of 0. That derivative
    # is exp(shifted), and the second is its square, so stop where the square would overflow into 0 * inf.
    ceiling = 0.45 * math.log(np.finfo(shifted.dtype).max)
    terms = weights * jnp.exp(jnp.where(absent & (shifted > ceiling), ceiling, shifted))
    return peak + safe_log(jnp.sum(terms + require(weights >= 0), axis=-1))


@jitted
def zero_inflated(y: Values, log_density: Values, p_zero: Values) -> Array:
    """log(p_zero [y == 0] + (1 - p_zero) exp(log_density)), where `log_density` is evaluated at y."""
    y, log_density, p_zero = as_floats(y, log_density, p_zero)
    return mixture([exclude(y, y == 0), log_density], [p_zero, 1 - p_zero])


@jitted
def zero_inflated_logit(y: Values, log_density: Values, logit_zero: Values) -> Array:
    """`zero_inflated` with p_zero = 1 / (1 + exp(-logit_zero))."""
    y, log_density, logit_zero = as_floats(y, log_density, logit_zero)
    log_zero, log_other = log_sigmoids(logit_zero)
    return log_add_exp(log_zero + exclude(y, y == 0), log_other + log_density)


@jitted
def censored(log_density: Values, log_tail: Values, observed: Values) -> Array:
    """`log_density` where `observed` is 1, and `log_tail` where it is 0.

    Pass a `_logsf` for right censoring and a `_logcdf` for left censoring. The unused term may be infinite,
    but its derivatives must be finite. In this package they are, unless the formula overflows.
    """
    log_density, log_tail, observed = as_floats(log_density, log_tail, observed)
    observed, outside = admit(observed, "binary")
    return jnp.where(observed == 1, log_density, log_tail) + outside
