"""A coding bound to the rows of a table. It learns from those rows when an entry is first read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.formulas.coding import Coding
from jaxprob.formulas.columns import Columns


class Binding:
    def __init__(self, plan: Coding, data: Columns) -> None:
        self.plan, self.data = plan, data
        self._parts = dict(plan.parts)
        self._values: dict[str, Any] = {}

    @classmethod
    def open(cls, formulas: Any, context: Mapping[str, Any] | None, source: Any, labels: str | None) -> "Binding":
        """`formulas` are a model's, or a `Coding`."""
        data = Columns(source)
        plan = formulas if isinstance(formulas, Coding) else Coding.plan(formulas, context or {}, data, labels)
        data.measure(plan.columns())
        return cls(plan, data)

    def keep(self, mask: np.ndarray) -> "Binding":
        if len(mask) != len(self.data):
            raise InputError(
                f"The formulas' columns have {len(self.data)} rows, but the weights or other entries have {len(mask)}."
            )
        return Binding(self.plan, self.data.take(np.flatnonzero(mask)))

    def complete(self) -> np.ndarray:
        return self.plan.complete(self.data)

    def build(self, name: str) -> Any:
        if name not in self._values:
            self._parts[name], self._values[name] = self._parts[name].build(self.data, self.plan.context)
        return self._values[name]

    def learnt(self, *names: str) -> Coding:
        """The coding, once these entries have learnt from the rows."""
        for name in names:
            if not self._parts[name].is_learnt:
                self.build(name)
        return replace(self.plan, parts=dict(self._parts))
