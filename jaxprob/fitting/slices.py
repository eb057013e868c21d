"""One fit's objective with one more element held, and the others maximised from where they last were."""

import numpy as np

from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import open_box
from jaxprob.fitting.strategy import Strategy
from jaxprob.objective.blocks import Objective
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem
from jaxprob.parameters.layout import Layout
from jaxprob.results.elements import FIXED, NONE, UNBOUNDED
from jaxprob.results.fit import Fit
from jaxprob.solvers.box import Box
from jaxprob.solvers.crossing import find_crossing, solve_crossing
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.protocols import Log, Outcome
from jaxprob.solvers.state import Exit

_TOL = 1e-5  # standard errors; the loss is then right to its square


class Slicer:
    def __init__(self, problem: Problem, request: Request, fit: Fit) -> None:
        self.problem, self.request, self.fit = problem, request.replace(solver=None, cov=None), fit
        self.loss, (self.box, self.start) = plan_objective(problem), open_box(problem)
        self.x = self.start
        self.is_usable, self.is_smooth = fit.status in ("converged", "unbounded"), not any(problem.program.kinks)
        if not self.is_usable:
            return
        self.x = fit.point.x if fit.point else np.where(self.box.held, self.x, self.box.clip(np, self._coordinates()))
        is_infinite = np.isinf(fit.elements.values) | (fit.elements.flags == UNBOUNDED)
        self.is_far = np.isin(np.arange(len(self.x)), problem.layout.owners()[is_infinite])
        self.best = self.loss.value(self.x)
        self.require_unchanged(self.loss.log_posterior(self.x, self.best), self.loss.eps)

    def require_unchanged(self, log_posterior: float, eps: float) -> None:
        if not abs(log_posterior - self.fit.log_posterior) <= 1e-4 + 1e3 * eps * abs(log_posterior):
            raise InputError("The data or the model have changed since this fit. Fit it again, then profile it.")

    def end(self, element: int, side: int, reach: float) -> float:
        """One end of the interval that reaches this many standard errors."""
        elements, leaf = self.fit.elements, self.problem.structure.leaf_of(element)
        estimate, error = float(elements.values[element]), float(elements.stderr[element])
        limit = leaf.spec.domain.extent(leaf.spec.shape, element - leaf.elements.start)[side > 0]
        if not self.is_usable or elements.flags[element] == FIXED or estimate == limit:
            return estimate if self.is_usable else np.nan
        origin = float(self.problem.layout.to_elements(self.x)[element])  # finite, even for an estimate of inf
        is_regular = elements.flags[element] == NONE and 0 < error < np.inf
        stride = reach * error if is_regular else max(abs(origin) / 2, 1e-3)
        last, start, tangent = origin, self.x, self._tangent(element) if is_regular else 0.0
        if (
            is_regular
            and self.is_smooth
            and leaf.spec.domain.elementwise
            and np.ndim(tangent)
            and not self.is_far.any()
        ):
            guess, at = self.x + side * stride * tangent, self.problem.layout.owners()[element]
            if (found := solve_crossing(self.loss, self.box, guess, at, side, self.best, reach)) is not None:
                return found

        def rise(value: float) -> tuple[float, float]:
            nonlocal last, start, tangent
            height, slope, x = self.rise(element, value, start + tangent * (value - last), start)
            if 2 * height < reach**2 and value != last:  # beyond the end, the others may have gone anywhere
                last, start, tangent = value, x, (x - start) / (value - last)
            return height, slope

        return find_crossing(rise, origin, stride, limit, reach)

    def rise(self, element: int, value: float, *starts: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The loss above its least with the element at `value`; its slope in `value`, if known; and the point."""
        if not self.problem.structure.leaf_of(element).spec.domain.elementwise:
            return self._rise_coupled(element, value), np.nan, self.x
        at, loss = self.problem.layout.owners()[element], self.loss
        held = np.arange(loss.size) == at
        for guess in (*starts, self.x):
            # From far out the loss has no slope to lead a coordinate back, or has lost its digits.
            is_far = (self.is_far | (self.box.bounded & (guess > 1e4 * np.maximum(abs(self.x), 1)))) & ~held
            guess = np.where(is_far, self.start, guess)
            x = self.box.clip(np, np.where(held, value, np.where(self.box.held, self.x, guess)))
            box, reached = self.box.hold(held, x), np.nan
            if self.is_smooth and not is_far.any():  # which seldom needs more than plain steps
                state = descend(loss, box, settings_for(loss, box, _TOL), x, Log(200), searching=False)
                if state.exit == Exit.NON_FINITE:
                    continue
                is_done = state.exit == Exit.STATIONARY and (np.isfinite(state.condition) or not self.fit.converged)
                x, reached = state.x, state.value if is_done else np.nan
            if np.isnan(reached):
                x, reached = self._solve(loss, box, x)[:2]
            if np.isfinite(reached):
                return reached - self.best, loss.gradient(x)[1][at] if self.is_smooth else np.nan, x
        return np.inf, np.nan, self.x

    def _rise_coupled(self, element: int, value: float) -> float:
        """An element of a simplex, an ordered vector or a matrix is held in the coordinates of another layout."""
        problem = self.problem
        fixed = {**self.request.fixed, problem.structure.labels[element]: value}
        try:
            layout = Layout(problem.structure, self.fit.params, fixed, problem.identified)
        except InputError:
            return np.inf
        other = problem.with_layout(layout)
        reached = self._solve(plan_objective(other), *open_box(other)).value
        return reached - self.best if np.isfinite(reached) else np.inf

    def _solve(self, loss: Objective, box: Box, start: np.ndarray) -> Outcome:
        return Strategy(loss, box, self.request).run(start).outcome

    def _tangent(self, element: int) -> np.ndarray | float:
        """How the coordinates move with an element, to first order."""
        point, root = self.fit.point, self.fit.elements.root
        if point is None or point.root is None or root is None:
            return 0.0
        return np.asarray(point.root @ root[element] / (root[element] @ root[element]))

    def _coordinates(self) -> np.ndarray:
        """Of the estimate, for a member of a batch, which does not keep them."""
        values = self.problem.structure.split(self.fit.elements.values.astype(float))
        places = zip(self.problem.layout.places, values, strict=True)
        parts = [leaf.spec.domain.to_coordinates(value, held) for (leaf, _, held), value in places if held is not None]
        return np.concatenate([np.empty(0), *parts])
