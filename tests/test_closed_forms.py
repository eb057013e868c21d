"""The textbook estimators, through the generic drivers."""

import numpy as np
import pytest
import statsmodels.api as sm
from common import close, design, flat, logistic_data, newton_logistic
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import jaxprob as jp
from jaxprob import models, priors


@given(st.integers(0, 12), st.floats(1, 20), st.floats(1, 20))
def test_bernoulli(ones, a, b):
    data = {"y": np.arange(12) < ones}
    fit = jp.mle_estimate(models.bernoulli(), data)
    close(fit.params["p"], ones / 12)
    close(fit.log_likelihood, stats.bernoulli.logpmf(data["y"], ones / 12).sum())
    if 0 < ones < 12:
        close(fit.stderr["p"], np.sqrt(ones * (12 - ones) / 12**3))
    close(jp.map_estimate(models.bernoulli(priors.Beta(a, b)), data).params["p"], (ones + a - 1) / (10 + a + b))
    close(jp.map_estimate(models.bernoulli(priors.Beta(1, 1)), data).params["p"], ones / 12)


@given(st.lists(st.integers(0, 3), min_size=9, max_size=9), st.lists(st.floats(1, 9), min_size=4, max_size=4))
def test_categorical(y, alpha):
    counts, alpha = np.bincount(y, minlength=4), np.array(alpha)
    fit = jp.mle_estimate(models.categorical(classes=range(4)), {"y": y})
    close(fit.params["p"], counts / 9)
    inside = (counts > 0) & (counts < 9)
    assert (fit.flags["p"] == np.where(inside, "", "at_bound")).all()
    close(fit.stderr["p"][inside], np.sqrt(counts * (9 - counts) / 9**3)[inside])
    assert fit.n_params == 3
    fit = jp.map_estimate(models.categorical(priors.Dirichlet(alpha), classes=range(4)), {"y": y})
    close(fit.params["p"], (counts + alpha - 1) / (9 + alpha.sum() - 4))


def test_binomial_has_a_probability_per_row():
    data = {"y": np.array([0, 3, 7, 10]), "n": np.array([5, 10, 20, 10])}
    fit = jp.mle_estimate(models.binomial(), data)
    close(fit.params["p"], data["y"] / data["n"])
    assert list(fit.flags["p"]) == ["at_bound", "", "", "at_bound"]
    close(fit.log_likelihood, stats.binom.logpmf(data["y"], data["n"], data["y"] / data["n"]).sum())
    fit = jp.map_estimate(models.binomial(priors.Beta(2, 3)), data)
    close(fit.params["p"], (data["y"] + 1) / (data["n"] + 3))
    close(flat(fit.params, "a", "b"), [2, 3])


def test_logistic_with_signed_labels():
    data = logistic_data(300, 4, raw=True)
    fit = jp.mle_estimate(models.logistic_regression(), {"X": data["X"], "y": 2 * data["y"] - 1})
    estimate, error = newton_logistic(data)
    close(flat(fit.params), estimate)
    close(flat(fit.stderr) / error, 1)
    close(fit.predict({"X": data["X"]}), special.expit(data["X"] @ estimate[:-1] + estimate[-1]))
    other = sm.Logit(data["y"], sm.add_constant(data["X"], prepend=False)).fit(disp=0)
    close([fit.log_likelihood, fit.aic, fit.bic], [other.llf, other.aic, other.bic])
    close(flat(fit.pvalues), other.pvalues)
    close(fit.covariance, other.cov_params())
    close(np.vstack(list(fit.confint(0.9).values())), other.conf_int(0.1))


def softmax_data(n=300):
    x, _, random = design(n, 3)
    return {"X": x, "y": np.argmax(x @ random.normal(size=(3, 4)) + random.gumbel(size=(n, 4)), axis=1)}


@pytest.mark.parametrize("prior", [None, priors.Normal(0.1)])
def test_softmax_mle_holds_the_first_class_at_zero(prior):
    data = softmax_data()
    fit = jp.mle_estimate(models.softmax_regression(prior=prior), data)
    other = sm.MNLogit(data["y"], sm.add_constant(data["X"], prepend=False)).fit(disp=0, tol=1e-12)
    close(np.vstack([fit.params["w"], fit.params["b"]]), np.column_stack([np.zeros(4), other.params]))
    close(np.vstack([fit.stderr["w"], fit.stderr["b"]])[:, 1:], other.bse)
    assert (fit.flags["w"][:, 0] == "fixed").all()
    close(fit.predict(data), other.predict())
    close(fit.aic, other.aic)


def test_softmax_map_frees_the_first_class():
    data = softmax_data()
    fit = jp.map_estimate(models.softmax_regression(prior=priors.Normal(0.5)), data)
    residuals = np.eye(4)[data["y"]] - special.softmax(data["X"] @ fit.params["w"] + fit.params["b"], axis=1)
    close(data["X"].T @ residuals, fit.params["w"] / 0.5**2)
    close(residuals.sum(axis=0), 0)
    assert (fit.flags["w"] == "").all()
    assert list(fit.flags["b"]) == ["fixed", "", "", ""]


def test_softmax_is_stable_for_huge_logits():
    data = softmax_data()
    fit = jp.mle_estimate(models.softmax_regression(), data)
    shifted = jp.mle_estimate(models.softmax_regression(), {**data, "offset": np.full((300, 4), 1e4)})
    close(shifted.params["w"], fit.params["w"])
    close(fit.predict({"X": data["X"] * 1e4}).sum(axis=1), 1)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_linear(unit):
    x, predictor, random = design(50, 3, raw=True)
    y = (predictor + 5 + random.normal(size=50)) * unit
    fit = jp.mle_estimate(models.linear_regression(), {"X": x, "y": y})
    other = sm.OLS(y, sm.add_constant(x, prepend=False)).fit()
    close(flat(fit.params, "w", "b") / other.params, 1)
    close(fit.params["sigma"] ** 2 / (other.ssr / 50), 1)
    close(flat(fit.stderr, "w", "b") * np.sqrt(50 / 46) / other.bse, 1)
    close(fit.stderr["sigma"] / fit.params["sigma"], 0.1)
    close(fit.log_likelihood, other.llf)
    assert f"{other.scale:.6g}" in fit.summary()


@pytest.mark.parametrize(("n", "d"), [(40, 5), (10, 30)])
@pytest.mark.parametrize("lam", [1e-2, 3.0, 1e5])
def test_ridge(n, d, lam):
    x, predictor, random = design(n, d)
    y = predictor + 3 + random.normal(size=n)
    fit = jp.map_estimate(models.ridge(lam, intercept=False), {"X": x, "y": y})
    close(fit.params["w"], np.linalg.solve(x.T @ x + lam * np.eye(d), x.T @ y))
    fit, centred = jp.map_estimate(models.ridge(lam), {"X": x, "y": y}), x - x.mean(axis=0)
    w = np.linalg.solve(centred.T @ centred + lam * np.eye(d), centred.T @ y)
    close(flat(fit.params, "w", "b"), [*w, y.mean() - x.mean(axis=0) @ w])


def test_ridge_without_a_penalty_is_least_squares():
    x, y, _ = design(20, 2)
    data = {"X": x, "y": np.sin(y)}
    plain = jp.mle_estimate(models.linear_regression(), data)
    close(jp.map_estimate(models.ridge(0), data).params["w"], plain.params["w"])
    with pytest.warns(jp.FitWarning, match="ignores the prior"):
        close(jp.mle_estimate(models.ridge(), data).params["w"], plain.params["w"])


def test_student_prior_spares_the_intercept():
    data = logistic_data(60, 2)
    fit = jp.map_estimate(models.logistic_regression(prior=priors.StudentT(4, 0.5)), data)

    def slope(beta):
        residual = data["y"] - special.expit(data["X"] @ beta[:2] + beta[2])
        return [*(data["X"].T @ residual - 5 * beta[:2] / (1 + beta[:2] ** 2)), residual.sum()]

    close(flat(fit.params, "w", "b"), optimize.fsolve(slope, np.zeros(3), xtol=1e-12))
    close(fit.log_posterior - fit.log_likelihood, stats.t.logpdf(fit.params["w"], 4, scale=0.5).sum())


def test_negative_binomial_errors_cover_the_size_too():
    x, predictor, random = design(300, 2)
    y = random.negative_binomial(2, 2 / (2 + np.exp(1 + predictor)))
    fit = jp.mle_estimate(models.negative_binomial_regression(), {"X": x, "y": y})
    other = sm.NegativeBinomial(y, sm.add_constant(x, prepend=False)).fit(disp=0, method="newton", tol=1e-12)
    close(flat(fit.params, "w", "b"), other.params[:3])
    close(flat(fit.stderr, "w", "b"), other.bse[:3])
    close(fit.derive(lambda params: 1 / params["size"]), (other.params[3], other.bse[3]))
