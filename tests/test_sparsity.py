"""L1 priors: exact zeros, paths and cross-validation."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import statsmodels.api as sm
from common import close, compilations, design, flat, logistic, logistic_data, probit
from scipy import integrate, special, stats
from sklearn import linear_model

import jaxprob as jp
from jaxprob import logpdf, models, priors
from jaxprob.solvers import GD, LBFGS, SGD

TIGHT = {"tol": 1e-14, "max_iter": 1_000_000}


def linear_data(n, d, seed=0):
    x, _, random = design(n, d, seed)
    return {"X": x, "y": x[:, :5] @ [2, -1, 0.5, 1, -2] + 3 + random.normal(size=n)}


def table(name, outcome, *dropped):
    frame = pd.read_csv(reference.path(f"tables/{name}.csv")).replace({"Present": 1, "Absent": 0})
    return {"X": frame.drop(columns=[outcome, *dropped]).to_numpy(float), "y": frame[outcome].to_numpy(float)}


def l1_logistic(data, strength, ratio=1.0):
    """Later versions of scikit-learn rename C, which is 1 / strength."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        options = {"solver": "saga", "l1_ratio": ratio, "tol": 1e-12, "max_iter": 200_000, "random_state": 0}
        return linear_model.LogisticRegression(C=1 / strength, **options).fit(data["X"], data["y"])


def same_as(fit, other):
    assert fit.converged
    assert np.array_equal(fit.params["w"] == 0, other.coef_.ravel() == 0)
    assert np.array_equal(fit.flags["w"] == "zero", fit.params["w"] == 0)
    close(flat(fit.params, "w", "b"), np.append(other.coef_, other.intercept_), 1e-6)


def standard(data):
    return {**data, "X": (data["X"] - data["X"].mean(axis=0)) / data["X"].std(axis=0)}


DESIGNS = {
    "prostate": lambda: table("prostate", "lpsa", "train"),
    "wide": lambda: linear_data(40, 300),
    "tall": lambda: linear_data(9000, 70),
}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("alpha", [0.01, 0.3])
def test_lasso_and_elastic_net(name, alpha):
    data = DESIGNS[name]()
    n = len(data["y"])
    same_as(jp.map_estimate(models.lasso(2 * n * alpha), data), linear_model.Lasso(alpha, **TIGHT).fit(*data.values()))
    model = models.linear_regression(prior=priors.ElasticNet(0.7 * n * alpha, 0.3 * n * alpha))
    same_as(
        jp.map_estimate(model, data, fixed={"sigma": 1}),
        linear_model.ElasticNet(alpha, l1_ratio=0.7, **TIGHT).fit(*data.values()),
    )


@pytest.mark.parametrize("make", [lambda: standard(table("SAheart", "chd")), lambda: logistic_data(50, 100)])
def test_logistic(make):
    data = make()
    same_as(jp.map_estimate(models.logistic_regression(prior=priors.Laplace(1 / 3)), data), l1_logistic(data, 3))
    same_as(
        jp.map_estimate(models.logistic_regression(prior=priors.ElasticNet(3, 1)), data), l1_logistic(data, 4, 0.75)
    )


def test_the_other_rows_of_the_conversion_table():
    data, lam = linear_data(60, 6), 2.0
    x, y = data.values()
    close(jp.map_estimate(models.ridge(lam), data).params["w"], linear_model.Ridge(lam).fit(x, y).coef_)
    for model, options in (
        (
            models.lasso,
            {
                "alpha": lam / 120,
                "L1_wt": 1,
                "cnvrg_tol": 1e-13,
                "maxiter": 999,
                "start_params": np.linalg.lstsq(x, y)[0],
            },
        ),
        (models.ridge, {"alpha": lam / 60, "L1_wt": 0}),
    ):
        close(
            jp.map_estimate(model(lam, intercept=False), data).params["w"],
            sm.OLS(y, x).fit_regularized(**options).params,
            1e-6,
        )
    data = logistic_data(80, 4)
    close(
        jp.map_estimate(models.logistic_regression(prior=priors.Normal(0.5)), data).params["w"],
        l1_logistic(data, 4, 0).coef_[0],
        1e-6,
    )
    other = sm.Logit(data["y"], data["X"]).fit_regularized(alpha=2, acc=1e-14, disp=0, maxiter=9999)
    close(
        jp.map_estimate(models.logistic_regression(prior=priors.Laplace(0.5), intercept=False), data).params["w"],
        other.params,
        1e-5,
    )


def test_softmax_and_repeated_columns_reach_the_same_objective():
    x, _, random = design(120, 6)
    data = {"X": x, "y": np.argmax(x @ random.normal(size=(6, 3)) + random.gumbel(size=(120, 3)), axis=1)}
    fit, other = jp.map_estimate(models.softmax_regression(prior=priors.Laplace(0.25)), data), l1_logistic(data, 4)
    expected = np.log(other.predict_proba(x)[np.arange(120), data["y"]]).sum() - 4 * abs(other.coef_).sum()
    close(fit.log_likelihood - 4 * abs(fit.params["w"]).sum(), expected, 1e-9)

    data = linear_data(50, 6)
    single = jp.map_estimate(models.lasso(10), data).params["w"]
    with warnings.catch_warnings(action="ignore", category=jp.FitWarning):
        twice = jp.map_estimate(models.lasso(10), {**data, "X": np.tile(data["X"], 2)})
    assert twice.converged
    close(twice.params["w"].reshape(2, 6).sum(axis=0), single)
    close(abs(twice.params["w"]).sum(), abs(single).sum())


@pytest.mark.parametrize(
    "log_prior",
    [
        lambda p: logpdf.laplace(p["w"], 0, 1),
        lambda p: -jnp.abs(p["w"]).sum(),
        lambda p: -jnp.maximum(p["w"], -p["w"]),
        lambda p: -jnp.linalg.norm(p["w"], 1),
    ],
)
def test_soft_thresholding_however_it_is_written(log_prior):
    fit = jp.map_estimate(
        jp.Model(lambda p, d: logpdf.normal(d["y"], p["w"]), {"w": jp.real(3)}, log_prior), {"y": [3, 0.5, -2]}
    )
    close(fit.params["w"], [2, 0, -1], 1e-14)
    assert (fit.params["w"][1], np.isnan(fit.stderr["w"]).tolist()) == (0, [False, True, False])
    assert "conditional on" in fit.summary()


def test_weights_bounds_and_held_elements():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["w"]),
        {"w": jp.interval(-1, 9, 5)},
        lambda p: -np.array([0, 1, 2, 1, 1]) * abs(p["w"]),
    )
    fit = jp.map_estimate(model, {"y": [0.1, 3, 1.5, -5, 0]}, fixed={"w[4]": 2})
    close(fit.params["w"], [0.1, 2, 0, -1, 2])
    assert list(fit.flags["w"]) == ["", "", "zero", "at_bound", "fixed"]


def test_a_separated_sample():
    data = {"X": [[1, 4], [2, 1], [3, 3], [4, 2]], "y": [0, 0, 1, 1]}
    close(
        flat(jp.map_estimate(models.logistic_regression(prior=priors.Laplace(2.5)), data).params, "b", "w"),
        [-5.226119, 2.024222, 0.075293],
        1e-6,
    )


def cox(params, data):  # rows are sorted by falling time
    predictor = data["X"] @ params["w"]
    return data["event"] * (predictor - jax.lax.cumlogsumexp(predictor))


def weibull(params, data):
    z = params["shape"] * (jnp.log(data["time"]) - data["X"] @ params["w"] - params["b"])
    return data["event"] * (jnp.log(params["shape"]) + z) - jnp.exp(z)


@pytest.mark.parametrize("d", [8, 150])
@pytest.mark.parametrize(
    ("rows", "others"),
    [(probit(1).log_likelihood, {"b": 0.0}), (weibull, {"b": 0.0, "shape": jp.positive()}), (cox, {})],
)
def test_optimality_for_other_likelihoods(rows, others, d):
    x, predictor, random = design(120, d)
    weight = 16 if d < 120 or rows is not weibull else 24  # any less, and a wide Weibull fit runs to an exact one
    time = np.exp(predictor) * random.weibull(1.5, 120)
    order = np.argsort(-time)
    data = {"X": x[order], "time": time[order], "event": 1.0 * (random.random(120) < 0.7), "y": 1.0 * (time[order] > 1)}
    fit = jp.map_estimate(
        jp.Model(rows, {"w": jp.real(d), **others}, lambda p: logpdf.laplace(p["w"], 0, 1 / weight)), data
    )
    with jax.enable_x64(True):
        slopes = jax.device_get(jax.grad(lambda params: rows(params, data).sum())(fit.params))
    active = fit.params["w"] != 0
    assert 0 < active.sum() < d
    close(slopes["w"][active], weight * np.sign(fit.params["w"][active]), 1e-7)
    assert (abs(slopes["w"][~active]) <= weight).all()
    close([slopes[name] for name in others], 0, 1e-6)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (lambda w: jnp.sqrt(w @ w), [2.4, 3.2]),
        (lambda w: 9 * jnp.sqrt(w @ w), [0, 0]),
        (lambda w: abs(w[0] - w[1]), [3.5, 3.5]),
        (lambda w: abs(w[0] - w[1]) + abs(w).sum(), [2.5, 2.5]),
    ],
)
def test_other_kinks_are_right_or_not_converged(penalty, expected):
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], p["w"]), {"w": jp.real(2)}, lambda p: -penalty(p["w"]))
    with warnings.catch_warnings(action="ignore", category=jp.FitWarning):
        fit = jp.map_estimate(model, {"y": [3.0, 4.0]})
    assert fit.converged or expected == [0, 0]
    close(fit.params["w"], expected, 1e-6)
    assert "zero" not in fit.flags["w"]


def test_proximal_steps():
    data = linear_data(50, 6)
    x, y = data.values()
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], d["X"] @ p["w"]), {"w": jp.real(6)}, lambda p: -30 * abs(p["w"])
    )
    indices = np.random.default_rng(0).integers(0, 50, (40, 5))
    for solver, batches in (
        (GD(0.1, tol=None, max_steps=40), [np.arange(50)] * 40),
        (SGD(0.1, average=False, indices=indices, tol=None), indices),
    ):
        w = np.zeros(6)
        for rows in batches:
            w = w - 0.1 * x[rows].T @ (x[rows] @ w - y[rows]) / len(rows)
            w = np.sign(w) * np.maximum(abs(w) - 0.1 * 30 / 50, 0)
        close(jp.map_estimate(model, data, solver=solver).params["w"], w, 1e-12)
    best = jp.map_estimate(model, data).params["w"]
    for solver in (GD(0.1), GD(), SGD(), LBFGS()):
        w = jp.map_estimate(model, data, solver=solver).params["w"]
        close(w, best, max(solver.tol, 1e-7))
        assert np.array_equal(w == 0, best == 0)


def test_a_likelihood_with_kinks_that_cancel_keeps_exact_zeros():
    def rows(params, data):
        predictor = data["X"] @ params["w"] + params["b"]
        return data["y"] * predictor - jnp.maximum(predictor, 0) - jnp.log1p(jnp.exp(-abs(predictor)))

    data = logistic_data(50, 100)
    model = jp.Model(rows, {"w": jp.real(100), "b": 0.1}, lambda params: -abs(params["w"]) / 3)
    same_as(jp.map_estimate(model, data), l1_logistic(data, 1 / 3))


def test_batches():
    data, lams = linear_data(30, 8), [1.0, 20.0, 1e4]
    fits = jp.map_estimate(models.lasso(), data, fixed={"lam": jp.batched(lams)})
    for fit, lam in zip(fits, lams, strict=True):
        same_as(fit, linear_model.Lasso(lam / 60, **TIGHT).fit(*data.values()))


def test_standardize():
    data, weights = logistic_data(90, 4, raw=True), 1 + np.arange(90) % 3
    repeated = {name: np.repeat(values, weights, axis=0) for name, values in data.items()}
    fit = jp.map_estimate(
        models.logistic_regression(prior=priors.Laplace(0.2), standardize=True), data, weights=weights
    )
    expected = jp.map_estimate(models.logistic_regression(prior=priors.Laplace(0.2)), standard(repeated))
    close(fit.params["w"] * repeated["X"].std(axis=0), expected.params["w"])
    close(fit.predict(repeated), expected.predict(standard(repeated)))


@pytest.mark.parametrize(("l1", "l2"), [(2, 3), (0, 3), (2, 0), (50, 1e-4)])
def test_the_elastic_net_is_a_density(l1, l2):
    with jax.enable_x64(True):
        density = jax.jit(lambda w: jnp.exp(priors.ElasticNet(l1, l2).log_density(w, {"l1": l1, "l2": l2})))
        close(2 * integrate.quad(density, 0, np.inf)[0], 1)


@pytest.mark.parametrize(("n", "d"), [(80, 10), (30, 200)])
def test_a_lasso_path(n, d):
    data = linear_data(n, d)
    fit = jp.path(models.lasso(), data, "lam")
    x, y = data["X"] - data["X"].mean(axis=0), data["y"] - data["y"].mean()
    close(fit.values[0], 2 * abs(x.T @ y).max())
    assert not fit.params["w"][0].any()
    assert fit.params["w"][1].any()
    close(fit.params["lam"], fit.values)
    close(fit.params["w"].T, linear_model.lasso_path(x, y, alphas=fit.values / (2 * n), **TIGHT)[1], 1e-6)
    assert "100 values, 100 converged" in fit.summary()
    with compilations() as seen:
        jp.path(models.lasso(), linear_data(n, d, seed=1), "lam")
    assert not seen


def test_a_path_over_a_scale_in_any_order():
    data, model = logistic_data(60, 90), models.logistic_regression(prior=priors.Laplace())
    fit = jp.path(model, data, "scale")
    close(1 / fit.values[0], abs(data["X"].T @ (data["y"] - data["y"].mean())).max())
    assert (np.diff(fit.values) > 0).all()
    shuffled = jp.path(model, data, "scale", fit.values[[70, 5, 40]], cov="observed")
    for member, i in zip(shuffled, (70, 5, 40), strict=True):
        single = jp.map_estimate(model, data, fixed={"scale": fit.values[i]})
        close([member.params["w"], fit.params["w"][i]], [single.params["w"]] * 2, 1e-6)
        np.testing.assert_allclose(member.stderr["w"], single.stderr["w"], 1e-5)


def test_a_sweep_of_prior_sensitivity():
    fit = jp.path(models.bernoulli(priors.Beta(2, 2)), {"y": [1, 1, 0]}, "a", [1, 2, 10])
    close(fit.params["p"], np.array([2, 3, 11]) / [4, 5, 13])
    data = linear_data(30, 5)
    fit = jp.path(models.ridge(), data, "lam")
    close(fit.params["w"][60], linear_model.Ridge(fit.values[60]).fit(*data.values()).coef_)
    assert np.isfinite(fit.stderr["w"]).all()
    with pytest.raises(jp.InputError, match="Did you mean 'lam'"):
        jp.path(models.ridge(), data, "lamb")


def test_cross_validation_by_hand():
    data, folds, values = linear_data(47, 12), np.arange(47) % 4, [100.0, 30.0, 10.0, 1.0]
    model = models.lasso(standardize=True)
    result = jp.cross_validate(model, data, "lam", values, folds)
    held_out = np.empty((47, 4))
    for fold in range(4):
        train, test = ({name: rows[mask] for name, rows in data.items()} for mask in (folds != fold, folds == fold))
        for j, lam in enumerate(values):
            fit = jp.map_estimate(model, train, fixed={"lam": lam})
            held_out[folds == fold, j] = stats.norm.logpdf(test["y"], fit.predict(test), fit.params["sigma"])
    close(result.mean, held_out.mean(axis=0), 1e-7)
    best = np.argmax(result.mean)
    assert (result.best, result.one_se) == (
        values[best],
        values[np.argmax(result.mean >= result.mean[best] - result.stderr[best])],
    )
    close(result.fit.params["w"], jp.map_estimate(model, data, fixed={"lam": result.best}).params["w"])


def test_wide_cross_validation_chooses_by_squared_error():
    data, folds, values = linear_data(40, 60), np.arange(40) % 4, np.geomspace(1e3, 1e-1, 9)
    errors = np.empty((40, 9))
    for fold, j in np.ndindex(4, 9):
        other = linear_model.Ridge(values[j]).fit(data["X"][folds != fold], data["y"][folds != fold])
        errors[folds == fold, j] = data["y"][folds == fold] - other.predict(data["X"][folds == fold])
    result = jp.cross_validate(models.ridge(), data, "lam", values, folds)
    close(result.mean, -(np.log(2 * np.pi * (errors**2).mean(axis=0)) + 1) / 2, 1e-6)


def test_a_grid_follows_the_units():
    data = linear_data(30, 5)
    grids = [jp.path(models.ridge(), {**data, "X": unit * data["X"]}, "lam").values for unit in (1, 1e4)]
    close(grids[1] / grids[0], 1e8, 1e-6)


def test_optima_that_are_not_unique():
    x, _, random = design(80, 6)
    data = {"X": x, "y": np.argmax(x @ random.normal(size=(6, 4)) + random.gumbel(size=(80, 4)), axis=1)}
    with pytest.warns(jp.FitWarning, match="Not identified"):
        fits = jp.path(models.softmax_regression(prior=priors.Laplace()), data, "scale", np.geomspace(0.1, 5, 12))
    assert fits.converged.all()
    for fit, scale in zip(fits, fits.values, strict=True):
        slopes, w = scale * x.T @ (np.eye(4)[data["y"]] - fit.predict(data)), fit.params["w"]
        close(slopes[w != 0], np.sign(w[w != 0]), 1e-6)
        assert abs(slopes).max() < 1 + 1e-6


def test_folds_are_seeded_stratified_and_keep_clusters_whole():
    data = logistic_data(100, 3)
    data["y"] = 1.0 * (special.expit(data["X"][:, 0]) > np.sort(special.expit(data["X"][:, 0]))[-11])
    model, values = models.logistic_regression(prior=priors.Normal()), [0.01, 0.1, 1.0]
    results = [jp.cross_validate(model, data, "scale", values, 5, seed=seed) for seed in (0, 0, 1)]
    assert np.array_equal(results[0].mean, results[1].mean)
    assert not np.array_equal(results[0].folds, results[2].folds)
    assert np.bincount(results[0].folds, data["y"]).tolist() == [2] * 5
    assert results[0].one_se <= results[0].best
    clustered = jp.cross_validate(model, data, "scale", values, 5, cluster=np.arange(100) // 10)
    assert not np.ptp(clustered.folds.reshape(10, 10), axis=1).any()
    with pytest.raises(jp.InputError, match="rows depend on each other"):
        jp.cross_validate(
            jp.Model(cox, logistic(3).params, lambda p: -p["s"] * p["w"] ** 2, {"s": jp.positive()}),
            {**data, "event": data["y"]},
            "s",
            [1.0],
        )
