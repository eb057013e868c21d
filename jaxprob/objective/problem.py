"""A model bound to checked data: what is traced, which rows count, and what is estimated."""

import contextlib
import copy
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxprob.data.checks import complete_rows, require_finite, to_weights
from jaxprob.data.sparse import SparseRows, Triplets
from jaxprob.data.table import Table
from jaxprob.errors import InputError, NoRows
from jaxprob.model import Model, open_table, require_specs
from jaxprob.objective.hosts import Hosts
from jaxprob.objective.journal import Journal
from jaxprob.objective.program import Inputs, Program
from jaxprob.objective.rows import Parts, Rows, count_observations
from jaxprob.parameters.layout import Layout
from jaxprob.parameters.structure import Structure
from jaxprob.tracing.labels import label_specs
from jaxprob.tracing.output import check_output, expose_rows
from jaxprob.tracing.rows import Axes, DependentRows, find_row_axes
from jaxprob.tracing.trace import Trace, retrace, trace, working_dtype

# Larger matrices are not scanned ahead for NaN, when the first pass over them will show one anyway.
LARGEST_SCANNED = 2**20
FLAT = "<flat>"  # in a fit's `rows_key`: the effects that were integrated out with no prior


class Problem:
    """Build and use it inside `runtime.precision`. It holds traces, so no result may keep it."""

    declared: Mapping[str, Any]
    structure: Structure
    likelihood: Trace
    length: int  # rows in the data
    rows: int | None  # values that the likelihood returns; None for a total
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
        self.model, self.dtype = model, working_dtype(float)
        self.table = open_table(model, data, traced)
        self.extras = dict(extras or {})
        self.weights = None if weights is None else to_weights(weights, self.table, drop_missing)
        self.dropped = np.empty(0, int)  # rows with a missing value
        self._resized: dict[tuple[int, bool], tuple[Trace, Axes]] = {}
        self._select_rows(drop_missing)
        # What the formulas have learnt from the rows that count, with which to build the entries of other rows.
        self.coding: Any = self.table.formulas and self.table.formulas.learnt(*self.table.built)
        self._label_parameters()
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

    def _label_parameters(self) -> None:
        table, coding = self.table, self.coding
        columns = {name: found for name in self.likelihood.entries if (found := table.column_names(name))}
        levels = {name: found for name in table.built if coding and (found := coding.levels(name))}
        if columns or levels:
            specs = self.structure.to_dict(label_specs(self.likelihood, self.structure, columns, levels))
            self.declared = {name: specs[name] for name in self.declared}
            self.structure = Structure(self.declared, self.model.hyper or {})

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

    def _select_rows(self, drop_missing: bool) -> None:
        """Trace the likelihood on the rows that count: those with weight and, if asked, no missing value."""
        if self.weights is None:
            self._trace(drop_missing)
        else:
            given = len(self.weights)
            self._drop_missing(~np.isnan(self.weights))
            if not self.weights.any():
                raise NoRows("weights has no positive value, so there are no rows to fit.")
            if self.weights.all() or not self._drop_unweighted(drop_missing):
                self._trace(drop_missing)
            if self.rows not in (None, len(self.weights)):
                raise InputError(f"weights has {given} rows, but the likelihood has {self.rows}.")
        if drop_missing:
            if self._drop_missing(complete_rows(self.table, self.likelihood.entries, self.length)):
                self._trace(drop_missing)
            require_finite(self.table, self.likelihood.entries)
        for name, values in self.extras.items():
            if len(values) != self.length:
                raise InputError(f"{name} has {len(values)} values, but there are {self.length} rows.")

    def _drop_unweighted(self, drop_missing: bool) -> bool:
        """Delete the rows of weight 0. If the model holds something of the old length, they are masked instead."""
        everything = self.table, self.weights, self.extras, self.dropped
        with contextlib.suppress(InputError):
            self._keep(np.asarray(self.weights) > 0)
            self._trace(drop_missing)
            if self.rows == len(np.asarray(self.weights)) and any(map(self.table.has_dropped, self.likelihood.entries)):
                return True
        self.table, self.weights, self.extras, self.dropped = everything
        return False

    def _drop_missing(self, complete: np.ndarray) -> bool:
        if complete.all():
            return False
        if not complete.any():
            raise NoRows("Every row has a missing value, so there are no rows left to fit.")
        numbers = np.arange(len(complete)) if self.table.rows is None else self.table.rows
        self.dropped = np.union1d(self.dropped, numbers[~complete])
        self._keep(complete)
        return True

    def _keep(self, mask: np.ndarray) -> None:
        self.table = self.table.keep(mask)
        self.extras = {
            name: values[mask] if len(values) == len(mask) else values for name, values in self.extras.items()
        }
        if self.weights is not None:
            if len(self.weights) != len(mask):
                raise InputError(f"weights has {len(self.weights)} rows, but the data has {len(mask)}.")
            self.weights = self.weights[mask]

    def _trace(self, drop_missing: bool) -> None:
        model = self.model
        if drop_missing and self.table.formulas is not None:
            self._drop_missing(self.table.formulas.complete())
        if model.classes is not None:
            self._require_rows([model.classes.entry])
        self.declared = self._declare(model.params, drop_missing) if callable(model.params) else model.params
        self.structure = Structure(self.declared, model.hyper or {})
        self.likelihood = trace(model.log_likelihood, "log_likelihood", self.structure, self.table)
        lengths = self._require_rows(self.likelihood.entries)
        self.table.require_aligned(self.likelihood.entries)
        self.rows = check_output(self.likelihood, "log_likelihood", lengths)
        counts = Counter(lengths.values())
        longest_usual = max(counts, key=lambda length: (length >= (self.rows or 0), counts[length], length), default=0)
        self.length = self.rows if self.rows is not None and self.rows in counts else longest_usual
        if self.dtype == np.float32 and not self.table.traced:
            for name in lengths:
                values = self.table[name]
                if values.dtype.kind in "iu" and values.size and max(-int(values.min()), int(values.max())) >= 2**31:
                    raise InputError(f'data[{name!r}] has integers too large for dtype="float32". Pass them as floats.')

    def _declare(self, function: Callable[[Any], Any], drop_missing: bool) -> Mapping[str, Any]:
        """Call a `params` function. If it fails, missing values in what it read are the likely cause."""
        try:
            return require_specs(function(self.table), "The params function's result")
        except (ValueError, TypeError, OverflowError, IndexError):
            read = [name for name in self.table.converted if self.table.entry(name).is_numeric]
            length = max(self._require_rows(read).values(), default=0)
            if drop_missing and self._drop_missing(complete_rows(self.table, read, length)):
                return self._declare(function, drop_missing)
            require_finite(self.table, read)
            raise

    def _require_rows(self, names: Iterable[str]) -> dict[str, int]:
        lengths = self.table.lengths(names)
        if lengths and 0 in (
            max(lengths.values()),
            lengths.get(self.model.classes.entry if self.model.classes else ""),
        ):
            raise InputError(f"data[{min(lengths, key=lengths.__getitem__)!r}] has no rows.")
        return lengths


def to_working(values: Any) -> Any:
    """An array in the working precision. A NumPy array is a new view, since JAX caches conversions by identity."""
    if isinstance(values, SparseRows | Triplets):
        return (
            jax.tree.map(lambda part: to_working(part) if part.dtype.kind == "f" else part, values)
            if isinstance(values, Triplets)
            else values.to_triplets(working_dtype(float))
        )
    dtype = working_dtype(values.dtype)
    return np.asarray(values, dtype, order="C").view() if isinstance(values, np.ndarray) else values.astype(dtype)


def constants_of(traced: Trace) -> tuple[Any, ...]:
    return tuple(value.view() if isinstance(value, np.ndarray) else value for value in traced.graph.constants.values())
