"""The members of a batch, in cohorts whose data have one shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxprob.data.batched import Batched, find_batched, member_of
from jaxprob.data.entries import take_rows
from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.objective.problem import Problem
from jaxprob.parameters.layout import Layout
from jaxprob.parameters.overrides import Coupled, override

_LARGEST_FILLED = 2**20  # elements of an entry that are worth copying, to keep rows of weight 0 harmless


class Piece(NamedTuple):
    """The data of some members, along a leading axis. What all members share is not here."""

    entries: dict[str, Any]
    weights: np.ndarray | None
    extras: dict[str, np.ndarray]


class Cohort(NamedTuple):
    problem: Problem  # stands for every member, and has what they share
    members: np.ndarray  # their numbers in the batch
    fetch: Callable[[np.ndarray], Piece]  # given some of those numbers
    extremes: tuple[int, ...] = ()  # members that hold the least and the greatest of each index

    def member(self, number: int, layout: Layout) -> Problem:
        """One member as a problem of its own. `layout` has the values of the whole batch."""
        piece, problem = self.fetch(np.array([number])), self.problem
        entries = {name: values[0] for name, values in piece.entries.items()}
        weights = problem.weights if piece.weights is None else piece.weights[0]
        if weights is not None and not weights.all():  # 0 * NaN would poison the gradient
            rows = np.where(weights > 0, np.arange(len(weights)), np.argmax(weights))
            for name in problem.row_entries:
                values = entries.get(name, problem.table[name])
                entries[name] = take_rows(values, rows) if values.size <= _LARGEST_FILLED else values
        extras = problem.extras | {name: values[0] for name, values in piece.extras.items()}
        return problem.for_member(entries, weights, extras, layout.start[number], layout.held[number])


def member_layout(problem: Problem, request: Request, count: int) -> Layout:
    """The problem's layout, with a row of starting and held values for each member."""
    layout, structure = problem.layout, problem.structure

    def of_member(member: int) -> Layout:
        try:
            return Layout(
                structure, member_of(request.init, member), member_of(request.fixed, member), problem.identified
            )
        except InputError as error:
            raise InputError(f"In member {member}: {error}") from None

    def unwrap(value: Any) -> np.ndarray | None:
        return np.asarray(value, float) if isinstance(value, Batched) else None

    try:
        start, held = override(np, layout, request.init, request.fixed, (count,), unwrap)
    except Coupled:
        layouts = [of_member(member) for member in range(count)]
        if any(other.key != layout.key for other in layouts):
            raise InputError("The values in fixed must leave the same elements free in every member.") from None
        return layout.at(np.stack([other.start for other in layouts]), np.stack([other.held for other in layouts]))
    for _, given in find_batched(init=request.init, fixed=request.fixed):
        values = np.asarray(given, float).reshape(count, -1)
        is_coupled = not all(
            leaf.spec.domain.elementwise or place.held is not None
            for leaf, place in zip(structure.leaves, layout.places, strict=True)
        )
        # An interval holds every value if it holds the extremes, and argmin stops at a NaN.
        suspects = {int(values.min(axis=1).argmin()), int(values.max(axis=1).argmax())}
        for member in range(count) if is_coupled and values.shape[1] > 1 else suspects:
            of_member(member)
    return layout.at(start, held)
