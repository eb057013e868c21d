"""Log survival functions and log CDFs against mpmath, to the second derivative in every parameter."""

import jax
import logpdf_oracles as exact
import mpmath as mp
import numpy as np
import pytest
from logpdf_oracles import HUGE, TINY, assert_matches, derivatives
from mpmath import exp, log

from jaxprob import logpdf


def normal(x, loc, scale):
    return mp.ncdf((x - loc) / scale), mp.ncdf((loc - x) / scale)


def symmetric(survival):
    def both(x, loc, scale):
        small = survival(abs(x - loc) / scale)
        return (small, 1 - small) if x < loc else (1 - small, small)

    return both


def student_t(x, df, loc, scale):
    def survival(z):
        if z * z < min(df, 25):  # this form is smooth at 0 and converges for a huge df
            area = z * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -z * z / df)
            return 0.5 - area * exp(exact.student_t(0, df, 0, 1))
        return mp.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2

    return symmetric(survival)(x, loc, scale)


def hazard(total):
    return -mp.expm1(-total), exp(-total)


def gamma(x, shape, rate):
    if rate * x > shape + 30 * mp.sqrt(shape) + 30:
        upper = mp.gammainc(shape, rate * x, mp.inf, regularized=True)
        return 1 - upper, upper
    lower = exp(exact.poisson(shape, rate * x)) * mp.hyp1f1(1, shape + 1, rate * x)
    return lower, 1 - lower


def poisson(y, rate):
    return sum(rate**k / mp.factorial(k) for k in range(int(y) + 1)) * exp(-rate), gamma(rate, y + 1, 1)[0]


DISTANCES = (1, 1.6, -3, 30.9, 31.1, -28.9, -29.1, 1e4, -1e4)  # z = +-15 is where the normal tail switches
LOCATED = [(x, 1, 2) for x in DISTANCES]

# name: (the CDF and survival function, how many leading arguments are not differentiated, rows)
CASES = {
    "normal": (normal, 0, LOCATED),
    "logistic": (symmetric(lambda z: 1 / (1 + exp(z))), 0, LOCATED),
    "cauchy": (symmetric(lambda z: mp.acot(z) / mp.pi), 0, LOCATED),
    "laplace": (symmetric(lambda z: exp(-z) / 2), 0, LOCATED[1:]),
    "gumbel": (lambda *row: hazard(exact.gev_intensity(*row, 0))[::-1], 0, LOCATED[:-1]),
    "gev": (
        lambda *row: hazard(exact.gev_intensity(*row))[::-1],
        0,
        [(x, 1, 2, shape) for x in (-2, 1, 5.5) for shape in (0, 1e-9, 0.3, -0.3)] + [(1e4, 0, 1, 0)],
    ),
    "student_t": (
        student_t,
        1,
        [(x, df, 1, 2) for x in (1, 2, -7, 1e4) for df in (0.3, 1, 4.5, 49, 50, 700.5)]
        + [(4, 1e9, 1, 2), (-4, HUGE, 1, 2), (2, 3, 1, TINY), (2, 60, 1, TINY)],
    ),
    "log_normal": (lambda x, *row: normal(log(x), *row), 0, [(1, 0, 1), (0.2, 1, 3), (1e9, 0, 0.5)]),
    "exponential": (lambda x, rate: hazard(rate * x), 0, [(50, 1), (0.3, 2), (1e4, 1), (2, TINY)]),
    "weibull": (
        lambda x, shape, scale: hazard((x / scale) ** shape),
        1,
        [(1, 1, 1), (0.099, 1, 1), (0.101, 1, 1), (3, 0.5, 2), (1e4, 3, 2), (1e-9, 50, 1), (2, 1, HUGE)],
    ),
    "gamma": (
        gamma,
        1,
        [(x, shape, 2) for x in (1e-6, 0.4, 0.999, 1, 4, 1e4) for shape in (1e-5, 0.3, 1, 2.01, 7.5, 300)]
        + [(150, 300, 2), (160, 300, 2), (0.4, TINY, 2), (3, 1, TINY), (3, 2.5, TINY)],
    ),
    "poisson": (poisson, 1, [(y, rate) for y in (0, 1, 2, 40) for rate in (TINY, 0.5, 3, 41, 1e4)]),
}


def log_tail(formula, side):
    def evaluate(*row):
        tails = formula(*row)
        return log(tails[side]) if tails[side] < 0.5 else mp.log1p(-tails[1 - side])

    return evaluate


# A symmetric family's rows lie on both sides, so its log survival function covers its log CDF's code too.
SKEWED = ("gumbel", "gev", "exponential", "weibull", "gamma", "poisson")


@pytest.mark.parametrize(("name", "side"), [(name, 0) for name in SKEWED] + [(name, 1) for name in CASES])
def test_tail_matches_mpmath(name, side):
    formula, constants, rows = CASES[name]
    function = getattr(logpdf, f"{name}_{('logcdf', 'logsf')[side]}")
    # Each mode of differentiation gets one of the two tails, which share their code.
    assert_matches(function, log_tail(formula, side), rows, constants, outer=(jax.jacrev, jax.jacfwd)[side])


@pytest.mark.parametrize("name", ["normal", "gamma", "student_t"])
def test_float32_tail_matches_mpmath(name):
    formula, constants, rows = CASES[name]
    rows = [row for row in rows if all(1e-3 < abs(v) < 200 for v in row)]
    # Second derivatives cancel three or four of float32's seven digits.
    options = {"rtol": 2e-3, "atol": 1e-4, "dtype": "float32"}
    assert_matches(getattr(logpdf, f"{name}_logsf"), log_tail(formula, 1), rows, constants, **options)


@pytest.mark.parametrize("name", CASES)
def test_ends_of_the_support(name):
    parameters = CASES[name][2][1][1:]
    half_line = name in ("log_normal", "exponential", "weibull", "gamma", "poisson")
    x = np.array([-np.inf, -1 if half_line else -np.inf, np.inf, np.nan])

    def both(x, *parameters):
        return [getattr(logpdf, f"{name}_{tail}")(x, *parameters) for tail in ("logcdf", "logsf")]

    def total(parameters):
        return sum(both(x[:3], *parameters)).sum()

    logcdf, logsf = both(x, *parameters)
    np.testing.assert_array_equal(logcdf, [-np.inf, -np.inf, 0, np.nan])
    np.testing.assert_array_equal(logsf, [0, 0, -np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(jax.grad(total))(np.array(parameters, float)), 0)


def test_gev_tails_beyond_a_finite_end():
    x, shape = [-3.0, 3.0], [0.5, -0.5]
    np.testing.assert_array_equal(logpdf.gev_logcdf(x, 0, 1, shape), [-np.inf, 0])
    np.testing.assert_array_equal(logpdf.gev_logsf(x, 0, 1, shape), [0, -np.inf])


def test_poisson_logcdf_at_rate_zero():
    value, slope, bend = derivatives(logpdf.poisson_logcdf, [(0, 0), (1, 0), (2, 0)], 1)
    np.testing.assert_array_equal([value, slope.ravel(), bend.ravel()], [[0, 0, 0], [-1, 0, 0], [0, -1, 0]])


def test_student_tail_with_infinite_df_is_normal():
    rows = [(x, 1, 2) for x in (1, -3, 9, 100)]
    found = derivatives(lambda x, *row: logpdf.student_t_logsf(x, np.inf, *row), rows)
    for order, expected in zip(found, derivatives(logpdf.normal_logsf, rows), strict=True):
        np.testing.assert_allclose(order, expected, exact.RELATIVE, exact.ABSOLUTE)
