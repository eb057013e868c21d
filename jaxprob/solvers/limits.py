"""Optima at the edge of the box: on a bound, at infinity, or where the loss itself has no floor."""

import numpy as np

from jaxprob.solvers.box import Box
from jaxprob.solvers.newton import State, is_receding
from jaxprob.solvers.protocols import Loss

# Rounding of this many standard errors means that the fit is exact, and a scale is heading for zero.
_COLLAPSED = 0.25


def find_infinite(loss: Loss, box: Box, state: State) -> tuple[np.ndarray, np.ndarray]:
    """Move positive coordinates far out where the loss has a limit in 1 / x = 0. Returns the point and their mask.

    Each goes as far as the loss still agrees with its quadratic in 1 / x, since a hand-written one may lose its
    digits on the way.
    """
    x, value, distance = state.x.copy(), state.value, state.x - box.floor
    infinite = np.zeros(len(x), bool)
    for j in np.flatnonzero(is_receding(box, state)):
        slope, bend = state.gradient[j] * distance[j], state.hessian[j, j] * distance[j] ** 2
        if not (slope < 0 and 0 < bend < -3 * slope):
            continue
        for factor in (np.inf, 1e8, 1e6, 1e4, 1e3, 1e2, 1e1):
            point = x.copy()
            point[j] = min(box.floor[j] + factor * distance[j], box.upper[j])
            share = 1 - 1 / factor
            expected = slope * share + (bend + 2 * slope) * share**2 / 2
            reached = loss.value(point)
            if abs(reached - value - expected) <= 0.05 * abs(expected) + 100 * loss.eps * abs(value):
                x, value, infinite[j] = point, reached, True
                break
    return x, infinite


def find_diverging(box: Box, state: State, pressed: np.ndarray) -> np.ndarray:
    """Marks the coordinates at the edge along which the loss falls without limit, as log(x) does at 0."""
    at_floor = state.x <= box.lower
    bound = np.where(at_floor, box.floor, box.ceiling)
    distance = np.where(np.isfinite(bound), abs(state.x - bound), abs(state.x))
    slope, bend = abs(state.gradient) * distance, abs(np.diagonal(state.hessian)) * distance**2
    steep = (slope > 1e-6) & ((bend > 0.1 * slope) | ~np.isfinite(bound))
    return np.asarray(pressed & ~box.held & (steep | (~np.isfinite(bound) & ~box.bounded)))


def find_collapsed(box: Box, state: State, start: np.ndarray, free: np.ndarray, eps: float) -> np.ndarray | None:
    """Marks the scale that has shrunk until only rounding is left to fit, if there is one."""
    if state.rounding < _COLLAPSED:
        return None
    own = np.sqrt(abs(np.diagonal(state.hessian)))
    resolved = free & (eps * abs(state.x) * own < eps**0.25)
    # In e-folds: a positive scale's fall, or the distance that a real coordinate, a log scale perhaps, has come.
    travel = np.where(box.floor > -np.inf, np.log((start - box.floor) / (state.x - box.floor)), abs(state.x - start))
    travel = np.where(resolved & (travel * np.maximum(own, abs(state.gradient)) > 1), travel, 0)
    return np.arange(len(start)) == np.argmax(travel) if travel.max() > -0.3 * np.log(eps) else None


def find_overflowing(state: State, start: np.ndarray) -> np.ndarray:
    """Marks the coordinates that took the loss so low that only overflow stopped them."""
    pull = abs(state.gradient * (state.x - start))
    return np.asarray((state.value < -1e30) & (pull > 1e-9 * abs(state.value)) & (pull >= 1e-3 * pull.max()))


def snap(box: Box, state: State, root: np.ndarray, tol: float, eps: float) -> np.ndarray:
    """The point, with each coordinate put on a bound from which it cannot be told apart."""
    reach = min(max(tol, 4 * state.rounding, state.decrement), eps**0.4) * 2 * np.linalg.norm(root, axis=1)
    x = np.where((box.floor > -np.inf) & (state.x - box.lower <= reach), box.lower, state.x)
    return np.where((box.ceiling < np.inf) & (box.upper - x <= reach), box.upper, x)
