"""The host loop around the Newton step. Where Hessians are costly, it gets by with few."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxprob.solvers import newton
from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.newton import Exit, Settings, State
from jaxprob.solvers.protocols import Log, Loss

# A Hessian computed within this many standard errors of a point serves as that point's own.
_NEAR = 1e-5


class Descent(NamedTuple):
    state: State
    peak: np.ndarray  # the root of the largest diagonal of the Hessian on the way
    last_step: np.ndarray
    witness: np.ndarray | None = None  # a Hessian from much farther out than the optimum now is
    is_exact: bool = True  # whether `state.hessian` is the true one


def settings_for(loss: Loss, box: Box, tol: float, watchful: bool = True, start: np.ndarray | None = None) -> Settings:
    """`start` is given when the descent begins at the user's own."""
    sizes = 0.0 if start is None else np.where(box.bounded | box.held, 0.0, abs(start))
    return Settings(tol, loss.eps, bool((box.bounded | box.held).any()), watchful, sizes=sizes)


def descend(
    loss: Loss,
    box: Box,
    settings: Settings,
    x: np.ndarray,
    log: Log,
    *,
    estimate: np.ndarray | None = None,
    end_exact: bool = True,
    endless: bool = False,
    searching: bool = True,
    to_coordinates: Callable[[np.ndarray], np.ndarray] = lambda x: x,
) -> Descent:
    """Take Newton steps from `x` until the step says to stop, or, if `endless`, until the log is full.

    `estimate` is an approximate Hessian at `x` to begin with. Without `end_exact`, the last Hessian may be one.
    """
    evaluated = loss.hessian(x) if estimate is None else (*loss.gradient(x), estimate)
    state = newton.begin(HOST, box, settings, x, np.float64(evaluated[0]), *evaluated[1:], searching)
    peak, last_step = np.sqrt(abs(np.diagonal(state.hessian))), np.zeros_like(x)
    # Between exact Hessians, BFGS updates stand in for as long as they cost less than another would.
    patience = int(1.5 * loss.hessian_cost) + 3 if loss.hessian_cost > 2 else 0
    updates, rate = 0, 0.1
    drift = 0.0 if estimate is None else np.inf  # standard errors moved since the Hessian was exact
    witness, witness_distance = estimate, state.decrement

    while state.exit != Exit.NON_FINITE:
        finished = not log.remaining or (state.exit != Exit.RUNNING and not endless)
        usable = np.isfinite(state.condition) and not (state.searching and box.inside(state.x).any())
        if finished and (drift <= _NEAR or (state.exit == Exit.STATIONARY and not end_exact)):
            break
        if drift > 0 and (finished or not usable or state.rejections > 1):
            state = newton.revise(HOST, box, settings, state, loss.hessian(state.x)[2])
            updates, drift = 0, 0.0
            continue
        nearly_there = end_exact and drift + state.decrement > _NEAR > state.decrement * rate
        exact = not usable or updates >= patience or nearly_there
        if exact:
            value, gradient, hessian = loss.hessian(state.trial)
        else:
            value, gradient = loss.gradient(state.trial)
            hessian = state.hessian if drift + state.decrement <= _NEAR else _bfgs(state, gradient)
        before, state = state, newton.tell(HOST, box, settings, state, np.float64(value), gradient, hessian)
        if not state.rejections:
            if drift == 0 and before.decrement > 100 * state.decrement and not before.searching:
                witness, witness_distance = before.hessian, before.decrement
            updates, drift = (0, 0.0) if exact else (updates + 1, drift + before.decrement)
            rate, last_step = min(state.decrement / before.decrement, 1.0), state.x - before.x
            peak = np.maximum(peak, np.sqrt(abs(np.diagonal(state.hessian))))
        log.record(to_coordinates(state.x) if log.keep_iterates else None, state.value)

    if state.exit == Exit.RUNNING:
        state = state._replace(exit=Exit.OUT_OF_STEPS)
    return Descent(
        state, peak, last_step, witness if witness_distance > 100 * state.decrement else None, drift <= _NEAR
    )


def _bfgs(state: State, gradient: np.ndarray) -> np.ndarray:
    """The Hessian, corrected to agree with the change in the gradient over the step."""
    step, change = state.trial - state.x, gradient - state.gradient
    expected = state.hessian @ step
    if not step @ change > 1e-3 * (step @ expected) > 0:
        return np.asarray(state.hessian)
    return np.asarray(
        state.hessian + np.outer(change, change / (step @ change)) - np.outer(expected, expected / (step @ expected))
    )
