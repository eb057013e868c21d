"""Integrals over scalar effects of any shape: with several modes, a spike, or heavy tails.

Each effect's line is cut into panels of its own, and the panel with the largest error is halved until none matters.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from jaxprob.marginal.modes import Hessians, Mode
from jaxprob.marginal.rules import Integral, nodes_at_once
from jaxprob.objective.arguments import place

TOLERANCE = 1e-9  # in the log of each integral
_NODES, _WEIGHTS = legendre.leggauss(16)
_LAST_TERMS = legendre.legvander(_NODES, 15).T[-2:] * _WEIGHTS * 15  # from values to a Legendre series' last two
_REACHES = np.array([3.0, 8, 25, 100, 400, 1600])  # conditional standard errors from the mode to the first edges
_SCAN = np.concatenate([-(3.0 ** np.arange(6, -1, -1)), [0], 3.0 ** np.arange(7)])  # likewise
_SPIKE = np.array([[-7.0], [7.0]])  # widths of a spike, from its centre
_WIDENING, _MOST_WIDENINGS, _MOST_HALVINGS = 8.0, 14, 60
_STEEP = 4.0  # the fall in the log between two nodes, beyond which they may have a peak between them


class _Panel(NamedTuple):
    """Each field has a last axis over the effects."""

    low: np.ndarray
    high: np.ndarray
    log_mass: np.ndarray
    log_error: np.ndarray
    log_peak: np.ndarray  # at the highest node,
    peak: np.ndarray  # which is here


class Panels:
    """A rule that depends on the mode only for where it starts to look."""

    points = None  # no fixed number, as Gauss-Hermite has

    def __init__(self, hessians: Hessians, terms: np.ndarray) -> None:
        self.hessians, self.joint, self.terms = hessians, hessians.joint, place(terms)
        self.count = hessians.pattern.size
        # Of the last integral: the error left in its log, and each effect's share in a tail that would not end.
        self.error, self.tails = 0.0, np.zeros(self.count)

    def __call__(self, hessians: Hessians, x: np.ndarray, mode: Mode) -> Integral:
        value, panels, log_total = self._integrate(x, mode)
        by_x = self._pull(x, mode.z[None], 1.0 * (np.arange(self.count + 1) == self.count)[None])
        order = np.argsort(-panels.log_mass, axis=0)
        for low, high, log_mass in zip(*(np.take_along_axis(part, order, 0) for part in panels[:3]), strict=True):
            if not (log_mass > log_total + np.log(TOLERANCE**1.5)).any():
                break
            points, log_weights = _place_nodes(low, high)
            shares = np.exp(self._logs(x, points) + log_weights - log_total)
            shares[shares < TOLERANCE**2] = 0  # a node that counts for nothing may be where the derivatives are NaN
            by_x += self._pull(x, np.where(shares > 0, points, mode.z), np.pad(shares, ((0, 0), (0, 1))))
        return Integral(value, by_x, np.zeros(self.count))

    def value(self, x: np.ndarray, mode: Mode) -> float:
        return self._integrate(x, mode)[0]

    def describe(self) -> str:
        left = f", which leaves an error of about {self.error:.1g} in the log marginal likelihood"
        return "by quadrature over adaptive panels" + left * (self.error > TOLERANCE * self.count)

    def peaks(self, x: np.ndarray, mode: Mode) -> np.ndarray:
        """For each effect, a point near its highest mode."""
        panels = self._integrate(x, mode)[1]
        return np.asarray(panels.peak[panels.log_peak.argmax(axis=0), np.arange(self.count)])

    def look_concave(self, x: np.ndarray, mode: Mode) -> bool:
        """Whether the log of every integrand is concave far and wide, so that no mass hides away from the mode."""
        spread, start = mode.factor.matrix.values**-0.5, self.joint.latents.start
        at = np.vstack([np.repeat(_SCAN[:, None], self.count, axis=1), (start - mode.z) / spread])
        at[-1] = np.where(abs(at[:-1] - at[-1]).min(axis=0) < 1e-3, 0.5, at[-1])
        at.sort(axis=0)
        slopes = np.diff(self._logs(x, mode.z + at * spread), axis=0) / np.diff(at, axis=0)
        return not (np.diff(slopes, axis=0) > 1e-6 * (1 + abs(slopes[1:]))).any()

    def _integrate(self, x: np.ndarray, mode: Mode) -> tuple[float, _Panel, np.ndarray]:
        """Minus the log of the whole integral; the panels, along a first axis; and the log of each effect's."""
        rows, effects = self._cover(x, mode), np.arange(self.count)
        panels = _Panel(*map(np.array, zip(*rows, strict=True)))
        for halvings in range(_MOST_HALVINGS + 1):
            log_total = np.logaddexp.reduce(panels.log_mass)
            errors = np.exp(np.logaddexp.reduce(panels.log_error) - log_total)
            if halvings == _MOST_HALVINGS or not (errors > TOLERANCE).any():
                break
            worst = panels.log_error.argmax(axis=0), effects
            low, high = panels.low[worst], panels.high[worst]
            for whole, part in zip(panels, self._measure(x, low, (low + high) / 2), strict=True):
                whole[worst] = part
            panels = _Panel(*map(np.vstack, zip(panels, self._measure(x, (low + high) / 2, high), strict=True)))
        self.error = float(errors.sum() + self.tails.sum())
        return float(self._losses(x, mode.z[None])[0, -1] - log_total.sum()), panels, log_total

    def _cover(self, x: np.ndarray, mode: Mode) -> list[_Panel]:
        """Panels that widen from each mode until the tails are empty.

        A spike in the prior could fall between the nodes of one, so all are also cut where it is likely to be: around
        the effects' start, which is usually 0, and around the narrowest peak of any.
        """
        spread, start = mode.factor.matrix.values**-0.5, self.joint.latents.start
        at_start = np.fmin(abs(self.hessians.read(x, start)[2].values) ** -0.5, spread)
        edges = np.sort(np.vstack([
            mode.z + np.concatenate([-_REACHES, [0], _REACHES])[:, None] * spread,
            start + _SPIKE * at_start,
            mode.z[spread.argmin()] + _SPIKE * np.full(self.count, spread.min()),
        ]), axis=0)  # fmt: skip
        rows = [self._measure(x, low, high) for low, high in pairwise(edges)]
        least = np.logaddexp.reduce([row.log_mass for row in rows]) + np.log(TOLERANCE)
        tails = np.full(self.count, -np.inf)
        for last, edge in ((rows[0], edges[0]), (rows[-1], edges[-1])):
            for _ in range(_MOST_WIDENINGS):
                if not (last.log_peak + np.log(abs(edge - mode.z)) > least).any():
                    break
                ends = edge, (edge := mode.z + _WIDENING * (edge - mode.z))
                rows.append(last := self._measure(x, np.minimum(*ends), np.maximum(*ends)))
            else:
                tails = np.logaddexp(tails, last.log_mass)
        self.tails = np.exp(tails - np.logaddexp.reduce([row.log_mass for row in rows]))
        return rows

    def _measure(self, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Panel:
        points, log_weights = _place_nodes(low, high)
        logs = self._logs(x, points)
        highest = logs.argmax(axis=0), np.arange(self.count)
        top = np.where(logs[highest] > -np.inf, logs[highest], 0.0)
        values, log_width = np.exp(logs - top), np.log((high - low) / 2)
        mass = _WEIGHTS @ values
        # As in QUADPACK: the rule is exact to twice the degree of the terms that are seen.
        error = mass * np.minimum(np.nan_to_num(abs(_LAST_TERMS @ values).sum(axis=0) / mass), 1) ** 1.5
        falls = logs[1:-1] - logs[:-2], logs[1:-1] - logs[2:]
        fall = np.maximum(*falls)
        is_hiding = (np.minimum(*falls) > 0) & (fall > _STEEP) & (fall < np.inf)
        hidden = np.where(is_hiding, logs[1:-1] + fall / 2 + log_weights[1:-1], -np.inf).max(axis=0)
        log_error = np.maximum(np.log(error) + top + log_width, hidden)
        return _Panel(low, high, np.log(mass) + top + log_width, log_error, logs[highest], points[highest])

    def _logs(self, x: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Of each effect's integrand. It is 0 where it cannot be computed."""
        logs = -self._losses(x, points)[:, :-1]
        return np.where(logs < np.inf, logs, -np.inf)

    def _losses(self, x: np.ndarray, points: np.ndarray) -> np.ndarray:
        parts = [self.joint.by_block(x, part, self.terms, self.count) for part in self._in_calls(points, "edge")]
        return np.concatenate(parts)[: len(points)]

    def _pull(self, x: np.ndarray, points: np.ndarray, factors: np.ndarray) -> np.ndarray:
        calls = zip(self._in_calls(points, "edge"), self._in_calls(factors, "constant"), strict=True)
        return np.asarray(sum(self.joint.pull_blocks(x, nodes, self.terms, part)[0] for nodes, part in calls))

    def _in_calls(self, rows: np.ndarray, padding: Any) -> np.ndarray:
        count = nodes_at_once(self.joint)
        rows = np.pad(rows, ((0, -len(rows) % count), (0, 0)), padding) if len(rows) % count else rows
        return rows.reshape(-1, count, rows.shape[1])


def _place_nodes(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes as (nodes, effects), and the logs of their weights."""
    half = (high - low) / 2
    return low + half * (1 + _NODES[:, None]), np.log(half) + np.log(_WEIGHTS)[:, None]
