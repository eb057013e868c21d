"""The drivers: maximum likelihood and maximum a posteriori."""

import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from jaxprob.errors import FitWarning, InputError, require_choice, require_count
from jaxprob.fitting.single import Options, fit_problem
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.problem import Problem
from jaxprob.progress import Progress
from jaxprob.results.elements import NOT_IDENTIFIED
from jaxprob.results.fit import Fit
from jaxprob.solvers import Solver

_ARGUMENTS = """

    Args:
        model: a `Model`.
        data: a mapping of arrays, or a frame. Only the entries that the model reads are checked.
        init: starting values by name or element label.
        fixed: values to hold, by name or element label: `{"sigma": 1.0, "w[2]": 0.0}`.
        solver: one of `jp.solvers`, or None to pick one for the problem.
        starts: the number of starting points. All but the first are random.
        seed: for random starts and minibatches.
        weights: frequencies, as an array or the name of an entry: 3 is the row three times, 0 deletes it.
        cov: "observed" for the inverse Hessian, or None to skip standard errors.
        missing: "raise" at a NaN, or "drop" its row from every entry.
        dtype: "float64" or "float32", whatever JAX's global settings are.
        progress: True, False, or "auto" to show a bar for long work in a terminal or a notebook.

    Raises:
        InputError: if the model, the data or an argument cannot be used.

    Warns:
        FitWarning: once, if the fit did not converge or a parameter is not identified.
    """


class Driver(Protocol):
    def __call__(
        self,
        model: Model,
        data: Any = ...,
        *,
        init: Mapping[str, Any] | None = ...,
        fixed: Mapping[str, Any] | None = ...,
        solver: Solver | None = ...,
        starts: int = ...,
        seed: int = ...,
        weights: Any = ...,
        cov: str | None = ...,
        missing: str = ...,
        dtype: Any = ...,
        progress: bool | str = ...,
    ) -> Fit: ...


def _driver(estimator: str, headline: str) -> Driver:
    def estimate(
        model: Model,
        data: Any = None,
        *,
        init: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        solver: Solver | None = None,
        starts: int = 1,
        seed: int = 0,
        weights: Any = None,
        cov: str | None = "observed",
        missing: str = "raise",
        dtype: Any = "float64",
        progress: bool | str = "auto",
    ) -> Fit:
        require_choice("cov", cov, ("observed", None))
        require_choice("missing", missing, ("raise", "drop"))
        require_count("starts", starts)
        require_count("seed", seed, least=0)
        if solver is not None and not isinstance(solver, Solver):
            raise InputError(f"solver must be None or a solver such as jp.solvers.LBFGS(), not {solver!r:.80}.")

        with runtime.precision(runtime.to_dtype(dtype)), Progress(progress, "steps") as bar:
            problem = Problem(
                model,
                data,
                use_prior=estimator == "MAP",
                init=init,
                fixed=fixed,
                weights=weights,
                drop_missing=missing == "drop",
            )
            fit = fit_problem(problem, Options(estimator, solver, starts, seed, cov), bar.update)

        if estimator == "MLE" and model.penalised:
            warnings.warn(
                "mle_estimate ignores the prior, so this fit has no penalty. Use map_estimate.", FitWarning, 2
            )
        is_fixed_length = solver is not None and solver.tol is None
        if not is_fixed_length and (not fit.converged or (fit.elements.flags == NOT_IDENTIFIED).any()):
            warnings.warn(fit.message, FitWarning, 2)
        return fit

    estimate.__name__ = estimate.__qualname__ = f"{estimator.lower()}_estimate"
    estimate.__doc__ = headline + _ARGUMENTS
    return estimate


mle_estimate = _driver("MLE", "Maximise the likelihood. Any prior is ignored.")
map_estimate = _driver("MAP", "Maximise the posterior density on the user's scale, with no Jacobian term.")
