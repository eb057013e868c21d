"""Priors for the built-in models. A prior's arguments become the model's hyperparameters, under the same names."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob import logpdf
from jaxprob.errors import InputError
from jaxprob.parameters.specs import Spec, positive, to_numbers


@dataclass(frozen=True, eq=False)
class Prior:
    """Arguments are positive numbers, or arrays of them that broadcast against the parameter."""

    may_be_zero: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            what = f"{type(self).__name__}'s {field.name}"
            value = to_numbers(getattr(self, field.name), what)
            if (
                not (value >= 0 if self.may_be_zero else value > 0).all()
                or not value.size
                or (np.isinf(value).any() and field.name != "df")
            ):
                raise InputError(f"{what} must be positive and finite, not {value}.")

    @property
    def hyper(self) -> dict[str, Spec]:
        return {field.name: positive(init=getattr(self, field.name)) for field in fields(self)}

    def log_density(self, value: Array, params: Any) -> Array:
        """The log density of `value`, with the hyperparameters in `params`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Beta(Prior):
    """Beta(a, b), for a probability."""

    a: Any = 1.0
    b: Any = 1.0

    def log_density(self, value: Array, params: Any) -> Array:
        return logpdf.beta(value, params["a"], params["b"])


@dataclass(frozen=True, eq=False)
class Dirichlet(Prior):
    """Dirichlet(alpha), for class probabilities. `alpha` is one number, or one per class."""

    alpha: Any = 1.0

    def log_density(self, value: Array, params: Any) -> Array:
        return logpdf.dirichlet(value, params["alpha"] + 0 * value)


@dataclass(frozen=True, eq=False)
class CoefficientPrior(Prior):
    """Independent priors, centred on 0, for a regression's coefficients. An array has one value per column of X."""


@dataclass(frozen=True, eq=False)
class Normal(CoefficientPrior):
    """N(0, scale**2): the penalty ||w||^2 / (2 scale**2) against the summed log-likelihood."""

    scale: Any = 1.0

    def log_density(self, value: Array, params: Any) -> Array:
        return logpdf.normal(value, 0.0, params["scale"])


@dataclass(frozen=True, eq=False)
class Laplace(CoefficientPrior):
    """exp(-|w| / scale) / (2 scale): the penalty ||w||_1 / scale, which sets coefficients exactly to zero."""

    scale: Any = 1.0

    def log_density(self, value: Array, params: Any) -> Array:
        return logpdf.laplace(value, 0.0, params["scale"])


@dataclass(frozen=True, eq=False)
class ElasticNet(CoefficientPrior):
    """The penalty l1 * ||w||_1 + l2 / 2 * ||w||^2 against the summed log-likelihood. One of the two may be 0."""

    l1: Any = 1.0
    l2: Any = 1.0
    may_be_zero: ClassVar[bool] = True

    def log_density(self, value: Array, params: Any) -> Array:
        l1, l2 = params["l1"], params["l2"]
        root = jnp.sqrt(jnp.where(l2 > 0, l2, 1.0))
        # The integral over the line, by a normal's Mills ratio; far out, by that ratio's series.
        t = jnp.where(l2 > 0, l1 / root, jnp.inf)
        near, far = jnp.minimum(t, 1e3), jnp.maximum(t, 1e3)
        mills = logpdf.normal_logsf(near) - logpdf.normal(near) - jnp.log(root)
        series = -jnp.log(jnp.where(l1 > 0, l1, 2.0)) + jnp.log1p(-(far**-2) + 3 * far**-4)
        return -l1 * jnp.abs(value) - l2 / 2 * value**2 - jnp.log(2.0) - jnp.where(t < 1e3, mills, series)


@dataclass(frozen=True, eq=False)
class Jeffreys(CoefficientPrior):
    """The root of the determinant of the Fisher information, over all coefficients, the intercept too.

    Its MAP is Firth's (1993) estimate, which has less bias than the MLE and is finite under separation.
    """


@dataclass(frozen=True, eq=False)
class StudentT(CoefficientPrior):
    """Student's t with `df` degrees of freedom, which shrinks large coefficients less than a Normal does."""

    df: Any = 3.0
    scale: Any = 1.0

    def log_density(self, value: Array, params: Any) -> Array:
        return logpdf.student_t(value, params["df"], 0.0, params["scale"])
