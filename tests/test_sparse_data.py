"""SciPy sparse matrices give the dense answer, and are never made dense for a product."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import close, flat, logistic, same_fit
from scipy import sparse
from scipy.special import expit

import jaxprob as jp
from jaxprob import logpdf, models, priors, solvers


def sparse_data(rows, columns, density, seed=0):
    random = np.random.default_rng(seed)
    x = sparse.random_array(
        (rows, columns), density=density, rng=random, format="csr", data_sampler=random.standard_normal
    )
    predictor = x @ random.normal(size=columns) / np.sqrt(density * columns)
    return {"X": x, "y": 1 * (random.random(rows) < expit(predictor))}


DATA = sparse_data(1500, 70, 0.1) | {"Z": np.random.default_rng(1).normal(size=(1500, 2))}
DENSE = DATA | {"X": DATA["X"].toarray()}


@pytest.fixture(autouse=True)
def never_dense(monkeypatch):
    monkeypatch.setattr("jaxprob.data.sparse.MAX_DENSIFIED", 0)


def two_predictors(p, data):
    mean, spread = p["scale"] * p["w"] @ data["X"].T + p["b"], jnp.exp(data["Z"] @ p["v"])
    return logpdf.student_t(data["y"] + data["Z"][:, 0], 5.0, mean, p["sigma"] * spread)


def lagged(p, data):
    predictor = jax.vmap(lambda row: row @ p["w"])(data["X"]) + p["b"]
    return logpdf.bernoulli_logit(data["y"], predictor + jnp.roll(predictor, 1) / 3)


SPECS = {"w": jp.real(70), "b": jp.real()}
CASES = {
    "logistic": (models.logistic_regression(), {}),
    "weights and clusters": (logistic(70), {"weights": np.arange(1500) % 3, "cluster": np.arange(1500) // 5}),
    "softmax": (models.softmax_regression(prior=priors.Normal(), standardize=True), {}),
    "lasso": (models.lasso(9.0), {}),
    "two predictors": (
        jp.Model(two_predictors, SPECS | {"v": jp.real(2), "sigma": jp.positive()}, hyper={"scale": 2.0}),
        {},
    ),
    "dependent rows": (jp.Model(lagged, SPECS), {}),
    "lbfgs": (logistic(70), {"solver": solvers.LBFGS()}),
    "sgd": (logistic(70), {"solver": solvers.SGD(0.5, 16, tol=None, max_steps=300)}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_dense_answer(name):
    model, options = CASES[name]
    same_fit(*(jp.map_estimate(model, data, **options) for data in (DATA, DENSE)))


@pytest.mark.parametrize("form", [sparse.csc_matrix, sparse.coo_array, lambda x: sparse.lil_array(x, dtype="float32")])
def test_any_format_and_prediction(form):
    data = DATA | {"X": form(np.sign(DENSE["X"]))}
    fit = jp.mle_estimate(models.logistic_regression(), data)
    close(fit.predict(data), expit(np.sign(DENSE["X"]) @ fit.params["w"] + fit.params["b"]))


def test_a_path_and_a_batch():
    model = models.logistic_regression(prior=priors.Laplace())
    close(*(flat(jp.path(model, data, "scale", np.geomspace(0.05, 2, 8)).params) for data in (DATA, DENSE)), 1e-7)
    ys = {"y": jp.batched([DATA["y"], DATA["y"][::-1]])}
    close(*(jp.mle_estimate(logistic(70), data | ys).stderr["w"] for data in (DATA, DENSE)), 1e-6)


def test_cross_validation_with_a_column_far_from_zero():
    x = sparse.hstack([DATA["X"][:, :9], 1.7e7 + 10 * DATA["Z"][:, :1]])
    model = models.logistic_regression(prior=priors.Normal(), standardize=True)
    close(*(jp.cross_validate(model, DATA | {"X": one}, "scale", [0.02], 2).mean for one in (x, x.toarray())), 1e-7)


def test_more_columns_than_a_hessian_may_have():
    data = sparse_data(20_000, 6000, 0.002)
    fit = jp.map_estimate(models.logistic_regression(prior=priors.Normal()), data)
    residual = data["y"] - fit.predict(data)
    close(np.append(residual @ data["X"] - fit.params["w"], residual.sum()), 0, 1e-6)
    with pytest.raises(jp.InputError, match="at most 4,000 parameters"):
        jp.mle_estimate(models.logistic_regression(), data, cov="sandwich")


def test_a_factor_with_many_levels():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(4000) % 400, "x": random.normal(size=4000)})
    table["y"] = table.x + random.normal(size=400)[table.g] + random.normal(size=4000)
    fit = jp.mle_estimate(models.linear_regression("y ~ x + C(g)"), table)
    x, y = (table[name] - table.groupby("g")[name].transform("mean") for name in "xy")
    at = fit.labels.index("w[x]")
    close([fit.params["w"][at], fit.stderr["w"][at]], [x @ y / (x @ x), fit.params["sigma"] / np.sqrt(x @ x)])
    with pytest.raises(jp.InputError, match=r"C\(id\) has 4,000 levels in 4,000 rows"):
        jp.mle_estimate(models.linear_regression("y ~ C(id)"), table.assign(id=range(4000)))


def test_missing_values():
    x = DATA["X"].copy()
    x.data[x.indptr[7]] = np.nan
    with pytest.raises(
        jp.InputError, match=rf"data\['X'\] is missing \(NaN\) in row 7, column {x.indices[x.indptr[7]]}"
    ):
        jp.mle_estimate(logistic(70), DATA | {"X": x})
    fit = jp.mle_estimate(logistic(70), DATA | {"X": x}, missing="drop")
    same_fit(fit, jp.mle_estimate(logistic(70), DENSE, weights=np.arange(1500) != 7))


def test_other_uses_need_a_dense_matrix(monkeypatch):
    model = jp.Model(lambda p, data: logpdf.bernoulli_logit(data["y"], jnp.tanh(data["X"]) @ p["w"] + p["b"]), SPECS)
    with pytest.raises(jp.InputError, match=r"too large to make dense.*the tanh in log_likelihood"):
        jp.mle_estimate(model, DATA)
    monkeypatch.undo()
    same_fit(jp.mle_estimate(model, DATA), jp.mle_estimate(model, DENSE))
