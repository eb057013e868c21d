"""Maximising a marginal likelihood whose optimum may be a variance of exactly zero.

Near such a bound the Laplace formula is a small difference of huge terms. So each bounded coordinate is fenced off from
its bounds, and a fence that it presses on is moved out until what is left to gain is as small as can be measured.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jaxprob.marginal.loss import Marginal, Rough
from jaxprob.marginal.panels import Panels
from jaxprob.parameters.domains import Covariance
from jaxprob.parameters.layout import Layout
from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.protocols import Log, Loss, Outcome
from jaxprob.solvers.search import settle
from jaxprob.solvers.state import Exit, State, has_witness

_FIRST_FENCE = 1e-3  # of the distance to the bound
_NEGLIGIBLE = 1e-11  # log-likelihood units
_ROUNDS = 14
_ROUGH_STEPS, _ROUGH_TOL, _APPROACH_STEPS = 30, 0.5, 60
_INFLATED = 30.0  # a standard error, over what it would be with the other coordinates held
_RUNG, _CLEAR = 30.0, 1e-4


def approach(loss: Marginal, true: Box, start: np.ndarray, log: Log) -> np.ndarray:
    """A point near the optimum."""
    loss.box, x = _first_fences(true, start)
    with _at_most(log, _APPROACH_STEPS):
        return np.asarray(_descend(loss, loss.box, x, log).x)


@contextlib.contextmanager
def _at_most(log: Log, steps: int) -> Iterator[None]:
    most, log.max_steps = log.max_steps, min(log.max_steps, log.steps + steps)
    yield
    log.max_steps = most


def maximise(
    loss: Marginal, layout: Layout, true: Box, start: np.ndarray, tol: float | None, log: Log
) -> tuple[Outcome, Box]:
    """`true` is the box itself. Also returns it with its fences, a coordinate on which stands for the bound.

    With no `tol`, a point near the optimum serves, and is not diagnosed.
    """
    box, x = _first_fences(true, start)
    if box.held.all():
        loss.box, value = box, loss.value(x)
        return Outcome(x, value, "converged" if np.isfinite(value) else "non_finite", 0.0, np.zeros((len(x), 0))), box
    for rounds_left in reversed(range(_ROUNDS)):
        loss.box = box
        loss.forget()
        state = _descend(loss, box, x, log)
        if state.exit == Exit.NON_FINITE:
            return Outcome(x, state.value, "non_finite", np.nan), box
        x, outcome = state.x, None
        pressed, excess = _pressing(loss, box, x)
        is_last = not rounds_left or not log.remaining
        if is_last or not (excess > 1).any():
            if tol is None and not pressed.any() and state.exit == Exit.STATIONARY:
                return Outcome(state.trial, loss.value(state.trial), "converged", state.decrement), box
            outcome, held = _settle(loss, layout, box, start, state, pressed, tol or 1e-5, log), pressed
            x, (pressed, excess) = outcome.x, _pressing(loss, box, outcome.x)
            if is_last or not log.remaining:
                break
        better = None if outcome is None else _look_across(loss, box, x, outcome)
        if outcome is not None and better is None and not (excess > 1).any() and (pressed <= held).all():
            break
        if better is not None:
            x, box = better, _fence(true, box, better, better != x, _FIRST_FENCE, _FIRST_FENCE)
            continue
        # The gain falls as the square of the distance, or as the distance itself while the noise grows.
        shares, is_low = np.clip(0.3 / np.sqrt(excess), _FIRST_FENCE, 0.3), x <= box.lower
        moved = _fence(true, box, x, excess > 1, np.where(is_low, shares, np.nan), np.where(is_low, np.nan, shares))
        onward = np.where(excess > 1, np.where(is_low, moved.lower, moved.upper), x)
        x, box = onward if loss.value(onward) < state.value + 1e-6 else x, moved
    assert outcome is not None
    if outcome.status == "converged" and (excess > 1).any():
        outcome = outcome._replace(status="unbounded", unbounded=excess > 1)
    if outcome.status == "converged" and outcome.loose is None and outcome.root is not None and outcome.root.size:
        outcome = _find_ridge(loss, box, outcome)
    is_moot = np.asarray(outcome.at_bound) & box.inside(x)  # which is reported where it is
    return outcome, Box(*(np.where(is_moot, x, part) for part in box))


def _first_fences(true: Box, start: np.ndarray) -> tuple[Box, np.ndarray]:
    x = np.where(true.inside(start) | ~true.bounded, start, true.from_free(np, true.to_free(np, start))[0])
    is_fenced = true.bounded & ~true.held
    return _fence(true, true.hold(is_fenced, x), x, is_fenced, _FIRST_FENCE, _FIRST_FENCE), x


def _fence(true: Box, box: Box, x: np.ndarray, chosen: np.ndarray, below: Any, above: Any) -> Box:
    """Move the chosen fences out to these shares of the way from each bound to `x`; NaN leaves one where it is."""
    size = np.minimum(x - true.floor, true.ceiling - x)
    lower = np.where(true.floor > -np.inf, true.floor + below * (x - true.floor), true.ceiling - size / below)
    upper = np.where(true.ceiling < np.inf, true.ceiling - above * (true.ceiling - x), true.floor + size / above)
    return box._replace(
        lower=np.where(chosen, np.fmin(np.maximum(lower, true.lower), box.lower), box.lower),
        upper=np.where(chosen, np.fmax(np.minimum(upper, true.upper), box.upper), box.upper),
    )


def _descend(loss: Marginal, box: Box, x: np.ndarray, log: Log) -> State:
    """Steps with the cheap Hessian, then updates of it, and exact ones only where those fail."""
    # The cheap Hessian knows only the mode, which is little of an integrand that needs panels.
    with _at_most(log, _ROUGH_STEPS // (6 if isinstance(loss.rule, Panels) else 1)):
        state = descend(cast(Loss, Rough(loss)), box, settings_for(loss, box, _ROUGH_TOL, False), x, log)
    if state.exit == Exit.NON_FINITE:
        return state
    is_near = state.exit == Exit.STATIONARY
    settings, estimate = settings_for(loss, box, 1e-3), state.hessian if is_near else None
    return descend(loss, box, settings, state.x, log, estimate=estimate, end_exact=False, searching=not is_near)


def _pressing(loss: Marginal, box: Box, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Marks the coordinates on a fence, and gives what each has left to gain, over what can be measured."""
    gradient, is_on = loss.gradient(x)[1], ((x <= box.lower) | (x >= box.upper)) & box.bounded & ~box.held
    if not is_on.any():
        return is_on, np.zeros(len(x))
    gain = np.where(x <= box.lower, gradient, -gradient) * np.minimum(x - box.floor, box.ceiling - x)
    excess = np.where(is_on, gain / max(_NEGLIGIBLE, 100 * loss.noise(x)), 0.0)
    return is_on & (excess > -1), excess


def _settle(
    loss: Marginal, layout: Layout, box: Box, start: np.ndarray, near: State, pressed: np.ndarray, tol: float, log: Log
) -> Outcome:
    """The usual last steps and diagnosis, in which a fence counts as the bound."""
    x, pressed = near.x, pressed | _moot(layout, pressed & (near.x <= box.lower)) & ~box.held
    is_fenced = box.bounded & ~box.held
    inner = box._replace(floor=np.where(is_fenced, np.nextafter(box.lower, -np.inf), box.floor))
    inner = inner._replace(ceiling=np.where(is_fenced, np.nextafter(box.upper, np.inf), box.ceiling)).hold(pressed, x)
    loss.box = box.hold(pressed, x)
    if inner.held.all():
        return Outcome(x, loss.value(x), "converged", 0.0, np.zeros((len(x), 0)), pressed)
    estimate = near.hessian if np.isfinite(near.hessian).all() else None
    state = descend(loss, inner, settings_for(loss, inner, tol), x, log, estimate=estimate, searching=False)
    if not has_witness(state):
        state = state._replace(witness=near.witness, witness_distance=near.witness_distance)
    if state.exit == Exit.NON_FINITE or not np.isfinite(state.hessian).all():
        return Outcome(x, near.value, "stalled", np.nan, at_bound=pressed)
    outcome = settle(loss, inner, start, tol, log, state)
    return outcome._replace(at_bound=pressed if outcome.at_bound is None else outcome.at_bound | pressed)


def _find_ridge(loss: Marginal, box: Box, outcome: Outcome) -> Outcome:
    """Two variances of which only the sum matters lie on a curve, along which differences show a false curvature."""
    x, root = outcome.x, np.asarray(outcome.root)
    relative = np.where(is_half_line(box), np.linalg.norm(root, axis=1) / (x - box.floor), 0)
    inflation = np.linalg.norm(root, axis=1) * np.sqrt(abs(np.diagonal(loss.last_rough)))
    j = int(np.argmax(np.where(inflation > _INFLATED, relative, 0)))
    if not (inflation[j] > _INFLATED and relative[j] > 1):
        return outcome
    halved = np.where(np.arange(len(x)) == j, (x + box.floor) / 2, x)
    loss.box = held = box.hold(np.asarray(outcome.at_bound) | (halved != x), halved)
    is_level = descend(loss, held, settings_for(loss, held, 1e-5), halved, Log(50)).value < outcome.value + 1e-7
    loss.box = box.hold(np.asarray(outcome.at_bound), x)
    if not is_level:
        return outcome
    turned = root @ np.linalg.svd(root[[j]])[2].T  # so that only the first column moves this coordinate
    own = np.sqrt(abs(np.diagonal(loss.last_rough))) * abs(turned[:, 0])
    return outcome._replace(root=turned[:, 1:], loose=np.where(own > 1e-2 * own.max(), turned[:, 0], 0)[:, None])


def _moot(layout: Layout, is_zero: np.ndarray) -> np.ndarray:
    """Marks the correlations of each variable whose variance is zero."""
    moot = np.zeros(len(is_zero), bool)
    for leaf, span, _ in layout.variables:
        if type(leaf.spec.domain) is Covariance:
            owners = span.start + leaf.spec.domain.owners(leaf.spec.shape)
            moot[owners[is_zero[np.diag(owners)]]] = True
    return moot


def _look_across(loss: Marginal, box: Box, x: np.ndarray, outcome: Outcome) -> np.ndarray | None:
    """A scale far from the data's sits on a plateau. Gives its edge, if that is lower or on the wrong side."""
    is_loose: Any = np.zeros(len(x), bool) if outcome.loose is None else outcome.loose.any(axis=1)
    suspects = (np.asarray(outcome.at_bound) | is_loose | (outcome.status != "converged")) & is_half_line(box)
    for j in np.flatnonzero(suspects).tolist():
        edges = [_edge(loss, box, x, j, factor, outcome.value) for factor in (1 / _RUNG, _RUNG)]
        for side, edge in enumerate(edges):
            is_beyond = x[j] >= box.upper[j] if side else x[j] <= box.lower[j]
            if edge is not None and (edge[1] < 0 or (edges[1 - side] is None and (is_beyond or is_loose[j]))):
                return edge[0]
    return None


def _edge(
    loss: Marginal, box: Box, x: np.ndarray, j: int, factor: float, level: float
) -> tuple[np.ndarray, float] | None:
    """The first point, by powers of `factor`, at which the loss has clearly changed; and the change."""
    point = x.copy()
    for _ in range(12):
        point[j] = box.floor[j] + factor * (point[j] - box.floor[j])
        rise = loss.value(point) - level
        if not (np.isfinite(rise) and loss.noise(point) < 1e-3 * _CLEAR):
            break
        if abs(rise) > _CLEAR:
            return point, rise
    return None


def is_half_line(box: Box) -> np.ndarray:
    return np.asarray(~box.held & (box.floor > -np.inf) & (box.ceiling == np.inf))
