"""Optima at the edge of the box: on a bound, at infinity, or where the loss itself has no floor."""

import numpy as np

from jaxprob.solvers.backend import HOST, Array, Backend
from jaxprob.solvers.box import Box
from jaxprob.solvers.newton import LEAP_ACCURACY, fall_towards_infinity, is_receding
from jaxprob.solvers.protocols import Loss
from jaxprob.solvers.state import State

# Rounding of this many standard errors means that the fit is exact, and a scale is heading for zero.
COLLAPSED = 0.25


def find_infinite(loss: Loss, box: Box, state: State) -> tuple[np.ndarray, np.ndarray]:
    """Move positive coordinates far out where the loss has a limit in 1 / x = 0. Returns the point and their mask.

    Each goes as far as the loss still agrees with its quadratic in 1 / x, since a hand-written one may lose its
    digits on the way.
    """
    x, value, distance = state.x.copy(), state.value, state.x - box.floor
    infinite = np.zeros(len(x), bool)
    for j in np.flatnonzero(is_receding(box, state)):
        for factor in (np.inf, 1e8, 1e6, 1e4, 1e3, 1e2, 1e1):
            point = x.copy()
            point[j] = min(box.floor[j] + factor * distance[j], box.upper[j])
            expected, reached = fall_towards_infinity(HOST, box, state, 1 - 1 / factor)[j], loss.value(point)
            if expected and abs(value - reached - expected) <= LEAP_ACCURACY * expected + 100 * loss.eps * abs(value):
                x, value, infinite[j] = point, reached, True
                break
    return x, infinite


def find_diverging(be: Backend, box: Box, state: State) -> Array:
    """Marks the coordinates at the edge along which the loss falls without limit, as log(x) does at 0."""
    xp = be.xp
    bound = xp.where(state.x <= box.lower, box.floor, box.ceiling)
    distance = xp.where(xp.isfinite(bound), abs(state.x - bound), abs(state.x))
    slope, bend = abs(state.gradient) * distance, abs(xp.diagonal(state.hessian)) * distance**2
    steep = (slope > 1e-6) & ((bend > 0.1 * slope) | ~xp.isfinite(bound))
    return box.pressed(state.x, state.gradient) & ~box.held & xp.where(box.bounded, steep, abs(state.x) > 1)


def find_collapsed(box: Box, state: State, start: np.ndarray, free: np.ndarray, eps: float) -> np.ndarray | None:
    """Marks the scale that has shrunk until only rounding is left to fit, if there is one."""
    if state.rounding < COLLAPSED:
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


def snap(be: Backend, box: Box, state: State, eps: float) -> tuple[Array, Array]:
    """Put on its bound each free coordinate whose optimum is there with no slope. Returns the point and their mask."""
    xp, x = be.xp, state.x
    curvature = xp.diagonal(state.hessian)
    bound = xp.where(x - box.floor <= box.ceiling - x, box.lower, box.upper)
    gap = abs(x - bound) * xp.sqrt(abs(curvature))  # in standard errors
    closing = (gap < eps**0.25) & (2 * abs(state.trial - bound) <= abs(x - bound))
    snapped = box.bounded & ~box.pressed(x, state.gradient) & (curvature > 0) & (closing | (gap <= 4 * state.rounding))
    return xp.where(snapped, bound, x), snapped
