"""Maximum-likelihood and MAP estimates, with checked convergence and standard errors, for any JAX likelihood."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from jaxprob import logpdf, models, priors, solvers
from jaxprob.data.batched import batched
from jaxprob.data.classes import Classes
from jaxprob.data.parquet import parquet
from jaxprob.errors import FitWarning, InputError
from jaxprob.estimate import map_estimate, mle_estimate
from jaxprob.model import Model
from jaxprob.parameters.specs import correlation, covariance, interval, ordered, positive, real, simplex, unit_interval
from jaxprob.results.batch import BatchFit
from jaxprob.results.fit import Fit

if _TYPE_CHECKING:
    from jaxprob import plots
    from jaxprob.inference.argmax import argmax
    from jaxprob.inference.bootstrap import bootstrap
    from jaxprob.inference.comparison import compare, lr_test
    from jaxprob.inference.cross_validation import CrossValidation, cross_validate
    from jaxprob.inference.paths import path
    from jaxprob.inference.simulation import simulate
    from jaxprob.interop.saved_fits import load
    from jaxprob.marginal.driver import empirical_bayes
    from jaxprob.results.posterior import Posterior
    from jaxprob.sampling.driver import sample
from jaxprob.version import __version__ as __version__

__all__ = [
    "BatchFit",
    "Classes",
    "CrossValidation",
    "Fit",
    "FitWarning",
    "InputError",
    "Model",
    "Posterior",
    "argmax",
    "batched",
    "bootstrap",
    "compare",
    "correlation",
    "covariance",
    "cross_validate",
    "empirical_bayes",
    "interval",
    "load",
    "logpdf",
    "lr_test",
    "map_estimate",
    "mle_estimate",
    "models",
    "ordered",
    "parquet",
    "path",
    "plots",
    "positive",
    "priors",
    "real",
    "sample",
    "simplex",
    "simulate",
    "solvers",
    "unit_interval",
]

# These are imported on first use, so that importing jaxprob costs little more than importing JAX.
_MODULES = ("plots", "sklearn")
_HOMES = {
    "CrossValidation": "inference.cross_validation",
    "Posterior": "results.posterior",
    "argmax": "inference.argmax",
    "bootstrap": "inference.bootstrap",
    "compare": "inference.comparison",
    "cross_validate": "inference.cross_validation",
    "empirical_bayes": "marginal.driver",
    "load": "interop.saved_fits",
    "lr_test": "inference.comparison",
    "path": "inference.paths",
    "sample": "sampling.driver",
    "simulate": "inference.simulation",
}


def __getattr__(name: str) -> _Any:
    if name in _MODULES:
        return _importlib.import_module(f"jaxprob.{name}")
    if name in _HOMES:
        return getattr(_importlib.import_module(f"jaxprob.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxprob' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
