"""Log densities that are right to the second derivative, at edges and in far tails.

Each function takes the value first, then the parameters, broadcasts them, and includes all constants.
A value outside the support gives -inf; an invalid parameter or a NaN gives NaN.

>>> from jaxprob import logpdf
>>> float(logpdf.bernoulli_logit(0, 40.0))
-40.0
"""

from .bounded import beta, dirichlet, uniform
from .classes import categorical, categorical_logit, multinomial, multinomial_logit, ordered_logistic
from .counts import (
    bernoulli,
    bernoulli_logit,
    beta_binomial,
    binomial,
    binomial_logit,
    negative_binomial,
    negative_binomial_log,
    poisson,
    poisson_log,
)
from .half_line import exponential, gamma, half_cauchy, half_normal, inverse_gamma, log_normal, weibull
from .matrices import lkj, multivariate_normal
from .mixtures import censored, mixture, zero_inflated, zero_inflated_logit
from .real_line import cauchy, gev, gumbel, laplace, logistic, normal, student_t

__all__ = [
    "bernoulli",
    "bernoulli_logit",
    "beta",
    "beta_binomial",
    "binomial",
    "binomial_logit",
    "categorical",
    "categorical_logit",
    "cauchy",
    "censored",
    "dirichlet",
    "exponential",
    "gamma",
    "gev",
    "gumbel",
    "half_cauchy",
    "half_normal",
    "inverse_gamma",
    "laplace",
    "lkj",
    "log_normal",
    "logistic",
    "mixture",
    "multinomial",
    "multinomial_logit",
    "multivariate_normal",
    "negative_binomial",
    "negative_binomial_log",
    "normal",
    "ordered_logistic",
    "poisson",
    "poisson_log",
    "student_t",
    "uniform",
    "weibull",
    "zero_inflated",
    "zero_inflated_logit",
]
