"""Value, gradient and Hessian of each density against mpmath, at zeros, at bounds and in far tails."""

import jax
import jax.numpy as jnp
import logpdf_oracles as exact
import numpy as np
import pytest
from logpdf_oracles import BELOW_ONE, HUGE, TINY, assert_matches, derivatives
from mpmath import exp, log

from jaxprob import logpdf

LOGITS = (0, 1e-9, -0.7, 3, 40, -40, 1e4, -1e4)
LOCATED = [(0.3, -1, 2), (1, 1, 0.5), (-40, 2, 1), (1e4, 0, 1), (0, 0, 1), (2, 1, HUGE), (2, 1, TINY)]
SIZES = (TINY, 0.01, 1, 7.9, 8, 50, 391, 1e4, 6e16, HUGE)
HALF = [(0, 1), (TINY, 2), (0.5, 3), (1e4, 1), (1, TINY)]

# name: (formula, how many leading arguments are not differentiated, rows)
CASES = {
    "bernoulli": (
        lambda y, p: exact.binomial(y, 1, p),
        1,
        [(0, 0), (1, 1)] + [(y, p) for y in (0, 1) for p in (TINY, 0.3, BELOW_ONE)],
    ),
    "bernoulli_logit": (lambda y, v: exact.binomial_logit(y, 1, v), 1, [(y, v) for y in (0, 1) for v in LOGITS]),
    "binomial": (
        exact.binomial,
        2,
        [(0, 10, 0), (10, 10, 1), (0, 0, 0), (0, 0, 1), (3849, 5e4, 0.07)]
        + [(y, 9, p) for y in (0, 6, 9) for p in (TINY, 0.3, BELOW_ONE)],
    ),
    "binomial_logit": (exact.binomial_logit, 2, [(0, 0, 1)] + [(y, 9, v) for y in (0, 6, 9) for v in LOGITS]),
    "beta_binomial": (
        exact.beta_binomial,
        2,
        [
            (0, 0, 2, 3),
            (3, 9, 1, 1),
            (30, 100, 0.4, 12),
            (0, 5, TINY, 2),
            (5, 5, 2, TINY),
            (2, 5, TINY, 1),
            (3, 9, 2e15, 3e15),
            (3, 9, HUGE, HUGE),
        ],
    ),
    "poisson": (exact.poisson, 1, [(0, 0)] + [(y, r) for y in (0, 1, 7, 1000) for r in (TINY, 2.5, 1e3)]),
    "poisson_log": (
        lambda y, v: exact.poisson(y, exp(v)),
        1,
        [(y, v) for y in (0, 3, 1000) for v in (0, -1e4, 6.9, 50)],
    ),
    "negative_binomial": (
        exact.negative_binomial,
        1,
        [(0, 0, 2), (0, TINY, 2), (3, TINY, 2)] + [(y, 4.5, size) for y in (0, 1, 39) for size in SIZES],
    ),
    "negative_binomial_log": (
        lambda y, v, size: exact.negative_binomial(y, exp(v), size),
        1,
        [(y, v, 1) for y in (0, 5) for v in LOGITS] + [(y, 4, size) for y in (0, 1, 39) for size in SIZES],
    ),
    "normal": (exact.normal, 0, LOCATED),
    "cauchy": (exact.cauchy, 0, LOCATED),
    "logistic": (exact.located(lambda z: -z - 2 * log(1 + exp(-z))), 0, LOCATED),
    "laplace": (exact.located(lambda z: -abs(z) - log(2)), 0, [row for row in LOCATED if row[0] != row[1]]),
    "gumbel": (exact.located(lambda z: -z - exp(-z)), 0, LOCATED),
    "student_t": (
        exact.student_t,
        0,
        [(x, 3, loc, scale) for x, loc, scale in LOCATED] + [(x, df, 1, 2) for x in (1.1, 6) for df in SIZES],
    ),
    "gev": (
        exact.gev,
        0,
        [(x, 1, 2, shape) for x in (-0.5, 1, 3) for shape in (0, 1e-9, -1e-4, 0.099, 0.101, -0.4, 1)]
        + [(1e4, 0, 1, 0), (1e4, 0, 1, 0.2)],
    ),
    "half_normal": (lambda x, s: exact.normal(x, 0, s) + log(2), 1, HALF),
    "half_cauchy": (lambda x, s: exact.cauchy(x, 0, s) + log(2), 1, HALF),
    "exponential": (lambda x, rate: log(rate) - rate * x, 1, HALF),
    "log_normal": (
        lambda x, loc, s: exact.normal(log(x), loc, s) - log(x),
        0,
        [(1, 0, 1), (0.2, 1, 3), (TINY, 0, 1), (HUGE, 0, 1)],
    ),
    "gamma": (
        exact.gamma,
        0,
        [(2, 1, 1), (0.1, 2, 3), (TINY, 1, 2), (TINY, 0.5, 2), (2, TINY, 1), (2, 3, TINY), (1e4, 90, 1)],
    ),
    "inverse_gamma": (
        lambda x, a, scale: exact.gamma(1 / x, a, scale) - 2 * log(x),
        0,
        [(2, 1, 1), (0.1, 2, 3), (TINY, 2, 1), (HUGE, 0.01, 0.01)],
    ),
    "weibull": (exact.weibull, 1, [(1, 1, 1), (0.3, 0.5, 2), (1e4, 3, 2), (TINY, 2, 1), (2, 1, HUGE)]),
    "beta": (
        exact.beta,
        0,
        [(x, a, b) for x in (TINY, 0.3, BELOW_ONE) for a, b in ((1, 1), (0.5, 2), (40, 9), (TINY, 3))],
    ),
    "uniform": (lambda x, low, high: -log(high - low), 0, [(0.5, 0, 2), (-1, -1, 3), (3, -1, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_density_matches_mpmath(name):
    formula, constants, rows = CASES[name]
    assert_matches(getattr(logpdf, name), formula, rows, constants)


@pytest.mark.parametrize("name", ["bernoulli_logit", "binomial", "negative_binomial_log", "gev"])
def test_reverse_over_reverse_matches_mpmath(name):
    formula, constants, rows = CASES[name]
    assert_matches(getattr(logpdf, name), formula, rows, constants, outer=jax.jacrev)


@pytest.mark.parametrize("name", ["bernoulli_logit", "negative_binomial_log", "student_t", "gev"])
def test_float32_matches_mpmath(name):
    formula, constants, rows = CASES[name]
    rows = [row for row in rows if TINY not in row and HUGE not in row]
    # The float64 allowances come from cancellation too, but these rows lose three digits of seven at most.
    assert_matches(getattr(logpdf, name), formula, rows, constants, rtol=5e-4, atol=5e-5, dtype="float32")


@pytest.mark.parametrize("name", ["negative_binomial", "negative_binomial_log", "student_t"])
def test_approach_to_the_limit_has_relative_accuracy_and_infinity_is_the_limit(name):
    formula, constants, _ = CASES[name]
    sizes = (1e3, 1e8, 6e16, 1e40, HUGE, np.inf)
    rows = [(y, size, 1, 2) if name == "student_t" else (y, 1.5, size) for size in sizes for y in (0, 2, 39)]
    found = derivatives(getattr(logpdf, name), rows, constants)
    for index, row in enumerate(rows):
        expected = exact.exact_derivatives(formula, np.minimum(row, HUGE), constants)
        for order in range(3):
            slack = 1e-60 if np.inf in row else 0  # the oracle stops at 1e70
            np.testing.assert_allclose(found[order][index], expected[order], exact.RELATIVE, slack)


def test_logit_tails_have_relative_accuracy():
    """Separation shows only in these tiny numbers."""
    rows = [(1, 40), (0, -300)]
    assert_matches(logpdf.bernoulli_logit, CASES["bernoulli_logit"][0], rows[:1], 1, atol=0)
    two_classes = derivatives(lambda y, v: logpdf.categorical_logit(y, [0.0, v]), rows, 1)
    for found, expected in zip(two_classes, derivatives(logpdf.bernoulli_logit, rows, 1), strict=True):
        np.testing.assert_allclose(found, expected, exact.RELATIVE)


def simplex(p, q):
    return [p, q, 1 - p - q]


VECTOR_CASES = {
    "categorical": (
        lambda y, p, q: logpdf.categorical(y, simplex(p, q)),
        lambda y, p, q: log(simplex(p, q)[int(y)]),
        1,
        [(0, 0.2, 0.3), (2, 0.2, 0.3), (1, 0, 0.5), (0, TINY, 0.5), (0, 1, 0)],
    ),
    "categorical_logit": (
        lambda y, *logits: logpdf.categorical_logit(y, logits),
        lambda y, *logits: log(exact.softmax(logits)[int(y)]),
        1,
        [(y, *logits) for y in range(3) for logits in ((0, 0, 0), (1, -2, 1), (1e4, 0, -1e4), (0.1, 3, 40))],
    ),
    "multinomial": (
        lambda a, b, c, p, q: logpdf.multinomial([a, b, c], simplex(p, q)),
        lambda a, b, c, p, q: exact.multinomial([a, b, c], simplex(p, q)),
        3,
        [(0, 3, 3, 0, 0.5), (0, 3, 3, TINY, 0.5), (1, 20, 4, 0.2, 0.3), (0, 0, 0, 0.2, 0.3)],
    ),
    "multinomial_logit": (
        lambda *row: logpdf.multinomial_logit(row[:3], row[3:]),
        lambda *row: exact.multinomial(row[:3], exact.softmax(row[3:])),
        3,
        [(0, 3, 3, 0, 0, 0), (1, 20, 4, 1, -2, 1), (2, 0, 1, 1e4, 0, -1e4)],
    ),
    "ordered_logistic": (
        lambda y, predictor, *cuts: logpdf.ordered_logistic(y, predictor, cuts),
        exact.ordered_logistic,
        1,
        [(y, v, -1, 0, 2) for y in range(4) for v in (0, 0.4, -40, 1e4, -1e4)]
        + [(1, 0.3, 1e-9, 2e-9, 2), (1, 0.3, -50, 50, 51)],
    ),
    "dirichlet": (
        lambda p, *alpha: logpdf.dirichlet([p, 1 - p], alpha),
        exact.beta,
        0,
        [(0.3, 1, 1), (0.3, 0.5, 12), (TINY, 1, 2), (TINY, 0.5, 2)],
    ),
    "multivariate_normal": (
        lambda x, y, a, b, c: logpdf.multivariate_normal([x, y], 0.0, [[a, b], [b, c]]),
        lambda x, y, a, b, c: exact.normal(x, 0, a**0.5) + exact.normal(y, b / a * x, (c - b * b / a) ** 0.5),
        0,
        [(0, 0, 1, 0, 1), (1, -2, 2, 0.5, 3)],
    ),
    "lkj": (
        lambda r, eta: logpdf.lkj([[1.0, r], [r, 1.0]], eta),
        lambda r, eta: exact.beta((1 + r) / 2, eta, eta) - log(2),
        0,
        [(0, 1), (0.3, 1), (-0.9, 0.5), (0.5, 20)],
    ),
}


@pytest.mark.parametrize("name", VECTOR_CASES)
def test_vector_density_matches_mpmath(name):
    function, formula, constants, rows = VECTOR_CASES[name]
    assert_matches(function, formula, rows, constants)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: logpdf.beta(x, 1, 1), 0, (0, 0, 0)),
        (lambda x: logpdf.beta(x, 1, 3), 0, (np.log(3), -2, -2)),
        (lambda x: logpdf.beta(x, 3, 1), 1, (np.log(3), 2, -2)),
        (lambda x: logpdf.dirichlet(jnp.stack([x, 1 - x]), [1, 3]), 0, (np.log(3), -2, -2)),
        (lambda x: logpdf.gamma(x, 1, 2), 0, (np.log(2), -2, 0)),
        (lambda x: logpdf.weibull(x, 1, 0.5), 0, (np.log(2), -2, 0)),
        (lambda x: logpdf.exponential(x, 2), 0, (np.log(2), -2, 0)),
        (lambda x: logpdf.half_normal(x, 1), 0, (np.log(2 / np.pi) / 2, 0, -1)),
        (lambda x: logpdf.half_cauchy(x, 1), 0, (np.log(2 / np.pi), 0, -2)),
    ],
)
def test_prior_has_one_sided_derivatives_on_its_bound(function, x, expected):
    found = [order.item() for order in derivatives(function, [(x,)])]
    np.testing.assert_allclose(found, expected, rtol=0, atol=exact.ABSOLUTE)
