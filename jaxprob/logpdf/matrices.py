"""Log densities that involve a covariance or correlation matrix on the last two axes."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from .arguments import Values, as_floats, jitted
from .elementary import LOG_SQRT_2PI
from .factorials import log_gamma
from .support import TOLERANCE, exclude, require


def _order(matrix: Array, name: str) -> int:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"`{name}` must be square in its last two axes, but has shape {matrix.shape}.")
    return matrix.shape[-1]


def _diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), matrix, 0.0), axis=-1)


def _is_symmetric(matrix: Array) -> Array:
    """`cholesky` symmetrises its input, which would hide a Cholesky factor passed by mistake."""
    spread = jnp.sqrt(_diagonal(matrix))
    allowed = TOLERANCE * spread[..., :, None] * spread[..., None, :]
    return jnp.all(jnp.abs(matrix - matrix.mT) <= allowed, axis=(-2, -1))


def _half_log_determinant(factor: Array) -> Array:
    return jnp.sum(jnp.log(_diagonal(factor)), axis=-1)


@jitted
def multivariate_normal(x: Values, mean: Values, covariance: Values) -> Array:
    """-(r' inverse(covariance) r + log det(2 pi covariance)) / 2, with r = x - mean on the last axis."""
    x, mean, covariance = as_floats(x, mean, covariance)
    order, residual = _order(covariance, "covariance"), x - mean
    if residual.shape[-1:] != (order,):
        raise ValueError(f"`x - mean` has shape {residual.shape}, but `covariance` is {order} by {order}.")
    factor = jnp.linalg.cholesky(covariance)
    if residual.shape[:-1] == factor.shape[:-2]:
        z = solve_triangular(factor, residual[..., None], lower=True)[..., 0]
    else:  # many rows share a matrix, so invert it once
        identity = jnp.broadcast_to(jnp.eye(order, dtype=factor.dtype), factor.shape)
        inverse = solve_triangular(factor, identity, lower=True)
        z = jnp.einsum("...j,...ij->...i", residual, inverse, precision=lax.Precision.HIGHEST)
    constant = _half_log_determinant(factor) + order * LOG_SQRT_2PI + require(_is_symmetric(covariance))
    return -0.5 * jnp.sum(z * z, axis=-1) - constant


@jitted
def lkj(correlation_matrix: Values, eta: Values = 1.0) -> Array:
    """(eta - 1) log det(R) - log(c), a density over the entries above the diagonal of a K by K matrix R.

    c is the product over k = 1..K-1 of pi**(k / 2) Gamma(eta + (K - 1 - k) / 2) / Gamma(eta + (K - 1) / 2).
    """
    matrix, eta = as_floats(correlation_matrix, eta)
    order = _order(matrix, "correlation_matrix")
    definite = jnp.isfinite(_half_log_determinant(jnp.linalg.cholesky(lax.stop_gradient(matrix))))
    inside = definite & _is_symmetric(matrix) & jnp.all(jnp.abs(_diagonal(matrix) - 1) <= TOLERANCE, axis=-1)
    factor = jnp.linalg.cholesky(jnp.where(inside[..., None, None], matrix, jnp.eye(order, dtype=eta.dtype)))
    gammas = log_gamma(eta[..., None] + jnp.arange(order, dtype=eta.dtype) / 2)
    log_c = jnp.sum(gammas - gammas[..., -1:], axis=-1) + order * (order - 1) / 4 * math.log(math.pi)
    outside = exclude(jnp.sum(jnp.abs(matrix), axis=(-2, -1)), inside)
    return 2 * (eta - 1) * _half_log_determinant(factor) - log_c + outside + require(eta > 0)
