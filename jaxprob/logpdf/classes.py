"""Log probabilities of class codes and class counts. Classes run along the last axis."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .arguments import Values, as_floats, jitted
from .elementary import log1m_exp, log_sigmoids, safe_log, times_log, xlogy
from .factorials import log_factorial
from .support import admit, is_simplex, require


def _last_axis(values: Array, name: str) -> int:
    if values.ndim == 0:
        raise ValueError(f"`{name}` must be an array whose last axis runs over the classes, not a scalar.")
    return values.shape[-1]


def _one_hot(code: Array, length: int) -> Array:
    return code[..., None] == jnp.arange(length, dtype=code.dtype)


def _masked_sum(mask: Array, values: Array) -> Array:
    """With a one-hot mask this is a gather, but it fuses, and its derivative needs no scatter."""
    return jnp.sum(jnp.where(mask, values, 0.0), axis=-1)


@jitted
def categorical(y: Values, p: Values) -> Array:
    """log(p[y]), for codes y in 0..C-1 and probabilities p of shape (C,) or (n, C) that sum to 1."""
    y, p = as_floats(y, p)
    classes = _last_axis(p, "p")
    y, outside = admit(y, "count", also=y < classes)
    return safe_log(_masked_sum(_one_hot(y, classes), p)) + outside + require(is_simplex(p))


@jitted
def categorical_logit(y: Values, logits: Values) -> Array:
    """`categorical` with p = softmax(logits): logits[y] - log(sum(exp(logits)))."""
    y, logits = as_floats(y, logits)
    classes = _last_axis(logits, "logits")
    y, outside = admit(y, "count", also=y < classes)
    chosen = _one_hot(y, classes)
    shifted = logits - jnp.max(lax.stop_gradient(logits), axis=-1, keepdims=True)
    own, others = _masked_sum(chosen, shifted), _masked_sum(~chosen, jnp.exp(shifted))
    # Summing the other classes apart keeps 1 - p[y] accurate when it is tiny, as it is near separation.
    leads = own == 0
    power = jnp.exp(jnp.where(leads, -own, own))
    rest = jnp.where(leads, others * power, others - 1 + power)
    return jnp.where(leads, 0.0, own) - jnp.log1p(rest) + outside


def _admit_counts(counts: Array, values: Array, name: str) -> tuple[Array, Array]:
    """Return the counts, and the terms that depend on them alone."""
    if _last_axis(counts, "counts") != _last_axis(values, name):
        raise ValueError(f"`counts` has {counts.shape[-1]} classes but `{name}` has {values.shape[-1]}.")
    counts, outside = admit(counts, "count")
    return counts, log_factorial(jnp.sum(counts, axis=-1)) + jnp.sum(outside - log_factorial(counts), axis=-1)


@jitted
def multinomial(counts: Values, p: Values) -> Array:
    """log(n!) + sum(counts log(p) - log(counts!)), with n = sum(counts)."""
    counts, p = as_floats(counts, p)
    counts, constant = _admit_counts(counts, p, "p")
    return jnp.sum(xlogy(counts, p), axis=-1) + constant + require(is_simplex(p))


@jitted
def multinomial_logit(counts: Values, logits: Values) -> Array:
    """`multinomial` with p = softmax(logits)."""
    counts, logits = as_floats(counts, logits)
    counts, constant = _admit_counts(counts, logits, "logits")
    return jnp.sum(times_log(counts, jax.nn.log_softmax(logits)), axis=-1) + constant


@jitted
def ordered_logistic(y: Values, predictor: Values, cuts: Values) -> Array:
    """log P(y) for codes y in 0..K-1, where logit P(y <= k) = cuts[k] - predictor for K - 1 rising cuts."""
    y, predictor, cuts = as_floats(y, predictor, cuts)
    top = _last_axis(cuts, "cuts")
    y, outside = admit(y, "count", also=y <= top)
    upper, lower = _masked_sum(_one_hot(y, top), cuts), _masked_sum(_one_hot(y - 1, top), cuts)
    # sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u)), in which nothing cancels.
    below_upper = jnp.where(y < top, log_sigmoids(upper - predictor)[0], 0.0)
    above_lower = jnp.where(y > 0, log_sigmoids(predictor - lower)[0], 0.0)
    width = log1m_exp(jnp.where((y > 0) & (y < top), lower - upper, -jnp.inf))
    ordered = jnp.all(cuts[..., 1:] >= cuts[..., :-1], axis=-1)
    return below_upper + above_lower + width + outside + require(ordered)
