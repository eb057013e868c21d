"""Newton's method with an L1 penalty, whose zeros are exact.

Within one orthant the loss is smooth, and zero is a bound. So each round takes the usual steps on a working set of
coordinates with their signs fixed; then every coordinate that is zero is checked against its weight.
"""

import numpy as np

from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.protocols import L1, Log, Loss, Outcome
from jaxprob.solvers.search import settle
from jaxprob.solvers.state import Exit, State

_LARGEST_START = 1000  # non-zero coordinates; a denser start is quicker to rebuild from zero
_ROUGH = 1e-2  # standard errors, while the working set is still growing


class Restricted:
    """The loss as a function of some coordinates."""

    def __init__(self, loss: Loss, l1: L1, x: np.ndarray, index: np.ndarray) -> None:
        self.loss, self.l1, self.x, self.index = loss, l1, x, index
        self.size, self.eps, self.hessian_cost = len(index), loss.eps, l1.hessian.cost(len(index))

    def embed(self, point: np.ndarray) -> np.ndarray:
        x = self.x.copy()
        x[self.index] = point
        return x

    def value(self, point: np.ndarray) -> float:
        return self.gradient(point)[0]

    def gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.loss.gradient(self.embed(point))
        return value, gradient[self.index]

    def hessian(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        hessian = self.l1.hessian.exact(self.embed(point), self.index)
        return *self.gradient(point), hessian

    def curvature(self, point: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, hessian = self.hessian(point)
        return value, gradient, hessian @ basis

    def product(self, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.asarray(self.hessian(point)[2] @ direction)

    def sample(self) -> None:
        return None


def face(box: Box, l1: L1, x: np.ndarray, gradient: np.ndarray) -> tuple[Box, np.ndarray, np.ndarray, np.ndarray]:
    """The orthant to search, the point and gradient within it, and the pull on each zero as a share of its weight.

    A coordinate at zero stands a hair to the side on which the loss falls faster.
    """
    weights, is_zero = l1.weights(x), l1.mask & (abs(x) <= l1.tiny)
    smooth = gradient - weights * np.sign(x)
    x = np.where(is_zero, np.where(smooth > 0, -l1.tiny, l1.tiny), x)
    lower, upper = np.where(l1.mask & (x > 0), l1.tiny, box.lower), np.where(l1.mask & (x < 0), -l1.tiny, box.upper)
    pull = np.where(is_zero, abs(smooth) / np.where(weights > 0, weights, l1.tiny), 0.0)
    return box._replace(lower=lower, upper=upper), x, np.where(is_zero, smooth + weights * np.sign(x), gradient), pull


def off_zero(l1: L1, x: np.ndarray) -> np.ndarray:
    """No derivative is ever taken at exactly zero."""
    return np.where(l1.mask & (abs(x) < l1.tiny), l1.tiny, x)


def search_sparse(loss: Loss, box: Box, l1: L1, start: np.ndarray, tol: float, log: Log) -> Outcome:
    x = off_zero(l1, start)
    if log.remaining and np.count_nonzero(l1.mask & (abs(x) > l1.tiny)) > _LARGEST_START:
        x = np.where(l1.mask, l1.tiny, x)
    state: State | None = None
    is_tight, before = False, np.inf
    while True:
        value, gradient = loss.gradient(x)
        if not np.isfinite(value + gradient[~box.held].sum()):
            return Outcome(np.where(abs(x) <= l1.tiny, 0, x), value, "non_finite", np.nan)
        orthant, x, gradient, pull = face(box, l1, x, gradient)
        is_zero = l1.mask & (abs(x) <= l1.tiny)
        entering = np.flatnonzero(pull > 1 + loss.eps**0.6)
        # After a round with no steps, what pull is left on its coordinates is within its tolerance.
        is_still = state is not None and state.steps == 0 and state.exit == Exit.STATIONARY
        is_stuck = is_still or (state is not None and state.exit != Exit.STATIONARY and value >= before)
        is_optimal = not entering.size or (is_still and is_tight)
        if (is_tight and (is_optimal or is_stuck)) or not log.remaining:
            break
        room, before = max(10, np.count_nonzero(~is_zero) // 3), value
        is_tight = is_stuck or not entering.size
        chosen = ~is_zero & ~box.held
        chosen[entering[np.argsort(-pull[entering])[:room]]] = True
        if not chosen.any():
            continue
        part = Restricted(loss, l1, x, np.flatnonzero(chosen))
        inner = Box(*(bound[chosen] for bound in orthant))
        settings = settings_for(part, inner, tol if is_tight else max(tol, _ROUGH), watchful=False)._replace(
            bounded=True
        )
        estimate = l1.hessian.estimate(x, part.index) if part.hessian_cost > 2 else None
        options = {"estimate": estimate, "end_exact": False, "searching": state is None}
        state = descend(part, inner, settings, x[chosen], log, to_coordinates=part.embed, **options)  # type: ignore[arg-type]
        x = part.embed(state.x)
        if state.exit == Exit.NON_FINITE:
            return Outcome(x, state.value, "non_finite", np.nan)

    support = ~is_zero & ~box.held
    outcome = Outcome(x, value, "converged", 0.0, np.zeros((len(x), 0)))
    if support.any():
        outcome = _settle_support(Restricted(loss, l1, x, np.flatnonzero(support)), box, start, tol, log)
    if not is_optimal and outcome.status == "converged":
        outcome = outcome._replace(status="stalled" if log.remaining else "max_steps", distance=np.nan)
    return outcome._replace(zero=is_zero)


def _settle_support(part: Restricted, box: Box, start: np.ndarray, tol: float, log: Log) -> Outcome:
    """The usual checks and covariance, for the coordinates that are not zero."""
    inner, index = Box(*(bound[part.index] for bound in box)), part.index
    state = descend(part, inner, settings_for(part, inner, tol), part.x[index], Log(0), searching=False)
    further = Log(min(log.remaining, 200))
    outcome = settle(part, inner, start[index], tol, further, state)
    if further.steps:
        log.record(np.tile(part.embed(outcome.x), (further.steps, 1)), np.concatenate(further.values))

    def spread(values: np.ndarray | None) -> np.ndarray | None:
        if values is None:
            return None
        whole = np.zeros((len(part.x), *values.shape[1:]), values.dtype)
        whole[index] = values
        return whole

    parts = {name: spread(getattr(outcome, name)) for name in ("root", "at_bound", "unbounded", "loose")}
    return outcome._replace(x=part.embed(outcome.x), **parts)  # type: ignore[arg-type]
