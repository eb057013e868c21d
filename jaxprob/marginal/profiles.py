"""Profiles of the marginal likelihood."""

from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.fitting.profiles import Profiler
from jaxprob.fitting.request import Request
from jaxprob.fitting.slices import Slicer
from jaxprob.marginal.fit import Plan
from jaxprob.marginal.integration import Integration
from jaxprob.objective.problem import Problem
from jaxprob.parameters.layout import Layout
from jaxprob.results.fit import Fit
from jaxprob.solvers.protocols import Log

_NEAREST = 1e-5  # the share of the way from a bound to the estimate that stands for the bound
_TOL, _STEPS = 1e-5, 200


class MarginalProfiler(Profiler):
    def __init__(self, request: Request, plan: Plan) -> None:
        super().__init__(request)
        self.plan = plan

    def intervals(self, fit: Any, wanted: np.ndarray, reach: float) -> np.ndarray:
        """An integrated element has no profile, and gets its conditional interval."""
        is_profiled = np.array([fit.structure.leaf_of(i).name not in self.plan.names for i in wanted], bool)
        ends: np.ndarray = fit.elements.wald(reach)[..., wanted, :]
        ends[..., is_profiled, :] = super().intervals(fit, wanted[is_profiled], reach)
        return ends

    def curve(self, fit: Fit, wanted: np.ndarray, values: Any) -> Any:
        if (name := fit.structure.leaf_of(wanted[0]).name) in self.plan.names:
            raise InputError(f"{name!r} was integrated out, so it has no profile.")
        return super().curve(fit, wanted, values)

    def _problem(self) -> Problem:
        return self.request.problem()

    def slicer(self, problem: Problem, request: Request, fit: Fit) -> Slicer:
        closed = self.plan.closed(problem, request.fixed)
        return _MarginalSlicer(problem, request, fit, self.plan) if closed is None else Slicer(closed, request, fit)


class _MarginalSlicer(Slicer):
    def __init__(self, problem: Problem, request: Request, fit: Fit, plan: Plan) -> None:
        self.integration, self.request, self.fit = plan.integration(problem, request.fixed), request, fit
        self.problem, self.x = self.integration.problem, fit.point.x if fit.point else self.integration.start
        self.is_usable, self.is_smooth = fit.converged, False
        self._held: dict[int, Integration] = {}
        if self.is_usable:
            self.integration.whiten_flat(self.x)
            self.best = self.integration.maximise(self.x, _TOL, Log(_STEPS))[0].value
            self.require_unchanged(max(self.problem.n_obs, 1) * self.problem.layout.gauge(np, self.x) - self.best, 1e-9)

    def rise(self, element: int, value: float, *starts: np.ndarray) -> tuple[float, float, np.ndarray]:
        structure, layout = self.problem.structure, self.problem.layout
        leaf, origin = structure.leaf_of(element), layout.to_elements(self.x)[element]
        low, high = leaf.spec.domain.extent(leaf.spec.shape, element - leaf.elements.start)
        nearest = _NEAREST if leaf.spec.domain.elementwise else _NEAREST**1.5  # a variance is a scale squared
        low, high = (end + nearest * (origin - end) if np.isfinite(end) else end for end in (low, high))
        value, integration, at = float(np.clip(value, low, high)), self.integration, layout.owners()[element]
        start = np.where(integration.box.inside(starts[-1]) | ~integration.box.bounded, starts[-1], self.x)
        if not leaf.spec.domain.elementwise:
            try:
                other = self._holding(element, value)
            except InputError:
                return np.inf, np.nan, self.x
            integration, start = self._held.setdefault(element, other), other.start
        held = np.arange(len(start)) == at
        start = np.where(held, value, start)
        outcome = integration.maximise(start, _TOL, Log(_STEPS), integration.box.hold(held, start), is_checked=False)[0]
        if not np.isfinite(outcome.value):
            return np.inf, np.nan, self.x
        x = outcome.x if integration is self.integration else self.x
        return outcome.value - self.best, integration.loss.gradient(outcome.x)[1][at], x

    def _holding(self, element: int, value: float) -> Integration:
        """An element of a simplex, an ordered vector or a matrix is held in the coordinates of another layout."""
        problem, layout, integration = self.problem, self.problem.layout, self.integration
        paths = [leaf.path for leaf in problem.structure.leaves]
        values = dict(zip(paths, layout.to_leaves(np, self.x, layout.held), strict=True))
        fixed = {**self.request.fixed, **{paths[i]: values[paths[i]] for i in integration.latents.leaves}}
        other = Layout(problem.structure, values, fixed | {problem.structure.label(element): value}, problem.identified)
        held = Integration(problem.with_layout(other), integration.latents, integration.points)
        held.z, held.joint.basis = integration.z, integration.joint.basis
        return held
