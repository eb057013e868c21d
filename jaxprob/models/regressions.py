"""Regressions. Each reads `X`, `y` and an optional `offset`, and never puts a prior on the intercept `b`.

With a `formula`, such as "claims ~ age + C(region) + offset(log(years))", it builds those three from a frame.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from jaxprob import logpdf
from jaxprob.data.classes import Classes
from jaxprob.model import Model
from jaxprob.models.conjugate import NormalRegression
from jaxprob.models.parts import built_in, coefficients, column, draw_poisson, linear_predictor, read_formula
from jaxprob.models.penalties import coefficient_prior, standardised
from jaxprob.parameters.specs import positive
from jaxprob.priors import CoefficientPrior, Normal


@built_in
def linear_regression(
    formula: str | None = None,
    *,
    prior: CoefficientPrior | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Model:
    """y ~ N(X w + b, sigma**2). The MLE is least squares, with sigma**2 = RSS / n."""
    formulas, intercept = read_formula(formula, intercept)
    return Model(
        lambda params, data: logpdf.normal(column(data, "y"), linear_predictor(params, data), params["sigma"]),
        lambda data: {**coefficients(data, intercept), "sigma": positive()},
        predict=linear_predictor,
        simulate=_draw_normal,
        formulas=formulas,
        notes=_unbiased_variance,
        marginal=NormalRegression(lambda params: params["scale"] / params["sigma"])
        if isinstance(prior, Normal) and not standardize
        else None,
        **coefficient_prior(prior, standardize, lambda params, predictor: jnp.ones_like(predictor)),
    )


@built_in
def ridge(lam: float = 1.0, *, formula: str | None = None, intercept: bool = True, standardize: bool = False) -> Model:
    """Its MAP minimises sum((y - X w - b)**2) + lam * sum(w**2): the prior is w ~ N(0, sigma**2 / lam)."""
    model = _penalised(
        lambda w, sigma, lam: logpdf.normal(w, 0.0, sigma / jnp.sqrt(lam)), lam, formula, intercept, standardize
    )
    return (
        model
        if standardize
        else dataclasses.replace(model, marginal=NormalRegression(lambda params: params["lam"] ** -0.5))
    )


@built_in
def lasso(lam: float = 1.0, *, formula: str | None = None, intercept: bool = True, standardize: bool = False) -> Model:
    """Its MAP minimises sum((y - X w - b)**2) + lam * sum(|w|): the prior is Laplace, with scale 2 sigma**2 / lam."""
    return _penalised(
        lambda w, sigma, lam: logpdf.laplace(w, 0.0, 2 * sigma**2 / lam), lam, formula, intercept, standardize
    )


def _penalised(
    density: Callable[[Array, Array, Array], Array], lam: float, formula: str | None, intercept: bool, standardize: bool
) -> Model:
    def log_density(w: Array, params: Any) -> Array:
        is_flat = params["lam"] == 0
        return jnp.where(is_flat, 0.0, density(w, params["sigma"], jnp.where(is_flat, 1.0, params["lam"])))

    model = linear_regression(formula, intercept=intercept)
    return dataclasses.replace(
        model, hyper={"lam": positive(init=lam)}, penalised=True, latent="w", **standardised(log_density, standardize)
    )


@built_in
def logistic_regression(
    formula: str | None = None,
    *,
    prior: CoefficientPrior | None = None,
    intercept: bool = True,
    standardize: bool = False,
    classes: Sequence[Any] | None = None,
) -> Model:
    """P(y is the last of two classes) = 1 / (1 + exp(-(X w + b)))."""
    formulas, intercept = read_formula(formula, intercept)
    return Model(
        lambda params, data: logpdf.bernoulli_logit(data["y"], linear_predictor(params, data)),
        lambda data: coefficients(data, intercept),
        predict=lambda params, data: jax.nn.sigmoid(linear_predictor(params, data)),
        simulate=lambda key, params, data: {
            "y": 1 * random.bernoulli(key, jax.nn.sigmoid(linear_predictor(params, data)))
        },
        formulas=formulas,
        classes=Classes("y", classes, count=2),
        **coefficient_prior(
            prior, standardize, lambda params, predictor: jax.nn.sigmoid(predictor) * jax.nn.sigmoid(-predictor)
        ),
    )


@built_in
def softmax_regression(
    formula: str | None = None,
    *,
    prior: CoefficientPrior | None = None,
    intercept: bool = True,
    standardize: bool = False,
    classes: Sequence[Any] | None = None,
) -> Model:
    """P(y = k) = softmax(X w + b)[k], with `w` of shape (d, C).

    The first class is the reference, held at zero wherever no prior identifies it.
    """
    formulas, intercept = read_formula(formula, intercept)
    return Model(
        lambda params, data: logpdf.categorical_logit(data["y"], linear_predictor(params, data)),
        lambda data: coefficients(data, intercept, data.classes),
        predict=lambda params, data: jax.nn.softmax(linear_predictor(params, data)),
        simulate=lambda key, params, data: {"y": random.categorical(key, linear_predictor(params, data))},
        formulas=formulas,
        classes=Classes("y", classes),
        **coefficient_prior(prior, standardize, _class_covariance),
    )


@built_in
def poisson_regression(
    formula: str | None = None,
    *,
    prior: CoefficientPrior | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Model:
    """y ~ Poisson(exp(X w + b))."""
    formulas, intercept = read_formula(formula, intercept)
    return Model(
        lambda params, data: logpdf.poisson_log(column(data, "y"), linear_predictor(params, data)),
        lambda data: coefficients(data, intercept),
        predict=_exponential_mean,
        simulate=lambda key, params, data: {"y": draw_poisson(key, _exponential_mean(params, data))},
        formulas=formulas,
        **coefficient_prior(prior, standardize, lambda params, predictor: jnp.exp(predictor)),
    )


@built_in
def negative_binomial_regression(
    formula: str | None = None,
    *,
    prior: CoefficientPrior | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Model:
    """Counts with mean m = exp(X w + b) and variance m + m**2 / size. Poisson data give size = inf."""

    def log_likelihood(params: Any, data: Any) -> Array:
        return logpdf.negative_binomial_log(column(data, "y"), linear_predictor(params, data), params["size"])

    formulas, intercept = read_formula(formula, intercept)
    return Model(
        log_likelihood,
        lambda data: {**coefficients(data, intercept), "size": positive()},
        predict=_exponential_mean,
        simulate=_draw_negative_binomial,
        formulas=formulas,
        **coefficient_prior(
            prior, standardize, lambda params, predictor: 1 / (jnp.exp(-predictor) + 1 / params["size"])
        ),
    )


def _class_covariance(params: Any, predictor: Array) -> Array:
    p = jax.nn.softmax(predictor)[:, 1:]
    return p[:, :, None] * (jnp.eye(p.shape[1]) - p[:, None, :])


def _exponential_mean(params: Any, data: Any) -> Array:
    return jnp.exp(linear_predictor(params, data))


def _draw_normal(key: Array, params: Any, data: Any) -> dict[str, Array]:
    mean = linear_predictor(params, data)
    return {"y": mean + params["sigma"] * random.normal(key, mean.shape)}


def _draw_negative_binomial(key: Array, params: Any, data: Any) -> dict[str, Array]:
    keys, mean, size = random.split(key), _exponential_mean(params, data), jnp.minimum(params["size"], 1e12)
    return {"y": draw_poisson(keys[0], mean * random.gamma(keys[1], size, mean.shape) / size)}


def _unbiased_variance(fit: Any) -> list[str]:
    freedom = fit.n_obs - (fit.n_params - 1)
    if fit.estimator != "MLE" or not fit.converged or fit.flags["sigma"] != "" or freedom <= 0:
        return []
    variance = float(fit.params["sigma"]) ** 2 * fit.n_obs / freedom
    return [f"sigma**2 is RSS / n. The unbiased RSS / (n - rank) is {variance:.6g}, with root {np.sqrt(variance):.6g}."]
