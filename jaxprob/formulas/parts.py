"""What one formula builds: a design matrix, the codes of a factor, or one value per row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.formulas import matrices
from jaxprob.formulas.columns import Columns
from jaxprob.formulas.expressions import Marked
from jaxprob.formulas.syntax import Term, label, reduce_rank
from jaxprob.formulas.variables import Codes, Context, Numbers, Variable

_FEW_LEVELS, _MOST_LEVELS_PER_ROW = 1000, 0.9


@dataclass(frozen=True, eq=False, kw_only=True)
class Part:
    variables: tuple[Variable, ...]
    is_learnt: bool = False

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for variable in self.variables for name in variable.columns))

    @property
    def required(self) -> list[str]:
        """The columns in which no value may be missing."""
        return list(dict.fromkeys(name for variable in self.variables for name in variable.required))

    def build(self, data: Columns, context: Context) -> tuple["Part", Any]:
        """This part, having learnt from these rows unless it has before, and its values on them."""
        if self.is_learnt:
            return self._assemble([variable.evaluate(data, context) for variable in self.variables], data)
        if not all(len(data[name]) for name in self.columns[:1]):
            raise InputError("The data has no rows.")
        learnt = [variable.learn(data, context, isinstance(self, Values)) for variable in self.variables]
        part = replace(self, variables=tuple(variable for variable, _ in learnt))
        part, values = part._assemble([value for _, value in learnt], data)
        return replace(part, is_learnt=True), values

    def _assemble(self, raw: list[Marked | Numbers], data: Columns) -> tuple["Part", Any]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Design(Part):
    """`~ age + C(sex)`. Without `keeps_intercept` it is coded beside an intercept that is no column of it."""

    terms: tuple[Term, ...]
    keeps_intercept: bool = True
    names: tuple[str, ...] = ()
    is_sparse: bool = False

    def _assemble(self, raw: list[Marked | Numbers], data: Columns) -> tuple[Part, Any]:
        found = {v.code: (v, v.encode(value, data)) for v, value in zip(self.variables, raw, strict=True)}
        spanning = (code for code, (_, value) in found.items() if isinstance(value, Codes) or value.spans_intercept)
        products = [
            [matrices.to_block(*found[code], is_reduced) for code, is_reduced in product]
            for product in reduce_rank(self.terms, frozenset(spanning))
            if product or self.keeps_intercept
        ]
        part = self
        if not self.is_learnt:
            for variable in self.variables:
                if len(variable.levels or ()) > max(_FEW_LEVELS, _MOST_LEVELS_PER_ROW * len(data)):
                    raise InputError(
                        f"{label(variable.code)} has {len(variable.levels or ()):,} levels in {len(data):,} rows, "
                        f"about a coefficient for each row. If it is an id, leave it out; if it is a number, convert "
                        f"it to one."
                    )
            names = tuple(matrices.column_names(products))
            part = replace(self, names=names, is_sparse=matrices.is_mostly_zeros(products))
        return part, (matrices.fill_sparse if part.is_sparse else matrices.fill_dense)(products, len(data))


@dataclass(frozen=True, eq=False, kw_only=True)
class Factor(Part):
    """`factor(subject)`: codes 0..G-1."""

    def _assemble(self, raw: list[Marked | Numbers], data: Columns) -> tuple[Part, Any]:
        return self, self.variables[0].encode(raw[0], data).values


@dataclass(frozen=True, eq=False, kw_only=True)
class Values(Part):
    """`log(price)`, or a sum of offsets. With `may_be_labels`, text stays text, for the model's classes to code."""

    may_be_labels: bool = False

    def _assemble(self, raw: list[Marked | Numbers], data: Columns) -> tuple[Part, Any]:
        # Levels would tie the outcome to the fitted rows, which is the business of the classes.
        part, vectors = replace(self, variables=tuple(replace(v, levels=None) for v in self.variables)), []
        for variable, value in zip(part.variables, raw, strict=True):
            if isinstance(value, Marked) and self.may_be_labels:
                vectors.append(np.array(value.values.categories.tolist())[value.values.codes])
                continue
            values = variable.encode(value, data).values
            if values.shape[1] != 1:
                raise InputError(
                    f"{label(variable.code)} has {values.shape[1]} columns. A matrix needs a `~` in front."
                )
            vectors.append(values[:, 0])
        return part, vectors[0] if len(vectors) == 1 else np.sum(vectors, axis=0, dtype=float)
