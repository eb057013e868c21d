"""Which way to solve a problem, given what its trace shows: smooth, with an L1 prior, or with other kinks."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from jaxprob.fitting.doubts import MOST_GUESSED, Doubts, is_simple
from jaxprob.fitting.request import Request
from jaxprob.objective.blocks import Objective
from jaxprob.objective.minibatches import Minibatches
from jaxprob.objective.sparsity import find_l1
from jaxprob.solvers import Newton, Solver
from jaxprob.solvers.box import Box
from jaxprob.solvers.dispatch import Result, solve
from jaxprob.solvers.protocols import Log, Outcome
from jaxprob.solvers.rescue import guesses, is_convex, round_kinks, scout
from jaxprob.solvers.search import search

_PLAIN_STEPS = 50  # that a loss with possible kinks gets, to show that they do no harm
_MOST_ROUNDED = 1000  # parameters
_SAME_LOSS = 1e-3


class Strategy:
    def __init__(
        self, loss: Objective, box: Box, request: Request, report: Callable[[int, float], None] = lambda *_: None
    ) -> None:
        self.loss, self.box, self.request, self.report = loss, box, request, report
        self.l1 = find_l1(loss, box.held)
        self._minibatches = functools.cache(functools.partial(Minibatches, loss.problem))

    def run(self, start: np.ndarray) -> Result:
        solver, program = self.request.solver, self.loss.program
        has_kinks = bool(program.kinks[0] or (program.kinks[1] and self.l1 is None))
        if not has_kinks or self.loss.size > _MOST_ROUNDED or (solver is not None and solver.tol is None):
            return self.solve(start, solver)
        result = self.solve(start, solver, _PLAIN_STEPS if self.l1 is None else 20 * _PLAIN_STEPS)
        if result.outcome.status in ("non_finite", "unbounded") or self._is_smooth(result.outcome):
            return result
        if solver is not None and not isinstance(solver, Newton):
            return result._replace(outcome=result.outcome._replace(root=None, cause="kink"))
        log = result.log
        log.max_steps = (solver or Newton()).max_steps or 0
        outcome = round_kinks(self.loss.smoothed, self.box, result.outcome.x, log)
        rounded, outcome = outcome.value, outcome._replace(value=self.loss.value(outcome.x))
        # Arguments that run off to infinity leave the widths wide, and the rounded loss is then another function.
        if not abs(outcome.value - rounded) <= _SAME_LOSS * (1 + 1e-3 * abs(rounded)):
            return self.solve(result.outcome.x, solver) if solver is None or log.remaining else result
        # The kinks may only have been on the way.
        if self.l1 is not None:
            return Result(outcome, log, "Newton")
        has_worked = outcome.status == "converged"
        plain = search(self.loss, self.box, outcome.x, 1e-9, Log(min(10, log.remaining)) if has_worked else log)
        is_plain = not has_worked or plain.status == "unbounded" or self._is_smooth(plain)
        return Result(plain if is_plain else outcome, log, "Newton")

    def improve(self, start: np.ndarray, result: Result) -> Result:
        """Where a start that nobody chose has led nowhere, look for a better one in the units of the data."""
        outcome, loss, solver = result.outcome, self.loss, self.request.solver
        is_sound = outcome.status == "converged" and outcome.loose is None and outcome.cause != "kink"
        doubts = Doubts.of(loss.problem)
        if is_sound and doubts and outcome.at_bound is not None and outcome.root is not None:
            is_sound = not doubts.are_raised(self.box, outcome.x, outcome.at_bound, outcome.root)
        is_own = solver is not None and (solver.tol is None or solver.keep_iterates or not result.log.remaining)
        if is_sound or is_own or self.l1 is not None or loss.size > MOST_GUESSED:
            return result
        sample, points = loss.sample() or loss, [start, *(self._near(start, seed) for seed in range(2))]
        if not doubts and is_simple(loss.problem) and is_convex(sample, self.box, points):
            return result
        if (starts := self.guesses(start, False)) is None:
            return result
        better = scout(sample, self.box, starts, sample.value(outcome.x) if np.isfinite(outcome.value) else np.inf)
        if better is None:
            return result
        other = self.run(better)
        other.log.values[:0], other.log.steps = result.log.values, other.log.steps + result.log.steps
        return other if not other.outcome.value >= outcome.value and other.outcome.status == "converged" else result

    def guesses(self, start: np.ndarray, chosen_too: bool) -> Iterator[np.ndarray] | None:
        problem, box = self.loss.problem, self.box
        movable = (problem.layout.unchosen | chosen_too) & ~box.held & (box.ceiling == np.inf)
        groups = []
        for leaf, span, _ in problem.layout.variables:
            if leaf.spec.domain.elementwise and len(group := np.arange(span.start, span.stop)[movable[span]]):
                groups += [group, *(group[:, None] if len(group) > 1 else [])]
        if not groups or problem.layout.size > MOST_GUESSED:
            return None
        entries = [problem.table[name] for name in problem.likelihood.entries if np.size(problem.table[name]) > 1]
        thinned = [np.asarray(values[:: max(1, len(values) // 1000)], float) for values in entries]
        columns = [column for values in thinned for column in values.reshape(len(values), -1).T[:20]]
        return (
            guesses(self.loss.sample() or self.loss, box, start, groups, columns, self.request.seed)
            if columns
            else None
        )

    def solve(self, start: np.ndarray, solver: Solver | None, most_steps: int | None = None) -> Result:
        return solve(
            solver,
            self.loss,
            self.box,
            start,
            most_steps=most_steps,
            l1=self.l1,
            rows=self.loss.problem.row_count,
            minibatches=self._minibatches,
            covariance=self.request.cov is not None,
            seed=self.request.seed,
            report=self.report,
        )

    def _is_smooth(self, outcome: Outcome) -> bool:
        """Whether the fit converged, and one standard error away the loss has risen about as its Hessian says."""
        if outcome.status != "converged" or outcome.root is None:
            return outcome.status == "converged" and outcome.loose is None
        if outcome.loose is not None:  # a repeated column is level both ways; between two kinks it is not
            ends = (outcome.x + sign * 1e3 * outcome.loose.sum(axis=1) for sign in (1, -1))
            if all(self.loss.value(self.box.clip(np, end)) > outcome.value + 1e-3 for end in ends):
                return False
        if not outcome.root.size:
            return True
        move = outcome.root.sum(axis=1) / np.sqrt(outcome.root.shape[1]) / 2
        rises = [self.loss.value(self.box.clip(np, outcome.x + sign * move)) - outcome.value for sign in (1, -1)]
        return not min(rises) > 3 / 8

    def _near(self, start: np.ndarray, seed: int) -> np.ndarray:
        shift = np.random.default_rng(seed).normal(0, 1e-3, len(start))
        return np.asarray(self.box.from_free(np, self.box.to_free(np, start) + shift)[0])
