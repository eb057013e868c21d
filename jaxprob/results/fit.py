"""The result of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError, require_choice, suggest
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.evaluation import evaluate, linearise
from jaxprob.parameters.structure import Structure
from jaxprob.results.elements import FLAGS, NOT_IDENTIFIED, Elements
from jaxprob.results.summary import Summary, summarise
from jaxprob.solvers.protocols import Outcome


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """Estimates, their uncertainty, and whether to believe them. All arrays are NumPy, on the user's scale.

    Attributes:
        status: "converged", "max_steps", "unbounded", "non_finite" or "stalled".
        message: the status in words, with the parameters concerned and what to try.
        log_likelihood: with all constants.
        log_posterior: the log-likelihood plus the log-prior that was used.
        n_obs: rows used, or the sum of their weights.
        n_params: parameters estimated, less those that the data cannot tell apart.
        history: the objective, which is minus `log_posterior`, at each step.
        iterates: with `keep_iterates=True`, the parameters after each step.
        dropped: the numbers of the rows that `missing="drop"` left out.
        classes: the class labels in the order of their codes, for a model that has them.
        starts: with `starts=k`, the fit from each start.
    """

    model: Model
    structure: Structure
    elements: Elements
    estimator: str  # "MLE" or "MAP"
    solver: str
    cov: str | None  # "observed", "sandwich" or "clustered"
    status: Any  # these are numbers or text in one fit, and arrays in a batch
    message: Any
    log_likelihood: Any
    log_posterior: Any
    n_obs: Any
    n_params: Any
    steps: Any
    history: np.ndarray
    iterates: dict[str, Any] | None = None
    dropped: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    classes: np.ndarray | None = None
    starts: Sequence[Any] | None = None
    point: Outcome | None = None  # the solver's own view of a single fit

    @property
    def converged(self) -> Any:
        """Whether the point was checked to be a local maximum, to within the tolerance in standard errors."""
        return self.status == "converged"

    @cached_property
    def params(self) -> dict[str, Any]:
        return self.structure.unflatten(self.elements.values.copy())

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """0 for a held value; NaN for a flagged one, and where there is no valid Hessian."""
        return self.structure.unflatten(self.elements.stderr)

    @cached_property
    def flags(self) -> dict[str, Any]:
        """For each element: "", "fixed", "at_bound", "zero", "unbounded" or "not_identified"."""
        return self.structure.unflatten(FLAGS[self.elements.flags])

    @cached_property
    def pvalues(self) -> dict[str, Any]:
        """Of the two-sided Wald test that an element is 0."""
        return self.structure.unflatten(self.elements.pvalues)

    @cached_property
    def labels(self) -> list[str]:
        """The names of the estimated elements, in the order of `covariance`."""
        return [self.structure.labels[i] for i in np.flatnonzero(self.elements.estimated)]

    @cached_property
    def covariance(self) -> np.ndarray | None:
        """Over the estimated elements. None if it was skipped, or is not valid at this point."""
        return self.elements.covariance

    @property
    def aic(self) -> Any:
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> Any:
        return np.log(np.where(self.n_obs, self.n_obs, np.nan)) * self.n_params - 2 * self.log_likelihood

    def confint(
        self, level: float = 0.95, method: str = "wald", names: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Intervals, as arrays with a last axis of (lower, upper). `names` may hold names or element labels."""
        ends = self._interval_ends(level, method)
        intervals = self.structure.unflatten(ends, axis=-2)
        if names is None:
            return intervals
        chosen = {}
        for name in [names] if isinstance(names, str) else names:
            if name not in intervals and name not in self.structure.labels:
                raise InputError(f"The fit has no parameter {name!r}. {suggest(name, intervals)}")
            chosen[name] = intervals[name] if name in intervals else ends[..., self.structure.labels.index(name), :]
        return chosen

    def _interval_ends(self, level: float, method: str) -> np.ndarray:
        require_choice("method", method, ("wald",))
        return self.elements.wald(normal_quantile(level))

    @property
    def _leaves(self) -> list[Any]:
        return self.structure.split(self.elements.values)

    def derive(self, fn: Callable[[Any], Any]) -> tuple[Any, Any]:
        """`fn(params)` and its standard error by the delta method; NaN unless the data determine `fn`."""
        with runtime.precision(self.elements.values.dtype):
            values, jacobians = linearise(fn, self.structure, self._leaves)
            return values, jax.tree.map(self._propagate, jacobians)

    def _propagate(self, jacobian: np.ndarray) -> np.ndarray:
        return self.elements.propagate(jacobian)

    def predict(self, data: Any) -> Any:
        """The model's `predict` function at the estimate, as NumPy."""
        if self.model.predict is None:
            raise InputError("This model has no predict function. Give it one: Model(..., predict=...).")
        with runtime.precision(self.elements.values.dtype):
            return evaluate(self.model.predict, "predict", self.structure, self._leaves, data)

    def summary(self, level: float = 0.95) -> Summary:
        """A table to read: text that a notebook or a prompt shows without `print`."""
        return summarise(self, level, normal_quantile(level))

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row per element, indexed by label."""
        import pandas

        return pandas.DataFrame(self._columns(level), index=pandas.Index(self.structure.labels, name="parameter"))

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        elements, ends = self.elements, self.elements.wald(normal_quantile(level))
        columns = {"estimate": elements.values, "stderr": elements.stderr, "lower": ends[..., 0], "upper": ends[..., 1]}
        return columns | {"pvalue": elements.pvalues, "flag": FLAGS.astype(object)[elements.flags]}

    def trouble(self) -> str:
        """The message, if the fit did not converge or has a parameter that is not identified; else ""."""
        return "" if self.converged and not (self.elements.flags == NOT_IDENTIFIED).any() else str(self.message)

    def __repr__(self) -> str:
        return str(self.summary())


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return NormalDist().inv_cdf((1 + level) / 2)
