"""Empirical Bayes against closed forms and published fits."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import close, flat
from hypothesis import given
from hypothesis import strategies as st
from mixed import codes, group_means, intercepts, slopes
from reference import path, published
from scipy import optimize, stats

import jaxprob as jp
from jaxprob import logpdf, models, priors

SPREAD = {"y": np.array([-3.0, -1, 1, 3])}


def by_hand(model):
    return jp.Model(model.log_likelihood, model.params, model.log_prior, model.hyper)


@pytest.mark.parametrize(("form", "zero"), [("centred", 0), ("located", 0), ("scaled", 0), ("precision", np.inf)])
def test_a_variance_of_exactly_zero(form, zero):
    fit = jp.empirical_bayes(group_means(form), {"y": [-0.5, 0, 0.5]}, integrate="u")
    assert (fit.converged, fit.params["tau"], fit.flags["tau"]) == (True, zero, "at_bound")
    close([fit.params["mean"], fit.stderr["mean"], fit.log_marginal_likelihood], [0, 3**-0.5, -3.006816], 1e-6)


def test_shrinkage_and_reml():
    fit = jp.empirical_bayes(group_means(), SPREAD)
    close([fit.params["tau"], *fit.params["u"]], [2, *(0.8 * SPREAD["y"])])
    close(fit.stderr["u"], 0.8**0.5)
    close(np.sqrt(np.diag(fit.covariance)), flat(fit.stderr))
    # The mean of a group is known better than either of its parts: 0.8 given the rest, and 0.2**2 of the mean's 1.25.
    close(fit.derive(lambda p: p["mean"] + p["u"][1] + p["u"][2])[1] ** 2, 1.6 + 0.6**2 * 1.25, 1e-6)
    assert "exactly" in fit.message
    assert "integrated" in fit.summary()
    close(fit.aic, 4 - 2 * stats.norm.logpdf(SPREAD["y"], 0, 5**0.5).sum())
    close(jp.empirical_bayes(group_means(), SPREAD, integrate=["u", "mean"]).params["tau"], 2.380476, 1e-6)


@given(st.integers(0, 99), st.sampled_from([1e-9, 1.0, 1e9]), st.sampled_from([0.8, 1.1, 30]), st.booleans())
def test_any_units(seed, unit, spread, is_reml):
    y = (100 + spread * np.random.default_rng(seed).normal(size=20)) * unit
    data = {"y": y, "sd": np.full(20, unit)}
    fit = jp.empirical_bayes(group_means("located"), data, integrate=["u", "mean"][: 1 + is_reml])
    np.testing.assert_allclose(fit.params["tau"] ** 2, max(y.var(ddof=is_reml) - unit**2, 0), rtol=1e-6)


def test_nothing_left_to_maximise():
    model, data = models.linear_regression(prior=priors.Normal(), intercept=False), {"X": [[1.0, 0]], "y": [1.0]}
    for one in (model, by_hand(model)):
        fit = jp.empirical_bayes(one, data, fixed={"sigma": 1, "scale": 1})
        close(fit.covariance, np.diag([0.5, 1]))
        close(fit.log_marginal_likelihood, -1.515512, 1e-6)


@pytest.mark.parametrize("write", [lambda model: model, by_hand])
def test_rat_tumours(write):
    table = pd.read_csv(path("tables/rat_tumours.csv"))
    fit = jp.empirical_bayes(write(models.binomial(priors.Beta())), table)
    a, b = fit.params["a"], fit.params["b"]
    close([a, b], [2.341614, 14.114799], 1e-6)
    close(fit.log_marginal_likelihood, -156.568930, 1e-8)
    mode, total = (table.y + a - 1) / (table.n + a + b - 2), table.n + a + b - 2
    close(fit.params["p"], mode)
    close(fit.stderr["p"], np.sqrt(mode * (1 - mode) / total))
    steep = jp.empirical_bayes(write(models.binomial(priors.Beta())), table, fixed={"a": 0.5, "b": 3})
    assert ((steep.params["p"] == 0) == (table.y == 0)).all()
    assert ((steep.flags["p"] == "at_bound") == (table.y == 0)).all()


@pytest.mark.parametrize("write", [lambda model: model, by_hand])
@pytest.mark.parametrize("unit", [1, 100])
def test_prostate(write, unit):
    table = pd.read_csv(path("tables/prostate.csv"))
    x = table[["lcavol", "lweight", "age", "lbph", "svi", "lcp", "gleason", "pgg45"]].to_numpy()
    data = {"X": (x - x.mean(axis=0)) / x.std(axis=0), "y": unit * table.lpsa}
    fit = jp.empirical_bayes(write(models.ridge()), data, integrate="w")
    close([fit.params["lam"], fit.params["sigma"] / unit], [6.384031, 0.695500], 1e-6)
    close(fit.log_marginal_likelihood + 97 * np.log(unit), -112.156614, 1e-8)


def test_ridge_with_more_columns_than_the_dense_limit():
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 3500)) * np.geomspace(1, 1e-20, 3500)
    y = x @ random.normal(size=3500) / 3 + 2 * random.normal(size=60)
    fit = jp.empirical_bayes(models.ridge(intercept=False), {"X": x, "y": y})

    def loss(logs):
        return -stats.multivariate_normal.logpdf(y, cov=np.exp(2 * logs[0]) * (np.eye(60) + x @ x.T / np.exp(logs[1])))

    best = optimize.minimize(loss, [0.5, 3])
    close(fit.log_marginal_likelihood, -best.fun)
    lam, sigma = fit.params["lam"], fit.params["sigma"]
    inverse = np.linalg.inv(x @ x.T + lam * np.eye(60))
    close(fit.params["w"], x.T @ inverse @ y)
    close(fit.stderr["w"] ** 2, sigma**2 / lam * (1 - (x * (inverse @ x)).sum(axis=0)))
    with pytest.raises(jp.InputError, match="limit for a dense Hessian is 3,000"):
        jp.empirical_bayes(by_hand(models.ridge()), {"X": random.normal(size=(60, 3500)), "y": y}, integrate="w")


@pytest.mark.parametrize("write", [lambda model: model, by_hand])
def test_one_scale_for_each_coefficient(write):
    y, model = np.array([3.0, 0.5, -2, 0.9]), models.linear_regression(prior=priors.Normal(np.ones(4)), intercept=False)
    fit = jp.empirical_bayes(write(model), {"X": np.eye(4), "y": y}, fixed={"sigma": 1})
    close(fit.params["scale"] ** 2, np.maximum(y**2 - 1, 0), 1e-7)
    assert list(fit.flags["scale"]) == ["", "at_bound", "", "at_bound"]


def test_dice():
    counts = np.array([30, 5, 12, 2])
    fit = jp.empirical_bayes(models.categorical(priors.Dirichlet()), {"y": np.repeat(range(4), counts)})
    best = optimize.minimize_scalar(lambda a: -stats.dirichlet_multinomial.logpmf(counts, [a] * 4, 49), bounds=(0.1, 9))
    close(fit.params["alpha"], best.x, 1e-4)
    close(fit.params["p"], (counts + fit.params["alpha"] - 1) / (45 + 4 * fit.params["alpha"]))


@pytest.mark.parametrize("name", ["dyestuff_ml", "dyestuff2_ml"])
def test_dyestuff(name):
    entry, table = published(name)
    fit = jp.empirical_bayes(intercepts("g"), {"X": np.ones((30, 1)), "y": 1.0 * table.Yield, "g": codes(table.Batch)})
    close(-2 * fit.log_marginal_likelihood, entry["minus_twice_loglik"], 1e-11)
    expected = [entry["coef"]["Intercept"], entry["se"]["Intercept"], *entry["sd"].values()]
    found = [*fit.params["w"], *fit.stderr["w"], fit.params["sd_g"], fit.params["sigma"]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_sleepstudy():
    entry, table = published("sleepstudy_ml")
    data = {"X": np.c_[np.ones(180), table.Days], "y": table.Reaction, "group": codes(table.Subject)}
    fit = jp.empirical_bayes(slopes(18), data)
    close(fit.log_marginal_likelihood, entry["loglik"], 1e-11)
    close(fit.params["w"], list(entry["coef"].values()))
    close([*fit.stderr["w"], *np.diag(fit.params["cov"]) ** 0.5], [*entry["se"].values(), *entry["sd"].values()], 1e-5)
    assert "block diagonal" in fit.message

    entry, reml = published("sleepstudy_reml")[0], jp.empirical_bayes(slopes(18), data, integrate=["w", "u"])
    sd = np.diag(reml.params["cov"]) ** 0.5
    close(
        [*sd, reml.params["sigma"], reml.params["cov"][0, 1] / sd.prod()], [*entry["sd"].values(), entry["corr"]], 1e-4
    )
    assert round(-2 * reml.log_marginal_likelihood, 1) == entry["reml_criterion"]
    assert reml.stderr["w"].round(3).tolist() == list(entry["se"].values())
    with pytest.raises(jp.InputError, match="same fixed effects"):
        jp.lr_test(reml, fit)


def test_cbpp():
    entry, table = published("cbpp_laplace_glmmtmb")
    x = np.c_[np.ones(56), np.eye(4)[table.period - 1][:, 1:]]
    data = {"X": x, "y": table.incidence, "n": table["size"], "g": codes(table.herd)}
    for points, one in ((9, published("cbpp_agq9")[0]), (1, entry)):
        fit = jp.empirical_bayes(intercepts("g", family="binomial"), data, quadrature=points)
        close([*fit.params["w"], fit.params["sd_g"]], [*one["coef"].values(), one["sd"]["herd"]], 5e-5)
    close(fit.log_marginal_likelihood, entry["loglik"], 1e-7)
    assert "Laplace" in fit.message


def test_insteval():
    entry, table = published("insteval_ml")
    data = {name: codes(table[name]) for name in ("s", "d", "dept")}
    data |= {"X": np.c_[np.ones(len(table)), table.service], "y": 1.0 * table.y}
    fit = jp.empirical_bayes(intercepts("s", "d", "dept"), data, integrate=["s", "d", "dept"])
    close(-2 * fit.log_marginal_likelihood, entry["minus_twice_loglik"], 1e-11)
    assert "crossed" in fit.message
    assert np.isfinite(fit.stderr["s"]).all()


def test_profiles_and_ratios():
    y = np.array([-3.0, -1, 1, 3, 0.5, -2])
    full, plain = (jp.empirical_bayes(group_means(), {"y": y}, fixed=fixed) for fixed in ({}, {"mean": 2}))

    def deviance(tau):
        return 2 * (full.log_marginal_likelihood - stats.norm.logpdf(y, y.mean(), np.hypot(1, tau)).sum())

    ends = full.confint(method="profile")
    close([deviance(end) for end in ends["tau"]], stats.chi2.ppf(0.95, 1), 1e-6)
    close(ends["u"], full.confint()["u"])
    close(jp.lr_test(plain, full).statistic, 6 * np.log(np.mean((y - 2) ** 2) / y.var()))
    for pooled in (
        jp.mle_estimate(jp.Model(lambda p, d: logpdf.normal(d["y"], p["mean"]), {"mean": 0.0}), {"y": y}),
        jp.empirical_bayes(group_means(), {"y": y}, fixed={"tau": 0}),
    ):
        close(jp.lr_test(pooled, full)[:2], [deviance(0), 1])
    level = jp.empirical_bayes(group_means(), {"y": y / 3})
    lower, upper = level.confint(method="profile", names="tau")["tau"]
    assert lower == 0
    close(
        2 * (level.log_marginal_likelihood - stats.norm.logpdf(y / 3, y.mean() / 3, np.hypot(1, upper)).sum()),
        3.841459,
        1e-6,
    )


def test_batches():
    ys = np.random.default_rng(0).normal(0, 1.3, (12, 4))
    fit = jp.empirical_bayes(group_means(), {"y": jp.batched(ys)})
    variance = np.maximum(ys.var(axis=1) - 1, 0)
    close(fit.params["tau"] ** 2, variance, 1e-7)
    close(fit.stderr["u"], np.tile(np.sqrt(variance / (1 + variance)), (4, 1)).T, 1e-5)
    close(fit.log_marginal_likelihood, stats.norm.logpdf(ys.T, ys.mean(axis=1), np.sqrt(1 + variance)).sum(axis=0))
    assert fit[3].log_marginal_likelihood == fit[3:].log_marginal_likelihood[0]
    grouped = jp.empirical_bayes(group_means(), {"y": ys.ravel()}, by=np.repeat(range(12), 4))
    close(grouped.params["tau"], fit.params["tau"])
    held = jp.empirical_bayes(group_means(), SPREAD, fixed={"mean": jp.batched([0.0, 2.0])})
    close(held.params["tau"] ** 2, [4, 8])


def test_weights_are_frequencies():
    random = np.random.default_rng(1)
    data = {"X": np.c_[np.ones(30), random.normal(size=30)], "g": np.arange(30) % 6}
    data["y"], weights = random.poisson(np.exp(data["g"] / 3)), random.integers(0, 3, 30)
    model, repeated = intercepts("g", family="poisson"), {k: np.repeat(v, weights, axis=0) for k, v in data.items()}
    fits = jp.empirical_bayes(model, data, weights=weights), jp.empirical_bayes(model, repeated)
    close(*(np.r_[flat(fit.params), flat(fit.stderr), fit.log_marginal_likelihood] for fit in fits), 1e-6)


@pytest.mark.parametrize(
    "log_prior",
    [
        lambda p: logpdf.laplace(p["u"], 0.0, p["tau"]),
        lambda p: -jnp.abs(p["u"] - 0.3) / p["tau"] - jnp.log(p["tau"]),
        lambda p: -jnp.sqrt(jnp.sum(p["u"] ** 2)) / p["tau"] - 4 * jnp.log(p["tau"]),
    ],
)
def test_a_kinked_prior_is_refused(log_prior):
    with pytest.raises(jp.InputError, match=r"kink.*cross_validate"):
        jp.empirical_bayes(dataclasses.replace(group_means(), log_prior=log_prior), SPREAD)


def test_a_smooth_prior_may_use_abs():
    def log_prior(p):
        return -(jnp.abs(p["u"] / p["tau"]) ** 2) / 2 - jnp.log(p["tau"])

    close(jp.empirical_bayes(dataclasses.replace(group_means(), log_prior=log_prior), SPREAD).params["tau"], 2, 1e-6)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (group_means("located"), {}, "Say which parameters.*reads 'mean', 'u'"),
        (group_means(), {"integrate": "v"}, "integrate names 'v'"),
        (group_means(), {"integrate": "tau"}, "not in the model's params"),
        (group_means(), {"fixed": {"u": 0}}, "nothing to integrate"),
        (group_means(), {"quadrature": 0}, "quadrature"),
        (group_means(), {"cov": "sandwich"}, "no sandwich"),
        (group_means(), {"solver": jp.solvers.SGD()}, "solver=None"),
        (models.lasso(), {}, "cross_validate"),
        (models.linear_regression(), {}, "no prior"),
        (models.linear_regression(), {"integrate": ["w", "b"]}, r"integral over w\[0\], w\[1\] is infinite"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(jp.InputError, match=message):
        jp.empirical_bayes(model, {**SPREAD, "X": np.array([[1.0, 2], [2, 4], [4, 8], [3, 6]])}, **options)


def test_formulas_label_the_effects():
    _, table = published("dyestuff_ml")
    formulas = {"y": "Yield", "X": "~ 1", "g": "factor(Batch)"}
    model = dataclasses.replace(
        intercepts("g"), formulas=formulas, predict=lambda p, data: data["X"] @ p["w"] + p["g"][data["g"]]
    )
    fit = jp.empirical_bayes(model, table)
    assert fit.labels[:3] == ["w[Intercept]", "g[A]", "g[B]"]
    close(fit.predict(pd.DataFrame({"Batch": ["C"]})), 1527.5 + fit.params["g"][2])


def grouped(seed=0):
    random, group = np.random.default_rng(seed), np.arange(120) % 12
    return {"X": np.ones((120, 1)), "g": group, "y": random.normal(size=12)[group] + random.normal(size=120)}


def test_reml_in_raw_units():
    year = np.arange(120) % 5 + 2018.0
    raw, centred = (
        jp.empirical_bayes(intercepts("g"), grouped() | {"X": np.vander(t, 3)}, integrate=["w", "g"])
        for t in (year, year - 2020)
    )
    close(*([fit.log_marginal_likelihood, fit.stderr["w"][0], fit.stderr["sigma"]] for fit in (raw, centred)), 1e-6)
    close(raw.params["w"][0], centred.params["w"][0], 1e-7)


def test_a_variance_held_at_zero():
    fit = jp.empirical_bayes(intercepts("g"), grouped(), fixed={"sd_g": 0})
    close(fit.log_marginal_likelihood, stats.norm.logpdf(y := grouped()["y"], y.mean(), y.std()).sum())


def test_ill_posed_models():
    with pytest.warns(jp.FitWarning, match="Not identified: sigma, sd_g"):
        fit = jp.empirical_bayes(intercepts("g"), grouped() | {"g": np.arange(120)})
    close(fit.stderr["w"], grouped()["y"].std() / 120**0.5, 1e-6)
    with pytest.warns(jp.FitWarning, match=r"no finite maximum.*w\[0\]"):
        jp.empirical_bayes(intercepts("g", family="poisson"), grouped() | {"y": np.zeros(120)}, quadrature=1)
    on_logs = dataclasses.replace(
        group_means(), log_prior=lambda p: logpdf.normal(p["u"], 0.0, jnp.exp(p["tau"])), hyper={"tau": jp.real()}
    )
    with pytest.warns(jp.FitWarning, match=r"no finite maximum.*tau"):
        close(jp.empirical_bayes(on_logs, {"y": [-0.5, 0, 0.5]}).stderr["mean"], 3**-0.5, 1e-6)
