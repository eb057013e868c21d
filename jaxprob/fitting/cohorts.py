"""The members of a batch, in cohorts whose data have one shape."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxprob.data.batched import Batched, find_batched, member_of
from jaxprob.data.entries import Entry, take_rows
from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.objective.evaluation import extreme_members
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


def zipped_cohort(request: Request, count: int) -> Cohort:
    """The members of a batch made with `jp.batched`."""
    data, model, drop = request.data, request.model, request.missing == "drop"
    if isinstance(request.cluster, Batched):
        raise InputError("cluster cannot be batched: all members share the ids.")
    named = {
        name: data[given]
        for name in ("weights", "sampling_weights")
        if isinstance(given := getattr(request, name), str) and isinstance(data, Mapping) and given in data
    }
    request = request.replace(**named)
    marked = (
        {name: value for name, value in data.items() if isinstance(value, Batched)} if isinstance(data, Mapping) else {}
    )
    coding = model.classes
    if coding is not None and coding.entry in marked:  # the classes are those of all members together
        labels = marked[coding.entry].entry
        classes = coding.find(
            Entry(labels.values.reshape(-1), None if labels.absent is None else labels.absent.ravel())
        )
        coding = dataclasses.replace(coding, values=classes.tolist())
    factors = {
        name: given for name in ("weights", "sampling_weights") if isinstance(given := getattr(request, name), Batched)
    }
    for name, given in factors.items():
        if len(given.shape) != 2:
            raise InputError(f"Batched {name} must have shape (members, rows), not {given.shape}.")

    first = {name: _fill(value.take(np.array([0])))[0].values[0] for name, value in marked.items()}
    problem = request.replace(
        model=dataclasses.replace(model, classes=coding),
        data={**data, **first} if marked else data,
        init=member_of(request.init, 0),
        fixed=member_of(request.fixed, 0),
        **{name: np.ones(given.shape[1]) for name, given in factors.items()},
    ).problem()
    problem.scan()
    marked = {name: value for name, value in marked.items() if name in problem.likelihood.entries}
    by_row = [name for name in marked if problem.table[name].shape[:1] == (problem.length,)]
    is_masked = bool(factors) or (drop and any(marked[name].entry.missing().any() for name in by_row))
    if is_masked:
        problem.require_independent("Dropping different rows from each member")

    def fetch(members: np.ndarray) -> Piece:
        kept: Any = slice(None) if problem.table.rows is None else problem.table.rows
        weights, entries = None, {}
        extras: dict[str, np.ndarray] = {}
        if is_masked:
            weights = np.ones((len(members), problem.length)) * (1.0 if problem.weights is None else problem.weights)
            for name, given in factors.items():
                values = np.asarray(given.take(members).values, float)[:, kept]
                _refuse(
                    name,
                    members,
                    problem,
                    ~((values >= 0) & (values < np.inf)) & ~(np.isnan(values) & drop),
                    "negative or not finite",
                )
                weights = weights * np.nan_to_num(values)
                extras |= {name: np.nan_to_num(values)} if name == "sampling_weights" else {}
        for name, value in marked.items():
            entry = value.take(members)
            entry = entry.take((slice(None), kept)) if problem.table.has_dropped(name) else entry  # type: ignore[arg-type]
            if entry.absent is not None or (
                entry.values.dtype.kind == "f" and not entry.values.__array_namespace__().isfinite(entry.values).all()
            ):
                entry, missing = _fill(entry)
                if weights is not None and name in by_row:
                    weights, missing = weights * ~(missing & drop), missing & (weights > 0) & (not drop)
                _refuse(f"data[{name!r}]", members, problem, missing, 'missing (NaN); missing="drop" drops such rows')
                if entry.is_numeric:
                    _refuse(f"data[{name!r}]", members, problem, np.isinf(np.asarray(entry.values)), "infinite")
            entries[name] = entry.values
        if coding is not None and coding.entry in marked and problem.classes is not None:
            codes = coding.encode(Entry(entries[coding.entry].reshape(-1)), problem.classes, None)
            entries[coding.entry] = codes.values.reshape(len(members), -1)
        if weights is not None:
            _refuse("The weight", members, problem, ~weights.any(axis=1), "0 in every row")
        return Piece(entries, weights, extras)

    return Cohort(problem, np.arange(count), fetch, tuple(extreme_members(problem.likelihood, marked)))


def _fill(entry: Entry) -> tuple[Entry, np.ndarray]:
    """Put a complete row of the same member in place of each incomplete one. Also marks those rows."""
    missing: Any = entry.missing()
    if missing.ndim == 1:
        return Entry(np.where(missing, np.zeros((), entry.values.dtype), entry.values)), missing
    missing = missing.reshape(*missing.shape[:2], -1).any(axis=-1)
    if not missing.any():
        return Entry(entry.values), missing
    rows = np.where(missing, np.argmin(missing, axis=1)[:, None], np.arange(missing.shape[1]))
    return Entry(np.asarray(entry.values)[np.arange(len(rows))[:, None], rows]), missing


def _refuse(what: str, members: np.ndarray, problem: Problem, faults: Any, cause: str) -> None:
    if faults.any():
        member, *place = np.unravel_index(np.argmax(faults), faults.shape)
        rows = problem.table.rows
        where = f", row {place[0] if rows is None else rows[place[0]]}" if place else ""
        raise InputError(f"{what} in member {members[member]}{where} is {cause}.")
