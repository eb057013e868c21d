"""Built-in models. Each is an ordinary `Model`, written on the public interface."""

from jaxprob.models.proportions import bernoulli, binomial, categorical
from jaxprob.models.regressions import (
    lasso,
    linear_regression,
    logistic_regression,
    negative_binomial_regression,
    poisson_regression,
    ridge,
    softmax_regression,
)

__all__ = [
    "bernoulli",
    "binomial",
    "categorical",
    "lasso",
    "linear_regression",
    "logistic_regression",
    "negative_binomial_regression",
    "poisson_regression",
    "ridge",
    "softmax_regression",
]
