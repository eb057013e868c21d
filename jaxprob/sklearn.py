"""Any `Model` as a scikit-learn estimator."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas

from jaxprob import models, priors
from jaxprob.data.checks import to_weights
from jaxprob.data.classes import Classes
from jaxprob.data.entries import is_frame
from jaxprob.data.table import Table
from jaxprob.errors import InputError, name_some, require_choice
from jaxprob.estimate import map_estimate, mle_estimate
from jaxprob.extras import require
from jaxprob.formulas.syntax import is_lookup, label, parse
from jaxprob.marginal.driver import empirical_bayes
from jaxprob.model import Model, require_model
from jaxprob.solvers import Solver

require("sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_DRIVERS = {"MLE": mle_estimate, "MAP": map_estimate, "EB": empirical_bayes}
_FIXED = "fixed__"
_SPARSE = ("csr", "csc")


class _Estimator(BaseEstimator):
    def __init__(
        self,
        model: Model | None = None,
        *,
        estimator: str | None = None,
        fixed: Mapping[str, Any] | None = None,
        init: Mapping[str, Any] | None = None,
        solver: Solver | None = None,
        starts: int = 1,
        seed: int = 0,
        cov: str | None = "observed",
        dtype: Any = "float64",
    ) -> None:
        self.model, self.estimator, self.fixed, self.init, self.solver = model, estimator, fixed, init, solver
        self.starts, self.seed, self.cov, self.dtype = starts, seed, cov, dtype

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments and, if `deep`, each held value as `fixed__<name>`."""
        held = self.fixed if deep and isinstance(self.fixed, Mapping) else {}
        return {**super().get_params(deep), **{_FIXED + name: value for name, value in held.items()}}

    def set_params(self, **params: Any) -> Self:
        """Set arguments. `fixed__scale=0.1` sets one held value, so that a search can vary a hyperparameter."""
        for key in params:
            if key.startswith("model__"):
                name = _FIXED + key.rpartition("__")[2]
                raise InputError(f"A Model is immutable, so {key!r} cannot be set. For a hyperparameter, use {name!r}.")
        held = {key.removeprefix(_FIXED): params.pop(key) for key in list(params) if key.startswith(_FIXED)}
        super().set_params(**params)
        if held:
            self.fixed = {**(self.fixed or {}), **held}
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
        require_choice("estimator", self.estimator, (None, *_DRIVERS))
        if self.model is not None:
            require_model(self.model)
            if self.model.predict is None:
                raise InputError("An estimator needs a model that predicts. Give it Model(..., predict=...).")
        if self.model is None or self.model.formulas is None:
            X, y = validate_data(self, X, y, accept_sparse=_SPARSE, **options)
        else:  # the formulas check the columns that they read, which may hold text
            y = validate_data(self, y=y, **options)
            check_consistent_length(validate_data(self, _require_frame(X), skip_check_array=True), y)
        if sample_weight is None:
            return X, y, None
        weights = to_weights(sample_weight, Table({}), False, "sample_weight")
        if len(weights) != len(y):
            raise InputError(f"sample_weight has {len(weights)} values, but there are {len(y)} rows.")
        if not weights.any():
            raise InputError("Every sample_weight is zero, so there are no rows to fit.")
        return X, y, weights

    def _fit(self, model: Model, X: Any, y: np.ndarray, weights: np.ndarray | None) -> None:
        if hasattr(self, "feature_names_in_") and isinstance(X, np.ndarray):
            X = pandas.DataFrame(X, columns=self.feature_names_in_, copy=False)  # so that the names label `w`
        outcome = _outcome(model)
        data = {"X": X} if model.formulas is None else {name: X[name] for name in X.columns}
        driver = _DRIVERS[self.estimator or ("MLE" if model.log_prior is None else "MAP")]
        options = {name: getattr(self, name) for name in ("fixed", "init", "solver", "starts", "seed", "cov", "dtype")}
        fit = driver(model, data | {outcome: y}, weights=weights, **options)
        if fit.coding is not None and outcome in fit.coding.columns([name for name in fit.coding if name != "y"]):
            raise InputError(
                f"The formulas use the outcome {outcome!r} as a predictor. With a dot, write `. - {outcome}`."
            )
        self.fit_ = fit

    def _predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "fit_")
        if self.fit_.coding is None:
            data = {"X": validate_data(self, X, accept_sparse=_SPARSE, reset=False)}
        else:
            data = validate_data(self, _require_frame(X), skip_check_array=True, reset=False)
        return np.asarray(self.fit_.predict(data))

    def _linear_part(self) -> tuple[np.ndarray, np.ndarray]:
        """`w` and `b`, which is 0 if the model has none."""
        check_is_fitted(self, "fit_")
        w = self.fit_.params.get("w")
        if not isinstance(w, np.ndarray | np.generic):
            raise AttributeError("coef_ and intercept_ need a model with an array named 'w'. See fit_.params.")
        return np.atleast_1d(w), self.fit_.params.get("b", np.zeros(w.shape[1:]))


def _require_frame(X: Any) -> Any:
    if not is_frame(X):
        raise InputError(
            f"A model with formulas needs X to be a frame, not a {type(X).__name__}. In a Pipeline, call "
            'set_output(transform="pandas").'
        )
    return X


def _outcome(model: Model) -> str:
    """The name under which the model reads y: the one that its formulas give, or "y"."""
    texts = getattr(model.formulas, "formulas", model.formulas) or {}  # a fit's coding serves as formulas too
    for name, text in texts.items():
        if code := parse(text).codes[0] if name == "y" else parse(text).outcome:
            if not is_lookup(code):
                raise InputError(
                    f"The outcome must be a plain name, not {code}, so that predictions are on the scale of y. "
                    "Transform y first, or with TransformedTargetRegressor."
                )
            return label(code)
    return "y"


class Regressor(RegressorMixin, _Estimator):
    """A model that reads `data["X"]` and `data["y"]`, and whose `predict` gives one value per row.

    >>> from jaxprob.sklearn import Regressor
    >>> print(Regressor(fixed={"lam": 2.0}).fit([[0], [1], [2]], [0, 2, 4]).coef_.round(6))
    [1.]

    Args:
        model: by default `jp.models.ridge()`, which gives the coefficients of scikit-learn's `Ridge()`.
        estimator: "MLE", "MAP", or "EB" to learn the hyperparameters too. By default the MAP if the model has a prior.
        fixed: values to hold. A search varies one of them as `fixed__<name>`, with no new compilation.
        init, solver, starts, seed, cov, dtype: as for `jp.mle_estimate`.

    Attributes:
        fit_: the `Fit`, with standard errors and the summary.
        coef_: `w`, if the model has one.
        intercept_: `b`, if the model has a `w`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` holds frequencies: 3 is the row three times, and 0 deletes it."""
        checked = self._check(X, y, sample_weight, y_numeric=True)
        if self.model is not None and self.model.classes is not None:
            raise InputError("This model reads y as class labels. Use Classifier.")
        self._fit(self.model or models.ridge(), *checked)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The model's `predict` function at the estimate."""
        return self._predict(X)

    @property
    def coef_(self) -> np.ndarray:
        return self._linear_part()[0].T

    @property
    def intercept_(self) -> Any:
        return self._linear_part()[1][()]


class Classifier(ClassifierMixin, _Estimator):
    """A model that reads `data["X"]`, and class codes 0..C-1 in `data["y"]`.

    Its `predict` gives each row's probability of code 1 or, as an (n, C) matrix, of every code.

    Args:
        model: by default a logistic or a softmax regression with the prior `Normal(1.0)`, which gives the coefficients
            of scikit-learn's `LogisticRegression()`.
        estimator, fixed, init, solver, starts, seed, cov, dtype: as for `Regressor`.

    Attributes:
        classes_: the labels, sorted.
        fit_: the `Fit`, with standard errors and the summary.
        coef_: `w`, if the model has one, with a row for each class or one for the second of two.
        intercept_: `b`, for each of those rows.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` holds frequencies: 3 is the row three times, and 0 deletes it."""
        X, y, weights = self._check(X, y, sample_weight)
        check_classification_targets(y)
        self._fit(self._model_for(np.unique(y if weights is None else y[weights > 0])), X, y, weights)
        classes = np.sort(self.fit_.classes)
        self.classes_ = classes if y.dtype.kind == "U" else classes.astype(y.dtype)
        return self

    def _model_for(self, seen: np.ndarray) -> Model:
        is_binary, labels = len(seen) == 2, name_some(map(repr, seen.tolist()))
        usual = models.logistic_regression if is_binary else models.softmax_regression
        model = self.model or usual(prior=priors.Normal(1.0))
        if len(seen) < 2 and (model.classes is None or model.classes.values is None):
            raise InputError(f"A classifier needs at least two classes, but y has only one class: {labels}.")
        if model.classes is None:
            return dataclasses.replace(model, classes=Classes("y", count=2 if is_binary else None))
        if model.classes.count == 2 < len(seen):
            raise InputError(f"Only binary classification is supported by this model, but y has the classes {labels}.")
        return model

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probabilities, in the order of `classes_`."""
        found, count = self._predict(X), len(self.classes_)
        if found.shape[1:] in ((), (1,)) and count == 2:
            found = np.column_stack([1 - found, found])
        # The tolerance is that of sums in float32.
        if found.shape[1:] != (count,) or (found < 0).any() or (abs(found.sum(axis=1) - 1) > 1e-4).any():
            raise InputError(
                f"The model's predict must give probabilities: for these {count} classes, shape (n, {count}) with rows "
                f"that sum to 1{', or shape (n,) for the second class' * (count == 2)}."
            )
        return found[:, np.argsort(self.fit_.classes)]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    @property
    def coef_(self) -> np.ndarray:
        w = self._linear_part()[0]
        return self._by_class(w.reshape(len(w), -1).T)

    @property
    def intercept_(self) -> np.ndarray:
        return self._by_class(np.atleast_1d(self._linear_part()[1]))

    def _by_class(self, rows: np.ndarray) -> np.ndarray:
        """From the order of the model's codes, which `classes=` may have chosen, to that of `classes_`."""
        order = np.argsort(self.fit_.classes)
        if len(rows) == len(order):
            return rows[order]
        return -rows if order.tolist() == [1, 0] else rows

    def __sklearn_tags__(self) -> Any:
        tags, coding = super().__sklearn_tags__(), getattr(self.model, "classes", None)
        tags.classifier_tags.multi_class = coding is None or coding.count != 2
        return tags
