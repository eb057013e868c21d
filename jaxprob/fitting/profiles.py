"""Profile likelihoods: one element held at a value, and the others maximised from where they last were."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxprob.data.batched import member_of
from jaxprob.errors import InputError
from jaxprob.fitting.batch import open_batch
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import open_box
from jaxprob.fitting.strategy import Strategy
from jaxprob.objective import runtime
from jaxprob.objective.blocks import Objective
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Program
from jaxprob.parameters.layout import Layout
from jaxprob.results.elements import FIXED, NONE
from jaxprob.results.fit import Fit
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.protocols import Log
from jaxprob.solvers.state import Exit

_ACCURACY = 1e-8  # of an end, in standard errors
_MOST_TRIALS = 120


class Profile(NamedTuple):
    values: np.ndarray
    log_posterior: np.ndarray  # the log-likelihood, for an MLE
    deviance: np.ndarray  # twice the drop from the maximum, to compare with a chi-square on one degree of freedom


class Profiler:
    """Keeps the request behind a fit, so that it can be fitted again."""

    def __init__(self, request: Request, members: Any = None) -> None:
        self.request, self.members = request, members

    def member(self, at: Any) -> "Profiler":
        return Profiler(self.request, at if self.members is None else self.members[at])

    def intervals(self, fit: Any, wanted: np.ndarray, reach: float) -> np.ndarray:
        with runtime.precision(self.request.dtype):
            ends = [
                [[slicer.end(element, side, reach) for side in (-1, 1)] for element in wanted]
                for slicer in self._slicers(fit)
            ]
        return np.reshape(ends, (*fit.elements.values.shape[:-1], len(wanted), 2))

    def curve(self, fit: Fit, wanted: np.ndarray, values: Any) -> Profile:
        if len(wanted) != 1 or fit.elements.values.ndim > 1 or fit.elements.flags[wanted[0]] == FIXED:
            raise InputError('A profile is of one estimated element of one fit, such as fit.profile("w[2]").')
        with runtime.precision(self.request.dtype):
            (slicer,), element = self._slicers(fit), int(wanted[0])
            estimate = fit.elements.values[element]
            if values is None:
                ends = np.array([slicer.end(element, side, 3.3) for side in (-1, 1)])
                known = [value for value in (*ends, estimate) if np.isfinite(value)] or [0.0]
                width = max(np.ptp(known), 1.0)
                low, high = np.where(np.isfinite(ends), ends, [min(known) - width, max(known) + width])
                values = np.linspace(low, high, 41)
            values = np.asarray(values, float).ravel()
            drops = np.empty(len(values))
            for side in (values < estimate, values >= estimate):  # outwards, so that each start is near
                start = slicer.x
                for i in np.flatnonzero(side)[np.argsort(abs(values[side] - estimate))]:
                    drops[i], _, start = slicer.drop(element, values[i], start)
        return Profile(values, fit.log_posterior - drops, 2 * drops)

    def _slicers(self, fit: Any) -> Iterator["_Slicer"]:
        request = self.request
        if fit.cov in ("sandwich", "clustered"):
            raise InputError(
                "A profile trusts the likelihood, which a sandwich does not. Use Wald intervals or jp.bootstrap."
            )
        if fit.elements.values.ndim == 1 and self.members is None:
            yield _Slicer(request.problem(), request, fit)
            return
        _, cohorts, _, layout = open_batch(request)
        fits = [fit] if fit.elements.values.ndim == 1 else fit
        for member, one in zip(
            np.arange(len(fits)) if self.members is None else np.atleast_1d(self.members), fits, strict=True
        ):
            problem = next(cohort for cohort in cohorts if member in cohort.members).member(int(member), layout)
            yield _Slicer(problem, request.replace(fixed=member_of(request.fixed, int(member))), one)


class _Slicer:
    """Maximises one fit's objective with one more element held."""

    def __init__(self, problem: Problem, request: Request, fit: Fit) -> None:
        self.problem, self.request, self.fit = problem, request.replace(solver=None, cov=None), fit
        self.loss, layout = plan_objective(problem), problem.layout
        self.box, self.x = open_box(problem)
        self.is_usable = fit.status in ("converged", "unbounded")
        if self.is_usable:
            found = Layout(problem.structure, fit.params, {}, range(len(problem.structure.leaves)))
            self.x = (
                fit.point.x
                if fit.point
                else np.where(layout.pinned, self.x, self.box.clip(np, _coordinates(layout, found)))
            )
            self.best = self.loss.value(self.x)
            if not abs(
                self.loss.log_posterior(self.x, self.best) - fit.log_posterior
            ) <= 1e-4 + 1e3 * self.loss.eps * abs(self.best):
                raise InputError("The data or the model have changed since this fit. Fit it again, then profile it.")
        self.is_plain = not any(problem.program.kinks)

    def end(self, element: int, side: int, reach: float) -> float:
        """Where the drop reaches reach**2 / 2 on one side: by Newton's method on its root, kept within a bracket."""
        elements = self.fit.elements
        estimate, error = float(elements.values[element]), float(elements.stderr[element])
        if elements.flags[element] == FIXED or not self.is_usable:
            return estimate if self.is_usable else np.nan
        limit = self._limit(element, side)
        if estimate == limit:
            return limit
        inside, outside, start = estimate, np.nan, self.x
        if np.isinf(estimate):  # come in from the last place at which the loss was evaluated
            inside = float(self.problem.layout.to_elements(self.x)[element])
        is_regular = elements.flags[element] == NONE and 0 < error < np.inf
        stride = reach * error if is_regular else max(abs(inside) / 2, 1e-3)
        trial, tangent = inside + side * stride, self._tangent(element) if is_regular else None
        for _ in range(_MOST_TRIALS):
            trial = limit if side * (trial - limit) >= 0 else trial
            guess = start if tangent is None else start + tangent * (trial - inside)
            drop, slope, x = self.drop(element, trial, guess, start)
            root = np.sqrt(2 * max(drop, 0))
            step = (reach - root) * root / slope if 0 < side * slope < np.inf and root > 1e-2 else np.nan
            if abs(root - reach) < 1e-4 and np.isfinite(step):  # the step's error is the square of that
                return float(trial + step)
            if root < reach:
                if trial == limit or abs(trial) > 1e8 * max(stride, abs(estimate) if np.isfinite(estimate) else 0):
                    return limit
                tangent = (x - start) / (trial - inside) if trial != inside else tangent
                inside, start = trial, x
            else:
                outside = trial
            if (
                abs(outside - inside) <= _ACCURACY * min(stride, abs(inside) + abs(outside))
                or abs(root - reach) < _ACCURACY
            ):
                return float(trial)
            far = inside + 4 * (inside - estimate) if np.isnan(outside) and np.isfinite(estimate) else outside
            trial = (
                trial + step
                if side * (trial + step - inside) > 0 > side * (trial + step - far)
                else far
                if np.isnan(outside)
                else _between(inside, outside)
            )
            trial = inside / 1e3 if np.isnan(trial) else trial
        return np.nan

    def drop(
        self, element: int, value: float, guess: np.ndarray, fallback: np.ndarray | None = None
    ) -> tuple[float, float, np.ndarray]:
        """The loss above its least with the element at `value`; its slope in `value`, if known; and the point."""
        layout = self.problem.layout
        leaf = next(leaf for leaf in layout.structure.leaves if leaf.elements.start <= element < leaf.elements.stop)
        if not leaf.spec.domain.elementwise:
            return self._drop_coupled(element, value)
        at, loss = layout.owners()[element], self.loss
        held = np.arange(layout.size) == at
        for start in (guess, fallback, self.x):
            if start is None:
                continue
            start = self.box.clip(np, np.where(held, value, np.where(self.box.held, self.x, start)))
            box = self.box.hold(held, start)
            if self.is_plain:
                state = descend(loss, box, settings_for(loss, box, 1e-5), start, Log(200), searching=False)
                x, reached = state.x, state.value
                if state.exit == Exit.NON_FINITE:
                    continue
                if state.exit == Exit.STATIONARY and (np.isfinite(state.condition) or not self.fit.converged):
                    return reached - self.best, loss.gradient(x)[1][at], x
                start = x
            outcome = Strategy(loss, box, self.request, lambda *_: None).run(start).outcome
            if np.isfinite(outcome.value):
                return (
                    outcome.value - self.best,
                    loss.gradient(outcome.x)[1][at] if self.is_plain else np.nan,
                    outcome.x,
                )
        return np.inf, np.nan, self.x

    def _drop_coupled(self, element: int, value: float) -> tuple[float, float, np.ndarray]:
        """An element of a simplex, an ordered vector or a matrix is held in coordinates of another layout."""
        problem, label = self.problem, self.problem.structure.labels[element]
        try:
            layout = Layout(
                problem.structure, self.fit.params, {**self.request.fixed, label: value}, problem.identified
            )
        except InputError:
            return np.inf, np.nan, self.x
        other = problem.for_member({}, problem.weights, problem.extras, layout.start, layout.held)
        other.layout, other.program = layout, Program(layout, problem.likelihood, problem.prior)
        loss: Objective = plan_objective(other)
        box, start = open_box(other)
        outcome = Strategy(loss, box, self.request, lambda *_: None).run(start).outcome
        return (outcome.value - self.best if np.isfinite(outcome.value) else np.inf), np.nan, self.x

    def _limit(self, element: int, side: int) -> float:
        leaf = next(
            leaf for leaf in self.problem.structure.leaves if leaf.elements.start <= element < leaf.elements.stop
        )
        return leaf.spec.domain.extent(leaf.spec.shape, element - leaf.elements.start)[side > 0]

    def _tangent(self, element: int) -> np.ndarray | None:
        """How the coordinates move with an element, to first order."""
        point = self.fit.point
        if point is None or point.root is None or self.fit.elements.root is None:
            return None
        along = self.fit.elements.root[element]
        return np.asarray(point.root @ along / (along @ along))


def _coordinates(layout: Layout, found: Layout) -> np.ndarray:
    """A layout's coordinates for the values that another, which holds less, starts at."""
    values = found.to_leaves(np, found.start, found.held)
    parts = [
        place.leaf.spec.domain.to_coordinates(value, place.held)
        for place, value in zip(layout.places, values, strict=True)
        if place.held is not None
    ]
    return np.concatenate([np.empty(0), *parts])


def _between(a: float, b: float) -> float:
    """The middle, on a log scale if the two are of very different sizes."""
    if a * b >= 0 and max(abs(a), abs(b)) > 1e3 * min(abs(a), abs(b)):
        return float(
            np.sign(a + b) * np.sqrt(max(abs(a), abs(b)) * max(min(abs(a), abs(b)), 1e-6 * max(abs(a), abs(b))))
        )
    return (a + b) / 2
