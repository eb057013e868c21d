"""The drivers: maximum likelihood and maximum a posteriori."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxprob.errors import FitWarning, InputError
from jaxprob.fitting.batch import fit_batch, is_batch
from jaxprob.fitting.profiles import Profiler
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import fit_problem
from jaxprob.fitting.streaming import open_problem
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.hosts import Hosts
from jaxprob.objective.journal import open_journal
from jaxprob.progress import Progress
from jaxprob.results.fit import Fit
from jaxprob.solvers import Solver

_ARGUMENTS = """

    Args:
        model: a `Model`.
        data: a mapping of arrays, a frame, or the path of Parquet files. Only what the model reads is checked.
        init: starting values by name or element label.
        fixed: values to hold, by name or element label: `{"sigma": 1.0, "w[2]": 0.0}`.
        solver: one of `jp.solvers`, or None to pick one for the problem.
        starts: the number of starting points. All but the first are random.
        seed: for random starts and minibatches.
        weights: frequencies, as an array or the name of an entry: 3 is the row three times, 0 deletes it.
        sampling_weights: survey weights. They give the same estimate as `weights`, with sandwich errors.
        cov: "observed" for the inverse Hessian, "sandwich" for HC0, or None to skip standard errors.
        cluster: ids, or the name of an entry, for the clustered sandwich with the factor G / (G - 1).
        by: ids, or the name of an entry: fit each group of rows by itself.
        missing: "raise" at a NaN, or "drop" its row from every entry.
        dtype: "float64" or "float32", whatever JAX's global settings are.
        mesh: a `jax.sharding.Mesh`, over whose devices the rows, or the members of a batch, are split. If it spans
            several processes, each passes its own rows, and all get the same fit.
        checkpoint: the path of a file from which the same call resumes after it was killed.
        progress: True, False, or "auto" to show a bar for long work in a terminal or a notebook.

    Returns:
        A `Fit`; with `by` or any `jp.batched` input, a `BatchFit`.

    Raises:
        InputError: if the model, the data or an argument cannot be used.

    Warns:
        FitWarning: once, if the fit did not converge or a parameter is not identified.
    """


def run(request: Request, progress: bool | str, checkpoint: Any = None) -> Any:
    """The fit that a request asks for, with no warning."""
    with runtime.precision(request.dtype):
        if is_batch(request):
            if checkpoint is not None:
                raise InputError("checkpoint resumes one fit. Fit a long batch in parts, and save each.")
            return fit_batch(request, progress)
        with Progress(progress, "steps") as bar, open_journal(checkpoint, request.hosts) as journal:
            problem = open_problem(request, bar)
            problem.journal = journal
            fit = fit_problem(problem, request, bar.update)
    if request.dtype == np.float64 or request.solver is not None or fit.status == "non_finite" or not fit.trouble():
        return fit
    # Rounding in float32 can pass for a flat direction or a kink, so a diagnosis is made in float64.
    fit = run(request.replace(dtype=np.float64), progress)
    elements = fit.elements._replace(values=fit.elements.values.astype(request.dtype))
    return dataclasses.replace(fit, elements=elements, message=fit.message + " This fit needed float64.")


def warn_once(request: Request, fit: Fit) -> None:
    """Emit the call's one FitWarning, if it needs one, at the line of the driver's caller."""
    is_fixed_length = request.solver is not None and request.solver.tol is None
    parts = ["" if is_fixed_length else fit.trouble()]
    if request.estimator == "MLE" and request.model.penalised:
        parts.insert(0, "mle_estimate ignores the prior, so this fit has no penalty. Use map_estimate.")
    if any(parts):
        warnings.warn(" ".join(filter(None, parts)), FitWarning, stacklevel=3)


def _driver(estimator: str, headline: str):  # type: ignore[no-untyped-def]  # inferred, with its signature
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
        sampling_weights: Any = None,
        cov: str | None = "observed",
        cluster: Any = None,
        by: Any = None,
        missing: str = "raise",
        dtype: Any = "float64",
        mesh: Any = None,
        progress: bool | str = "auto",
        checkpoint: Any = None,
    ) -> Any:
        arguments = init, fixed, solver, starts, seed, weights, sampling_weights, cov, cluster, by, missing, dtype
        with (hosts := Hosts(mesh)).together():
            request = Request(estimator, model, data, *arguments, mesh, hosts)  # type: ignore[arg-type]
            fit = dataclasses.replace(run(request, progress, checkpoint), profiler=Profiler(request))
        warn_once(request, fit)
        return fit

    estimate.__name__ = estimate.__qualname__ = f"{estimator.lower()}_estimate"
    estimate.__doc__ = headline + _ARGUMENTS
    return estimate


mle_estimate = _driver("MLE", "Maximise the likelihood. Any prior is ignored.")
map_estimate = _driver("MAP", "Maximise the posterior density on the user's scale, with no Jacobian term.")
