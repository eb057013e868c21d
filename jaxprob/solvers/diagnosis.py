"""Deciding, from the loss alone, whether a point with no slope is a proper minimum, and if not, what it is.

A small Newton step proves nothing by itself: a separated logistic regression has one at any large slope. What
does is a Hessian that stays the same over a ball much wider than that step (Kantorovich's condition). Directions
in which it does not are suspects, and the loss is probed along them.
"""

from typing import NamedTuple

import numpy as np

from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.geometry import Geometry, agrees, nudge, restrict, scattered
from jaxprob.solvers.protocols import Log, Loss
from jaxprob.solvers.state import State, has_witness

_INVOLVED = 1e-6  # a coordinate's least share in a direction; rounding gives far less
_CLEAR_RISE = 1e-3  # log-likelihood units
_MOST_LADDERS = 6
_MOST_KICKS, _KICK_STEPS = 4, 50


class Finding(NamedTuple):
    root: np.ndarray  # whitens the directions that are well determined
    loose: np.ndarray | None = None
    unbounded: np.ndarray | None = None
    better: np.ndarray | None = None  # a point from which the search should go on
    limit: np.ndarray | None = None  # coordinates of `better` that belong on a bound or at infinity


class Probe:
    """The loss around a point, relative to its value there."""

    def __init__(self, loss: Loss, box: Box, state: State, start: np.ndarray, reference: np.ndarray) -> None:
        self.loss, self.box, self.state, self.reference = loss, box, state, reference
        self.x, self.value, self.start = state.x, state.value, start
        self.noise = 100 * loss.eps * (abs(self.value) + 1) + 10 * state.rounding + loss.eps**0.5
        self.lowest, self.best = 0.0, self.x

    def is_inside(self, point: np.ndarray) -> bool:
        return bool(((self.box.clip(np, point) == point) | (abs(point) > 1e20)).all())

    def rise(self, point: np.ndarray) -> float:
        """NaN where the loss cannot be evaluated. Notes the lowest point seen."""
        point = self.box.clip(np, point)
        rise = self.loss.value(point) - self.value
        if not np.isfinite(rise):
            return np.nan
        # Far out, the coordinates themselves round, and terms that should cancel do not.
        blur = min(100 * self.loss.eps * float(np.linalg.norm((point - self.x) * self.reference)), 0.01)
        rise = 0.0 if abs(rise) <= self.noise + blur else rise
        if rise < self.lowest:
            self.lowest, self.best = rise, point
        return float(rise)


def diagnose(probe: Probe, geometry: Geometry) -> Finding:
    firm, suspects = _split_by_stability(probe, geometry)
    suspects = np.hstack([geometry.falling, suspects, geometry.level])
    if not suspects.size:
        return Finding(geometry.rising)

    reference = probe.reference[:, None]
    span = np.linalg.qr(_unit(suspects * reference))[0]
    involved = np.linalg.norm(span, axis=1) > _INVOLVED
    span[~involved] = 0
    loose = span / reference
    if (found := _find_limit(probe, involved)) is not None:
        return Finding(firm, better=found[0], limit=found[1])

    escape = None
    for course in (probe.x - probe.start, probe.state.last_step, probe.x):
        along = loose @ (span.T @ (course * probe.reference))
        if escape is None and along.any() and _is_escape(probe, along):
            escape = along
    mixture = loose @ np.random.default_rng(0).standard_normal(loose.shape[1])
    kicks: list[np.ndarray] = []
    for direction in [mixture, *loose.T[: _MOST_LADDERS * (loose.shape[1] > 1)]] if escape is None else []:
        walls = [_find_wall(probe, sign * direction) for sign in (1, -1)]
        kicks += [wall for wall in walls if wall is not None]
        if escape is None and (walls[0] is None) != (walls[1] is None):
            along = next(wall for wall in walls if wall is not None) - probe.x
            escape = -along if _is_escape(probe, -along) else None
    for kick in kicks[:_MOST_KICKS] if escape is None and probe.lowest == 0 else []:
        # The way down from a degenerate saddle is curved, so no straight probe finds it.
        settings = settings_for(probe.loss, probe.box, 1e-3)
        probe.rise(descend(probe.loss, probe.box, settings, probe.box.clip(np, kick), Log(_KICK_STEPS)).x)
    unbounded = None if escape is None else _find_escaping(probe, span, escape)
    if probe.lowest < 0:
        return Finding(firm, loose, unbounded, probe.best)
    if firm.size and geometry.refined:  # the suspects' long columns blur the others
        values, vectors = np.linalg.eigh(restrict(probe.loss, probe.x, firm)[2])
        firm = firm @ (vectors / np.sqrt(values))
    return Finding(firm, loose, unbounded)


def _split_by_stability(probe: Probe, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The rising directions whose curvature holds near the point, and those whose curvature does not."""
    loss, state, basis = probe.loss, probe.state, geometry.rising
    everything = basis, basis[:, :0]
    if not basis.size or (has_witness(state) and not geometry.refined and agrees(basis.T @ state.witness @ basis, 2)):
        return everything
    move, reach = nudge(HOST, state.gradient, basis, loss.eps)

    def whitened_at(move: np.ndarray, columns: np.ndarray, loss: Loss = loss) -> np.ndarray:
        point = probe.box.clip(np, state.x + move)
        if geometry.refined or columns.shape[1] < basis.shape[1]:
            return restrict(loss, point, columns)[2]
        moved = np.flatnonzero(columns.any(axis=1))
        return np.asarray(columns[moved].T @ loss.hessian(point)[2][np.ix_(moved, moved)] @ columns[moved])

    if not geometry.refined and (sample := loss.sample()) and agrees(whitened_at(move, basis, sample), 2):
        return everything
    is_stable = agrees(whitened_at(move, basis), 2)
    if is_stable and not geometry.refined:
        return everything

    # One by one, in order of how little they are determined. A step across a curved ridge unsettles it too.
    _, lengths, rotation = np.linalg.svd(basis * probe.reference[:, None], full_matrices=False)
    basis, weak = basis @ rotation.T, lengths > 3
    across = min(reach, 1e-3) * (basis[:, ~weak] @ scattered(int((~weak).sum())))
    is_firm, own = ~weak, np.sqrt(abs(np.diagonal(state.hessian)))
    for i in np.flatnonzero(weak)[::-1]:
        onward = -np.copysign(reach, state.gradient @ basis[:, i]) * basis[:, i]
        is_firm[i] = is_stable or agrees(whitened_at(onward + across, basis[:, [i]]), 2)
        # Rounding within a row's own derivatives can pass for a steady curvature, but the loss does not follow it.
        if is_firm[i] and np.linalg.norm(basis[:, i] * own) > loss.eps**-0.3:
            is_firm[i] = _rises_as_modelled(probe, basis[:, i])
        if not is_firm[i] and np.count_nonzero(weak[i:] & ~is_firm[i:]) >= 3 * _MOST_LADDERS:
            break  # the rest are weaker still
    return basis[:, is_firm], basis[:, ~is_firm]


def _rises_as_modelled(probe: Probe, direction: np.ndarray) -> bool:
    """Whether the loss rises both ways over one standard error, or over as much of one as the box has room for."""
    tested = False
    for move in (direction, -direction):
        moved = move != 0
        room = np.where(move > 0, probe.box.upper, probe.box.lower) - probe.x
        share = min(1.0, 0.99 * (room[moved] / move[moved]).min())
        if share**2 > 100 * probe.noise:
            tested = True
            if probe.rise(probe.x + share * move) < 0.1 * share**2:
                return False
    return tested


def _find_limit(probe: Probe, involved: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A point with one coordinate moved to a bound, or far out, if the loss favours that end over the other."""
    box, x = probe.box, probe.x
    for j in np.flatnonzero(involved & box.bounded)[: 3 * _MOST_LADDERS]:
        only = np.arange(len(x)) == j
        is_open = box.ceiling[j] == np.inf
        middle = box.floor[j] + 1 if is_open else (box.floor[j] + box.ceiling[j]) / 2
        top = box.floor[j] + 1e3 * max(x[j] - box.floor[j], probe.start[j] - box.floor[j]) if is_open else box.upper[j]
        ends = [box.clip(np, np.where(only, end, x)) for end in (box.lower[j], top)]
        rises = [probe.rise(end) if np.isfinite(box.floor[j]) or i else np.nan for i, end in enumerate(ends)]
        inner = [probe.rise(np.where(only, value, x)) for value in (probe.start[j], middle) if np.isfinite(value)]
        for end, rise, other in zip(ends, rises, rises[::-1], strict=True):
            if rise == 0 and probe.lowest == 0 and not other <= 0 and not all(r <= 0 for r in [*inner, other]):
                return end, only
    return None


def _is_escape(probe: Probe, course: np.ndarray) -> bool:
    """Whether the loss has fallen along `course`, and never rises again beyond this point."""
    points = [probe.x - share * course for share in (0.5, 0.75, 0.9, 0.97, 1, 2, 4)]
    rises = [not probe.rise(point) <= _CLEAR_RISE for point in points if probe.is_inside(point)]
    if sum(rises) < 2 or not rises[-1] or not _is_open(probe, course):  # one rise may be a pole on a level line
        return False
    # Far out, a likelihood written without care for its tails may be NaN, which says nothing.
    return not any(probe.rise(probe.x + times * course) > 0 for times in (0.125, 1, 8, 64, 512))


def _find_escaping(probe: Probe, span: np.ndarray, escape: np.ndarray) -> np.ndarray:
    """Marks the coordinates that can run off, whichever way this search happened to go.

    Those are the ones in loose directions that had curvature before the escape. The other directions are simply flat.
    """
    if span.shape[1] > 1:
        before = restrict(probe.loss, probe.box.clip(np, probe.x - escape), span / probe.reference[:, None])[2]
        if not np.isfinite(before).all() or not before.any():
            return _main_part(escape * probe.reference)
        values, vectors = np.linalg.eigh(before)
        span = span @ vectors[:, abs(values) > probe.loss.eps**0.75 * abs(values).max()]
    return np.asarray(np.linalg.norm(span, axis=1) > 100 * _INVOLVED)


def _find_wall(probe: Probe, direction: np.ndarray) -> np.ndarray | None:
    """The first point, along a direction of unit length in the reference scale, where the loss has clearly risen."""
    reach = max(1e6, 1e3 * float(np.linalg.norm(probe.x * probe.reference)))
    for distance in np.geomspace(1e-2, reach, 18):
        point = probe.x + distance * direction
        if not probe.is_inside(point):
            break
        if not probe.rise(point) <= 0.05:
            return np.asarray(point)
    return None


def _is_open(probe: Probe, direction: np.ndarray) -> bool:
    """Whether a direction can be followed for ever without meeting a bound."""
    box, main = probe.box, _main_part(direction * probe.reference)
    return not (main & (((direction > 0) & (box.ceiling < np.inf)) | ((direction < 0) & (box.floor > -np.inf)))).any()


def _main_part(scaled: np.ndarray) -> np.ndarray:
    return np.asarray(abs(scaled) > 1e-3 * abs(scaled).max())


def _unit(columns: np.ndarray) -> np.ndarray:
    return np.asarray(columns / np.linalg.norm(columns, axis=0))
