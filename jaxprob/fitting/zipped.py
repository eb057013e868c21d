"""`jp.batched`: one cohort, whose members are zipped from the marked inputs and checked piece by piece."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxprob.data.batched import Batched, member_of
from jaxprob.data.checks import is_finite
from jaxprob.data.entries import Entry
from jaxprob.errors import InputError
from jaxprob.fitting.cohorts import Cohort, Piece
from jaxprob.fitting.request import Request
from jaxprob.model import Model, open_coding
from jaxprob.objective.evaluation import extreme_members, marked_entries
from jaxprob.objective.problem import Problem


def zipped_cohort(request: Request, count: int) -> Cohort:
    if isinstance(request.cluster, Batched):
        raise InputError("cluster cannot be batched: all members share the ids.")
    data = request.data if isinstance(request.data, Mapping) else {}
    marked = {name: value for name, value in data.items() if isinstance(value, Batched)}
    factors = {}
    for name in ("weights", "sampling_weights"):
        given = getattr(request, name)
        given = marked.get(given) if isinstance(given, str) else given
        if isinstance(given, Batched):
            if len(given.shape) != 2:
                raise InputError(f"Batched {name} must have shape (members, rows), not {given.shape}.")
            factors[name] = given

    # The first member stands for all, with none of its own rows left out.
    first = {name: _fill(value.take(np.array([0])))[0].values[0] for name, value in marked.items()}
    model = request.model
    if model.formulas:
        coding, marked = marked_entries(data, open_coding(model, request.data))
        model = dataclasses.replace(model, formulas=coding)
    problem = request.replace(
        model=_with_all_classes(model, marked),
        data={**data, **first} if marked else request.data,
        init=member_of(request.init, 0),
        fixed=member_of(request.fixed, 0),
        **{name: np.ones(given.shape[1]) for name, given in factors.items()},
    ).problem()
    problem.scan()
    marked = {name: value for name, value in marked.items() if name in problem.likelihood.entries}
    source = _Source(problem, marked, factors, request.missing == "drop")
    return Cohort(problem, np.arange(count), source.fetch, tuple(extreme_members(problem.likelihood, marked)))


def _with_all_classes(model: Model, marked: Mapping[str, Batched]) -> Model:
    """The model, with the classes of all members together."""
    coding = model.classes
    if coding is None or coding.entry not in marked:
        return model
    values, absent = marked[coding.entry].entry
    classes = coding.find(Entry(values.reshape(-1), None if absent is None else absent.ravel()))
    return dataclasses.replace(model, classes=dataclasses.replace(coding, values=classes.tolist()))


class _Source:
    def __init__(self, problem: Problem, marked: dict[str, Batched], factors: dict[str, Batched], drop: bool) -> None:
        self.problem, self.marked, self.factors, self.drop = problem, marked, factors, drop
        self.kept: Any = slice(None) if problem.table.rows is None else problem.table.rows
        self.by_row = [name for name in marked if problem.table[name].shape[:1] == (problem.length,)]
        self.is_masked = bool(factors) or (drop and any(marked[name].entry.missing().any() for name in self.by_row))
        if self.is_masked:
            problem.require_independent("Dropping different rows from each member")

    def fetch(self, members: np.ndarray) -> Piece:
        weights, extras = self._weights(members) if self.is_masked else (None, {})
        entries = {}
        for name in self.marked:
            entries[name], missing = self._entry(name, members)
            if missing is not None and weights is not None and name in self.by_row:
                weights = weights * ~(missing & self.drop)
                missing = missing & (weights > 0)
            self._refuse(f"data[{name!r}]", members, missing, 'missing (NaN); missing="drop" drops such rows')
        if weights is not None:
            self._refuse("The weight", members, ~weights.any(axis=1), "0 in every row")
        return Piece(entries, weights, extras)

    def _weights(self, members: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        problem, extras = self.problem, {}
        weights = np.ones((len(members), problem.length)) * (1.0 if problem.weights is None else problem.weights)
        for name, given in self.factors.items():
            values = np.asarray(given.take(members).values, float)[:, self.kept]
            values = np.nan_to_num(values, posinf=np.inf) if self.drop else values
            self._refuse(name, members, ~((values >= 0) & (values < np.inf)), "negative or not finite")
            weights *= values
            if name == "sampling_weights":
                extras[name] = values
        return weights, extras

    def _entry(self, name: str, members: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """An entry as the likelihood takes it, and the rows in which it was missing, if any."""
        problem, missing = self.problem, None
        entry, coding = self.marked[name].take(members), problem.model.classes
        if problem.table.has_dropped(name):
            entry = entry.take((slice(None), self.kept))
        if entry.absent is not None or (entry.values.dtype.kind == "f" and not is_finite(entry.values)):
            entry, missing = _fill(entry)
            self._refuse(f"data[{name!r}]", members, np.isinf(entry.values) if entry.is_numeric else None, "infinite")
        if coding is None or name != coding.entry or problem.classes is None:
            return entry.values, missing
        codes = coding.encode(Entry(entry.values.reshape(-1)), problem.classes, None)
        return codes.values.reshape(len(members), -1), missing

    def _refuse(self, what: str, members: np.ndarray, faults: Any, cause: str) -> None:
        if faults is not None and faults.any():
            member, *place = np.unravel_index(np.argmax(faults), faults.shape)
            where = f", row {place[0] if self.problem.table.rows is None else self.kept[place[0]]}" if place else ""
            raise InputError(f"{what} in member {members[member]}{where} is {cause}.")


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
