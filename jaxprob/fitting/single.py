"""One fit: from a problem, through a solver, to a Fit."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxprob.objective import runtime
from jaxprob.objective.blame import explain_start
from jaxprob.objective.blocks import Objective
from jaxprob.objective.indexing import require_indices_in_range
from jaxprob.objective.minibatches import Minibatches
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem
from jaxprob.results.elements import to_elements
from jaxprob.results.fit import Fit
from jaxprob.results.messages import describe, describe_starts
from jaxprob.solvers import Solver
from jaxprob.solvers.box import Box
from jaxprob.solvers.dispatch import solve
from jaxprob.solvers.protocols import Log, Outcome
from jaxprob.solvers.starts import find_finite, scatter


class Options(NamedTuple):
    estimator: str
    solver: Solver | None = None
    starts: int = 1
    seed: int = 0
    cov: str | None = "observed"


def fit_problem(problem: Problem, options: Options, report: Callable[[int, float], None]) -> Fit:
    layout = problem.layout
    box = Box.between(layout.lower, layout.upper, problem.dtype)
    start = np.where(np.isfinite(layout.start) | layout.pinned, box.clip(np, layout.start), layout.start)
    box = box.hold(layout.pinned, start)
    require_indices_in_range(problem.likelihood, problem.table, functools.partial(_generic_leaves, problem, box, start))
    loss = plan_objective(problem)
    run = functools.partial(
        solve,
        options.solver,
        loss,
        box,
        rows=problem.rows or 1,
        minibatches=functools.cache(functools.partial(Minibatches, problem)),
        covariance=options.cov is not None,
        seed=options.seed,
        report=report,
    )
    with runtime.single_threaded_blas() if loss.is_blocked else contextlib.nullcontext():
        first, fault = run(start), ""
        if first[0].status == "non_finite" and not first[0].cause:
            fault = explain_start(problem, start)
            # Nobody chose a default start, so a nearby one serves as well.
            if layout.unchosen.any() and (nearby := find_finite(loss, box, start, layout.unchosen)) is not None:
                start, first = nearby, run(nearby)
        others = itertools.islice(scatter(loss, box, start, first[0].x, options.seed), options.starts - 1)
        fits = [_to_fit(loss, box, options, fault, *result) for result in itertools.chain([first], map(run, others))]
    if len(fits) == 1:
        return fits[0]
    best = max(fits, key=lambda fit: (fit.converged, np.nan_to_num(fit.log_posterior, nan=-np.inf)))
    agreement = describe_starts([fit.log_posterior for fit in fits if fit.converged], len(fits))
    return dataclasses.replace(best, starts=tuple(fits), message=best.message + agreement)


def _generic_leaves(problem: Problem, box: Box, start: np.ndarray) -> list[np.ndarray]:
    """Parameters near the start, but with no zeros to hide a term."""
    shift = np.random.default_rng(0).uniform(0.001, 0.002, len(start))
    return problem.layout.to_leaves(np, box.from_free(np, box.to_free(np, start) + shift)[0], problem.layout.held)


def _to_fit(loss: Objective, box: Box, options: Options, fault: str, outcome: Outcome, log: Log, solver: str) -> Fit:
    problem, layout = loss.problem, loss.problem.layout
    elements = to_elements(layout, box, outcome, problem.dtype, options.cov is not None)
    iterates = None
    if log.keep_iterates:
        points = [layout.to_elements(x) for run in log.iterates for x in run]
        iterates = problem.structure.unflatten(np.reshape(points, (-1, problem.structure.size)).astype(problem.dtype))
    # A direction along which nothing changes is no parameter; one that runs off to infinity is.
    flat = outcome.loose.shape[1] if outcome.loose is not None and outcome.status == "converged" else 0
    return Fit(
        model=problem.model,
        structure=problem.structure,
        elements=elements,
        estimator=options.estimator,
        solver=solver,
        status=outcome.status,
        message=describe(outcome, elements, problem.structure, log.steps, fault),
        log_likelihood=loss.log_likelihood(outcome.x, outcome.value),
        log_posterior=loss.log_posterior(outcome.x, outcome.value),
        n_obs=int(problem.n_obs) if problem.n_obs == int(problem.n_obs) else problem.n_obs,
        n_params=layout.dimension - flat,
        steps=log.steps,
        history=np.concatenate([np.empty(0), *log.values]),
        iterates=iterates,
        dropped=problem.dropped,
        classes=problem.table.classes if problem.model.classes else None,
    )
