"""The host loop around the Newton step. Where Hessians are costly, it gets by with few."""

from collections.abc import Callable

import numpy as np

from jaxprob.solvers import newton
from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Log, Loss
from jaxprob.solvers.state import Exit, Settings, State

# A Hessian computed within this many standard errors of a point serves as that point's own.
_NEAR = 1e-5


def settings_for(loss: Loss, box: Box, tol: float, watchful: bool = True, start: np.ndarray | None = None) -> Settings:
    """`start` is given when the descent begins at the user's own."""
    sizes = 0.0 if start is None else np.where(box.bounded | box.held, 0.0, abs(start))
    return Settings(
        tol, loss.eps, bool((box.bounded | box.held | (box.lower > -1) | (box.upper < 1)).any()), watchful, sizes=sizes
    )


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
) -> State:
    """Take Newton steps from `x` until the step says to stop, or, if `endless`, until the log is full.

    `estimate` is an approximate Hessian at `x` to begin with. Without `end_exact`, a stationary point may be
    returned with an approximate one, which is marked by a `condition` of NaN.
    """
    evaluated = loss.hessian(x) if estimate is None else (*loss.gradient(x), estimate)
    state = newton.begin(HOST, box, settings, x, np.float64(evaluated[0]), *evaluated[1:], searching)
    if estimate is not None:
        state = state._replace(witness=estimate, witness_distance=state.decrement)
    # Between exact Hessians, BFGS updates stand in for as long as they cost less than another would.
    patience = int(1.5 * loss.hessian_cost) + 3 if loss.hessian_cost > 2 else 0
    updates, rate = 0, 0.1
    drift = 0.0 if estimate is None else np.inf  # standard errors moved since the Hessian was exact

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
        if drift > 0:  # an updated Hessian is no witness
            state = state._replace(witness=before.witness, witness_distance=before.witness_distance)
        if not state.rejections:
            updates, drift = (0, 0.0) if exact else (updates + 1, drift + before.decrement)
            rate = min(state.decrement / before.decrement, 1.0)
        log.record(to_coordinates(state.x) if log.keep_iterates else None, state.value)

    if state.exit == Exit.RUNNING:
        state = state._replace(exit=Exit.OUT_OF_STEPS)
    return state if drift <= _NEAR or state.exit == Exit.NON_FINITE else state._replace(condition=np.nan)


def _bfgs(state: State, gradient: np.ndarray) -> np.ndarray:
    """The Hessian, corrected to agree with the change in the gradient over the step."""
    step, change = state.trial - state.x, gradient - state.gradient
    expected = state.hessian @ step
    if not step @ change > 1e-3 * (step @ expected) > 0:
        return np.asarray(state.hessian)
    return np.asarray(
        state.hessian + np.outer(change, change / (step @ change)) - np.outer(expected, expected / (step @ expected))
    )
