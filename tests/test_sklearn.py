"""The estimators, against scikit-learn's own checks and its own linear models."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from common import close, compilations, design, logistic_rows
from scipy import sparse
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import jaxprob as jp
from jaxprob import models
from jaxprob.sklearn import Classifier, Regressor

X, PREDICTOR, RANDOM = design(60, 3)
Y = PREDICTOR + RANDOM.normal(size=60)
WEIGHTS = RANDOM.integers(1, 4, 60)
TWO, THREE = np.where(Y > 0, "yes", "no"), np.array(["c", "a", "b"])[np.digitize(Y, [-0.5, 0.5])]
PRIOR = jp.priors.Normal(1.0)  # the default penalty of LogisticRegression
EXACT = {"solver": "newton-cg", "tol": 1e-10}
NEAR = 1e-6  # scikit-learn's line search stops at about this distance from the optimum


def by_hand(predict=lambda params, data: jax.nn.sigmoid(data["X"] @ params["w"] + params["b"])):
    return jp.Model(logistic_rows, {"w": jp.real(3), "b": jp.real()}, lambda p: -(p["w"] ** 2) / 2, predict=predict)


@parametrize_with_checks([Regressor(), Classifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Regressor(), Ridge()),
        (Regressor(models.linear_regression(intercept=False)), LinearRegression(fit_intercept=False)),
        (Regressor(models.lasso(), fixed={"lam": 40}), Lasso(20 / WEIGHTS.sum(), tol=1e-14)),
    ],
)
def test_regressors_match(ours, theirs):
    ours.fit(sparse.csr_array(X), Y, WEIGHTS), theirs.fit(X, Y, WEIGHTS)
    close(ours.coef_, theirs.coef_)
    close(ours.intercept_, theirs.intercept_)
    close(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (None, TWO),
        (None, THREE),
        (by_hand(), TWO),
        (models.logistic_regression(prior=PRIOR, classes=["yes", "no"]), TWO),
        (models.softmax_regression(prior=PRIOR, classes=["b", "c", "a"]), THREE),
    ],
)
def test_classifiers_match(model, y):
    ours, theirs = Classifier(model).fit(X, y, WEIGHTS), LogisticRegression(**EXACT).fit(X, y, WEIGHTS)
    assert ours.classes_.tolist() == theirs.classes_.tolist()
    assert (ours.coef_.shape, ours.intercept_.shape) == (theirs.coef_.shape, theirs.intercept_.shape)
    close(ours.coef_, theirs.coef_, NEAR)
    close(ours.predict_proba(X), theirs.predict_proba(X), NEAR)
    assert (ours.predict(X) == theirs.predict(X)).all()


def test_empirical_bayes_learns_the_penalty():
    estimator = Regressor(estimator="EB").fit(X, Y)
    assert estimator.fit_.params["lam"] == jp.empirical_bayes(models.ridge(), {"X": X, "y": Y}).params["lam"]
    close(estimator.predict(X), Ridge(float(estimator.fit_.params["lam"])).fit(X, Y).predict(X))


def test_a_class_with_no_weight_is_deleted():
    weighted, kept = Classifier().fit(X, THREE, THREE != "b"), THREE != "b"
    assert weighted.classes_.tolist() == ["a", "c"]
    close(weighted.predict_proba(X), Classifier().fit(X[kept], THREE[kept]).predict_proba(X))


def test_feature_names_label_the_fit():
    estimator = Classifier().fit(pd.DataFrame(X, columns=["age", "dose", "weight"]), TWO)
    assert estimator.fit_.labels == ["w[age]", "w[dose]", "w[weight]", "b"]
    assert "positive class is 'yes'" in estimator.fit_.summary()


@pytest.mark.parametrize("library", [pd, pl])
def test_formulas_read_the_columns_of_a_frame(library):
    frame, dummies = library.DataFrame({"x": X[:, 0], "g": THREE}), np.c_[X[:, 0], THREE == "b", THREE == "c"]
    ours, theirs = Regressor(models.ridge(formula="price ~ .")).fit(frame, Y), Ridge().fit(dummies, Y)
    close(ours.coef_, theirs.coef_)
    close(ours.predict(frame), theirs.predict(dummies))
    assert ours.feature_names_in_.tolist() == ["x", "g"]
    classifier = Classifier(models.logistic_regression("ill ~ x", prior=PRIOR)).fit(frame, TWO)
    close(classifier.coef_, LogisticRegression(**EXACT).fit(X[:, :1], TWO).coef_, NEAR)


def test_formulas_that_are_refused():
    frame, leaky = pd.DataFrame({"x": X[:, 0]}), dataclasses.replace(models.ridge(), formulas={"X": "~ . - 1"})
    for model, x, match in (
        (models.ridge(formula="y ~ x"), X, "needs X to be a frame"),
        (models.ridge(formula="exp(y) ~ x"), frame, "plain name"),
        (leaky, frame, "outcome 'y' as a predictor"),
    ):
        with pytest.raises(jp.InputError, match=match):
            Regressor(model).fit(x, Y)
    assert Regressor(dataclasses.replace(leaky, formulas={"X": "~ . - y - 1"})).fit(frame, Y).predict(frame).size == 60


def search(estimator, name, values, **options):
    grid = GridSearchCV(
        make_pipeline(StandardScaler(), estimator), {name: values}, cv=3, error_score="raise", **options
    )
    return grid.fit(X, Y).cv_results_["mean_test_score"]


def test_a_search_over_a_hyperparameter_compiles_nothing():
    model, scales = models.ridge(), [0.1, 10.0, 100.0]
    search(Regressor(model), "regressor__fixed__lam", [1.0])
    with compilations() as seen:
        scores = search(Regressor(model), "regressor__fixed__lam", scales)
    assert not seen
    close(scores, search(Ridge(), "ridge__alpha", scales))


def test_a_search_in_two_processes():
    scores = search(Regressor(models.ridge()), "regressor__fixed__lam", [0.1, 100.0], n_jobs=2)
    close(scores, search(Ridge(), "ridge__alpha", [0.1, 100.0]))


def test_setting_one_held_value_keeps_the_others_and_the_callers_dict():
    fixed = {"b": 0.0}
    estimator = Regressor().set_params(fixed__lam=2.0, fixed=fixed)
    assert (estimator.fixed, fixed) == ({"b": 0.0, "lam": 2.0}, {"b": 0.0})
    assert estimator.get_params()["fixed__lam"] == 2.0


def test_a_model_without_w_has_no_coef():
    model = jp.Model(
        lambda params, data: jp.logpdf.normal(data["y"], params["slope"] * data["X"][:, 0]),
        {"slope": jp.real()},
        predict=lambda params, data: params["slope"] * data["X"][:, 0],
    )
    estimator = Regressor(model).fit(X, Y)
    close(estimator.predict(X), X[:, 0] * (X[:, 0] @ Y) / (X[:, 0] @ X[:, 0]))
    assert not hasattr(estimator, "coef_")


def test_bad_input():
    for call, match in (
        (lambda: Regressor(models.ridge).fit(X, Y), "Call a built-in one"),
        (lambda: Regressor(by_hand(None)).fit(X, Y), "needs a model that predicts"),
        (lambda: Regressor(models.softmax_regression()).fit(X, Y), "Use Classifier"),
        (lambda: Regressor(estimator="mode").fit(X, Y), "estimator must be one of"),
        (lambda: Regressor().set_params(fixed__lamb=1).fit(X, Y), "Did you mean 'lam'"),
        (lambda: Regressor().set_params(model__lam=1), "use 'fixed__lam'"),
        (lambda: Regressor().fit(X, Y, -WEIGHTS), "sample_weight is -"),
        (lambda: Classifier().fit(X, TWO, TWO == "no"), "only one class: 'no'"),
        (lambda: Classifier(models.logistic_regression()).fit(X, THREE), "Only binary"),
        (lambda: Classifier(by_hand(lambda p, data: data["X"] @ p["w"])).fit(X, TWO).predict(X), "probabilities"),
    ):
        with pytest.raises(jp.InputError, match=match):
            call()


def test_extras_load_when_asked_for_and_are_named_when_missing():
    code = """
import sys, jaxprob as jp
print({"sklearn", "matplotlib"} & set(sys.modules))
sys.modules.update(sklearn=None, matplotlib=None)
for use in (lambda: jp.sklearn, lambda: jp.plots.traces({"mu": jp.real((1, 2)).init})):
    try:
        use()
    except ModuleNotFoundError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["set()", "'.[sklearn]'", "'.[plot]'"]
    assert jp.sklearn.Regressor is Regressor
