"""Problems with no finite or unique optimum are named, and awkward ones with an optimum are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import (
    T8,
    T8_INTERCEPT_ERROR,
    T8_SLOPE,
    T8_SLOPE_ERROR,
    close,
    design,
    flat,
    logistic,
    logistic_data,
    newton_logistic,
    probit,
)
from jax.scipy.special import gammaln
from reference import published
from scipy import optimize, special, stats

import jaxprob as jp
from jaxprob import logpdf, models, priors

SEPARATED = {"X": np.array([[-2.0], [-1], [1], [2]]), "y": np.array([0, 0, 1, 1])}


def warned(model, data, match, driver=jp.mle_estimate, **options):
    with pytest.warns(jp.FitWarning, match=match) as caught:
        fit = driver(model, data, **options)
    assert len(caught) == 1
    return fit


def careless_logistic(d):
    def rows(params, data):
        p = 1 / (1 + jnp.exp(-(data["X"] @ params["w"] + params["b"])))
        return data["y"] * jnp.log(p) + (1 - data["y"]) * jnp.log(1 - p)

    return jp.Model(rows, logistic(d).params)


FAMILIES = [logistic, probit, careless_logistic]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (10, 1), (2000, 1e-3)])
def test_complete_separation(family, shift, unit):
    fit = warned(family(1), {"X": (SEPARATED["X"] + shift) * unit, "y": SEPARATED["y"]}, r"w\[0\]")
    assert (fit.status, fit.flags["w"][0]) == ("unbounded", "unbounded")
    assert np.isnan(flat(fit.stderr)).all()


@pytest.mark.parametrize("start", [40.0, 635.0, 1e4])
def test_separation_from_a_start_where_the_slope_has_vanished(start):
    assert warned(logistic(), SEPARATED, "no finite maximum", init={"w": start}).status == "unbounded"


@pytest.mark.parametrize("scale", [1.0, 1e3, 1e6])
def test_a_prior_makes_the_optimum_finite_however_large(scale):
    fit = jp.map_estimate(models.logistic_regression(prior=priors.Normal(scale)), SEPARATED)
    root = optimize.brentq(
        lambda w: 4 * special.expit(-2 * w) + 2 * special.expit(-w) - w / scale**2, 0, 99, xtol=1e-14
    )
    assert abs(fit.params["w"][0] - root) < 1e-9 * fit.stderr["w"][0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n", [10, 990])
def test_quasi_separation_keeps_the_intercept(family, n):
    data = {"X": np.r_[np.zeros(n), np.ones(10)][:, None], "y": np.r_[np.arange(n) % 2, np.ones(10)]}
    fit = warned(family(1), data, r"w\[0\]")
    assert (fit.status, fit.flags["w"][0], fit.flags["b"]) == ("unbounded", "unbounded", "")
    close(fit.params["b"], 0)
    close(fit.stderr["b"], np.sqrt((np.pi / 2 if family is probit else 4) / n))


def test_separation_in_the_baseline_group():
    data = logistic_data(60, 1)
    group = np.arange(60) >= 10
    fit = warned(logistic(2), {"X": np.column_stack([data["X"], group]), "y": data["y"] * group}, "no finite")
    assert [*fit.flags["w"], fit.flags["b"]] == ["", "unbounded", "unbounded"]
    estimate, error = newton_logistic({name: values[group] for name, values in data.items()})
    close([fit.params["w"][0], fit.stderr["w"][0]], [estimate[0], error[0]])
    close(fit.derive(lambda params: params["w"][1] + params["b"]), (estimate[1], error[1]))


@pytest.mark.parametrize("seed", range(4))
def test_more_columns_than_rows(seed):
    assert warned(logistic(12), logistic_data(10, 12, seed), "no finite").status == "unbounded"


def test_separation_beside_a_repeated_column():
    data = logistic_data(60, 1)
    rare = np.arange(60) < 4
    fit = warned(logistic(3), {"X": np.column_stack([data["X"], data["X"], rare]), "y": data["y"] * ~rare}, "no finite")
    assert [*fit.flags["w"], fit.flags["b"]] == ["not_identified", "not_identified", "unbounded", ""]


def test_endometrial():
    entry, table = published("endometrial_ml")
    fit = warned(models.logistic_regression(), {"X": table[["NV", "PI", "EH"]], "y": table["HG"]}, r"w\[NV\]")
    assert list(fit.flags["w"]) == ["unbounded", "", ""]
    close([fit.params["b"], *fit.params["w"][1:]], list(entry["coef"].values()), 1e-5)
    close([fit.stderr["b"], *fit.stderr["w"][1:]], list(entry["se"].values()), 1e-4)


def test_a_poisson_cell_of_zeros():
    fit = warned(models.poisson_regression(), {"X": [0, 0, 0, 1, 1], "y": [2, 3, 4, 0, 0]}, r"w\[0\]")
    assert fit.status == "unbounded"
    close([fit.params["b"], fit.stderr["b"]], [np.log(3), 1 / 3])


def test_a_softmax_class_missing_from_a_group():
    data = {"X": [0] * 6 + [1] * 4, "y": [0, 0, 1, 1, 2, 2, 0, 0, 1, 1]}
    fit = warned(models.softmax_regression(), data, r"w\[0,2\]")
    assert list(fit.flags["w"][0]) == ["fixed", "", "unbounded"]
    close(fit.stderr["w"][0, 1], np.sqrt(2))


@pytest.mark.parametrize("factor", [1.0, -1e6])
def test_a_repeated_column(factor):
    fit = warned(logistic(2), {"X": T8["X"] * [1, factor], "y": T8["y"]}, r"Not identified: w\[0\], w\[1\]")
    assert fit.converged
    assert np.isnan(fit.stderr["w"]).all()
    close(fit.stderr["b"], T8_INTERCEPT_ERROR)
    close(fit.derive(lambda params: params["w"][0] + factor * params["w"][1]), (T8_SLOPE, T8_SLOPE_ERROR))
    assert np.isnan(fit.derive(lambda params: params["w"][0])[1])
    assert fit.n_params == 2


def test_a_dummy_trap_and_a_column_of_zeros():
    x, y, random = design(40, 1)
    groups = np.eye(3)[np.arange(40) % 3]
    data = {"X": np.column_stack([x, groups, np.zeros(40)]), "y": y + random.normal(size=40)}
    fit = warned(models.linear_regression(), data, "Not identified")
    proper = jp.mle_estimate(models.linear_regression(), {**data, "X": data["X"][:, :3]})
    assert [*fit.flags["w"], fit.flags["b"]] == ["", *["not_identified"] * 5]
    close(
        [fit.stderr["w"][0], fit.stderr["sigma"], fit.aic], [proper.stderr["w"][0], proper.stderr["sigma"], proper.aic]
    )


@pytest.mark.parametrize("spec", [jp.real(init=0.7), jp.positive()])
@pytest.mark.parametrize(
    "combine", [lambda a, b: a * b, lambda a, b: a / b, lambda a, b: a**2 + b**2, lambda a, b: jnp.exp(a) + b]
)
def test_a_curved_ridge(spec, combine):
    y = np.array([1.0, 2.5, 3, 5.5])
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], combine(p["a"], p["b"]), p["sd"]),
        {"a": spec, "b": spec, "sd": jp.positive()},
    )
    fit = warned(model, {"y": y}, "Not identified: a, b")
    assert fit.converged
    close([fit.params["sd"], fit.stderr["sd"]], [y.std(), y.std() / np.sqrt(8)])
    close(fit.derive(lambda params: combine(params["a"], params["b"])), (3, y.std() / 2))


@pytest.mark.parametrize("solver", [None, jp.solvers.LBFGS()])
def test_strengths_that_are_known_only_up_to_a_factor(solver):
    random = np.random.default_rng(0)
    first = random.integers(0, 10, 1000)
    data = {"i": first, "j": (first + random.integers(1, 10, 1000)) % 10, "y": random.random(1000) < 0.3 + first / 25}
    model = jp.Model(
        lambda p, d: logpdf.bernoulli(d["y"], p["u"][d["i"]] / (p["u"][d["i"]] + p["u"][d["j"]])),
        {"u": jp.positive(10)},
    )
    fit, held = warned(model, data, "Not identified", solver=solver), jp.mle_estimate(model, data, fixed={"u[0]": 1})
    close(fit.derive(lambda params: params["u"][1] / params["u"][0]), (held.params["u"][1], held.stderr["u"][1]), 1e-6)


def test_a_flat_direction_between_bounds():
    model = jp.Model(lambda p, d: logpdf.categorical_logit(d["y"], p["a"]), {"a": jp.interval(-5, 5, 3)})
    assert (warned(model, {"y": [0, 1, 1, 2, 2, 2]}, "Not identified").flags["a"] == "not_identified").all()


def test_a_softmax_with_no_reference():
    model = jp.Model(lambda params, data: logpdf.categorical_logit(data["y"], params["a"]), {"a": jp.real(3)})
    fit = warned(model, {"y": [0, 1, 1, 2, 2, 2]}, "Not identified")
    close(fit.derive(lambda params: jax.nn.softmax(params["a"]))[1], np.sqrt(np.array([5, 8, 9]) / 216))


def careless_negative_binomial(y, mean, size):
    p = size / (size + mean)
    return gammaln(y + size) - gammaln(size) - gammaln(y + 1) + size * jnp.log(p) + y * jnp.log1p(-p)


@pytest.mark.parametrize(
    ("density", "tolerance"), [(logpdf.negative_binomial, 1e-8), (careless_negative_binomial, 1e-5)]
)
@pytest.mark.parametrize("copies", [1, 100])
def test_a_negative_binomial_that_is_poisson(density, tolerance, copies):
    y = np.tile([2, 3, 2, 3, 2, 3], copies)
    model = jp.Model(lambda p, d: density(d["y"], p["mean"], p["size"]), {"mean": jp.positive(), "size": jp.positive()})
    fit = jp.mle_estimate(model, {"y": y})
    assert (fit.params["size"], fit.flags["size"]) == (np.inf, "at_bound")
    close([fit.params["mean"], fit.stderr["mean"]], [2.5, np.sqrt(2.5 / len(y))], tolerance)
    close(fit.log_likelihood, stats.poisson.logpmf(y, 2.5).sum(), tolerance)


def test_a_student_t_that_is_normal():
    y = np.linspace(-1, 1, 21)
    model = jp.Model(
        lambda p, d: logpdf.student_t(d["y"], p["df"], p["at"], p["sd"]),
        {"df": jp.positive(), "at": 0.3, "sd": jp.positive()},
    )
    fit = jp.mle_estimate(model, {"y": y})
    assert fit.params["df"] == np.inf
    close(flat(fit.params, "at", "sd"), [0, y.std()])


def test_a_density_with_a_pole_on_the_bound():
    model = models.categorical(priors.Dirichlet([0.5, 0.5, 0.5]))
    fit = warned(model, {"y": [1, 1, 1, 2, 2, 2]}, r"p\[0\]", jp.map_estimate)
    assert (fit.status, fit.flags["p"][0]) == ("unbounded", "unbounded")
    close(fit.params["p"], [0, 0.5, 0.5])
    assert warned(models.bernoulli(priors.Beta(2, 0.5)), {"y": [1, 1]}, "p", jp.map_estimate).status == "unbounded"


@pytest.mark.parametrize(
    "function", [lambda x: x, lambda x: x**2 + x, jnp.exp, lambda x: jnp.log(x + 2), lambda x: -jnp.exp(-x), jnp.arctan]
)
def test_functions_with_no_maximum(function):
    fit = warned(
        jp.Model(lambda p, _: function(p["x"]) - (p["y"] - 1) ** 2, {"x": 0.0, "y": 0.0}), {}, "no finite maximum"
    )
    assert (fit.status, fit.flags["x"]) == ("unbounded", "unbounded")


def mixture(mean, sd):
    def rows(params, data):
        return logpdf.mixture(logpdf.normal(data["y"][:, None], params["mean"], params["sd"]), params["weight"])

    return jp.Model(rows, {"weight": jp.simplex(2), "mean": jp.real(2, init=mean), "sd": jp.positive(2, init=sd)})


def test_a_saddle_is_left():
    y = np.r_[stats.norm.ppf(np.arange(1, 20) / 20) - 3, stats.norm.ppf(np.arange(1, 20) / 20) + 3]
    fit = jp.mle_estimate(mixture([0, 0], [y.std()] * 2), {"y": y})
    close(np.sort(fit.params["mean"]), [-3, 3], 1e-4)
    fit = jp.mle_estimate(jp.Model(lambda p, _: p["x"] ** 2 - p["x"] ** 4 / 2 - p["y"] ** 2, {"x": 0.0, "y": 0.0}), {})
    close(abs(fit.params["x"]), 1)


@pytest.mark.parametrize("outlier", [9.3, 0.0])
def test_a_variance_spike(outlier):
    y = np.r_[stats.norm.ppf(np.arange(1, 20) / 20), 9.3] + outlier - 9.3
    fit = warned(mixture([outlier - 9.3, outlier - 0.2], [1, 0.5]), {"y": y}, r"sd\[1\]")
    assert (fit.status, fit.flags["sd"][1]) == ("unbounded", "unbounded")
    close(fit.params["sd"][0], y[:-1].std())


def test_the_joint_mode_of_a_hierarchy():
    model = jp.Model(
        lambda p, data: logpdf.normal(data["y"], p["mean"] + p["u"]),
        {"mean": 0.0, "u": jp.real(3), "tau": jp.positive()},
        lambda p: logpdf.normal(p["u"], 0, p["tau"]),
    )
    fit = warned(model, {"y": [-0.5, 0.1, 0.5]}, "tau", jp.map_estimate)
    assert (fit.status, fit.flags["tau"]) == ("unbounded", "unbounded")


def test_an_exact_fit_on_the_log_scale():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["a"] * d["x"], jnp.exp(p["log_sd"])), {"a": 0.0, "log_sd": 0.0}
    )
    fit = warned(model, {"x": [0.1, 0.7, 1.3], "y": [0.03, 0.21, 0.39]}, "log_sd")
    assert fit.status == "unbounded"
    close(fit.params["a"], 0.3, 1e-13)


def test_a_wall_that_is_not_declared_is_not_converged():
    model = jp.Model(lambda params, data: logpdf.uniform(data["y"], 0, params["top"]), {"top": jp.positive(init=10)})
    fit = warned(model, {"y": [1.0, 2.0, 3.5]}, "bound that is not declared")
    assert fit.status == "stalled"
    assert np.isnan(fit.stderr["top"])
    close(fit.params["top"], 3.5, 1e-6)
