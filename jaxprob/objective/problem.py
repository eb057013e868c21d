"""A model bound to checked data: what is traced, which rows count, and what is estimated."""

import copy
import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxprob.data.checks import require_finite
from jaxprob.data.table import Table
from jaxprob.errors import InputError
from jaxprob.model import Model, open_table
from jaxprob.objective.arguments import constants_of, to_working
from jaxprob.objective.hosts import Hosts
from jaxprob.objective.journal import Journal
from jaxprob.objective.program import Inputs, Program
from jaxprob.objective.rows import Parts, Rows, count_observations
from jaxprob.objective.selection import Selection
from jaxprob.parameters.layout import Layout
from jaxprob.tracing.output import check_output, expose_rows
from jaxprob.tracing.rows import Axes, DependentRows, find_row_axes
from jaxprob.tracing.trace import Trace, retrace, trace

# Larger matrices are not scanned ahead for NaN, when the first pass over them will show one anyway.
LARGEST_SCANNED = 2**20
FLAT = "<flat>"  # in a fit's `rows_key`: the effects that were integrated out with no prior


class Problem(Selection):
    """Build and use it inside `runtime.precision`. It holds traces, so no result may keep it."""

    parts: Parts | None = None  # the data, where `table` holds only a few rows that stand for them
    first_row = 0  # of a part
    devices: tuple[Any, ...] = ()  # of a mesh
    hosts = Hosts()
    journal: Journal | None = None

    def __init__(
        self,
        model: Model,
        data: Any,
        *,
        use_prior: bool,
        init: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        weights: Any = None,
        drop_missing: bool = False,
        extras: Mapping[str, np.ndarray] | None = None,
        traced: bool = False,
    ) -> None:
        """`extras` are arrays that stay aligned with the rows. `traced` lets entries be JAX tracers."""
        super().__init__(model, open_table(model, data, traced), weights, drop_missing, extras)
        self._resized: dict[tuple[int, bool], tuple[Trace, Axes]] = {}
        self.unscanned = list(self.likelihood.entries) if not drop_missing else []
        self.scan(
            name
            for name in self.unscanned
            if self.table[name].size <= LARGEST_SCANNED or self.table.entry(name).absent is not None
        )

        self.prior = self._trace_prior() if use_prior else None
        read = [i for i in range(len(self.structure.leaves)) if self.prior_reads(i)]
        self.identified = [] if model.bias_reducing else read
        self.layout = Layout(
            self.structure, {} if init is None else init, {} if fixed is None else fixed, self.identified, traced
        )
        self.program = Program(self.layout, self.likelihood, self.prior)
        self.n_obs = float(self.weights.sum()) if self.weights is not None else self.rows or self.length
        self.classes = self.table.classes if model.classes else None
        if self.weights is not None:
            self.require_independent("Weights")

    def counted(self) -> Rows:
        return Rows({name: self.table[name] for name in self.row_entries}, self.weights)

    def each_part(self) -> Iterable["Problem"]:
        """Those of this process."""
        return [self] if self.parts is None else self.parts.load()

    @property
    def row_count(self) -> int:
        """Of the rows that count, over all parts."""
        return self.parts.rows if self.parts else self.rows or self.length

    @property
    def observations(self) -> float:
        if self.parts is not None:
            return self.parts.observations
        return float(count_observations(self.weights, self.extras, self.row_count))

    def prior_reads(self, leaf: int) -> bool:
        return self.prior is not None and self.prior.leaves[leaf] in self.prior.graph.used

    def with_layout(self, layout: Layout) -> "Problem":
        """This problem with other parameters held."""
        other = copy.copy(self)
        other.layout, other.program = layout, Program(layout, self.likelihood, self.prior)
        return other

    def for_member(self, entries: Mapping[str, Any], weights: Any, extras: Any, start: Any, held: Any) -> "Problem":
        """This problem with other values of the same shapes, which are taken as checked."""
        member, table = copy.copy(self), self.table
        member.table = Table({**table.to_dict(self.likelihood.entries), **entries})
        member.weights, member.extras, member.unscanned = weights, extras, []
        member.n_obs = self.n_obs if weights is None else float(weights.sum())
        member.layout = self.layout.at(start, held)
        if self.prior is not None and self.model.prior_inputs is not None:
            member.prior = member._trace_prior()
            member.program = Program(member.layout, member.likelihood, member.prior)
        return member

    def frozen(self) -> tuple[Model, Any]:
        """The model with these parameters and classes whatever rows it is given, and the data that count.

        Formulas are spent: their entries are in the data, and `coding` builds those of other rows.
        """
        model, table = self.model, self.table
        coding = model.classes and dataclasses.replace(model.classes, values=table.classes.tolist())
        data = table.source
        if table.rows is not None or table.formulas is not None:
            data = table.to_dict(self.likelihood.entries)
            data |= {} if coding is None else {coding.entry: table.classes[table[coding.entry]]}
        return dataclasses.replace(model, params=self.declared, classes=coding, formulas=None), data

    def scan(self, names: Iterable[str] | None = None) -> None:
        """Refuse non-finite values in these entries, or in all that are not scanned yet."""
        for name in list(self.unscanned if names is None else names):
            require_finite(self.table, [name])
            self.unscanned.remove(name)

    @cached_property
    def row_entries(self) -> list[str]:
        return [name for name in self.likelihood.entries if self.table[name].shape[:1] == (self.rows,)]

    @property
    def rows_key(self) -> dict[str, bytes]:
        """A digest of the weights, and of some rows of each entry that has one number per row."""
        if self.parts is not None:
            return self.parts.rows_key
        vectors = {name: self.table[name] for name in self.row_entries if self.table[name].ndim == 1}
        vectors["<weights>"] = np.broadcast_to(1.0, self.length) if self.weights is None else self.weights
        step = max(1, self.length // 512)
        return {name: hashlib.blake2b(np.asarray(v[::step], float).tobytes()).digest() for name, v in vectors.items()}

    def resize(self, rows: int, as_floats: bool = False) -> tuple[Trace, Axes]:
        """The likelihood traced on `rows` rows, and its row axes. Raises DependentRows unless that is safe."""
        if self.model.independent_rows is False:
            raise DependentRows("the model says that they are not")
        if self.rows is None:
            raise DependentRows("it returns a total, not one value per row")
        if (rows, as_floats) not in self._resized:
            # One row broadcasts against anything, so it proves nothing; and two counts are needed.
            count = self.rows if self.rows not in (1, rows) else rows + 6
            other = self.likelihood if count == self.rows and not as_floats else self.retrace(count, as_floats)
            resized = self.likelihood if rows == self.rows and not as_floats else self.retrace(rows, as_floats)
            axes = find_row_axes(resized.graph, other.graph, (rows, count))
            if resized.graph.outputs[0] not in axes:
                raise DependentRows("its rows do not come from the data")
            self._resized[rows, as_floats] = resized, axes
        return self._resized[rows, as_floats]

    def retrace(self, rows: int, as_floats: bool = False) -> Trace:
        """The likelihood traced on `rows` rows, with no proof that it means the same there."""
        shapes = {
            name: shape.update(shape=(rows, *shape.shape[1:]), dtype=self.dtype if as_floats else shape.dtype)
            if shape.shape[:1] == (self.rows,)
            else shape
            for name, shape in self.likelihood.shapes.items()
        }
        try:
            resized = retrace(self.model.log_likelihood, self.structure, self.table, shapes)
        except Exception as error:
            raise DependentRows("it holds a parameter or an outside array with one element per row") from error
        expose_rows(resized, {rows})
        if list(resized.entries) != list(self.likelihood.entries):
            raise DependentRows("what it reads changes with the number of rows")
        return resized

    def require_independent(self, feature: str) -> None:
        """Refuse a feature that would be wrong if the rows depended on each other."""
        try:
            if not self.model.independent_rows or self.rows is None:
                self.resize(7 if self.rows != 7 else 11)
        except DependentRows as reason:
            raise InputError(
                f"{feature} would be wrong if rows depend on each other, and this log_likelihood could not be shown to "
                f"keep them independent: {reason}. If it returns one value per row, and each depends on that row "
                f"alone, pass independent_rows=True to Model."
            ) from None

    def inputs(self, likelihood: Trace, entries: Iterable[Any], weights: Any, share: float = 1.0) -> Inputs:
        """The arguments of a kernel, in the working precision."""
        return Inputs(
            to_working(self.layout.held),
            tuple(map(to_working, entries)),
            constants_of(likelihood),
            constants_of(self.prior) if self.prior else (),
            None if weights is None else to_working(weights),
            np.array([share, max(self.n_obs, 1)], self.dtype),
        )

    def whole(self) -> Inputs:
        return self.inputs(self.likelihood, (self.table[name] for name in self.likelihood.entries), self.weights)

    def _trace_prior(self) -> Trace | None:
        if (log_prior := self.model.log_prior) is None:
            return None
        more: Mapping[str, Any] = {}
        if self.model.prior_inputs is not None:
            self.scan()
            more = self.model.prior_inputs(self.table, self.weights)
        traced = trace(
            lambda params, _: log_prior({**params, **more}),
            "log_prior",
            self.structure,
            Table({}, traced=self.table.traced),
        )
        check_output(traced, "log_prior")
        return traced
