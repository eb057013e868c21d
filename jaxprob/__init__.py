"""Maximum-likelihood and MAP estimates, with checked convergence and standard errors, for any JAX likelihood."""

from jaxprob import logpdf, models, priors, solvers
from jaxprob.data.classes import Classes
from jaxprob.errors import FitWarning, InputError
from jaxprob.estimate import map_estimate, mle_estimate
from jaxprob.model import Model
from jaxprob.parameters.specs import correlation, covariance, interval, ordered, positive, real, simplex, unit_interval
from jaxprob.results.fit import Fit

__version__ = "0.1.0"

__all__ = [
    "Classes",
    "Fit",
    "FitWarning",
    "InputError",
    "Model",
    "correlation",
    "covariance",
    "interval",
    "logpdf",
    "map_estimate",
    "mle_estimate",
    "models",
    "ordered",
    "positive",
    "priors",
    "real",
    "simplex",
    "solvers",
    "unit_interval",
]
