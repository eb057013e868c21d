"""The MAP along one hyperparameter: a regularisation path, or a sweep of prior sensitivity."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxprob.errors import InputError, suggest
from jaxprob.estimate import warn_once
from jaxprob.fitting.batch import is_batch
from jaxprob.fitting.ledger import Ledger
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import check_indices, open_box, to_fit
from jaxprob.fitting.strategy import Strategy
from jaxprob.fitting.streaming import open_problem
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.blame import explain_start
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.sparsity import find_l1
from jaxprob.parameters.specs import to_numbers
from jaxprob.progress import Progress
from jaxprob.results.batch import PathFit
from jaxprob.solvers import Newton
from jaxprob.solvers.dispatch import Result
from jaxprob.solvers.following import follow
from jaxprob.solvers.protocols import Log
from jaxprob.solvers.sparse import face, off_zero

_COUNT = 100
_LARGE, _LARGE_TOL = 2**20, 3e-3  # elements of data, beyond which each further digit costs a pass at every value


def path(
    model: Model, data: Any, over: str, values: Any = None, *, progress: bool | str = "auto", **options: Any
) -> PathFit:
    """The MAP at each value of the hyperparameter `over`, as a fit with a leading axis. `fit.values` lists them.

    Without `values`, 100 are spaced on a log scale from the strongest prior to the weakest. With an L1 prior they
    start where the first coefficient enters, and end at 1e-4 of that penalty, or 1e-2 with more columns than rows.
    `options` are those of `map_estimate`; with an L1 prior, `cov` is None unless given.
    """
    request = Request("MAP", model, data, **options)
    with runtime.precision(request.dtype), request.hosts.together():
        sweep = Sweep(request, over, "cov" in options, may_stream=True)
        values = sweep.grid() if values is None else to_values(values)
        with Progress(progress, "values", len(values)) as bar:
            fit = sweep.fit(values, bar.update)
    warn_once(request, fit)
    return fit


def to_values(values: Any) -> np.ndarray:
    array = to_numbers(values, "values")
    if array.ndim != 1 or not array.size or np.isnan(array).any():
        raise InputError(f"values must be a list of numbers, not {values!r:.80}.")
    return array


class Sweep:
    """One objective, whose held value changes. Nothing is compiled per value."""

    def __init__(self, request: Request, over: str, has_cov: bool = True, may_stream: bool = False) -> None:
        if is_batch(request) or request.starts != 1:
            raise InputError("A path makes the leading axis itself, so it takes no by=, batched inputs or starts.")
        if request.model.log_prior is None and not request.model.hyper:
            raise InputError("A path varies a hyperparameter of the prior, and this model has neither.")
        if over in request.fixed:
            raise InputError(f"{over!r} is in fixed, but the path varies it. Pass its values as values=.")
        self.over, self.problem = over, open_problem(request) if may_stream else request.problem()
        places = [place for place in self.problem.layout.places if place.leaf.path == over and place.held is None]
        if not places:
            raise InputError(
                f"over must name a hyperparameter, not {over!r}. {suggest(over, request.model.hyper or {})}"
            )
        if not may_stream:
            check_indices(self.problem)
        self.place, self.given = places[0], self.problem.layout.held.copy()
        self.loss, (self.box, self.start) = plan_objective(self.problem), open_box(self.problem)
        self.usual = float(self.given[self.place.span].max()) or 1.0
        self._hold(self.usual)
        self.l1 = find_l1(self.loss, self.box.held)
        self.request = request if has_cov or self.l1 is None else request.replace(cov=None)

    def grid(self) -> np.ndarray:
        domain, power = self.place.leaf.spec.domain, self._power()
        if domain.low != 0 or domain.high != np.inf or power == 0:
            raise InputError(
                f"There is no natural grid for {self.over!r}, which does not scale the prior. Pass values=."
            )
        if (first := self._entry()) is not None and self.l1 is not None:
            is_wide = self.l1.mask.sum() >= self.problem.row_count
            return np.asarray(first[0] * np.geomspace(1, 1e-2 if is_wide else 1e-4, _COUNT) ** (1 / first[1]))
        return np.asarray(self.usual * (self._data_over_prior() * np.geomspace(1e3, 1e-7, _COUNT)) ** (1 / power))

    def _data_over_prior(self) -> float:
        """The likelihood's mean curvature over the prior's, in the coordinates that the prior bends."""
        self._hold(self.usual)
        x = self.box.from_free(np, self.box.to_free(np, self.start))[0]
        x = x if self.l1 is None else np.where(self.l1.mask, 2e-6, x)  # so that no move crosses a kink
        moves = np.random.default_rng(0).choice([-1e-6, 1e-6], (8, len(x))) * (~self.box.held & ~self.box.bounded)
        slope = self.loss.penalty(x)[1]
        moves *= self.loss.penalty(x + moves[0])[1] != slope
        prior = sum(move @ (self.loss.penalty(x + move)[1] - slope) for move in moves)
        ratio = sum(move @ self.loss.product(x, move) for move in moves) / prior - 1 if prior else 0
        return float(ratio) if 0 < ratio < np.inf else 1e3

    def strengths(self, values: np.ndarray) -> np.ndarray:
        """How hard the prior pulls, at each value, on a point away from its centre."""
        x = self.box.from_free(np, self.box.to_free(np, self.start) + np.where(self.box.bounded, 0, 1.0))[0]
        pulls = []
        for value in values:
            self._hold(value)
            pulls.append(
                np.abs(self.loss.penalty(x)[1][~self.box.held & ~self.box.bounded | self.box.bounded.all()]).sum()
            )
        return np.array(pulls)

    def results(self, values: np.ndarray, report: Callable[[int], None] = lambda done: None) -> list[Any]:
        """A single fit for each value. They are solved from the strongest prior down, each starting near the last."""
        request, loss, l1 = self.request, self.loss, self.l1
        solver = request.solver or Newton(tol=_LARGE_TOL if self._elements > _LARGE else 1e-8)
        fits: list[Any] = [None] * len(values)
        points: list[np.ndarray] = []
        order = np.argsort(values)
        order = order[::-1] if self._power() >= 0 else order
        with runtime.single_threaded_blas():
            for done, i in enumerate(order):
                self._hold(values[i])
                start = self._predict(points, values[order[max(done - 2, 0) : done + 1]])
                result = None
                if l1 is not None and points and isinstance(solver, Newton):
                    log = Log(solver.max_steps or 0)
                    if (outcome := follow(loss, self.box, l1, start, solver.tol or 0, log)) is not None:
                        result, start = Result(outcome, log, "Newton"), outcome.x
                if result is None or request.cov is not None:
                    result = self._strategy().run(start)
                fault = explain_start(self.problem, start) if result.outcome.status == "non_finite" else ""
                fits[i] = to_fit(loss, self.box, request, result, fault)
                is_guide = result.outcome.status == "converged" and result.outcome.loose is None
                points = [*points[-1:], result.outcome.x] if is_guide else []
                report(done + 1)
        return fits

    def fit(self, values: np.ndarray, report: Callable[[int], None]) -> PathFit:
        fits, layout = self.results(values, report), self.problem.layout
        tiled = layout.at(*(np.broadcast_to(part, (len(values), len(part))) for part in (layout.start, layout.held)))
        ledger = Ledger(self.problem, tiled, self.box, self.request, len(values))
        for i, fit in enumerate(fits):
            ledger.add_fit(i, fit)
        batch = ledger.close(None)
        return PathFit(
            **{f.name: getattr(batch, f.name) for f in dataclasses.fields(batch)}, over=self.over, values=values
        )

    def _strategy(self) -> Strategy:
        strategy = Strategy(self.loss, self.box, self.request)
        if strategy.l1 is not None and self.l1 is not None:
            strategy.l1 = self.l1  # which has the columns that were gathered so far
        return strategy

    @property
    def _elements(self) -> int:
        problem = self.problem
        return sum(problem.table[name].size for name in problem.row_entries) * problem.row_count // (problem.rows or 1)

    def held_at(self, value: float) -> np.ndarray:
        """The hyperparameter at a value. An array of weights keeps its proportions, with the value as its largest."""
        spec, given = self.place.leaf.spec, self.given[self.place.span]
        if not spec.domain.contains(np.asarray(value)):
            raise InputError(f"{self.over!r} must be {spec.domain.describe()}, not {value}.")
        return np.asarray(value * (given / given.max() if given.max() > 0 else np.ones_like(given))).reshape(spec.shape)

    def _hold(self, value: float) -> None:
        held = self.given.copy()
        held[self.place.span] = self.held_at(value).ravel()
        self.loss.hold(held)

    def _power(self) -> float:
        """Roughly the power of the value to which the prior's pull is proportional."""
        if not self.place.leaf.spec.domain.contains(np.array([self.usual / 2, self.usual * 2])):
            return 0.0
        weak, middle, strong = self.strengths(self.usual * np.array([0.5, 1, 2]))
        power = np.log2((strong - middle) / (middle - weak))
        return float(np.sign(strong - weak) * np.clip(abs(np.nan_to_num(power, nan=1)), 1, 2))

    def _entry(self) -> tuple[float, float] | None:
        """The value at which the first L1 coefficient enters, and the power of it that their weights follow."""
        if (l1 := self.l1) is None:
            return None
        x = np.where(l1.mask, l1.tiny, self.start)
        null, value, power = self.box.hold(l1.mask, x), self.usual, 0.0
        for _ in range(20):
            self._hold(value)
            plain = Strategy(self.loss, null, self.request.replace(solver=None))
            x = off_zero(l1, plain.solve(x, None).outcome.x)
            pull, weights = face(self.box, l1, x, l1.subsets.gradient(x)[1])[3].max(), l1.weights(x)
            self._hold(2 * value)
            power = np.log2(l1.weights(x).sum() / weights.sum())
            if abs(power) < 1e-9 or not 0 < pull < np.inf:
                return None
            if abs(pull - 1) < 1e-11:
                break
            value *= pull ** (1 / power)
        return value * (1 + 1e-10) ** (1 / power), power

    def _predict(self, points: list[np.ndarray], values: np.ndarray) -> np.ndarray:
        """The next start, in line with the last two optima. No coefficient changes sign, and no bound is reached."""
        if len(points) < 2 or not np.isfinite(values).all() or not (values > 0).all() or values[0] == values[1]:
            return points[-1] if points else self.start
        levels = values ** (1 if values[0] > values[1] else -1)
        before, last = points
        ahead = last + (last - before) * min((levels[2] - levels[1]) / (levels[1] - levels[0]), 2)
        if self.l1 is not None:
            ahead = np.where(self.l1.mask & ((ahead * last <= 0) | (abs(last) <= self.l1.tiny)), self.l1.tiny, ahead)
        return np.asarray(np.where(~self.box.bounded | self.box.inside(ahead), ahead, last))
