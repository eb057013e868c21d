"""Certified and published results."""

import warnings
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pytest
from common import close, flat
from reference import NIST_CURVES, NIST_LINEAR, digits, nist, published
from scipy.linalg import solve_triangular

import jaxprob as jp
from jaxprob import logpdf, models


@pytest.mark.parametrize("name", NIST_CURVES)
def test_nist_nonlinear(name):
    problem, curve = nist("nonlinear", name), NIST_CURVES[name]
    data = {"x": problem.x, "y": np.log(problem.y) if name == "Nelson" else problem.y}
    for start in problem.columns[:2]:
        model = jp.Model(
            lambda params, data: logpdf.normal(data["y"], curve(params["b"], data["x"]), params["sigma"]),
            {"b": start, "sigma": jp.positive()},
        )
        fit = jp.mle_estimate(model, data)
        assert fit.converged
        assert digits(fit.params["b"], problem.columns[2]) >= 6
        assert np.isfinite(flat(fit.stderr)).all()


@pytest.mark.parametrize("name", NIST_LINEAR)
def test_nist_linear(name):
    problem = nist("linear", name)
    (certified, deviations), intercept = problem.columns, not name.startswith("NoInt")
    full = (
        problem.x[:, None] ** np.arange(1 - intercept, len(certified) + 1 - intercept) if problem.x.ndim == 1 else None
    )
    full = np.column_stack([np.ones(len(problem.y)), problem.x]) if full is None else full
    is_exact = not deviations.any()
    with warnings.catch_warnings(action="ignore" if is_exact else "error", category=jp.FitWarning):
        fit = jp.mle_estimate(models.linear_regression(intercept=intercept), {"X": full[:, intercept:], "y": problem.y})
    names = ("b", "w") if intercept else ("w",)
    q, r = np.linalg.qr(full)
    wanted = min(8, digits(solve_triangular(r, q.T @ problem.y), certified) - 1)
    assert digits(flat(fit.params, *names), certified) >= wanted
    assert (fit.flags["w"] == "").all()
    if is_exact:
        assert (fit.status, fit.flags["sigma"]) == ("unbounded", "unbounded")
    else:
        correction = np.sqrt(len(full) / (len(full) - len(certified)))
        assert digits(flat(fit.stderr, *names) * correction, deviations) >= min(wanted, 7)


def as_printed(actual, printed, slack=0.0):
    """Equal to the last digit printed. `slack` allows for a source that had not fully converged."""
    printed = list(printed.values()) if isinstance(printed, dict) else np.atleast_1d(printed).tolist()
    for value, target in zip(np.atleast_1d(actual), printed, strict=True):
        assert abs(value - target) <= max(0.51 * 10.0 ** Decimal(repr(target)).as_tuple().exponent, slack)


def dummies(column, *levels):
    return np.column_stack([column == level for level in levels]).astype(float)


def test_admissions():
    entry, table = published("admissions_logit")
    x = np.column_stack([table["gre"], table["gpa"], dummies(table["rank"], 2, 3, 4)])
    fit = jp.mle_estimate(models.logistic_regression(), {"X": x, "y": table["admit"]})
    as_printed(flat(fit.params, "b", "w"), entry["coef"], slack=1e-6)  # IRLS stopped there
    as_printed(flat(fit.stderr, "b", "w"), entry["se"], slack=1e-6)
    close(fit.log_likelihood, entry["loglik"])


def test_insurance():
    entry, table = published("insurance_poisson")
    contrasts = np.array([[-3, -1, 1, 3], [1, -1, -1, 1], [-1, 3, -3, 1]]).T / np.sqrt([20, 4, 20])
    group = dummies(table["Group"], "<1l", "1-1.5l", "1.5-2l", ">2l") @ contrasts
    age = dummies(table["Age"], "<25", "25-29", "30-35", ">35") @ contrasts
    x = np.column_stack([dummies(table["District"], 2, 3, 4), group, age])
    data = {"X": x, "y": table["Claims"], "offset": np.log(table["Holders"])}
    fit = jp.mle_estimate(models.poisson_regression(), data)
    as_printed(flat(fit.params, "b", "w"), entry["coef"])
    as_printed(fit.aic, entry["aic"])
    close(fit.predict(data).sum(), table["Claims"].sum())


def test_quine():
    entry, table = published("quine_negbin")
    x = np.column_stack(
        [table["Eth"] == "N", table["Sex"] == "M", dummies(table["Age"], "F1", "F2", "F3"), table["Lrn"] == "SL"]
    )
    fit = jp.mle_estimate(models.negative_binomial_regression(), {"X": x, "y": table["Days"]})
    as_printed(flat(fit.params, "b", "w"), entry["coef"], slack=1e-4)  # the entry's caveat
    as_printed(fit.params["size"], entry["theta"])
    assert 0 <= fit.log_likelihood - entry["loglik"] < 1e-6


def test_biochemists():
    entry, table = published("biochemists_zip")
    one = np.ones(len(table))

    def rows(params, data):
        counts = logpdf.poisson_log(data["y"], data["X"] @ params["count"])
        return logpdf.zero_inflated_logit(data["y"], counts, data["Z"] @ params["zero"])

    data = {
        "X": np.column_stack([one, table["fem"] == "Women", table["mar"] == "Married", table["kid5"], table["ment"]]),
        "Z": np.column_stack([one, table["kid5"], table["phd"]]),
        "y": table["art"],
    }
    fit = jp.mle_estimate(jp.Model(rows, {"count": jp.real(5), "zero": jp.real(3)}), data)
    as_printed(flat(fit.params), entry["coef"], slack=2e-5)  # R's optim, with a numerical Hessian
    as_printed(flat(fit.stderr), entry["se"], slack=2e-5)


def test_lung():
    entry, table = published("lung_weibull")

    def rows(params, data):
        x = jnp.column_stack([data["sex"], data["age"], data["ph.ecog"]])
        arguments = data["time"], 1 / params["scale"], jnp.exp(params["b"] + x @ params["w"])
        return jnp.where(data["status"] == 2, logpdf.weibull(*arguments), logpdf.weibull_logsf(*arguments))

    fit = jp.mle_estimate(jp.Model(rows, {"b": 0.0, "w": jp.real(3), "scale": jp.positive()}), table, missing="drop")
    assert fit.n_obs == entry["n"]
    as_printed(flat(fit.params, "b", "w"), entry["coef"])
    as_printed(fit.params["scale"], entry["scale"])
    as_printed(fit.log_likelihood, entry["loglik"])


def naive_gev(x, location, scale, shape):
    t = 1 + shape * (x - location) / scale  # NaN at the default start, where shape is 0
    return -jnp.log(scale) - (1 + 1 / shape) * jnp.log(t) - t ** (-1 / shape)


@pytest.mark.parametrize("density", [logpdf.gev, naive_gev])
def test_port_pirie(density):
    entry, table = published("portpirie_gev")
    model = jp.Model(
        lambda params, data: density(data["SeaLevel"], params["location"], params["scale"], params["shape"]),
        {"location": jp.real(), "scale": jp.positive(), "shape": jp.real()},
    )
    fit = jp.mle_estimate(model, table)
    as_printed(flat(fit.params), entry["coef"], slack=2e-5)  # the entry's caveat
    as_printed(flat(fit.stderr), entry["se"], slack=2e-5)
    as_printed(fit.log_likelihood, entry["loglik"])


def housing(table):
    x = [dummies(table["Infl"], "Medium", "High"), dummies(table["Type"], "Apartment", "Atrium", "Terrace")]
    return np.column_stack([*x, table["Cont"] == "High"])


def test_housing_ordinal():
    entry, table = published("housing_ordinal")
    model = jp.Model(
        lambda params, data: logpdf.ordered_logistic(data["y"], data["X"] @ params["w"], params["cuts"]),
        {"w": jp.real(6), "cuts": jp.ordered(2)},
    )
    y = table["Sat"].map({"Low": 0, "Medium": 1, "High": 2})
    fit = jp.mle_estimate(model, {"X": housing(table), "y": y}, weights=table["Freq"])
    as_printed(flat(fit.params), entry["coef"], slack=5e-7)  # R's optim
    as_printed(flat(fit.stderr), entry["se"])
    as_printed(-2 * fit.log_likelihood, entry["minus_twice_loglik"])


def test_housing_multinomial():
    entry, table = published("housing_multinomial")
    model = models.softmax_regression(classes=["Low", "Medium", "High"])
    fit = jp.mle_estimate(model, {"X": housing(table), "y": table["Sat"]}, weights=table["Freq"])
    as_printed(np.vstack([fit.params["b"], fit.params["w"]]).T[1:].ravel(), entry["coef"], slack=2e-5)  # nnet's BFGS
    as_printed(fit.log_likelihood, entry["loglik"])


@pytest.mark.parametrize("mean", [jp.real(2, init=[50, 80]), jp.ordered(2), jp.real(2)])
def test_faithful(mean):
    entry, table = published("faithful_mixture")

    def rows(params, data):
        return logpdf.mixture(logpdf.normal(data["waiting"][:, None], params["mean"], params["sd"]), params["weight"])

    fit = jp.mle_estimate(jp.Model(rows, {"weight": jp.simplex(2), "mean": mean, "sd": jp.positive()}), table)
    order = np.argsort(fit.params["mean"])
    as_printed(fit.params["weight"][order], entry["weight"], slack=1e-5)  # the entry's caveat
    as_printed(fit.params["mean"][order], entry["mean"], slack=1e-4)
    as_printed(fit.params["sd"], entry["sd"], slack=1e-5)
    as_printed(fit.log_likelihood, entry["loglik"])
