"""A model's functions at many draws of its parameters: predictions, simulations and pointwise log-likelihoods."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxprob.data.batched import Batched, batched, count_members
from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.inference.simulation import simulate
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.evaluation import evaluate
from jaxprob.objective.problem import Problem, constants_of
from jaxprob.objective.program import weigh
from jaxprob.parameters.structure import Structure
from jaxprob.results.fit import Fit


@dataclass(frozen=True, eq=False)
class Predictive:
    """Its methods take `values` of shape (draws, elements), and `data` or None for the rows that were sampled on."""

    model: Model | None
    structure: Structure
    declared: Mapping[str, Any]  # the specs of what was sampled
    classes: np.ndarray | None
    columns: dict[str, list[str]]  # of the entries that were frames
    has_rows: bool  # whether the likelihood gives a value per row
    data: Any
    weights: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, model: Model) -> "Predictive":
        table = problem.table
        # An entry that only `predict` or `simulate` reads must lose the same rows.
        data = problem.frozen()[1]
        if table.rows is not None:
            unread = [name for name in table if name not in problem.likelihood.entries and not table.is_setting(name)]
            data |= {name: table[name] for name in unread if np.shape(data[name])[:1] == (table.source_length,)}
        columns = table.frame_columns(problem.likelihood.entries)
        has_rows = problem.rows is not None
        return cls(
            model, problem.structure, problem.declared, problem.classes, columns, has_rows, data, problem.weights
        )

    def __getstate__(self) -> dict[str, Any]:
        """No data, as for a fit; and no model, if its functions do not pickle."""
        state = vars(self) | {"data": None, "weights": None}
        try:
            pickle.dumps(self.model)
        except (pickle.PicklingError, AttributeError, TypeError):
            state["model"] = None
        return state

    def predict(self, values: np.ndarray, data: Any) -> Any:
        if (predict := self._frozen().predict) is None:
            raise InputError("This model has no predict function. Give it one: Model(..., predict=...).")
        return self._evaluate(predict, "predict", values, self._prepare(data))

    def derive(self, values: np.ndarray, function: Callable[[Any], Any]) -> Any:
        return self._evaluate(lambda params, _: function(params), "fn", values, {})

    def simulate(self, values: np.ndarray, data: Any, seed: int) -> dict[str, np.ndarray]:
        params = self.structure.to_dict([batched(leaf) for leaf in self.structure.split(values)])
        drawn = simulate(self._frozen(), params, self._prepare(data), len(values), seed)
        return {name: np.asarray(entry) for name, entry in drawn.items() if isinstance(entry, Batched)}

    def log_likelihood(self, values: np.ndarray, data: Any) -> np.ndarray:
        """Through a problem, which codes the classes, and finds the rows inside a likelihood that sums them."""
        with runtime.precision(np.dtype(float)):
            problem = Request("MLE", self._frozen(), self._prepare(data)).problem()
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

    def _frozen(self) -> Model:
        """The model with the parameters and classes that were sampled, whatever rows it is given."""
        if (model := self.model) is None:
            raise InputError("This posterior's model could not be pickled with it. Use posterior.with_model(model).")
        hyper = {name: spec for name, spec in (model.hyper or {}).items() if name not in self.declared}
        coding = model.classes and dataclasses.replace(model.classes, values=np.asarray(self.classes).tolist())
        return dataclasses.replace(model, params=self.declared, hyper=hyper, classes=coding)

    def _prepare(self, data: Any) -> Any:
        if data is None and self.data is None:
            raise InputError("A posterior is pickled without its data, so pass data.")
        if count_members(data=data) is not None:
            raise InputError("A posterior takes one set of data at a time, not batched entries.")
        return self.data if data is None else Fit._in_fitted_order(self, data)  # type: ignore[arg-type]

    def _evaluate(self, function: Callable[..., Any], what: str, values: np.ndarray, data: Any) -> Any:
        with runtime.precision(np.dtype(float)):
            return evaluate(function, what, self.structure, [batched(v) for v in self.structure.split(values)], data)
