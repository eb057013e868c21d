"""One fit: from a problem, through a solver, to a Fit."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from numbers import Real

import numpy as np

from jaxprob.fitting.request import Request
from jaxprob.fitting.sandwich import robust_root
from jaxprob.fitting.strategy import Strategy
from jaxprob.objective import runtime
from jaxprob.objective.blame import explain_start
from jaxprob.objective.blocks import Objective
from jaxprob.objective.indexing import require_indices_in_range
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Program
from jaxprob.results.elements import Elements, to_elements
from jaxprob.results.fit import Fit
from jaxprob.results.messages import describe, describe_starts
from jaxprob.solvers import Newton
from jaxprob.solvers.box import Box
from jaxprob.solvers.dispatch import Result, resume
from jaxprob.solvers.protocols import Resume
from jaxprob.solvers.starts import find_finite, is_finite_at, scatter


def open_box(problem: Problem) -> tuple[Box, np.ndarray]:
    """The box that a problem's coordinates live in, and their start."""
    layout = problem.layout
    return Box.between(layout.lower, layout.upper, problem.dtype).place(np, layout.start, layout.pinned)


def check_indices(problem: Problem) -> None:
    def generic_leaves() -> list[np.ndarray]:
        return problem.layout.to_leaves(np, _generic(*open_box(problem), 0.001), problem.layout.held)

    require_indices_in_range(problem.likelihood, problem.table, generic_leaves)


def fit_problem(
    problem: Problem,
    request: Request,
    report: Callable[[int, float], None] = lambda *_: None,
    left: Resume | None = None,
) -> Fit:
    """Fit from the problem's start or, given `left`, from where a compiled loop left it."""
    box, start = open_box(problem)
    loss = plan_objective(problem)
    if problem.journal is not None:
        _claim_journal(loss, box, start, request)
    with runtime.single_threaded_blas() if loss.has_threads else contextlib.nullcontext():
        strategy, fault = Strategy(loss, box, request, report), ""
        is_finite = functools.partial(is_finite_at, loss, box)
        first = strategy.run(start) if left is None else resume(request.solver, loss, box, start, left)
        if first.outcome.status == "non_finite" and not first.outcome.cause:
            fault = explain_start(problem, start)
            # Nobody chose a default start, so a nearby one serves as well.
            movable = problem.layout.unchosen
            if movable.any() and (nearby := find_finite(is_finite, box, start, movable)) is not None:
                start, first = nearby, strategy.run(nearby)
        results = [strategy.improve(start, first)]
        if request.starts > 1:
            near, far = (
                scatter(is_finite, box, start, first.outcome.x, request.seed),
                strategy.guesses(start, chosen_too=True),
            )
            results += [strategy.run(next(far if far and i % 3 == 2 else near)) for i in range(request.starts - 1)]
        return best_of([to_fit(loss, box, request, result, fault) for result in results])


def _claim_journal(loss: Objective, box: Box, start: np.ndarray, request: Request) -> None:
    """A checkpoint must be of this loss, which one pass at a point with no zeros shows, and of these options."""
    problem, journal = loss.problem, loss.problem.journal
    assert journal is not None
    options = [
        f"{key}={value!r}" for key, value in vars(request.solver or Newton()).items() if isinstance(value, Real | None)
    ]
    journal.require_same(
        "solvers, seeds or starts",
        type(request.solver).__name__,
        options,
        getattr(request.solver, "indices", None),
        request.seed,
        start,
    )
    problem.journal = None
    found = loss.gradient(_generic(box, start, 1e-6))
    problem.journal = journal
    journal.require_same("data or the models", found, problem.n_obs)


def _generic(box: Box, start: np.ndarray, size: float) -> np.ndarray:
    """A point near the start, but with no zeros to hide a term."""
    shift = np.random.default_rng(0).uniform(size, 2 * size, len(start))
    return np.asarray(box.from_free(np, box.to_free(np, start) + shift)[0])


def best_of(fits: list[Fit]) -> Fit:
    """The best of the fits from several starts, which holds them all."""
    if len(fits) == 1:
        return fits[0]
    best = max(fits, key=lambda fit: (fit.converged, np.nan_to_num(fit.log_posterior, nan=-np.inf)))
    agreement = describe_starts([fit.log_posterior for fit in fits if fit.converged], len(fits))
    return dataclasses.replace(best, starts=tuple(fits), message=best.message + agreement)


def _without_prior(problem: Problem, x: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The root of the inverse of the likelihood's own information, over the same directions."""
    plain = copy.copy(problem)
    plain.prior, plain.program = None, Program(problem.layout, problem.likelihood, None)
    values, vectors = np.linalg.eigh(root.T @ np.nan_to_num(plan_objective(plain).hessian(x)[2]) @ root)
    return np.asarray(root @ (vectors / np.sqrt(values)))


def _has_wrong_gradient(loss: Objective, box: Box, x: np.ndarray) -> bool:
    """Whether a custom derivative rule disagrees with differences of the loss, at every step size tried."""
    if "custom_vjp_call" not in loss.program.operations:
        return False
    gradient = np.where(box.pressed(x, loss.gradient(x)[1]), 0.0, loss.gradient(x)[1])
    move = gradient * (abs(x) + 1e-3) ** 2 / np.linalg.norm(gradient * (abs(x) + 1e-3))
    for step in (1e-3, 1e-5, 1e-7):
        ends = box.clip(np, x + step * move), box.clip(np, x - step * move)
        if not abs((loss.value(ends[0]) - loss.value(ends[1])) / (gradient @ (ends[0] - ends[1])) - 1) > 0.5:
            return False
    return True


def to_fit(loss: Objective, box: Box, request: Request, result: Result, fault: str = "") -> Fit:
    outcome = result.outcome
    if outcome.status in ("stalled", "max_steps") and _has_wrong_gradient(loss, box, outcome.x):
        outcome = outcome._replace(cause="gradient", distance=np.nan, root=None)
    problem, layout, kind = loss.problem, loss.problem.layout, request.covariance
    log_likelihood = loss.log_likelihood(outcome.x, outcome.value)
    if problem.model.bias_reducing and problem.prior is not None and outcome.root is not None and outcome.root.size:
        outcome = outcome._replace(root=_without_prior(problem, outcome.x, outcome.root))
    elements = to_elements(layout, box, outcome, problem.dtype, kind is not None)
    if kind in ("sandwich", "clustered") and outcome.root is not None and outcome.root.size:
        root = robust_root(problem, outcome.x, outcome.root, kind == "clustered")
        elements = elements._replace(root=layout.push_forward(outcome.x, root))
    values = log_likelihood, loss.log_posterior(outcome.x, outcome.value)
    return to_result(problem, request, result._replace(outcome=outcome), elements, values, fault)


def to_result(
    problem: Problem, request: Request, result: Result, elements: Elements, values: tuple[float, float], fault: str
) -> Fit:
    """`values` are the log-likelihood and the log-posterior."""
    (outcome, log, solver), layout = result, problem.layout
    iterates = None
    if log.keep_iterates:
        points = layout.to_elements(np.concatenate([np.empty((0, layout.size)), *log.iterates]))
        iterates = problem.structure.unflatten(points.astype(problem.dtype))
    # A direction along which nothing changes is no parameter; one that runs off to infinity is.
    flat = outcome.loose.shape[1] if outcome.loose is not None and outcome.status == "converged" else 0
    n_obs = problem.observations
    return Fit(
        model=request.model,
        structure=problem.structure,
        elements=elements,
        estimator=request.estimator,
        solver=solver,
        cov=request.covariance,
        status=outcome.status,
        message=describe(outcome, elements, problem.structure, log.steps, fault),
        log_likelihood=values[0],
        log_posterior=values[1],
        n_obs=round(n_obs) if abs(n_obs - round(n_obs)) < 1e-12 * n_obs + 1e-300 else n_obs,
        n_params=layout.dimension - flat,
        steps=log.steps,
        history=np.concatenate([np.empty(0), *log.values]),
        iterates=iterates,
        dropped=problem.dropped,
        classes=problem.classes,
        coding=problem.coding,
        point=outcome,
        rows_key=problem.rows_key,
        columns=problem.table.frame_columns(problem.likelihood.entries),
    )
