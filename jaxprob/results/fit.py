"""The result of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from jaxprob import plots
from jaxprob.data.entries import in_fitted_order
from jaxprob.errors import InputError, require_choice
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.evaluation import evaluate, linearise
from jaxprob.parameters.structure import Structure
from jaxprob.results.elements import FLAGS, NOT_IDENTIFIED, Elements
from jaxprob.results.summary import Summarised, Summary, summarise
from jaxprob.solvers.protocols import Outcome


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Summarised):
    """Estimates, their uncertainty, and whether to believe them. All arrays are NumPy, on the user's scale.

    Attributes:
        status: "converged", "max_steps", "unbounded", "non_finite" or "stalled".
        message: the status in words, with the parameters concerned and what to try.
        log_likelihood: with all constants.
        log_posterior: the log-likelihood plus the log-prior that was used.
        log_marginal_likelihood: after `empirical_bayes`, with the parameters in `integrated` integrated out.
        n_obs: rows used, or the sum of their weights.
        n_params: parameters estimated, less those that the data cannot tell apart.
        history: the objective, which is minus `log_posterior`, at each step.
        iterates: with `keep_iterates=True`, the parameters after each step.
        dropped: the numbers of the rows that `missing="drop"` left out.
        classes: the class labels in the order of their codes, for a model that has them.
        coding: what the model's formulas learnt from the fitted rows, with which `predict` codes new ones.
        starts: with `starts=k`, the fit from each start.
    """

    model: Model
    structure: Structure
    elements: Elements
    estimator: str  # "MLE", "MAP" or "EB"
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
    log_marginal_likelihood: Any = None
    integrated: tuple[str, ...] = ()
    coding: Any = None
    iterates: dict[str, Any] | None = None
    dropped: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    classes: np.ndarray | None = None
    starts: Sequence[Any] | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)  # of the entries that were frames
    profiler: Any = None  # refits the model with an element held; it refers to the data
    rows_key: Any = None  # tells fits to different rows apart
    point: Outcome | None = None  # the solver's own view of a single fit

    @property
    def converged(self) -> Any:
        """Whether the point was checked to be a local maximum, to within the tolerance in standard errors."""
        return self.status == "converged"

    @cached_property
    def params(self) -> dict[str, Any]:
        """The estimates by name, in declared order. Held values are included."""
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
    def _maximum(self) -> Any:
        return self.log_likelihood if self.log_marginal_likelihood is None else self.log_marginal_likelihood

    @property
    def aic(self) -> Any:
        """2 `n_params` - 2 `log_likelihood`; after `empirical_bayes`, with the marginal likelihood."""
        return 2 * self.n_params - 2 * self._maximum

    @property
    def bic(self) -> Any:
        """As `aic`, with log(`n_obs`) for each parameter in place of 2."""
        return np.log(np.where(self.n_obs, self.n_obs, np.nan)) * self.n_params - 2 * self._maximum

    def confint(
        self, level: float = 0.95, method: str = "wald", names: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Intervals, as arrays with a last axis of (lower, upper). `names` may hold names or element labels.

        "wald" is the estimate plus or minus a multiple of its standard error. "profile" inverts the likelihood-ratio
        test, so it also works on a bound, and has an infinite end where the data set no limit.
        """
        found = {
            name: self._find(name) for name in ([names] if isinstance(names, str) else names or self.structure.trees)
        }
        ends = self._interval_ends(level, method, np.unique(np.concatenate([np.zeros(0, int), *found.values()])))
        intervals = self.structure.unflatten(ends, axis=-2)
        return {
            name: intervals[name] if name in intervals else ends[..., at.squeeze(), :] for name, at in found.items()
        }

    def _interval_ends(self, level: float, method: str, wanted: np.ndarray) -> np.ndarray:
        require_choice("method", method, ("wald", "profile"))
        if method == "wald":
            return self.elements.wald(normal_quantile(level))
        ends = np.full((*self.elements.values.shape, 2), np.nan)
        ends[..., wanted, :] = self._profiler.intervals(self, wanted, normal_quantile(level))
        return ends

    def profile(self, name: str, values: Any = None) -> Any:
        """The profile of one element: a `Profile` with its `values`, and the `log_posterior` with the rest maximised.

        By default the values span the 99.9% interval.
        """
        return self._profiler.curve(self, self._find(name), values)

    @property
    def _profiler(self) -> Any:
        if self.profiler is None:
            raise InputError("A profile refits the model, and this result does not have the data. Fit it again.")
        return self.profiler

    def _find(self, name: str) -> np.ndarray:
        """The positions of a parameter's elements, or of one element."""
        at = [np.arange(leaf.elements.start, leaf.elements.stop) for leaf in self.structure.leaves]
        return np.concatenate([
            at[i] if element is None else at[i].reshape(self.structure.leaves[i].spec.shape)[element][None]
            for i, element, _ in self.structure.assign(name, 0, "names")
        ])  # fmt: skip

    def save(self, path: Any) -> None:
        """Write a small file for `jp.load`, with no training data and no pickle. An old file is replaced whole."""
        from jaxprob.interop.saved_fits import save  # which imports this module

        save(self, path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"profiler": None}  # it refers to the data

    @property
    def _leaves(self) -> list[Any]:
        return self.structure.split(self.elements.values)

    def derive(self, fn: Callable[[Any], Any]) -> tuple[Any, Any]:
        """`fn(params)` and its standard error by the delta method; NaN unless the data determine `fn`."""
        with runtime.precision(self.elements.values.dtype):
            values, jacobians, _ = linearise(lambda params, _: fn(params), "fn", self.structure, self._leaves, {})
            return values, jax.tree.map(self._propagate, jacobians)

    def _propagate(self, jacobian: np.ndarray) -> np.ndarray:
        return self.elements.propagate(jacobian)

    def predict_interval(self, data: Any, level: float = 0.95) -> Any:
        """Intervals for `predict(data)`, with a last axis of (lower, upper), by the delta method.

        They cover the mean response, not a new observation. Predictions that all lie in (0, 1) get theirs on the logit
        scale and other positive ones on the log scale, unless they are linear in the parameters.
        """
        reach, predict = normal_quantile(level), self._predictor
        with runtime.precision(self.elements.values.dtype):
            values, jacobians, is_linear = linearise(
                predict, "predict", self.structure, self._leaves, in_fitted_order(self.columns, data), self.coding
            )
            errors = jax.tree.map(self._propagate, jacobians)
            return jax.tree.map(lambda value, error: _band(value, reach * error, is_linear), values, errors)

    @property
    def _predictor(self) -> Callable[[Any, Any], Any]:
        if self.model.predict is None:
            raise InputError("This model has no predict function. Give it one: Model(..., predict=...).")
        return self.model.predict

    def predict(self, data: Any) -> Any:
        """The model's `predict` function at the estimate, as NumPy."""
        with runtime.precision(self.elements.values.dtype):
            return evaluate(
                self._predictor,
                "predict",
                self.structure,
                self._leaves,
                in_fitted_order(self.columns, data),
                self.coding,
            )

    def summary(self, level: float = 0.95) -> Summary:
        """A table to read: text that a notebook or a prompt shows without `print`."""
        return summarise(self, level, normal_quantile(level))

    def plot(self, names: str | Sequence[str] | None = None, **options: Any) -> Any:
        """The estimates with their intervals, by `jp.plots.estimates`."""
        return plots.estimates(self, names, **options)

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


def _band(value: np.ndarray, half: np.ndarray, is_linear: bool) -> np.ndarray:
    value, steps = value[..., None], half[..., None] * np.array([-1, 1])
    if is_linear or not (value > 0).all():
        return np.asarray(value + steps)
    if (value < 1).all():
        return np.asarray(value / (value + (1 - value) * np.exp(-steps / (value * (1 - value)))))
    return np.asarray(value * np.exp(steps / value))


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return NormalDist().inv_cdf((1 + level) / 2)
