"""What all densities share: SciPy's values, argument types, supports, invalid parameters and marks."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logpdf_oracles import ABSOLUTE, RELATIVE, derivatives
from scipy import special, stats

from jaxprob import logpdf
from jaxprob.logpdf.support import SUPPORTS

INF, NAN = np.inf, np.nan
P, CUTS = [0.2, 0.3, 0.5], [-1.0, 0.5]
CODES = stats.rv_discrete(values=(range(3), P))
RANKS = stats.rv_discrete(values=(range(3), np.diff([0, *special.expit(np.array(CUTS) - 0.3), 1])))

# name: (parameters, the same distribution in SciPy, the support's key, invalid parameters)
FAMILIES = {
    "bernoulli": ((0.3,), stats.bernoulli(0.3), "binary", [(-0.1,), (1.1,)]),
    "bernoulli_logit": ((1.0,), stats.bernoulli(special.expit(1)), "binary", []),
    "binomial": ((2, 0.3), stats.binom(2, 0.3), "count", [(2, -0.1), (2, 1.1), (-1, 0.3), (2.5, 0.3)]),
    "binomial_logit": ((2, 1.0), stats.binom(2, special.expit(1)), "count", [(-1, 0)]),
    "beta_binomial": ((2, 0.5, 3), stats.betabinom(2, 0.5, 3), "count", [(2, 0, 1), (2, -1, -1)]),
    "poisson": ((2.5,), stats.poisson(2.5), "count", [(-1,)]),
    "poisson_log": ((1.0,), stats.poisson(np.e), "count", []),
    "negative_binomial": ((3, 2), stats.nbinom(2, 0.4), "count", [(-1, 2), (3, 0), (3, -9)]),
    "negative_binomial_log": ((np.log(3), 2), stats.nbinom(2, 0.4), "count", [(1, 0), (1, -9)]),
    "categorical": ((P,), CODES, "count", [([-0.1, 0.6, 0.5],), ([0.5, 0.5, 0.5],)]),
    "categorical_logit": ((np.log(P) + 1,), CODES, "count", []),
    "ordered_logistic": ((0.3, CUTS), RANKS, "count", [(0.3, CUTS[::-1])]),
    "normal": ((1, 2), stats.norm(1, 2), None, [(1, 0), (1, -1)]),
    "student_t": ((3, 1, 2), stats.t(3, 1, 2), "real", [(0, 1, 2), (-90, 1, 2), (3, 1, 0), (3, 1, -1)]),
    "cauchy": ((1, 2), stats.cauchy(1, 2), None, [(1, 0), (1, -1)]),
    "laplace": ((1, 2), stats.laplace(1, 2), None, [(1, 0), (1, -1)]),
    "logistic": ((1, 2), stats.logistic(1, 2), None, [(1, 0), (1, -1)]),
    "gumbel": ((1, 2), stats.gumbel_r(1, 2), "real", [(1, 0), (1, -1)]),
    "gev": ((1, 2, -0.5), stats.genextreme(0.5, 1, 2), "real", [(1, 0, 0.1), (1, -1, 0.1)]),
    "half_normal": ((2,), stats.halfnorm(0, 2), "non_negative", [(0,), (-1,)]),
    "half_cauchy": ((2,), stats.halfcauchy(0, 2), "non_negative", [(0,), (-1,)]),
    "log_normal": ((1, 2), stats.lognorm(2, 0, np.e), "positive", [(1, 0), (1, -1)]),
    "exponential": ((2,), stats.expon(0, 0.5), "non_negative", [(-1,)]),
    "gamma": ((3, 2), stats.gamma(3, 0, 0.5), "non_negative", [(0, 2), (-1.5, 2), (3, -1)]),
    "inverse_gamma": ((3, 2), stats.invgamma(3, 0, 2), "positive", [(0, 2), (3, 0), (3, -1)]),
    "weibull": ((0.5, 2), stats.weibull_min(0.5, 0, 2), "non_negative", [(0, 2), (-1, 2), (3, 0), (3, -1)]),
    "beta": ((2, 0.5), stats.beta(2, 0.5), "unit", [(0, 1), (1, -0.5)]),
    "uniform": ((0, 2), stats.uniform(0, 2), None, [(1, 1), (2, 0)]),
}
POINTS = np.array([-1, 0, 0.5, 1, 2, 2.5, 3, 7])
EXTREMES = np.array([-INF, INF, NAN])


def variants(name):
    return [kind for kind in ("", "_logcdf", "_logsf") if hasattr(logpdf, name + kind)]


@pytest.mark.parametrize("name", FAMILIES)
def test_values_supports_and_invalid_parameters(name):
    parameters, reference, _, invalid = FAMILIES[name]
    missing = [(*parameters[:i], np.multiply(value, NAN), *parameters[i + 1 :]) for i, value in enumerate(parameters)]
    # One call, and so one compilation: the first row of parameters is valid and the rest are not.
    columns = [np.array(column, float)[:, None] for column in zip(parameters, *invalid, *missing, strict=True)]
    for kind in variants(name):
        with jax.enable_x64(True):
            found = np.asarray(getattr(logpdf, name + kind)(np.append(POINTS, EXTREMES), *columns))
        method = kind[1:] or ("logpmf" if hasattr(reference, "logpmf") else "logpdf")
        with np.errstate(divide="ignore"):
            expected = getattr(reference, method)(POINTS)
        np.testing.assert_allclose(found[0, : len(POINTS)], expected, RELATIVE, ABSOLUTE, err_msg=kind)
        assert np.isnan(found[1:]).all(), kind
        if not kind:
            np.testing.assert_array_equal(found[0, len(POINTS) :], [-INF, -INF, NAN])


@pytest.mark.parametrize("name", FAMILIES)
def test_support_is_marked_and_the_float_type_is_kept(name):
    parameters, _, key, _ = FAMILIES[name]
    with jax.enable_x64(True):
        for kind in variants(name):
            single = [np.asarray(value, np.float32) for value in parameters]
            trace = jax.make_jaxpr(getattr(logpdf, name + kind))(np.ones(3, np.int32), *single)
            assert trace.out_avals[0].dtype == np.float32
            assert kind or key is None or f"jaxprob:{key}" in str(trace)


@pytest.mark.parametrize("name", ["poisson", "binomial", "gamma", "log_normal", "weibull", "gev", "beta"])
def test_derivatives_stay_finite_outside_the_support(name):
    x = 9.0 if name == "gev" else -1.0
    gradient = jax.jit(jax.grad(lambda parameters: getattr(logpdf, name)(x, *parameters)))
    assert np.isfinite(gradient(np.array(FAMILIES[name][0], float))).all()


def test_hard_cases():
    at_zero, at_forty = zip(*derivatives(logpdf.bernoulli_logit, [(1, 0), (0, 40)], 1), strict=True)
    assert (at_zero[1].item(), at_zero[2].item()) == (0.5, -0.25)
    assert (at_forty[0].item(), at_forty[1].item()) == (-40, -1)
    with jax.enable_x64(True):
        assert float(logpdf.negative_binomial_log(39, 4, 6e16)) == pytest.approx(-5.229910, abs=5e-7)  # as printed
        assert logpdf.censored(logpdf.exponential(50), logpdf.exponential_logsf(50), False) == -50
        assert logpdf.ordered_logistic(2, -40, [0, 1]) == -41
        assert logpdf.beta(0, 1, 1) == 0
        assert logpdf.beta_binomial(0, 0, 2.5, 0.7) == 0


def test_impossible_outcomes_at_the_edges():
    np.testing.assert_array_equal(logpdf.bernoulli([1, 0], [0, 1]), -INF)
    np.testing.assert_array_equal(logpdf.poisson([0, 1], 0), [0, -INF])
    np.testing.assert_array_equal(logpdf.poisson_log([0, 1], -INF), [0, -INF])
    np.testing.assert_array_equal(logpdf.binomial_logit([0, 1, 2], 2, INF), [-INF, -INF, 0])
    np.testing.assert_array_equal(logpdf.categorical_logit([0, 1], [-INF, 0]), [-INF, 0])
    assert logpdf.ordered_logistic(1, 0, [1, 1]) == -INF


@pytest.mark.parametrize(
    "y",
    [[0, 1], (False, True), range(2), np.array([False, True]), np.array([0, 1], np.int32), np.arange(2.0)],
    ids=repr,
)
def test_any_kind_of_number_is_widened(y):
    with jax.enable_x64(True):
        found = np.asarray(logpdf.binomial(y, n=jnp.int32(30), p=0.25))
    np.testing.assert_allclose(found, stats.binom.logpmf([0, 1], 30, 0.25), RELATIVE)


def test_an_integer_beyond_int32_is_accepted():
    assert np.isfinite(logpdf.normal(2**40, 2**40))


def test_signatures_and_docstrings_survive_jit():
    assert list(inspect.signature(logpdf.student_t).parameters) == ["x", "df", "loc", "scale"]
    assert all(getattr(logpdf, name).__doc__ for name in logpdf.__all__)


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_support_tests_work_on_numpy_and_jax(array):
    members = {
        "binary": [0, 1],
        "count": [0, 1, 2],
        "non_negative": [0, 0.5, 1, 2],
        "positive": [0.5, 1, 2],
        "real": [-1, 0, 0.5, 1, 2],
        "unit": [0, 0.5, 1],
    }
    values = np.array([-INF, -1, 0, 0.5, 1, 2, INF, NAN])
    for key, support in SUPPORTS.items():
        assert values[np.asarray(support.contains(array(values)))].tolist() == members[key]
        assert support.contains(array([True])).all()


def test_traces_that_the_fitter_reads_stay_plain():
    normal, laplace = (str(jax.make_jaxpr(f)(1.0, 0.0, 1.0)) for f in (logpdf.normal, logpdf.laplace))
    assert not any(word in normal + laplace for word in ("select_n", "custom_jvp"))
    assert " abs " in laplace


def test_bernoulli_logit_costs_one_exp_and_one_log1p():
    trace = str(jax.make_jaxpr(jax.hessian(logpdf.bernoulli_logit, 1))(1.0, 0.3))
    assert [trace.count(f"= {name} ") for name in ("exp", "log1p", "log", "logistic")] == [1, 1, 0, 0]


def test_import_runs_no_computation():
    # JAX refuses to set the number of devices once a computation has started a backend.
    code = "import jax, jaxprob.logpdf; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True)
