"""The driver: what to integrate, for one fit or each member of a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxprob.data.batched import member_of
from jaxprob.errors import InputError, name_some, require_count, suggest
from jaxprob.estimate import warn_once
from jaxprob.fitting.batch import in_member, is_batch, open_batch
from jaxprob.fitting.ledger import Ledger
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import check_indices, open_box
from jaxprob.marginal.fit import Plan, fit_marginal
from jaxprob.marginal.integration import hold_leaves
from jaxprob.marginal.profiles import MarginalProfiler
from jaxprob.model import Model, require_model, require_specs
from jaxprob.objective import runtime
from jaxprob.objective.problem import Problem
from jaxprob.parameters.structure import Structure
from jaxprob.progress import Progress
from jaxprob.results.fit import Fit
from jaxprob.solvers import Newton

_MOST_STACKED = 2**24  # elements of a batch's conditional covariances


def empirical_bayes(
    model: Model,
    data: Any = None,
    *,
    integrate: str | Sequence[str] | None = None,
    quadrature: int | str = "auto",
    progress: bool | str = "auto",
    **options: Any,
) -> Any:
    """Integrate some parameters out, and maximise the marginal likelihood over the rest and over `hyper`.

    The integrated parameters are reported as conditional modes, with errors that are conditional too.

    >>> import jaxprob as jp
    >>> model = jp.Model(
    ...     lambda params, data: jp.logpdf.normal(data["y"], params["mean"] + params["u"]),
    ...     {"mean": jp.real(), "u": jp.real(4)},
    ...     log_prior=lambda params: jp.logpdf.normal(params["u"], 0.0, params["tau"]),
    ...     hyper={"tau": jp.positive()},
    ... )
    >>> print(jp.empirical_bayes(model, {"y": [-3.0, -1.0, 1.0, 3.0]}).params["tau"].round(6))
    2.0

    Args:
        integrate: the names to integrate out. By default, the one name in `params` that the prior reads. Adding the
            fixed effects gives REML.
        quadrature: 1 for the Laplace approximation, or the number of adaptive Gauss-Hermite points along each axis of
            each independent block. "auto" is exact for Gaussian and conjugate models, takes as many points as
            independent scalar effects need, and is otherwise Laplace, for which it refuses a mixture prior.
        options: as for `map_estimate`: `init`, `fixed`, `weights`, `by`, `missing`, `starts`, `cov=None`.

    Returns:
        A `Fit` with `log_marginal_likelihood`; with `by` or any `jp.batched` input, a `BatchFit`.
    """
    require_model(model)
    if not isinstance(quadrature, str) or quadrature != "auto":
        require_count('quadrature, unless it is "auto",', quadrature)
    given = Request("MAP", model, data, **options)
    _refuse_options(given)
    # Differences of gradients need float64, whatever the result is given in.
    request = given.replace(model=_with_free_hyper(model), dtype=np.float64)
    points = None if isinstance(quadrature, str) else int(quadrature)
    with runtime.precision(request.dtype):
        if is_batch(request):
            fit, plan = _fit_batch(request, model, integrate, points, progress)
        else:
            problem = request.problem()
            plan = Plan(_names(model, problem, integrate), points)
            with Progress(progress, "steps") as bar:
                fit = _fit_one(problem, request, model, plan, bar.update)
    elements = fit.elements._replace(values=fit.elements.values.astype(given.dtype))
    fit = dataclasses.replace(fit, elements=elements, profiler=MarginalProfiler(request, plan))
    warn_once(request, fit)
    return fit


def _refuse_options(request: Request) -> None:
    if request.covariance in ("sandwich", "clustered"):
        raise InputError(
            "Rows that share an integrated parameter depend on each other, so empirical_bayes has no sandwich errors: "
            'it takes neither cov="sandwich", cluster= nor sampling_weights=.'
        )
    solver = request.solver
    if solver is not None and (not isinstance(solver, Newton) or solver.tol is None or solver.keep_iterates):
        raise InputError("empirical_bayes takes solver=None, or jp.solvers.Newton(tol=..., max_steps=...).")


def _with_free_hyper(model: Model) -> Model:
    def params(data: Any) -> dict[str, Any]:
        declared = require_specs(model.params(data) if callable(model.params) else model.params, "params")
        Structure(declared, model.hyper or {})  # which refuses a name that is in both
        return {**declared, **(model.hyper or {})}

    return dataclasses.replace(model, params=params if callable(model.params) else params(None), hyper=None)


def _names(model: Model, problem: Problem, integrate: str | Sequence[str] | None) -> tuple[str, ...]:
    leaves = problem.structure.leaves
    known = [name for name in problem.structure.trees if name not in (model.hyper or {})]
    if integrate is None:
        read = {leaf.name: None for i, leaf in enumerate(leaves) if leaf.name in known and problem.prior_reads(i)}
        if model.latent is None and len(read) != 1:
            found = f"reads {name_some(map(repr, read))}" if read else "reads none of them"
            raise InputError(
                f"Say which parameters to integrate out, as in integrate={list(read or known)[-1:]}: "
                + (f"the prior {found}." if model.log_prior else "the model has no prior.")
            )
        integrate = model.latent or next(iter(read))
    names = tuple(dict.fromkeys([integrate] if isinstance(integrate, str) else integrate))
    for name in names:
        if name not in known:
            raise InputError(f"integrate names {name!r}, which is not in the model's params. {suggest(name, known)}")
    if not any(leaf.name in names and leaf.spec.init.size for leaf, _, _ in problem.layout.variables):
        raise InputError("There is nothing to integrate out: integrate is empty, or all that it names is fixed.")
    return names


def _fit_one(problem: Problem, request: Request, model: Model, plan: Plan, *report: Any) -> Fit:
    problem.scan()
    check_indices(problem)
    return dataclasses.replace(fit_marginal(problem, request, plan, *report), model=model)


def _fit_batch(
    request: Request, model: Model, integrate: Any, points: int | None, progress: bool | str
) -> tuple[Fit, Plan]:
    groups, cohorts, whole, layout = open_batch(request)
    plan, count = Plan(_names(model, whole, integrate), points), len(layout.start)
    outer = hold_leaves(whole, plan.leaves(whole), member_of(request.fixed, 0))
    tiled = outer.layout.at(*(np.broadcast_to(a, (count, len(a))) for a in (outer.layout.start, outer.layout.held)))
    ledger = Ledger(whole, tiled, open_box(outer)[0], request, count)
    with Progress(progress, "fits", count) as bar:
        for cohort in cohorts:
            for member in cohort.members.tolist():
                own = request.replace(fixed=member_of(request.fixed, member))
                with in_member(member, groups):
                    ledger.add_fit(member, _fit_one(cohort.member(member, layout), own, model, plan))
                bar.update(len(ledger.alone))
    batch, fits = ledger.close(groups), [ledger.alone[i] for i in range(count)]
    stacked = {}
    for name in ("variance", "inner"):
        parts = [getattr(fit.elements, name) for fit in fits]
        like = next((part for part in parts if part is not None), None)
        if like is not None and (name == "variance" or count * like.size <= _MOST_STACKED):
            stacked[name] = np.stack([np.nan * like if part is None else part for part in parts])
    facts = {name: getattr(fits[0], name) for name in ("model", "estimator", "rows_key")}
    return dataclasses.replace(batch, elements=batch.elements._replace(**stacked), **facts), plan
