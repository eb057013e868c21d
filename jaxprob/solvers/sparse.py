"""Newton's method with an L1 penalty, whose zeros are exact.

Within one orthant the loss is smooth, and zero is a bound. So each round takes the usual steps on a working set of
coordinates with their signs fixed; then every coordinate that is zero is checked against its weight.
"""

from typing import Any

import numpy as np

from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.protocols import L1, Log, Loss, Outcome
from jaxprob.solvers.search import settle
from jaxprob.solvers.state import Exit, State

_LARGEST_START = 1000  # non-zero coordinates; a denser start is quicker to rebuild from zero
_MOST_PASSES = 5
_NEGLIGIBLE = 1e-8  # log-likelihood units
_ROUGH = 1e-2  # standard errors, while the working set is still growing


class Restricted:
    """The loss as a function of some coordinates."""

    def __init__(self, loss: Loss, l1: L1, x: np.ndarray, index: np.ndarray) -> None:
        self.l1, self.x, self.index = l1, x, index
        self.size, self.eps, self.hessian_cost = len(index), loss.eps, l1.subsets.cost(len(index))

    def embed(self, point: np.ndarray) -> np.ndarray:
        x = self.x.copy()
        x[self.index] = point
        return x

    def value(self, point: np.ndarray) -> float:
        return self.gradient(point)[0]

    def gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.l1.subsets.gradient(self.embed(point))
        return value, gradient[self.index]

    def hessian(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        hessian = self.l1.subsets.exact(self.embed(point), self.index)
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
    for _ in range(_MOST_PASSES):
        found = _find_support(loss, box, l1, x, tol, log)
        if found is None:
            return Outcome(np.where(abs(x) <= l1.tiny, 0, x), l1.subsets.gradient(x)[0], "non_finite", np.nan)
        x, orthant, is_optimal = found
        is_zero = l1.mask & (abs(x) <= l1.tiny)
        support = np.flatnonzero(~is_zero & ~box.held)
        outcome = Outcome(x, l1.subsets.gradient(x)[0], "converged", 0.0, np.zeros((len(x), 0)))
        if support.size:
            before, outcome = outcome.value, _settle_support(Restricted(loss, l1, x, support), orthant, start, tol, log)
            x = outcome.x
            # The checks may move the point, and the zeros must then be checked again.
            if (l1.mask & (abs(x) <= l1.tiny) & ~is_zero).any() or outcome.value < before - _NEGLIGIBLE:
                is_optimal = False
                if log.remaining and outcome.status == "converged":
                    continue
        break
    if not is_optimal and outcome.status == "converged":
        outcome = outcome._replace(status="stalled" if log.remaining else "max_steps", distance=np.nan)
    return outcome._replace(zero=is_zero)


def _find_support(
    loss: Loss, box: Box, l1: L1, x: np.ndarray, tol: float, log: Log
) -> tuple[np.ndarray, Box, bool] | None:
    """The best point, its orthant, and whether every zero there is optimal. None if the loss is not finite."""
    state: State | None = None
    is_tight, before = False, np.inf
    while True:
        value, gradient = l1.subsets.gradient(x)
        if not np.isfinite(value + gradient[~box.held].sum()):
            return None
        orthant, x, gradient, pull = face(box, l1, x, gradient)
        entering = np.flatnonzero(pull > 1 + loss.eps**0.6)
        is_stuck = state is not None and (state.steps == 0 or value >= before - 8 * loss.eps * abs(value))
        if (is_tight and (is_stuck or not entering.size)) or not log.remaining:
            # A pull that a whole round could gain nothing from is within its tolerance.
            is_near = state is not None and state.decrement <= max(tol, loss.eps**0.28) and pull.max() < 1 + _ROUGH
            return x, orthant, not entering.size or (is_tight and is_stuck and is_near)
        chosen = ~(l1.mask & (abs(x) <= l1.tiny)) & ~box.held
        chosen[entering[np.argsort(-pull[entering])[: max(10, int(chosen.sum()) // 3)]]] = True
        is_tight, before = is_stuck or not entering.size, value
        if not chosen.any():
            continue
        part, inner = Restricted(loss, l1, x, np.flatnonzero(chosen)), Box(*(bound[chosen] for bound in orthant))
        settings = settings_for(part, inner, tol if is_tight else max(tol, _ROUGH), watchful=False)
        estimate = l1.subsets.estimate(x, part.index) if part.hessian_cost > 2 else None
        options: Any = {"estimate": estimate, "end_exact": False, "searching": state is None}
        state = descend(part, inner, settings, x[chosen], log, to_coordinates=part.embed, **options)
        if state.exit == Exit.NON_FINITE:
            return None
        x = part.embed(state.x)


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
