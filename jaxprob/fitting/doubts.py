"""Signs that a maximum, reached from a start that nobody chose, is a poor local one."""

from typing import NamedTuple

import numpy as np

from jaxprob.objective.problem import Problem
from jaxprob.solvers.box import Box
from jaxprob.tracing.degree import adds_exponentials, count_linear_forms

MOST_GUESSED = 30  # parameters, for which other starts are tried
_FAINT = 4.0  # standard errors from a bound; a peak on k rows has its width sqrt(2 k) away, and its weight sqrt(k)


def is_simple(problem: Problem) -> bool:
    """Whether the parameters act as a generalised linear model's do, through one linear form and perhaps a scale."""
    return count_linear_forms(problem.likelihood.graph, problem.program.estimated) <= 2


class Doubts(NamedTuple):
    """Masks over the coordinates."""

    on_bound: np.ndarray  # one of these on a bound suggests two states with one mean, or one never left
    faint: np.ndarray  # two of these near a bound suggest a component that has closed in on a few rows

    @classmethod
    def of(cls, problem: Problem) -> "Doubts | None":
        layout = problem.layout
        bounded = layout.unchosen & (np.isfinite(layout.lower) | np.isfinite(layout.upper))
        if bounded.sum() < 2 or layout.size > MOST_GUESSED:
            return None
        in_vector = np.zeros(layout.size, bool)
        for _, span, _ in layout.variables:
            in_vector[span] = span.stop - span.start > 1
        on_bound = bounded & in_vector & (not is_simple(problem))
        faint = bounded & adds_exponentials(problem.likelihood.graph, problem.program.estimated)
        return cls(on_bound, faint) if on_bound.any() or faint.any() else None

    def are_raised(self, box: Box, x: np.ndarray, at_bound: np.ndarray, root: np.ndarray) -> np.ndarray:
        """For one fit, or for each along a leading axis."""
        is_faint = np.minimum(x - box.floor, box.ceiling - x) < _FAINT * np.linalg.norm(root, axis=-1)
        return np.asarray((at_bound & self.on_bound).any(axis=-1) | ((is_faint & self.faint).sum(axis=-1) > 1))
