"""Inputs on which solvers go astray, under default settings."""

import jax.numpy as jnp
import numpy as np
import pytest
from common import (
    T8,
    T8_INTERCEPT,
    T8_INTERCEPT_ERROR,
    T8_SLOPE,
    T8_SLOPE_ERROR,
    close,
    design,
    flat,
    logistic,
    logistic_rows,
    normal,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import jaxprob as jp
from jaxprob import logpdf, models


@pytest.mark.parametrize("start", [-50.0, 0.0, 50.0])
def test_poisson_from_afar(start):
    fit = jp.mle_estimate(jp.Model(lambda p, data: logpdf.poisson_log(data["y"], p["a"]), {"a": start}), {"y": [1000]})
    close(fit.params["a"], np.log(1000))


def test_a_bad_start_is_named_as_the_fault():
    model = jp.Model(normal().log_likelihood, {"mean": 0.0, "sd": -1.0})
    with pytest.warns(jp.FitWarning, match="start is at fault") as caught:
        fit = jp.mle_estimate(model, {"y": [1.0, 2.0]})
    assert (fit.status, fit.steps, fit.converged, len(caught)) == ("non_finite", 0, False, 1)
    assert np.isnan(flat(fit.stderr)).all()
    assert fit.params["sd"] == -1


def test_a_start_that_nobody_chose_is_replaced():
    fit = jp.mle_estimate(jp.Model(normal().log_likelihood, {"mean": jp.real(), "sd": jp.real()}), {"y": [1.0, 2.0]})
    close(flat(fit.params), [1.5, 0.5])


@pytest.mark.parametrize("constant", [1e6, -1e12])
def test_a_constant_changes_nothing(constant):
    fit = jp.mle_estimate(jp.Model(lambda p, d: logistic_rows(p, d) + constant, logistic().params), T8)
    close(flat(fit.params), [T8_SLOPE, T8_INTERCEPT])


@pytest.mark.parametrize("weight", [1e-6, 1e6, 1e14])
def test_weights_scale_the_errors(weight):
    fit = jp.mle_estimate(logistic(), T8, weights=np.full(8, weight))
    close(flat(fit.params), [T8_SLOPE, T8_INTERCEPT])
    close(flat(fit.stderr) * np.sqrt(weight), [T8_SLOPE_ERROR, T8_INTERCEPT_ERROR])


@pytest.mark.parametrize(("low", "gap"), [(2000, 1), (1e6, 1e3), (1.7e9, 1), (0, 1e-12), (0, 1e15)])
def test_units_of_a_column(low, gap):
    fit = jp.mle_estimate(logistic(), {"X": low + gap * T8["X"], "y": T8["y"]})
    rounding = max(1e-8, 1e-15 * low / gap)  # of the linear predictor itself
    close(fit.params["w"] * gap, T8_SLOPE, rounding)
    close(fit.stderr["w"] * gap, T8_SLOPE_ERROR, rounding)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_rosenbrock(scale):
    model = jp.Model(
        lambda p, _: -scale * (100 * (p["y"] - p["x"] ** 2) ** 2 + (1 - p["x"]) ** 2), {"x": -1.2, "y": 1.0}
    )
    close(flat(jp.mle_estimate(model, {}).params), [1, 1])


def coin(**more):
    return jp.Model(
        lambda params, data: logpdf.binomial(data["y"], data["n"], params["p"]), {"p": jp.unit_interval()}, **more
    )


@pytest.mark.parametrize(("y", "n"), [(3849, 5_000_000), (6, 9), (1, 10**12), (10**9 - 1, 10**9)])
def test_a_proportion(y, n):
    fit = jp.map_estimate(coin(log_prior=lambda params: logpdf.beta(params["p"], 1, 1)), {"y": [y], "n": [n]})
    close(fit.params["p"] / (y / n), 1)
    close(fit.stderr["p"] / np.sqrt(y * (n - y) / n**3), 1, 1e-6)  # 1 - p has only 7 digits in the last case


@pytest.mark.parametrize("start", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("y", [0, 3, 10])
def test_a_proportion_on_or_from_a_bound(start, y):
    fit = jp.mle_estimate(coin(), {"y": [y], "n": [10]}, init={"p": start})
    close(fit.params["p"], y / 10)
    if y != 3:
        assert (fit.params["p"], fit.flags["p"]) == (y / 10, "at_bound")
        assert np.isnan(fit.stderr["p"])


@pytest.mark.parametrize("counts", [(0, 3, 3), (3, 3, 0), (0, 6, 0)])
def test_empty_classes_are_exactly_zero(counts):
    fit = jp.mle_estimate(models.categorical(), {"y": [0, 1, 2]}, weights=counts)
    assert fit.params["p"].tolist() == [count / 6 for count in counts]


@pytest.mark.parametrize("sample_mean", [-0.5, 0.0])
def test_a_mean_on_its_bound(sample_mean):
    model = jp.Model(lambda params, data: logpdf.normal(data["y"], params["mean"]), {"mean": jp.positive()})
    fit = jp.mle_estimate(model, {"y": sample_mean + np.array([-1, 1, -2, 2])})
    assert (fit.params["mean"], fit.flags["mean"]) == (0, "at_bound")


@pytest.mark.parametrize("start", [0.0, 1e-9, 1.0, 1e6])
@pytest.mark.parametrize(("y", "tau"), [([-0.5, 0, 0.5], 0.0), ([-3.0, 0, 3], np.sqrt(5))])
def test_a_scale_that_enters_squared(start, y, tau):
    def rows(params, data):
        return logpdf.normal(data["y"], params["mean"], jnp.sqrt(1 + params["tau"] ** 2))

    fit = jp.mle_estimate(jp.Model(rows, {"mean": 1.0, "tau": jp.positive(init=start)}), {"y": y})
    close(flat(fit.params), [0, tau])
    assert (fit.params["tau"] == 0) == (fit.flags["tau"] == "at_bound") == (tau == 0)
    close(fit.stderr["mean"], np.sqrt((1 + tau**2) / 3))


@given(st.integers(0, 1000))
def test_bounded_least_squares(seed):
    x, y, random = design(30, 8, seed)
    y = y + random.normal(size=30)
    for spec, bounds in (
        (jp.positive(8), (0, np.inf)),
        (jp.interval(-0.2, 0.3, 8), (-0.2, 0.3)),
        (jp.interval(-np.inf, 0.1, 8), (-np.inf, 0.1)),
    ):
        fit = jp.mle_estimate(
            jp.Model(lambda p, d: logpdf.normal(d["y"], d["X"] @ p["w"]), {"w": spec}), {"X": x, "y": y}
        )
        expected = optimize.lsq_linear(x, y, bounds, method="bvls", tol=1e-14).x
        inside = abs(expected[:, None] - bounds).min(axis=1) > 1e-12
        close(fit.params["w"], expected)
        assert np.isin(fit.params["w"][~inside], bounds).all()
        assert (fit.flags["w"] == np.where(inside, "", "at_bound")).all()
        close(fit.stderr["w"][inside], np.sqrt(np.diag(np.linalg.inv(x[:, inside].T @ x[:, inside]))))


@pytest.mark.parametrize("unit", [1e-30, 1e-8, 1e8, 1e30])
def test_units_of_the_outcome(unit):
    y = unit * np.array([3.0, 4, 4.5, 7, 11])
    fit = jp.mle_estimate(normal(), {"y": y})
    close(flat(fit.params) / [y.mean(), y.std()], 1)
    close(flat(fit.stderr) / y.std(), [5**-0.5, 10**-0.5])


def test_gamma_matches_scipy():
    y = stats.gamma.rvs(300, scale=1e4, size=50, random_state=0)
    model = jp.Model(
        lambda p, d: logpdf.gamma(d["y"], p["shape"], p["rate"]), {"shape": jp.positive(), "rate": jp.positive()}
    )
    shape, _, scale = stats.gamma.fit(y, floc=0)
    close(flat(jp.mle_estimate(model, {"y": y}).params) / [shape, 1 / scale], 1)


def test_starts_find_the_better_maximum():
    model = jp.Model(lambda params, data: logpdf.cauchy(data["y"], params["at"]), {"at": -5.0})
    data = {"y": [-5, -5, 5, 5, 5]}
    assert jp.mle_estimate(model, data).params["at"] < 0
    fit = jp.mle_estimate(model, data, starts=20)
    close(fit.params["at"], 4.933263, 1e-6)
    assert "disagreed" in fit.message
    assert len(fit.starts) == 20
    again = jp.mle_estimate(model, data, starts=20)
    assert [other.steps for other in again.starts] == [other.steps for other in fit.starts]


CURVES = {
    "growth": (lambda a, b, c, x: a / (1 + jnp.exp(-b * (x - c))), np.arange(1900.0, 2020, 2), (300, 0.05, 1960)),
    "decay": (lambda a, b, c, x: a * jnp.exp(-b * x) + c, np.arange(60.0, 3601, 60), (500, 1e-3, 20)),
    "dose": (lambda a, b, c, x: a / (1 + (x / b) ** c), np.repeat([0, 0.1, 1, 3, 10, 30, 100], 3), (100, 7, 1.1)),
}


@pytest.mark.parametrize("name", CURVES)
def test_curves_in_their_own_units_need_no_start(name):
    function, x, truth = CURVES[name]
    data = {"x": x, "y": np.asarray(function(*truth, x), float) + np.random.default_rng(0).normal(0, 2, len(x))}
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], function(p["a"], p["b"], p["c"], d["x"]), p["sd"]),
        {
            "a": jp.positive(),
            "b": jp.positive(),
            "c": jp.positive() if name == "dose" else jp.real(),
            "sd": jp.positive(),
        },
    )
    expected = jp.mle_estimate(model, data, init=dict(zip("abc", truth, strict=True)))
    close(flat(jp.mle_estimate(model, data).params), flat(expected.params))


def test_a_wall_does_not_hold_back_the_other_parameters():
    y = 10 + np.random.default_rng(0).exponential(4, 200)
    shifted = jp.Model(
        lambda p, d: logpdf.exponential(d["y"] - p["at"], p["rate"]), {"at": jp.real(), "rate": jp.positive()}
    )
    with pytest.warns(jp.FitWarning, match="bound that is not declared"):
        close(flat(jp.mle_estimate(shifted, {"y": y}).params), [y.min(), 1 / (y.mean() - y.min())], 1e-6)
