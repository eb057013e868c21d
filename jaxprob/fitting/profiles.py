"""Profile-likelihood intervals and curves, for one fit or each member of a batch."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxprob.data.batched import member_of
from jaxprob.errors import InputError
from jaxprob.fitting.batch import open_batch
from jaxprob.fitting.request import Request
from jaxprob.fitting.slices import Slicer
from jaxprob.fitting.streaming import open_problem
from jaxprob.objective import runtime
from jaxprob.objective.problem import Problem
from jaxprob.results.elements import FIXED
from jaxprob.results.fit import Fit
from jaxprob.results.profile import Profile


class Profiler:
    """Keeps the request behind a fit, so that it can be fitted again."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.members: Any = None

    def member(self, at: Any) -> "Profiler":
        other = copy.copy(self)
        other.members = at if self.members is None else self.members[at]
        return other

    def slicer(self, problem: Problem, request: Request, fit: Fit) -> Slicer:
        return Slicer(problem, request, fit)

    def _problem(self) -> Problem:
        return open_problem(self.request)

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
                    drops[i], _, start = slicer.rise(element, values[i], start)
        return Profile(values, fit.log_posterior - drops, 2 * drops, fit.structure.label(element))

    def _slicers(self, fit: Any) -> Iterator[Slicer]:
        request = self.request
        if fit.cov in ("sandwich", "clustered"):
            raise InputError(
                "A profile trusts the likelihood, which a sandwich does not. Use Wald intervals or jp.bootstrap."
            )
        if fit.elements.values.ndim == 1 and self.members is None:
            yield self.slicer(self._problem(), request, fit)
            return
        _, cohorts, _, layout = open_batch(request)
        fits = [fit] if fit.elements.values.ndim == 1 else fit
        for member, one in zip(
            np.arange(len(fits)) if self.members is None else np.atleast_1d(self.members), fits, strict=True
        ):
            problem = next(cohort for cohort in cohorts if member in cohort.members).member(int(member), layout)
            yield self.slicer(problem, request.replace(fixed=member_of(request.fixed, int(member))), one)
