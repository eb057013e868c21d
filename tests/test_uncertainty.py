"""Sandwiches, profiles, tests, Firth's estimate, and likelihoods with kinks."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from common import T8, close, design, flat, logistic, logistic_data, normal
from hypothesis import given
from hypothesis import strategies as st
from reference import published
from scipy import optimize, special, stats

import jaxprob as jp
from jaxprob import logpdf, models, priors

CUTOFF = stats.chi2.ppf(0.95, 1) / 2


@pytest.mark.parametrize("n", [200, 120_000])
def test_sandwiches_match_statsmodels(n):
    x, predictor, random = design(n, 5)
    data, ids = {"X": x, "y": predictor + random.normal(size=n) * (1 + x[:, 0] ** 2)}, random.integers(0, 25, n)
    other = sm.OLS(data["y"], sm.add_constant(x, prepend=False))
    close(
        flat(jp.mle_estimate(models.linear_regression(), data, cov="sandwich").stderr, "w", "b")
        / other.fit(cov_type="HC0").bse,
        1,
    )
    expected = other.fit(cov_type="cluster", cov_kwds={"groups": ids, "use_correction": False}).bse * np.sqrt(25 / 24)
    close(flat(jp.mle_estimate(models.linear_regression(), data, cluster=ids).stderr, "w", "b") / expected, 1)


def test_petersen():
    entry, table = published("petersen_clustered")
    fit = jp.mle_estimate(models.linear_regression(), {"X": table["x"], "y": table["y"]}, cluster=table["firm"])
    close(flat(fit.stderr, "b", "w") * np.sqrt(499 / 500), list(entry["se_firm_no_adjustment"].values()), 6e-7)
    close(fit.covariance[np.ix_([1, 0], [1, 0])] * 4999 / 4998, entry["vcov_firm_hc1"], 1e-9)


@pytest.mark.parametrize("factor", [1, 1e-6, 1e6])
def test_frequencies_and_sampling_weights(factor):
    close(jp.mle_estimate(models.bernoulli(), {"y": [0, 1]}, weights=[3, 1]).stderr["p"], 0.216506, 1e-6)
    fit = jp.mle_estimate(models.bernoulli(), {"y": [0, 1]}, sampling_weights=factor * np.array([3, 1]))
    close([fit.params["p"], fit.stderr["p"], fit.n_obs], [0.25, 0.265165, 2], 1e-6)


def test_cluster_ids_stay_aligned_when_rows_are_dropped():
    y, ids = np.array([1.0, np.nan, 2, 4, 7, 11]), np.array(list("abbcca"))
    fit = jp.mle_estimate(normal(), {"y": y}, cluster=ids, missing="drop")
    assert fit.n_obs == 5
    close(fit.covariance, jp.mle_estimate(normal(), {"y": np.delete(y, 1)}, cluster=np.delete(ids, 1)).covariance)
    assert jp.mle_estimate(normal(), {"y": y}, cluster=["a", "b", None, "c", "c", "a"], missing="drop").n_obs == 4


@pytest.mark.parametrize("options", [{"weights": np.full(8, 2)}, {"cov": "sandwich"}, {"cluster": np.arange(8) // 2}])
def test_a_partial_likelihood_has_dependent_rows(options):
    model = jp.Model(lambda p, d: d["y"] * (d["X"] @ p["w"] - jax.lax.cumlogsumexp(d["X"] @ p["w"])), {"w": jp.real(1)})
    with pytest.raises(jp.InputError, match="rows depend on each other"):
        jp.mle_estimate(model, T8, **options)


def test_budworms():
    data = {
        "dose": np.tile(np.arange(6), 2),
        "sex": np.repeat([0, 1], 6),
        "y": [1, 4, 9, 13, 18, 20, 0, 2, 6, 10, 12, 16],
    }
    model = jp.Model(
        lambda p, d: logpdf.binomial_logit(d["y"], 20, p["b"][d["sex"]] + p["slope"] * d["dose"]),
        {"b": jp.real(2), "slope": 0.0},
    )
    fit = jp.mle_estimate(model, data)
    close(fit.confint()["slope"], [0.8073068, 1.321121], 1e-5)
    ends = fit.confint(method="profile", names=["slope"])["slope"]
    close(ends, [0.8228545, 1.3390388], 2e-5)  # R interpolates its profile
    close(
        [fit.log_likelihood - jp.mle_estimate(model, data, fixed={"slope": end}).log_likelihood for end in ends],
        CUTOFF,
        1e-7,
    )
    close(fit.profile("slope", ends).deviance, 2 * CUTOFF, 1e-7)
    assert fit.profile("b[0]").deviance.max() > 10


def test_profiles_on_bounds_and_at_infinity():
    close(
        jp.mle_estimate(models.bernoulli(), {"y": [0] * 10}).confint(method="profile")["p"],
        [0, 1 - np.exp(-CUTOFF / 10)],
    )
    y = np.array([2, 3, 2, 3, 2, 3])
    low, high = jp.mle_estimate(models.negative_binomial_regression(), {"X": np.empty((6, 0)), "y": y}).confint(
        method="profile"
    )["size"]
    assert high == np.inf
    close(stats.poisson.logpmf(y, 2.5).sum() - stats.nbinom.logpmf(y, low, low / (low + 2.5)).sum(), CUTOFF, 1e-7)
    data = {"X": np.repeat([0.0, 1], 10)[:, None], "y": np.r_[np.arange(10) % 2, np.ones(10)]}
    with pytest.warns(jp.FitWarning):
        fit = jp.mle_estimate(logistic(), data)
    low, high = fit.confint(method="profile")["w"][0]
    assert high == np.inf
    close(fit.log_likelihood - jp.mle_estimate(logistic(), data, fixed={"w": low}).log_likelihood, CUTOFF, 1e-7)
    with pytest.warns(jp.FitWarning):
        fit = jp.mle_estimate(logistic(2), {**T8, "X": np.tile(T8["X"], 2)})
    assert fit.confint(method="profile")["w"].tolist() == [[-np.inf, np.inf]] * 2


@pytest.mark.parametrize("density", [logpdf.student_t, jax.scipy.stats.t.logpdf])
def test_a_profile_brings_another_parameter_back_from_infinity(density):
    data = {"y": stats.norm.ppf(np.arange(0.5, 60) / 60)}
    model = jp.Model(
        lambda p, d: density(d["y"], p["df"], p["at"], p["sd"]), {"df": jp.positive(), "at": 0.0, "sd": jp.positive()}
    )
    fit = jp.mle_estimate(model, data)
    assert fit.params["df"] == np.inf
    for name, ends in fit.confint(method="profile", names=["at", "sd"]).items():
        close(
            [fit.log_likelihood - jp.mle_estimate(model, data, fixed={name: end}).log_likelihood for end in ends],
            CUTOFF,
            1e-4,
        )


def binomial_interval(y, n):
    def excess(p):
        return stats.binom.logpmf(y, n, y / n) - stats.binom.logpmf(y, n, p) - CUTOFF

    return optimize.brentq(excess, 1e-9, y / n, xtol=1e-14) if y else 0, optimize.brentq(
        excess, y / n, 1 - 1e-9, xtol=1e-14
    )


def test_profiles_of_a_simplex_and_of_a_batch():
    fit = jp.mle_estimate(models.categorical(classes=range(4)), {"y": [0, 1, 1, 2, 2, 2]})
    close(fit.confint(method="profile")["p"], [binomial_interval(y, 6) for y in (1, 2, 3, 0)], 1e-7)
    fits = jp.mle_estimate(models.bernoulli(), {"y": jp.batched(np.arange(9) < np.array([[0], [2], [7]]))})
    close(fits.confint(method="profile")["p"], [binomial_interval(y, 9) for y in (0, 2, 7)], 1e-7)
    close(fits[1:][1].confint(method="profile")["p"], binomial_interval(7, 9), 1e-7)


def test_a_profile_notices_changed_data():
    data = {"y": np.array([1.0, 2, 4])}
    fit = jp.mle_estimate(normal(), data)
    data["y"] *= 2
    with pytest.raises(jp.InputError, match="changed since"):
        fit.confint(method="profile")


def test_likelihood_ratios_and_the_table():
    data = logistic_data(100, 3)
    small, full = (jp.mle_estimate(logistic(d), {**data, "X": data["X"][:, :d]}) for d in (1, 3))
    statistic = 2 * (full.log_likelihood - small.log_likelihood)
    close(jp.lr_test(small, full), [statistic, 2, np.exp(-statistic / 2)])
    comparison = jp.compare(small=small, full=full)
    assert comparison.names == sorted(["small", "full"], key={"small": small.aic, "full": full.aic}.get)
    close(comparison.weights[0], special.expit(abs(small.aic - full.aic) / 2))
    assert "BIC" in repr(comparison)
    for restricted, match in (
        (full, "more parameters"),
        (
            jp.mle_estimate(logistic(3), {name: values[1:] for name, values in data.items()}, fixed={"b": 0}),
            "same rows",
        ),
        (jp.mle_estimate(logistic(3), {**data, "y": data["y"][::-1]}, fixed={"b": 0}), "same rows"),
        (jp.map_estimate(models.logistic_regression(prior=priors.Normal()), data, fixed={"b": 0}), "MAP"),
    ):
        with pytest.raises(jp.InputError, match=match):
            jp.lr_test(restricted, full)


def test_likelihood_ratios_of_batches_are_chi_square():
    data = {"y": jp.batched(np.random.default_rng(0).normal(size=(2000, 30)))}
    test = jp.lr_test(*(jp.mle_estimate(normal(), data, fixed={"sd": 1, **more}) for more in ({"mean": 0}, {})))
    close(test.statistic, 30 * np.asarray(data["y"]).mean(axis=1) ** 2)


@pytest.mark.parametrize(
    ("model", "family"),
    [(models.logistic_regression(), sm.families.Binomial()), (models.poisson_regression(), sm.families.Poisson())],
)
def test_intervals_for_predictions(model, family):
    data = logistic_data(80, 2)
    data["y"] *= 1 if model.classes else 3
    full = sm.add_constant(data["X"])
    expected = sm.GLM(data["y"], full, family).fit(tol=1e-13).get_prediction(full).conf_int()
    close(jp.mle_estimate(model, data).predict_interval(data), expected, 1e-7)


def test_firth():
    jeffreys = models.logistic_regression(prior=priors.Jeffreys())
    fit = jp.map_estimate(jeffreys, {"X": [0, 0, 1], "y": [0, 1, 1]}, weights=[5, 5, 10])
    close(flat(fit.params), [np.log(21), 0])
    fit = jp.map_estimate(models.poisson_regression(prior=priors.Jeffreys()), {"X": [0, 0, 1], "y": [2, 3, 0]})
    close(np.exp(np.cumsum(flat(fit.params, "b", "w"))), [5.5 / 2, 0.5])
    fit = jp.map_estimate(
        models.softmax_regression(prior=priors.Jeffreys()), {"X": [0, 0, 0, 1, 1], "y": [0, 1, 2, 0, 0]}
    )
    close(fit.predict({"X": [1]})[0], np.array([2.5, 0.5, 0.5]) / 3.5)
    entry, table = published("endometrial_firth")
    fit = jp.map_estimate(jeffreys, {"X": table[["NV", "PI", "EH"]], "y": table["HG"]})
    close(flat(fit.params, "b", "w"), list(entry["coef"].values()), 5e-6)
    close(flat(fit.stderr, "b", "w"), list(entry["se"].values()), 5e-6)
    close(-2 * fit.log_likelihood, entry["deviance"], 1e-5)


def check_loss(residual, tau):
    return np.maximum(tau * residual, (tau - 1) * residual).sum()


def by_linear_programme(x, y, tau):
    n, d = x.shape
    costs = np.r_[np.zeros(d), np.full(n, tau), np.full(n, 1 - tau)]
    return optimize.linprog(
        costs, A_eq=np.hstack([x, np.eye(n), -np.eye(n)]), b_eq=y, bounds=[(None, None)] * d + [(0, None)] * 2 * n
    ).fun


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@pytest.mark.parametrize(
    ("tau", "rows"),
    [
        (0.5, lambda r, p: logpdf.laplace(r, 0, p["scale"])),
        (0.5, lambda r, p: -jnp.abs(r) - (p["scale"] - 1) ** 2),
        (0.9, lambda r, p: -jnp.maximum(0.9 * r, -0.1 * r) / p["scale"] - jnp.log(p["scale"])),
        (0.2, lambda r, p: -r * (0.2 - (r < 0)) - (p["scale"] - 1) ** 2),
        (0.7, lambda r, p: -jnp.where(r > 0, 0.7 * r, -0.3 * r) - (p["scale"] - 1) ** 2),
        (0.7, lambda r, p: 0.3 * r - jax.nn.relu(r) - (p["scale"] - 1) ** 2),
    ],
)
def test_quantile_regression(tau, rows, unit):
    x, predictor, random = design(150, 4, raw=True)
    x, y = sm.add_constant(x), unit * (predictor + random.standard_t(2, 150))
    model = jp.Model(lambda p, d: rows(d["y"] - d["X"] @ p["w"], p), {"w": jp.real(5), "scale": jp.positive()})
    fit = jp.mle_estimate(model, {"X": x, "y": y})
    close(check_loss(y - x @ fit.params["w"], tau) / by_linear_programme(x, y, tau), 1)
    assert np.isnan(fit.stderr["w"]).all()
    assert "bootstrap" in fit.message


def test_a_median_and_its_bootstrap():
    model = jp.Model(lambda p, d: logpdf.laplace(d["y"], p["at"]), {"at": 0.0})
    assert 2 <= jp.mle_estimate(model, {"y": [1.0, 2, 5, 9]}).params["at"] <= 5
    y = np.random.default_rng(0).normal(size=21)
    assert abs(jp.bootstrap(model, {"y": y}, 20).params["at"][:, None] - y).min(axis=1).max() < 1e-7


@pytest.mark.parametrize(
    "rows",
    [
        lambda e, y: y * e - jnp.maximum(e, 0) - jnp.log1p(jnp.exp(-jnp.abs(e))),
        lambda e, y: -jnp.where(e > 0, e + jnp.log1p(jnp.exp(-e)), jnp.log1p(jnp.exp(e))) + y * e,
    ],
)
def test_kinks_that_cancel_keep_their_standard_errors(rows):
    fit = jp.mle_estimate(jp.Model(lambda p, d: rows(d["X"] @ p["w"] + p["b"], d["y"]), logistic().params), T8)
    close(flat(fit.stderr), np.sqrt([8 / 3, 4 / 3]))


@given(st.integers(0, 99), st.sampled_from([1e-6, -3.0, 1e5]), st.sampled_from([0.0, 2e3]))
def test_units_and_order_change_only_what_they_must(seed, unit, shift):
    data, order = logistic_data(12, 2, seed), np.random.default_rng(seed).permutation(12)
    moved = {"X": (data["X"][order] + [shift, 0]) * [unit, 1], "y": data["y"][order]}
    with warnings.catch_warnings(action="ignore", category=jp.FitWarning):
        fit, other = jp.mle_estimate(logistic(2), data), jp.mle_estimate(logistic(2), moved)
    assert (fit.status, list(fit.flags["w"])) == (other.status, list(other.flags["w"]))
    if fit.converged:
        close(other.params["w"] * [unit, 1], fit.params["w"], 1e-7)
        close(other.stderr["w"] * [abs(unit), 1], fit.stderr["w"], 1e-7)
