"""A model's formulas, with all that they have learnt from the fitted rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxprob.data.batched import Batched, batched
from jaxprob.data.entries import Entry, to_entry
from jaxprob.errors import InputError
from jaxprob.formulas.columns import Columns, batched_names
from jaxprob.formulas.expressions import Expression, Marked
from jaxprob.formulas.parts import Design, Factor, Part, Values
from jaxprob.formulas.reading import Regression
from jaxprob.formulas.syntax import is_call, is_lookup, label, parse
from jaxprob.formulas.variables import Context, Variable
from jaxprob.pickling import ByValue


@dataclass(frozen=True, eq=False)
class Coding(ByValue):
    """Builds entries from any rows of a frame. That of a fit, `fit.coding`, holds levels and knots, but no rows.

    As the `formulas` of a `Model` it is used as it is, whatever rows the model is given.
    """

    formulas: dict[str, str]
    parts: dict[str, Part]
    context: dict[str, Any] = field(default_factory=dict)  # the user's own functions and constants
    hidden: tuple[str, ...] = ()  # columns that the model would mistake for entries

    @classmethod
    def plan(cls, formulas: Mapping[str, str], context: Context, data: Columns, labels: str | None) -> "Coding":
        """The coding before it has learnt anything. `labels` names the entry that holds classes."""
        parts: dict[str, Part] = {}
        for name, text in formulas.items():
            parts |= _plan(name, text, context, data, labels)
        used = {name for part in parts.values() for variable in part.variables for name in variable.expression.names}
        hidden = ("offset",) if any(isinstance(text, Regression) for text in formulas.values()) else ()
        texts = {name: str(text) for name, text in formulas.items()}
        return cls(texts, parts, {name: context[name] for name in sorted(used)}, hidden)

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    @property
    def variables(self) -> list[Variable]:
        return [variable for part in self.parts.values() for variable in part.variables]

    def columns(self, names: Any = None) -> list[str]:
        """The columns that the named entries are built from; by default, all entries."""
        return list(dict.fromkeys(c for name in (self if names is None else names) for c in self.parts[name].columns))

    def build(self, data: Any, names: Any = None, first_row: int = 0) -> dict[str, Any]:
        """The named entries on these rows: arrays, or a CSR matrix. `first_row` numbers the rows in errors."""
        columns = Columns(data).measure(self.columns(names))
        columns.first_row = first_row
        return {name: self.parts[name].build(columns, self.context)[1] for name in (self if names is None else names)}

    def complete(self, data: Any) -> np.ndarray:
        """Marks the rows of a frame that have every value that the formulas need."""
        columns = data if isinstance(data, Columns) else Columns(data).measure(self.columns())
        return columns.complete(dict.fromkeys(name for part in self.parts.values() for name in part.required))

    def column_names(self, name: str) -> list[str] | None:
        """Of a design matrix."""
        part = self.parts[name]
        return list(part.names) if isinstance(part, Design) else None

    def levels(self, name: str) -> list[Any] | None:
        """Of a factor, in the order of their codes."""
        part = self.parts[name]
        return list(part.variables[0].levels or ()) if isinstance(part, Factor) else None

    def source_of(self, name: str) -> str | None:
        """The column in which data can give an entry ready-made: `art` or `log(price)`, for such a formula."""
        part = self.parts[name]
        return label(part.variables[0].code) if isinstance(part, Values) and len(part.variables) == 1 else None

    def computed_levels(self, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """On these rows, the level of each factor that is no plain column, such as `C(floor(x))`, as text."""
        columns, found = Columns(data).measure(data), {}
        for variable in (variable for part in self.parts.values() for variable in part.variables):
            if not is_lookup(variable.code):
                with contextlib.suppress(InputError):  # which is raised again when the rows are built
                    value = replace(variable, state={}).evaluate(columns, self.context)
                    if isinstance(value, Marked):
                        found[variable.code] = np.array(list(map(str, value.values.categories)))[value.values.codes]
        return found

    def relearn(self, fetch: Callable[[str, list[str]], Any]) -> "Coding":
        """With each transform's constants learnt again, from the columns that `fetch(code, names)` gives."""

        def again(variable: Variable) -> Variable:
            if not any(not isinstance(known, dict) or known for known in variable.state.values()):
                return variable
            names = list(variable.columns)
            return variable.learn(Columns(fetch(variable.code, names)).measure(names), self.context)[0]

        parts = {name: replace(part, variables=tuple(map(again, part.variables))) for name, part in self.parts.items()}
        return replace(self, parts=parts)

    def without(self, name: str) -> "Coding":
        return replace(self, parts={key: part for key, part in self.parts.items() if key != name})

    def build_batched(self, data: Any) -> tuple["Coding", dict[str, Batched]]:
        """The entries that come from batched columns. They learn from all members together."""
        marked, parts, built = batched_names(data), dict(self.parts), {}
        for name, part in self.parts.items():
            if marked.isdisjoint(part.columns) or not all(column in data for column in part.columns):
                continue
            members = len(data[min(marked.intersection(part.columns))])
            if self.source_of(name) is not None and is_lookup(part.variables[0].code):
                built[name] = data[part.columns[0]]
                continue
            columns = Columns(data, members=members).measure(part.columns)
            complete = columns.complete(part.required)
            parts[name], values = part.build(columns.take(np.flatnonzero(complete)), self.context)
            values = to_entry(values, f"data[{name!r}]").values
            values = values if complete.all() else values[np.maximum(np.cumsum(complete) - 1, 0)]
            shape = members, -1, *values.shape[1:]
            absent = np.broadcast_to(~complete, values.T.shape).T.reshape(shape)
            built[name] = Batched(Entry(values.reshape(shape), None if complete.all() else absent))
        return replace(self, parts=parts), {name: batched(values) for name, values in built.items()}


def _plan(name: str, text: str, context: Context, data: Columns, labels: str | None) -> dict[str, Part]:
    def find(*codes: str) -> tuple[Variable, ...]:
        return tuple(Variable.find(code, data, context) for code in dict.fromkeys(codes))

    def values(entry: str, code: str) -> Values:
        """An outcome may be absent until it is read, and `simulate` leaves one under the name of its expression."""
        code = f"`{code}`" if code in data.names and "`" not in code else code
        expression = Expression(code, data.names)
        columns = (*expression.columns, *sorted(expression.names - context.keys()))
        variables = (Variable(code, columns),) if entry == "y" and columns else find(code)
        return Values(variables=variables, may_be_labels=entry == labels)

    parsed = parse(text)
    if not parsed.has_tilde:
        (code,) = parsed.codes
        is_factor = is_call(code, "factor", "C") and name != labels
        return {name: Factor(variables=find(code)) if is_factor else values(name, code)}
    parts: dict[str, Part] = {}
    if parsed.outcome is not None:
        parts["y"] = values("y", parsed.outcome)
    outcome = [*parts["y"].columns, *Expression(parsed.outcome, data.names).columns] if parsed.outcome else []
    others = [*outcome, *(column for variable in find(*parsed.offsets) for column in variable.columns)]
    parsed = parse(text, tuple(column for column in data.names if column not in others))
    for column in parsed.names:
        if column not in outcome:
            data.require(column)
    variables = find(*itertools.chain(*parsed.terms))
    parts[name] = Design(variables=variables, terms=parsed.terms, keeps_intercept=not isinstance(text, Regression))
    return parts | ({"offset": Values(variables=find(*parsed.offsets))} if parsed.offsets else {})
