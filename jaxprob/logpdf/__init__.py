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
from .tails import (
    cauchy_logcdf,
    cauchy_logsf,
    exponential_logcdf,
    exponential_logsf,
    gamma_logcdf,
    gamma_logsf,
    gev_logcdf,
    gev_logsf,
    gumbel_logcdf,
    gumbel_logsf,
    laplace_logcdf,
    laplace_logsf,
    log_normal_logcdf,
    log_normal_logsf,
    logistic_logcdf,
    logistic_logsf,
    normal_logcdf,
    normal_logsf,
    poisson_logcdf,
    poisson_logsf,
    student_t_logcdf,
    student_t_logsf,
    weibull_logcdf,
    weibull_logsf,
)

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
    "cauchy_logcdf",
    "cauchy_logsf",
    "censored",
    "dirichlet",
    "exponential",
    "exponential_logcdf",
    "exponential_logsf",
    "gamma",
    "gamma_logcdf",
    "gamma_logsf",
    "gev",
    "gev_logcdf",
    "gev_logsf",
    "gumbel",
    "gumbel_logcdf",
    "gumbel_logsf",
    "half_cauchy",
    "half_normal",
    "inverse_gamma",
    "laplace",
    "laplace_logcdf",
    "laplace_logsf",
    "lkj",
    "log_normal",
    "log_normal_logcdf",
    "log_normal_logsf",
    "logistic",
    "logistic_logcdf",
    "logistic_logsf",
    "mixture",
    "multinomial",
    "multinomial_logit",
    "multivariate_normal",
    "negative_binomial",
    "negative_binomial_log",
    "normal",
    "normal_logcdf",
    "normal_logsf",
    "ordered_logistic",
    "poisson",
    "poisson_log",
    "poisson_logcdf",
    "poisson_logsf",
    "student_t",
    "student_t_logcdf",
    "student_t_logsf",
    "uniform",
    "weibull",
    "weibull_logcdf",
    "weibull_logsf",
    "zero_inflated",
    "zero_inflated_logit",
]
