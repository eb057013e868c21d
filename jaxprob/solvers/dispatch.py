"""Running the chosen solver, or choosing one, and passing its end point to the same checks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.solvers import matrix_free
from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.options import LBFGS, Newton, Solver
from jaxprob.solvers.protocols import L1, Log, Loss, Minibatches, Outcome, Resume, Task
from jaxprob.solvers.search import search, settle
from jaxprob.solvers.sparse import off_zero, search_sparse
from jaxprob.solvers.state import Exit

MAX_DENSE = 4000  # parameters for which a Hessian is ever formed: 128 MB, and seconds to factor
_CHEAP_DENSE = 300  # and for which its eigenvalues cost little at every step
_COSTLY = 20  # gradients per Hessian
_FEW_STEPS = 60  # enough for Newton on a convex loss; a larger non-convex one is left to L-BFGS
_LARGE_DATA_TOL = 5e-6  # each further digit costs a pass over the data, and the last step gives many for free
_NEAR = 0.3  # standard errors


class Result(NamedTuple):
    outcome: Outcome
    log: Log
    method: str


def solve(
    solver: Solver | None,
    loss: Loss,
    box: Box,
    start: np.ndarray,
    *,
    most_steps: int | None,
    l1: L1 | None,
    rows: int,
    minibatches: Callable[[int | None], Minibatches],
    covariance: bool,
    seed: int,
    report: Callable[[int, float], None],
) -> Result:
    """`most_steps` limits the automatic choice, which then stays with Newton."""
    limit = most_steps if solver is None else solver.max_steps
    limit = Newton.max_steps if limit is None else limit
    log = Log(limit or 0, solver is not None and solver.keep_iterates, report)
    name = type(solver or Newton()).__name__
    if box.held.all():
        value = loss.gradient(start)[0]
        status = "converged" if np.isfinite(value) else "non_finite"
        return Result(Outcome(start, value, status, 0.0, np.zeros((loss.size, 0))), log, name)
    tol = (solver or Newton).tol or type(solver or Newton()).tol or 0  # a run of fixed length is judged by the default
    if l1 is not None and (solver is None or isinstance(solver, Newton | LBFGS)):
        return Result(search_sparse(loss, box, l1, start, tol, log), log, "Newton")

    if solver is None:
        tol = _LARGE_DATA_TOL if loss.hessian_cost > 2 else tol
        if most_steps or (loss.size <= _CHEAP_DENSE and loss.hessian_cost <= _COSTLY):
            return Result(search(loss, box, start, tol, log, covariance), log, name)
        if loss.size <= _CHEAP_DENSE or (loss.size <= MAX_DENSE / 2 and loss.hessian_cost < loss.size / 4):
            log.max_steps = _FEW_STEPS
            outcome = search(loss, box, start, tol, log, covariance)
            if outcome.status != "max_steps":
                return Result(outcome, log, name)
            start = outcome.x
        solver, name, tol = LBFGS(), "LBFGS", LBFGS.tol or 0
        if hasattr(loss, "diagonal"):  # conjugate gradients are then the quicker, once they are near
            solver, tol = LBFGS(tol=_NEAR), _LARGE_DATA_TOL
        log.max_steps = log.steps + (solver.max_steps or 0) * (10 if loss.size <= MAX_DENSE else 1)

    if isinstance(solver, Newton):
        if loss.size > MAX_DENSE:
            raise InputError(
                f"Newton forms a dense Hessian, for at most {MAX_DENSE:,} parameters, not {loss.size:,}. Use LBFGS."
            )
        if solver.tol is not None:
            return Result(search(loss, box, start, tol, log, covariance), log, name)
        state = descend(loss, box, settings_for(loss, box, tol, start=start), start, log, endless=True)
        return Result(settle(loss, box, start, tol, log, state), log, name)

    value, gradient = loss.gradient(start if l1 is None else off_zero(l1, start))
    if not np.isfinite(value + gradient[~box.held].sum()):
        return Result(Outcome(start, value, "non_finite", np.nan), log, name)
    x = solver.advance(Task(loss, box, start, log, l1, rows, minibatches, seed))
    outcome = Outcome(start, value, "non_finite", np.nan, cause="diverged")
    if x is not None:
        finished = _finish(loss, box, start, x, tol, log) if l1 is None else search_sparse(loss, box, l1, x, tol, log)
        outcome = outcome if finished.status == "non_finite" else finished
    return Result(outcome, log, name)


def resume(solver: Solver | None, loss: Loss, box: Box, start: np.ndarray, left: Resume) -> Result:
    """Diagnose, and go on with, a Newton run that a compiled loop could not settle."""
    solver = solver or Newton()
    log, tol = Log(Newton.max_steps or 0 if solver.max_steps is None else solver.max_steps), solver.tol or 0
    if left.history.size:
        log.record(None, left.history)
    is_done = left.exit in (Exit.STATIONARY, Exit.STALLED, Exit.SINGULAR, Exit.RECEDING)
    state = descend(loss, box, settings_for(loss, box, tol), left.x, Log(0) if is_done else log, searching=not is_done)
    state = state._replace(peak=np.maximum(state.peak, left.peak))
    if is_done and state.exit != Exit.NON_FINITE:
        state = state._replace(exit=left.exit, last_step=left.last_step)
    return Result(settle(loss, box, start, tol, log, state), log, "Newton")


def _finish(loss: Loss, box: Box, start: np.ndarray, x: np.ndarray, tol: float, log: Log) -> Outcome:
    """Check another solver's end point. While steps remain, a few Newton steps make bounds exact."""
    log.max_steps = min(
        log.max_steps,
        log.steps + (_FEW_STEPS if loss.size > _CHEAP_DENSE or loss.hessian_cost > _COSTLY else log.remaining),
    )
    if loss.size > (MAX_DENSE if log.remaining else MAX_DENSE / 4):
        outcome = matrix_free.finish(loss, box, x, tol, log)
        if loss.size > MAX_DENSE or outcome.status != "converged":
            return outcome
    state = descend(loss, box, settings_for(loss, box, tol), x, log, searching=False)
    return settle(loss, box, start, tol, log, state)
