"""One variable of a formula, such as `age`, `bs(age, df=4)` or `C(sex)`, and what it learns from the fitted rows."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas
from formulaic.transforms import TRANSFORMS

from jaxprob.errors import InputError, name_some
from jaxprob.formulas.columns import Columns
from jaxprob.formulas.expressions import Expression, Marked, compiled
from jaxprob.formulas.syntax import is_call, is_lookup, label

Context = Mapping[str, Any]


class Numbers(NamedTuple):
    values: np.ndarray  # (rows, columns)
    names: list[str]
    spans_intercept: bool = False


class Codes(NamedTuple):
    values: np.ndarray
    contrasts: Any  # one of formulaic's


@dataclass(frozen=True, eq=False)
class Variable:
    code: str
    columns: tuple[str, ...]
    state: dict[int, Any] = field(default_factory=dict)
    levels: tuple[Any, ...] | None = None  # None for numbers

    @classmethod
    def find(cls, code: str, data: Columns, context: Context) -> "Variable":
        """The variable with the columns that it reads, and nothing learnt."""
        expression = Expression(code, data.names)
        for name in [*expression.columns, *sorted(expression.names - context.keys())]:
            if f"{name}(" in code and name not in expression.columns:
                raise InputError(f"The formula calls {name}(), which is not defined where the model was made.")
            data.require(name)
        if not expression.columns:
            for name in sorted(name for name in expression.names if not callable(context[name])):
                data.require(name)
            raise InputError(f"{code} in the formula reads no column of the data.")
        return cls(code, tuple(expression.columns))

    @property
    def expression(self) -> Expression:
        return compiled(self.code, self.columns)

    @property
    def required(self) -> tuple[str, ...]:
        """The columns in which no value may be missing."""
        return () if self.expression.reads_missing else self.columns

    def learn(self, data: Columns, context: Context, is_outcome: bool = False) -> tuple["Variable", Any]:
        """The variable with its state and levels, and its raw value on these rows."""
        learnt, is_marked = replace(self, state={}), is_call(self.code, "C", "factor")
        for name in self.columns if not is_marked and not self.expression.reads_text else ():
            data.require_no_stray_text(name, data[name], is_outcome and is_lookup(self.code))
        value = learnt.evaluate(data, context)
        if not is_lookup(self.code):
            learnt._require_rowwise(data, context, value)
        return replace(learnt, levels=_levels(value, self.code)) if isinstance(value, Marked) else learnt, value

    def evaluate(self, data: Columns, context: Context) -> Marked | Numbers:
        columns = [data[name] for name in self.columns]
        for name, column in zip(self.columns, columns, strict=True):
            if name in self.required:
                data.require_complete(name, column)
        if self.expression.reads_missing:  # a categorical column could not be filled with a new level
            columns = [column.astype(object) if column.dtype == "category" else column for column in columns]
        try:
            value = _classify(self.expression.evaluate(columns, context, self.state), label(self.code))
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise InputError(f"{self.code} in the formula failed: {type(error).__name__}: {error}") from error
        if len(value.values) != len(data):
            raise InputError(f"{self.code} in the formula has {len(value.values)} values for {len(data)} rows.")
        if isinstance(value, Numbers) and value.values.dtype.kind == "f" and not np.isfinite(value.values).all():
            row, at = np.argwhere(~np.isfinite(value.values))[0]
            given = name_some(f"{name} is {column[row]}" for name, column in zip(self.columns, columns, strict=True))
            where = "" if is_lookup(self.code) else f", where {given}"
            raise InputError(
                f"{label(self.code)} is {value.values[row, at]} in {data.place(row)}{where}. All values must be finite."
            )
        return value

    def encode(self, value: Marked | Numbers, data: Columns) -> Codes | Numbers:
        """A raw value as numbers, or as positions among the fitted levels."""
        name = f"Column {self.columns[0]!r}" if len(self.columns) == 1 else self.code
        if self.levels is None:
            if isinstance(value, Numbers):
                return value
            data.require_no_stray_text(self.columns[0], data[self.columns[0]])
            raise InputError(f"{name} must hold numbers, but has {value.values[0]!r} in {data.place(0)}.")
        value = value if isinstance(value, Marked) else Marked(pandas.Categorical(value.values[:, 0]))
        known, given = {level: i for i, level in enumerate(self.levels)}, value.values
        codes = np.array([*(known.get(level, -1) for level in _plain(given.categories)), -1])[given.codes]
        if (codes < 0).any():
            row = int(np.argmax(codes < 0))
            raise InputError(
                f"{name} has the level {_plain(pandas.Index([given[row]]))[0]!r} in {data.place(row)}, which is not "
                f"among those fitted: {name_some(map(repr, self.levels))}."
            )
        return Codes(codes, _contrasts(value.contrasts))

    def _require_rowwise(self, data: Columns, context: Context, whole: Marked | Numbers) -> None:
        """A rank, a lag or a quantile's bin would mean something else on the rows of a prediction."""
        rows = np.unique(np.linspace(0, len(data) - 1, min(len(data), 15)).astype(int))[:0:-2]
        if not len(rows):
            return
        part = replace(self, state=copy.deepcopy(self.state)).evaluate(data.take(rows), context).values
        expected = whole.values[rows]
        if not (
            np.allclose(part, expected, rtol=1e-5, atol=1e-9 * float(np.abs(1.0 * expected).max(initial=0)))
            if isinstance(whole, Numbers)
            else list(part) == list(expected)
        ):
            raise InputError(
                f"{self.code} in the formula depends on other rows, so it could not be repeated on new ones. "
                "Compute it as a column first."
            )


def _classify(value: Any, name: str) -> Marked | Numbers:
    """A factor, whose values are categorical, or a matrix."""
    if isinstance(value, Marked):
        return value._replace(values=pandas.Categorical(getattr(value.values, "__wrapped__", value.values)))
    about = getattr(value, "__formulaic_metadata__", None)
    value, fields = getattr(value, "__wrapped__", value), about and about.column_names
    if isinstance(value, dict | pandas.DataFrame):
        value, fields = np.column_stack([value[key] for key in value]), list(value)
    if isinstance(getattr(value, "dtype", None), pandas.CategoricalDtype):
        return Marked(pandas.Categorical(value))
    array = np.asarray(value)
    if array.dtype.kind in "OUST" and array.ndim == 1:
        return Marked(pandas.Categorical(array))
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2):
        kind = "dates or times" if array.dtype.kind in "Mm" else f"{array.dtype} of shape {array.shape}"
        raise InputError(f"{name} in the formula gives {kind}. Make it a number for each row, or a factor with C().")
    if array.ndim == 1:
        return Numbers(array[:, None], [name])
    names = [f"{name}[{key}]" for key in fields or range(array.shape[1])]
    return Numbers(array, names, bool(about and about.spans_intercept))


def _levels(value: Marked, code: str) -> tuple[Any, ...]:
    """Those that were asked for, or else those that occur."""
    if value.levels is None:
        codes, found = value.values.codes, value.values.categories
        return tuple(_plain(found[np.bincount(codes[codes >= 0], minlength=len(found)) > 0]))
    levels = _plain(pandas.Index(list(value.levels)))
    if len(set(levels)) < len(levels):
        raise InputError(f"{code} in the formula lists a level twice.")
    return tuple(levels)


def _plain(levels: Any) -> list[Any]:
    """Python values. A whole number is an int, even in a column that a missing value has made floats."""
    return [
        int(v) if isinstance(v, float) and v.is_integer() else v if isinstance(v, str | int | float) else str(v)
        for v in levels.tolist()
    ]


def _contrasts(given: Any) -> Any:
    if given is None:
        return TRANSFORMS["contr"].treatment()
    given = given() if isinstance(given, type) else given
    return given if hasattr(given, "get_coding_matrix") else TRANSFORMS["contr"].custom(given)
