"""Data in parts. Each is an ordinary problem of its own, with the classes, coding and parameters of the whole."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxprob.data.entries import to_entry
from jaxprob.data.source import Source, is_streamed
from jaxprob.data.sparse import SparseRows
from jaxprob.errors import InputError, NoRows, renumber
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import check_indices
from jaxprob.fitting.witness import TooShort, Witness
from jaxprob.model import Model, open_coding
from jaxprob.objective.journal import digest
from jaxprob.objective.problem import Problem
from jaxprob.objective.rows import Rows, sample_size
from jaxprob.progress import Progress
from jaxprob.tracing.rows import DependentRows

KEPT_ELEMENTS = 2**25  # up to which parts that were read from files stay in memory
MAX_LEARNT_ROWS = 2**26  # of a column that a transform such as scale() or bs() must see whole
_SAMPLE_ELEMENTS = 2**24
_BY_ROW = ("weights", "sampling_weights", "cluster")


def open_problem(request: Request, bar: Progress | None = None) -> Problem:
    """The problem of one fit, with its data checked. That of data in parts has a witness in their place."""
    if request.hosts.count == 1 and not is_streamed(request.data):
        problem = request.problem()
        check_indices(problem)
        return problem
    return Parts(request, bar).head


class Parts:
    """Counts are over all processes. What is loaded is this one's."""

    def __init__(self, request: Request, bar: Progress | None) -> None:
        self._bar = bar
        given = {name: value for name in _BY_ROW if (value := getattr(request, name)) is not None}
        self._named = {name: value if isinstance(value, str) else f"<{name}>" for name, value in given.items()}
        arrays = {f"<{name}>": value for name, value in given.items() if not isinstance(value, str)}
        self.source, self.hosts = Source(request.data, arrays), request.hosts
        for name, entry in self._named.items():
            if entry not in self.source.entries:
                raise InputError(f"{name} names the entry {entry!r}, which the data does not have for each row.")
        lengths = self.hosts.gather("lengths", self.source.rows)
        self.offset, self.length = sum(lengths[: self.hosts.index]), sum(lengths)
        model = self._learn(request)
        self._request = Request("MLE", model, missing=request.missing, dtype=request.dtype, cov=None).replace(
            **self._named
        )
        head = self.head
        self.width = sum(_width(head.table[name]) for name in head.row_entries)
        self.is_kept = not is_streamed(request.data) or self.length * self.width <= KEPT_ELEMENTS
        self._kept: list[Problem] | None = None
        self._survey(request)

    def load(self) -> Iterator[Problem]:
        return iter(self._kept) if self._kept is not None else self._read()

    def take(self, positions: np.ndarray) -> Rows:
        """Some of the rows that count, in a pass over all. `positions` may have any shape."""
        wanted, inverse = np.unique(positions, return_inverse=True)
        found, first = [], self._first
        for part in self.load():
            rows, (low, high) = part.counted(), np.searchsorted(wanted, [first, first + part.length])
            found += [rows.take(wanted[low:high] - first)] * bool(high > low)
            first += part.length
        everyone = self.hosts.gather("rows", [Rows.join(found)] if found else [])
        return Rows.join([Rows(*rows) for theirs in everyone for rows in theirs]).take(inverse.reshape(positions.shape))

    @contextlib.contextmanager
    def numbering(self, part: Problem | int) -> Iterator[None]:
        """Errors count rows from this process's first."""
        first = part if isinstance(part, int) else part.first_row
        try:
            yield
        except InputError as error:
            raise type(error)(renumber(str(error), first)) from None

    def _learn(self, request: Request) -> Model:
        """Make the head, and return the model that has learnt from all rows what it needs to."""
        model, source = dataclasses.replace(request.model, prior_inputs=None), self.source
        coding = open_coding(model, request.data)
        weights = self._named.get("weights")
        witness = Witness(source, self.hosts, coding, weights or self._named.get("sampling_weights"), self.offset)
        while True:
            try:
                head = Problem(dataclasses.replace(model, formulas=coding), witness, use_prior=False)
                break
            except TooShort:
                continue
            except InputError as error:
                raise InputError(witness.renumber(str(error))) from None
        try:
            head.resize(7) if not model.independent_rows or head.rows is None else head.retrace(7)
        except DependentRows as reason:
            raise InputError(
                "Data in files or on several processes is fitted in parts, which would be wrong if rows depend on each "
                f"other, and this log_likelihood could not be shown to keep them independent: {reason}. Give one "
                "process all rows as arrays."
            ) from None
        self._names = list(dict.fromkeys([*witness.found, *self._named.values()]))
        self.head, self._witness = head, witness
        coding = head.coding and head.coding.relearn(functools.partial(self._whole_columns, head.coding))
        return dataclasses.replace(head.frozen()[0], formulas=coding, independent_rows=True)

    def _whole_columns(self, coding: Any, code: str, names: list[str]) -> dict[str, Any]:
        """Of the rows that count, as far as the formulas and the weights say."""
        if self.length * len(names) > MAX_LEARNT_ROWS:
            raise InputError(
                f"{code} learns from a whole column, for which the limit is {MAX_LEARNT_ROWS:,} rows. Give it its "
                "constants, as in I((x - 50) / 10) or bs(x, knots=[...])."
            )
        found = []
        for _, part in self.source.read(self._names):
            is_used = coding.complete(part)
            for name in filter(None, map(self._named.get, _BY_ROW[:2])):
                is_used = is_used & (np.asarray(to_entry(part[name], name).values, float) > 0)
            found.append([np.asarray(to_entry(part[name], name).values)[is_used] for name in names])
        parts = [part for theirs in self.hosts.gather(code, found) for part in theirs]
        return {name: np.concatenate(values) for name, values in zip(names, zip(*parts, strict=True), strict=True)}

    def _read(self, absent: list[np.ndarray] | None = None) -> Iterator[Problem]:
        """`absent` gets the numbers of the rows that do not count, and of those among them that were missing."""
        for first, entries in self.source.read(self._names, self.width):
            if self._bar is not None:
                self._bar.note(f"{first / self.source.rows:.0%} of a pass")
            request, part = self._request.replace(data=self.source.shared | entries), None
            with contextlib.suppress(NoRows), self.numbering(first):
                part = request.problem(is_part=True)
                part.first_row, part.row_entries = first, self.head.row_entries
                if "cluster" in part.extras:
                    ids = to_entry(entries[self._named["cluster"]], "cluster").values
                    part.extras["cluster"] = np.asarray(ids if part.table.rows is None else ids[part.table.rows])
            if absent is not None:
                numbers = self.offset + first + np.arange(np.shape(entries[self._names[0]])[0])
                kept: Any = [] if part is None else slice(None) if part.table.rows is None else part.table.rows
                is_blank = part is None and request.missing == "drop"
                absent += [
                    np.delete(numbers, kept),
                    numbers if is_blank else numbers[[] if part is None else part.dropped],
                ]
            if part is not None:
                yield part

    def _survey(self, request: Request) -> None:
        """One pass that checks every row, counts them, and draws the sample."""
        model, size = request.model, self.head.layout.size
        wanted = min(sample_size(self.length, size), int(max(_SAMPLE_ELEMENTS // self.width, 4 * size)))
        share = wanted / self.length if 3 * wanted < self.length and self.length * self.width * size > 2**23 else 0
        condense = getattr(model.prior_inputs, "condense", None)
        if model.prior_inputs is not None and condense is None and request.estimator == "MAP":
            raise InputError(
                "This model's prior reads all rows at once, as Jeffreys' does, so they cannot be in parts."
            )
        absent: list[np.ndarray] = [np.zeros(0, int)] * 2
        keys: list[dict[str, str]] = []
        kept, drawn, condensed, counts = [], [], [], np.zeros(3)
        for part in self._read(absent):
            with self.numbering(part):
                part.scan()
                check_indices(part)
            counts += part.length, part.n_obs, part.observations
            kept += [part] * self.is_kept
            keys = keys or [{name: key.hex() for name, key in part.rows_key.items()}]
            condensed += [condense(part.table, part.weights)] if condense else []
            if count := int(np.ceil(share * part.length)):
                drawn.append(part.counted().sample(count))
        self.sample, self._kept = [Rows.join(drawn)] if drawn else [], kept if self.is_kept else None
        sampled = sum(rows.count for rows in self.sample)
        left_out = [np.concatenate(absent[::2]), np.concatenate(absent[1::2])]
        everyone = self.hosts.gather("counts", [np.append(counts, sampled), left_out, condensed, keys])
        all_counts, all_left_out, all_condensed, all_keys = zip(*everyone, strict=True)
        rows, mass, self.observations, sample_rows = np.sum(all_counts, axis=0).tolist()
        self.rows, self.sample_rows = int(rows), int(sample_rows)
        if not rows:
            raise NoRows("Every row has a missing value or a weight of 0, so there are no rows to fit.")
        self._first = int(sum(theirs[0] for theirs in all_counts[: self.hosts.index]))
        self.is_first = not self._first
        self.absent, dropped = (np.concatenate(parts) for parts in zip(*all_left_out, strict=True))
        self.rows_key = {name: bytes.fromhex(key) for name, key in next(filter(None, all_keys))[0].items()}
        self._finish_head(request, [Rows(*rows) for theirs in all_condensed for rows in theirs])
        self.head.unscanned = []
        self.head.parts, self.head.n_obs, self.head.dropped = self, mass, dropped

    def _finish_head(self, request: Request, condensed: list[Rows]) -> None:
        """Now with the prior, the starting values and the coding of all rows."""
        model = dataclasses.replace(self._request.model, independent_rows=request.model.independent_rows)
        if condensed and (inputs := request.model.prior_inputs) is not None:
            model = dataclasses.replace(model, prior_inputs=lambda *_: inputs(*Rows.join(condensed)))
        options = dict.fromkeys(_BY_ROW) | {"cov": None, "missing": "raise"}
        self.head = request.replace(model=model, data=self._witness, **options).problem(is_part=True)
        if self.hosts.count > 1:
            self.hosts.gather(_model_digest(self.head).hex(), None)


def _model_digest(head: Problem) -> bytes:
    """Of what every process must have the same: the functions, what they capture, and the entries that rows share."""
    graphs = [trace.graph for trace in (head.likelihood, head.prior) if trace is not None]
    functions = [
        [[node.name for node in g.nodes], list(g.literals.values()), list(g.constants.values())] for g in graphs
    ]
    shared = [head.table[name] for name in head.likelihood.entries if name not in head.row_entries]
    return digest([functions, shared, [head.table.column_names(name) for name in head.likelihood.entries]])


def _width(values: Any) -> float:
    return 2 * values.size / len(values) + 1 if isinstance(values, SparseRows) else float(np.prod(values.shape[1:]))
