"""Marginal likelihoods in closed form, which `empirical_bayes` maximises in place of an approximation."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.scipy.special import gammaln

from jaxprob import logpdf
from jaxprob.models.parts import column, linear_predictor


def beta_binomial(params: Any, data: Any) -> Array:
    return logpdf.beta_binomial(column(data, "y"), column(data, "n"), params["a"], params["b"])


def beta_bernoulli(params: Any, data: Any) -> Array:
    ones, rows = data["y"].sum(), len(data["y"])
    orders = gammaln(rows + 1.0) - gammaln(ones + 1.0) - gammaln(rows - ones + 1.0)
    return logpdf.beta_binomial(ones, rows, params["a"], params["b"]) - orders


def dirichlet_categorical(params: Any, data: Any) -> Array:
    """A chain of beta-binomials, each class against those after it, which keeps its digits at a large alpha."""
    counts, alpha = jnp.bincount(data["y"], length=len(params["p"])), params["alpha"] + 0 * params["p"]
    left, rest = jnp.cumsum(counts[::-1])[::-1], jnp.cumsum(alpha[::-1])[::-1]
    orders = gammaln(left[0] + 1.0) - gammaln(counts + 1.0).sum()
    return logpdf.beta_binomial(counts[:-1], left[:-1], alpha[:-1], rest[1:]).sum() - orders


def normal_regression(relative_scale: Callable[[Any], Array]) -> Callable[[Any, Any], Array]:
    """For w ~ N(0, (relative_scale * sigma)**2). It factors the smaller of X'X and XX'."""

    def marginal(params: Any, data: Any) -> Array:
        residual = column(data, "y") - linear_predictor({**params, "w": jnp.zeros_like(params["w"])}, data)
        design, scale = 1.0 * data["X"].reshape(len(residual), -1), relative_scale(params)
        rows, width = design.shape
        if width <= rows:
            scale = jnp.broadcast_to(scale, width)
            factor = jnp.linalg.cholesky(jnp.eye(width) + design.T @ design * scale * scale[:, None])
            mode = cho_solve((factor, True), scale * (residual @ design))
            squares = jnp.sum((residual - design @ (scale * mode)) ** 2) + mode @ mode
        else:
            kernel = design * scale**2 @ design.T if jnp.ndim(scale) else scale**2 * (design @ design.T)
            factor = jnp.linalg.cholesky(jnp.eye(rows) + kernel)
            squares = residual @ cho_solve((factor, True), residual)
        variance = params["sigma"] ** 2
        return -(rows * jnp.log(2 * jnp.pi * variance) + squares / variance) / 2 - jnp.log(jnp.diag(factor)).sum()

    return marginal
