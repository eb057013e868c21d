"""A model's functions at many draws of its parameters: predictions, simulations and pointwise log-likelihoods."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxprob.data.batched import Batched, batched, count_members
from jaxprob.data.entries import in_fitted_order
from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.inference.simulation import simulate
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.arguments import constants_of
from jaxprob.objective.evaluation import evaluate
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import weigh
from jaxprob.parameters.structure import Structure


@dataclass(frozen=True, eq=False)
class Predictive:
    """Its methods take `values` of shape (draws, elements), and `data` or None for the rows that were sampled on."""

    model: Model
    structure: Structure
    declared: Mapping[str, Any]  # the specs of what was sampled
    classes: np.ndarray | None
    coding: Any  # what the formulas learnt
    columns: dict[str, list[str]]  # of the entries that were frames
    has_rows: bool  # whether the likelihood gives a value per row
    data: Any  # with the entries of formulas built
    weights: np.ndarray | None
    is_pickled: bool = False

    @classmethod
    def of(cls, problem: Problem, model: Model) -> "Predictive":
        table, data = problem.table, problem.frozen()[1]
        # An entry that only `predict` or `simulate` reads must lose the same rows.
        for name in table if table.rows is not None else ():
            if np.shape(data[name])[:1] == (table.source_length,) and name not in problem.likelihood.entries:
                with contextlib.suppress(InputError):  # no function could read it
                    data[name] = table[name]
        learnt = problem.structure, problem.declared, problem.classes, problem.coding
        columns = table.frame_columns(problem.likelihood.entries)
        return cls(model, *learnt, columns, problem.rows is not None, data, problem.weights)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"data": None, "weights": None, "is_pickled": True}  # without its data, as a fit is

    def predict(self, values: np.ndarray, data: Any) -> Any:
        if self.model.predict is None:
            raise InputError("This model has no predict function. Give it one: Model(..., predict=...).")
        model, data = self._bind(data)
        return self._evaluate(self.model.predict, "predict", values, data, model.formulas)

    def derive(self, values: np.ndarray, function: Callable[[Any], Any]) -> Any:
        return self._evaluate(lambda params, _: function(params), "fn", values, {})

    def simulate(self, values: np.ndarray, data: Any, seed: int) -> dict[str, np.ndarray]:
        model, given = self._bind(data)
        params = self.structure.to_dict([batched(leaf) for leaf in self.structure.split(values)])
        entries = simulate(model, params, given, len(values), seed)
        drawn = {name: np.asarray(entry) for name, entry in entries.items() if isinstance(entry, Batched)}
        # A formula's outcome goes by its own name, on the fitted rows as on new ones.
        built = self.coding.parts if self.coding and data is None else ()
        return {(name in built and self.coding.source_of(name)) or name: entry for name, entry in drawn.items()}

    def log_likelihood(self, values: np.ndarray, data: Any) -> np.ndarray:
        """Through a problem, which codes the classes, and finds the rows inside a likelihood that sums them."""
        with runtime.precision(np.dtype(float)):
            problem = Request("MLE", *self._bind(data)).problem()
            if problem.rows is None:
                raise InputError("This log_likelihood returns a total, so it has no pointwise values.")
            traced = problem.likelihood
            weights: Any = self.weights if data is None else None

            def rows(params: Any, entries: Any) -> Any:
                leaves = jax.tree.leaves([params[name] for name in self.structure.trees])
                known = traced.known(leaves, [entries[name] for name in traced.entries], constants_of(traced))
                return weigh(traced.graph.evaluate(known)[0], weights)

            entries = {name: problem.table[name] for name in traced.entries}
            return np.asarray(self._evaluate(rows, "log_likelihood", values, entries))

    def _bind(self, data: Any) -> tuple[Model, Any]:
        """The model with the parameters, classes and coding that were sampled whatever rows it is given; and those."""
        if data is None and self.is_pickled:
            raise InputError("A posterior is pickled without its data, so pass data.")
        if count_members(data=data) is not None:
            raise InputError("A posterior takes one set of data at a time, not batched entries.")
        model = self.model
        hyper = {name: spec for name, spec in (model.hyper or {}).items() if name not in self.declared}
        classes = model.classes and dataclasses.replace(model.classes, values=np.asarray(self.classes).tolist())
        coding = None if data is None else self.coding
        model = dataclasses.replace(model, params=self.declared, hyper=hyper, classes=classes, formulas=coding)
        return model, self.data if data is None else in_fitted_order(self.columns, data)

    def _evaluate(
        self, function: Callable[..., Any], what: str, values: np.ndarray, data: Any, coding: Any = None
    ) -> Any:
        leaves = [batched(leaf) for leaf in self.structure.split(values)]
        with runtime.precision(np.dtype(float)):
            return evaluate(function, what, self.structure, leaves, data, coding)
