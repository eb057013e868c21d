"""From a starting point to a checked outcome: Newton steps, then a diagnosis, and on again if that finds a way."""

from typing import cast

import numpy as np

from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.diagnosis import Finding, Probe, diagnose
from jaxprob.solvers.geometry import Geometry, Rebased, measure, restrict
from jaxprob.solvers.limits import find_collapsed, find_diverging, find_infinite, find_overflowing, snap
from jaxprob.solvers.protocols import Log, Loss, Outcome
from jaxprob.solvers.rescue import find_blocked
from jaxprob.solvers.sampled import descend_from_sample
from jaxprob.solvers.state import Exit, State, slack

_ROUNDS = 16
_REBASES = 4
_NEARLY = 0.03  # standard errors; a stall this near may be a loss that overflows on its way to a limit
_POLISHED = 1e-5  # at a looser tolerance, the point is the solver's own


def search(loss: Loss, box: Box, start: np.ndarray, tol: float, log: Log, covariance: bool = True) -> Outcome:
    """Minimise by Newton's method. Without `covariance`, the last exact Hessian may be skipped."""
    sample = loss.sample() if log.remaining else None
    state = None if sample is None else descend_from_sample(loss, sample, box, start, tol, log, covariance)
    if state is not None and np.isnan(state.condition):
        return Outcome(state.trial if tol <= _POLISHED else state.x, state.value, "converged", state.decrement)
    return settle(loss, box, start, tol, log, state)


def settle(loss: Loss, box: Box, start: np.ndarray, tol: float, log: Log, state: State | None = None) -> Outcome:
    """Go on from `state`, or from `start`, until nothing more can be gained or the log is full."""
    given, watchful, rebases, retried = box, True, 0, np.inf
    state = state or descend(loss, box, settings_for(loss, box, tol, start=start), start, log)
    peak = state.peak

    for rounds_left in reversed(range(_ROUNDS)):
        x, can_go_on = state.x, bool(rounds_left and log.remaining)
        if state.exit == Exit.NON_FINITE:
            return Outcome(x, state.value, "non_finite", np.nan)
        pressed, peak = box.pressed(x, state.gradient), np.maximum(peak, state.peak)
        if (overflowing := find_overflowing(state, start)).any():
            return Outcome(x, state.value, "unbounded", np.nan, unbounded=overflowing)
        reference = _reference(box, state, start, peak)
        geometry = measure(loss, x, state.hessian, ~pressed, reference)
        distance = max(geometry.decrement(state.gradient), _level_slope(geometry, state, reference, loss.eps))
        is_near = distance <= slack(HOST, state, tol, loss.eps)
        outcome = Outcome(x, state.value, "max_steps", distance, None, (x <= given.lower) | (x >= given.upper))
        outcome = outcome._replace(at_bound=(outcome.at_bound | box.held) & ~given.held)
        diverging = find_diverging(HOST, box, state)
        collapsed = find_collapsed(box, state, start, ~pressed, loss.eps)
        gained = state.value < retried - 1e-6
        unsettled = not is_near or (geometry.refined and distance > tol and not rebases)

        if state.exit == Exit.RECEDING and can_go_on:
            x, infinite = find_infinite(loss, box, state)
            box, watchful = box.hold(infinite, x), bool(infinite.any())
        elif unsettled and can_go_on and geometry.refined and rebases < _REBASES:
            x, rebases = _descend_rebased(loss, box, state, ~pressed, reference, tol, log), rebases + 1
            state = descend(loss, box, settings_for(loss, box, tol), x, Log(0), searching=False)
            continue
        elif collapsed is not None:
            unbounded = collapsed | diverging
            root = measure(loss, x, state.hessian, ~pressed & ~collapsed, reference).rising
            return outcome._replace(status="unbounded", unbounded=unbounded, root=root, cause="collapsed")
        elif not is_near and can_go_on and (gained or watchful):
            watchful, retried = False, state.value
            if (blocked := find_blocked(loss, box, state)).any():
                # A wall in the way of some coordinates has cut short the steps of all.
                walled = box.hold(blocked, x)
                x = descend(loss, walled, settings_for(loss, walled, tol), x, log).x
        elif not is_near and (distance > _NEARLY or state.exit not in (Exit.STALLED, Exit.STATIONARY)):
            return _unfinished(outcome, geometry, diverging, out_of_steps=not log.remaining)
        else:
            finding = diagnose(Probe(loss, box, state, start, reference), geometry)
            if finding.better is not None and can_go_on:
                x, watchful = finding.better, True
                box = box if finding.limit is None else box.hold(finding.limit, x)
            elif finding.better is not None and finding.unbounded is None:
                return outcome._replace(status="max_steps" if not log.remaining else "stalled", cause="saddle")
            elif not is_near and finding.unbounded is None and not _is_on_ridge(finding, state, tol, loss.eps):
                return _unfinished(outcome, geometry, diverging, out_of_steps=False)
            else:
                on_bound, newly = snap(HOST, box, state, loss.eps) if box.bounded.any() else (x, box.bounded)
                if finding.loose is not None:
                    newly &= ~finding.loose.any(axis=1)
                if not (newly.any() and rounds_left):
                    unbounded = diverging if finding.unbounded is None else diverging | finding.unbounded
                    status = "unbounded" if unbounded.any() else "converged"
                    if status == "converged" and log.steps and log.remaining and tol <= _POLISHED:
                        outcome = outcome._replace(x=_polish(loss, box, state, finding.root, tol))
                    return outcome._replace(status=status, root=finding.root, unbounded=unbounded, loose=finding.loose)
                x = np.asarray(np.where(newly, on_bound, x))
                box = box.hold(newly, x)
        settings = settings_for(loss, box, tol, watchful)
        state = descend(loss, box, settings, x, log)
        if state.exit == Exit.NON_FINITE:  # the loss is finite there but its derivatives are not
            return outcome._replace(status="stalled")
    raise AssertionError("the last round always returns")


def _is_on_ridge(finding: Finding, state: State, tol: float, eps: float) -> bool:
    """Whether all that is left of the slope lies along directions that have no curvature to measure it by."""
    free = finding.root.any(axis=1)
    firm = np.linalg.norm(state.gradient[free] @ finding.root[free])
    return finding.loose is not None and bool(firm <= max(slack(HOST, state, tol, eps), eps**0.4))


def _polish(loss: Loss, box: Box, state: State, root: np.ndarray, tol: float) -> np.ndarray:
    """The end of the last Newton step, too short to change anything else that is reported.

    Where rounding is what limits it, steps from several nearby points are averaged, as their errors differ.
    """
    x, free = state.x, root.any(axis=1)
    step = -root @ (state.gradient[free] @ root[free])
    if loss.hessian_cost == 1 and tol < state.rounding < 1e-4:
        jitters = state.rounding * np.random.default_rng(0).standard_normal((32, root.shape[1])) @ root.T
        step = np.mean([move - root @ (restrict(loss, x + move, root)[1]) for move in jitters], axis=0)
    return box.clip(np, x + step) if np.isfinite(step).all() else x


def _reference(box: Box, state: State, start: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """For each coordinate, the reciprocal of a change that would ordinarily matter."""
    own, magnitude = np.sqrt(abs(np.diagonal(state.hessian))), abs(np.asarray(state.x))
    size: np.ndarray = np.maximum(magnitude, np.where(box.bounded, abs(start), 1.0))
    size[~(size > 1e-60)] = 1
    usual: np.ndarray = np.where(box.bounded, own, peak)
    return np.maximum(usual, 1 / size)


def _level_slope(geometry: Geometry, state: State, reference: np.ndarray, eps: float) -> float:
    """The slope along directions that have no curvature, if it is more than rounding."""
    if not geometry.level.size:
        return 0.0
    lengths = np.linalg.norm(geometry.level * reference[:, None], axis=0)
    slope = float(np.linalg.norm(state.gradient @ geometry.level / lengths))
    return slope if slope > eps**0.5 else 0.0


def _unfinished(outcome: Outcome, geometry: Geometry, diverging: np.ndarray, out_of_steps: bool) -> Outcome:
    if diverging.any():
        return outcome._replace(status="unbounded", unbounded=diverging)
    if not out_of_steps:
        return outcome._replace(status="stalled")
    is_convex = not geometry.falling.size and not geometry.level.size
    return outcome._replace(root=geometry.rising if is_convex else None)


def _descend_rebased(
    loss: Loss, box: Box, state: State, free: np.ndarray, reference: np.ndarray, tol: float, log: Log
) -> np.ndarray:
    """Newton steps in which the unbounded coordinates are replaced by ones that whiten the Hessian."""
    replaced = free & ~box.bounded
    geometry = measure(loss, state.x, state.hessian, replaced, reference)
    columns = np.hstack([geometry.rising, geometry.falling, geometry.level])
    rebased = Rebased(loss, state.x, replaced, columns)
    flat = np.zeros(loss.size, bool)
    if not _level_slope(geometry, state, reference, loss.eps):
        flat[np.flatnonzero(replaced)[columns.shape[1] - geometry.level.shape[1] :]] = True
    spread = np.eye(loss.size)
    spread[np.ix_(replaced, replaced)] = (
        abs(np.linalg.pinv((columns * reference[:, None])[replaced], rtol=0)) * reference[replaced]
    )
    inner = box.hold(flat, rebased.start)
    settings = settings_for(loss, inner, tol)._replace(
        magnitude=lambda point: spread @ abs(rebased.to_coordinates(point))
    )
    ended = descend(cast(Loss, rebased), inner, settings, rebased.start, log, to_coordinates=rebased.to_coordinates)
    return rebased.to_coordinates(ended.x)
