"""Minimising, and checking the result, with Hessian-vector products alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxprob.solvers import lbfgs
from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Log, Loss, Outcome

_MOST_PRODUCTS = 500  # in one conjugate-gradient solve
_NEWTON_STEPS = 30

Product = Callable[[np.ndarray], np.ndarray]


class Solution(NamedTuple):
    step: np.ndarray
    decrement: float  # inf if the solve did not finish
    is_convex: bool


def equilibrate(product: Product, size: int) -> np.ndarray:
    """A scale for each coordinate under which the Hessian's rows have about unit length (Bradley and Murray, 2011)."""
    random, scale = np.random.default_rng(0), np.ones(size)
    for _ in range(4):
        rows = [product(random.choice([-1.0, 1.0], size) / scale) / scale for _ in range(4)]
        lengths = np.sqrt(np.mean(np.square(rows), axis=0))
        known = np.isfinite(lengths) & (lengths > 0)
        if not known.any():
            break
        typical = np.median(lengths[known])  # the floor spares a network's dead units from huge steps
        scale *= np.sqrt(np.where(known, np.maximum(lengths, 1e-3 * typical), typical))
    return scale


def _diagonal(loss: Loss, x: np.ndarray) -> np.ndarray | None:
    """About the Hessian's diagonal, from a loss for which that costs no more than a gradient."""
    return loss.diagonal(x) if hasattr(loss, "diagonal") else None


def _roots(diagonal: np.ndarray) -> np.ndarray:
    known = np.isfinite(diagonal) & (diagonal > 0)
    return np.asarray(np.sqrt(np.where(known, diagonal, np.median(diagonal[known]) if known.any() else 1.0)))


def free_scale(loss: Loss, box: Box, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """`equilibrate` for the log and logit coordinates."""
    curved, slope = box.inside(x), box.from_free(np, box.to_free(np, x))[1]
    pull = np.where(curved, abs(gradient * slope), 0)
    if (diagonal := _diagonal(loss, x)) is not None:
        return _roots(slope**2 * diagonal + pull)
    return equilibrate(lambda v: np.where(box.held, 0, slope * loss.product(x, slope * v)) + pull * v, loss.size)


def run_lbfgs(loss: Loss, box: Box, start: np.ndarray, tol: float | None, memory: int, log: Log) -> np.ndarray:
    """L-BFGS in rescaled log and logit coordinates, until its own estimate of the distance is within `tol`."""
    x = start
    while log.remaining:
        origin = box.to_free(np, x)
        x, slope = box.from_free(np, origin)
        value, gradient = loss.gradient(x)
        scale = free_scale(loss.sample() or loss, box, x, gradient)
        state = lbfgs.begin(HOST, memory, 0 * x, np.float64(value), np.where(box.held, 0, gradient * slope) / scale)
        # Curvature changes on the way, so the scale is measured again, ever more rarely.
        begun, until = log.steps, min(log.max_steps, 4 * log.steps + 30)
        while log.steps < until and not state.stalled:
            trial, slope = box.from_free(np, origin + state.trial / scale)
            value, gradient = loss.gradient(trial)
            gradient = np.where(box.held, 0, gradient * slope) / scale
            state = lbfgs.tell(HOST, state, np.float64(value), gradient, loss.eps)
            if not state.tries:
                x = trial
                log.record(x, value)
                if tol is not None and state.decrement <= tol:
                    return x
        if state.stalled and (tol is not None or log.steps == begun):
            while tol is None and log.remaining:
                log.record(x, state.value)
            break
    return x


def newton_step(
    loss: Loss, x: np.ndarray, gradient: np.ndarray, free: np.ndarray, most: int = _MOST_PRODUCTS, share: float = 1e-5
) -> Solution:
    """Conjugate gradients on the free coordinates. At negative curvature, the step is that direction instead.

    They stop when this `share` of the residual is left.
    """

    def product(v: np.ndarray) -> np.ndarray:
        return np.where(free, loss.product(x, np.where(free, v, 0)), 0)

    diagonal = _diagonal(loss, x)
    inverse = free / (equilibrate(product, loss.size) if diagonal is None else _roots(diagonal)) ** 2
    step, residual = np.zeros(loss.size), np.where(free, -gradient, 0)
    direction = inverse * residual
    size = first = residual @ direction
    for _ in range(most):
        if size <= share**2 * first:
            return Solution(step, float(np.sqrt(abs(step @ np.where(free, gradient, 0)))), True)
        bent = product(direction)
        if not direction @ bent > 1e3 * loss.eps * (direction[free] ** 2 @ (1 / inverse[free])):
            return Solution(step + direction, np.inf, False)
        distance = size / (direction @ bent)
        step, residual = step + distance * direction, residual - distance * bent
        before, size = size, residual @ (inverse * residual)
        direction = inverse * residual + size / before * direction
    return Solution(step, np.inf, True)


def finish(loss: Loss, box: Box, x: np.ndarray, tol: float, log: Log) -> Outcome:
    """Newton steps in straight lines, which land on bounds, and the checks that need no Hessian."""
    for steps_left in reversed(range(_NEWTON_STEPS)):
        value, gradient = loss.gradient(x)
        can_go_on = bool(steps_left and log.remaining)
        if not np.isfinite(value + gradient[~box.held].sum()):
            return Outcome(x, value, "non_finite", np.nan)
        if can_go_on and box.bounded.any() and (landed := _land(loss, box, x, value, gradient)) is not x:
            x = landed
            value, gradient = loss.gradient(x)
        pressed = box.pressed(x, gradient)
        # With the true diagonal to scale them, a few products show the distance, and a few more steps close it.
        share = 3e-3 if hasattr(loss, "diagonal") else 1e-5
        solution = newton_step(loss, x, gradient, ~pressed, _MOST_PRODUCTS if can_go_on else 50, share)
        status = "stalled" if log.remaining else "max_steps"
        outcome = Outcome(x, value, status, solution.decrement, at_bound=pressed & ~box.held)
        if solution.decrement <= tol:
            checked = _check(loss, box, outcome, gradient, solution)
            return checked._replace(x=box.clip(np, x + solution.step)) if can_go_on and tol <= 1e-5 else checked
        if not can_go_on:
            break
        for distance in 0.25 ** np.arange(15):
            trial = box.clip(np, x + distance * solution.step)
            if (reached := loss.gradient(trial)[0]) <= value + 8 * loss.eps * abs(value):
                break
        else:
            break
        x = trial
        log.record(x, reached)
    return _check(loss, box, outcome, gradient, solution) if solution.decrement <= loss.eps**0.28 else outcome


def _land(loss: Loss, box: Box, x: np.ndarray, value: float, gradient: np.ndarray) -> np.ndarray:
    """Put on their bounds the coordinates that have all but reached them, if that lowers the loss."""
    bound = np.where(gradient > 0, box.lower, box.upper)
    scale = equilibrate(lambda v: np.where(box.held, 0, loss.product(x, v * ~box.held)), loss.size)
    near = box.inside(x) & (abs(x - bound) * scale**2 < abs(gradient)) & (abs((x - bound) * gradient) < 1e-2)
    landed = np.where(near, bound, x)
    return landed if near.any() and loss.gradient(landed)[0] <= value + 8 * loss.eps * abs(value) else x


def _check(loss: Loss, box: Box, outcome: Outcome, gradient: np.ndarray, solution: Solution) -> Outcome:
    """Converged, unless the curvature fades along the Newton step, or is negative somewhere."""
    x, step, pressed = outcome.x, solution.step, box.pressed(outcome.x, gradient)
    diverging = pressed & ~box.held & (abs(gradient * (x - np.where(gradient > 0, box.floor, box.ceiling))) > 1e-6)
    if solution.decrement > 0:
        farther = box.clip(np, x + min(30, max(1, 0.1 / solution.decrement)) * step)
        if not step[~pressed] @ loss.product(farther, step)[~pressed] > 0.5 * solution.decrement**2:
            diverging |= abs(step) > 1e-3 * abs(step).max()
    if diverging.any():
        return outcome._replace(status="unbounded", unbounded=diverging)
    if hasattr(loss, "is_convex") and loss.is_convex(x):
        return outcome._replace(status="converged")
    # A saddle's way down may be orthogonal to the gradient, but not to a random vector in the Hessian's range.
    noise = loss.product(x, np.random.default_rng(1).standard_normal(loss.size) * ~pressed)
    if not newton_step(loss, x, noise, ~pressed, 50).is_convex:
        return outcome._replace(status="stalled", cause="saddle")
    return outcome._replace(status="converged")
