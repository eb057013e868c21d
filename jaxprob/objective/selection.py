"""Which rows count, and the likelihood traced on them. Each depends on the other, through what the model reads."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxprob.data.checks import complete_rows, require_finite, to_weights
from jaxprob.data.table import Table
from jaxprob.errors import InputError, NoRows
from jaxprob.model import Model, require_specs
from jaxprob.parameters.structure import Structure
from jaxprob.tracing.labels import label_specs
from jaxprob.tracing.output import check_output
from jaxprob.tracing.trace import Trace, trace, working_dtype


class Selection:
    declared: Mapping[str, Any]
    structure: Structure
    likelihood: Trace
    length: int  # rows in the data
    rows: int | None  # values that the likelihood returns; None for a total

    def __init__(
        self, model: Model, table: Table, weights: Any, drop_missing: bool, extras: Mapping[str, np.ndarray] | None
    ) -> None:
        self.model, self.table, self.dtype, self.extras = model, table, working_dtype(float), dict(extras or {})
        self.weights = None if weights is None else to_weights(weights, table, drop_missing)
        self.dropped = np.empty(0, int)  # rows with a missing value
        self._select_rows(drop_missing)
        # What the formulas have learnt from the rows that count, with which to build the entries of other rows.
        self.coding: Any = self.table.formulas and self.table.formulas.learnt(*self.table.built)
        self._label_parameters()

    def _label_parameters(self) -> None:
        table, coding = self.table, self.coding
        columns = {name: found for name in self.likelihood.entries if (found := table.column_names(name))}
        levels = {name: found for name in table.built if coding and (found := coding.levels(name))}
        if columns or levels:
            specs = self.structure.to_dict(label_specs(self.likelihood, self.structure, columns, levels))
            self.declared = {name: specs[name] for name in self.declared}
            self.structure = Structure(self.declared, self.model.hyper or {})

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
