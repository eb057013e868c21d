"""Marginal likelihoods in closed form, which `empirical_bayes` maximises in place of an approximation."""

from collections.abc import Callable
from dataclasses import dataclass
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


class DirichletCategorical:
    def __call__(self, params: Any, data: Any) -> Array:
        """A chain of beta-binomials, each class against those after it, which keeps its digits at a large alpha."""
        counts, alpha = jnp.bincount(data["y"], length=len(params["p"])), params["alpha"] + 0 * params["p"]
        left, rest = jnp.cumsum(counts[::-1])[::-1], jnp.cumsum(alpha[::-1])[::-1]
        orders = gammaln(left[0] + 1.0) - gammaln(counts + 1.0).sum()
        return logpdf.beta_binomial(counts[:-1], left[:-1], alpha[:-1], rest[1:]).sum() - orders

    def conditional(self, params: Any, data: Any) -> tuple[Array, Array]:
        """The mode, and the variances that its curvature gives."""
        excess = jnp.maximum(jnp.bincount(data["y"], length=len(params["p"])) + params["alpha"] - 1, 0)
        mode = excess / excess.sum()
        return mode, mode * (1 - mode) / excess.sum()


@dataclass(frozen=True)
class NormalRegression:
    """For w ~ N(0, (relative_scale * sigma)**2). It factors the smaller of X'X and XX'."""

    relative_scale: Callable[[Any], Array]

    def __call__(self, params: Any, data: Any) -> Array:
        residual, design, scale, factor = self._parts(params, data)
        if len(factor) == design.shape[1]:
            mode = cho_solve((factor, True), scale * (residual @ design))
            squares = jnp.sum((residual - design @ (scale * mode)) ** 2) + mode @ mode
        else:
            squares = residual @ cho_solve((factor, True), residual)
        variance = params["sigma"] ** 2
        constant = len(residual) * jnp.log(2 * jnp.pi * variance)
        return -(constant + squares / variance) / 2 - jnp.log(jnp.diag(factor)).sum()

    def conditional(self, params: Any, data: Any) -> tuple[Array, Array]:
        """The mode of w, and its variances."""
        residual, design, scale, factor = self._parts(params, data)
        if len(factor) == design.shape[1]:
            inverse = cho_solve((factor, True), jnp.eye(len(factor)))
            mode, shares = inverse @ (scale * (residual @ design)), jnp.diag(inverse)
        else:
            solved = cho_solve((factor, True), design * scale)
            mode, shares = residual @ solved, 1 - (design * scale * solved).sum(axis=0)
        return scale * mode, (scale * params["sigma"]) ** 2 * shares

    def _parts(self, params: Any, data: Any) -> tuple[Array, Array, Array, Array]:
        residual = column(data, "y") - linear_predictor({**params, "w": jnp.zeros_like(params["w"])}, data)
        design, scale = 1.0 * data["X"].reshape(len(residual), -1), self.relative_scale(params)
        if design.shape[1] <= len(design):
            gram = design.T @ design * jnp.outer(scale, scale)
        else:
            gram = design * scale**2 @ design.T if jnp.ndim(scale) else scale**2 * (design @ design.T)
        return residual, design, scale, jnp.linalg.cholesky(jnp.eye(len(gram)) + gram)
