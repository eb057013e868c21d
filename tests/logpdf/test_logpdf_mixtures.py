"""Mixtures, zero inflation and censoring, where a discarded term must not reach the derivatives."""

import jax
import logpdf_oracles as exact
import numpy as np
import pytest
from logpdf_oracles import BELOW_ONE, TINY, assert_matches, derivatives
from mpmath import exp, log

from jaxprob import logpdf


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_mixture_matches_mpmath(outer):
    rows = [(w, a, b) for w in (0, TINY, 0.3, BELOW_ONE, 1) for a, b in ((0, 0), (-1, -3), (-1e4, -1e4 + 2))]
    assert_matches(
        lambda w, a, b: logpdf.mixture([a, b], [w, 1 - w]),
        lambda w, a, b: log(w * exp(a) + (1 - w) * exp(b)),
        [*rows, (0.3, -1e4, 0), (0, 5, 0)],
        outer=outer,
    )


def test_a_component_outside_its_support_is_ignored():
    assert_matches(
        lambda w, a: logpdf.mixture([logpdf.log_normal(-1, a), logpdf.normal(-1, a)], [w, 1 - w]),
        lambda w, a: log(1 - w) + exact.normal(-1, a, 1),
        [(0, 2), (0.3, 2)],
    )


def test_a_dominant_component_of_weight_zero_leaves_everything_finite():
    value, gradient, hessian = derivatives(lambda w, a, b: logpdf.mixture([a, b], [w, 1 - w]), [(0, 0, -1e4)])
    assert value == -1e4
    assert gradient[0, 0] > 1e100
    assert gradient[0, 1:].tolist() == [0, 1]
    assert np.isfinite(hessian).all()


def test_mixture_takes_arrays_or_lists():
    components = np.array([[0, -1], [-np.inf, -np.inf], [np.nan, 0], [-2, -np.inf]])
    stacked = logpdf.mixture(components, np.array([0.25, 0.75]))
    expected = [np.log(0.25 + 0.75 / np.e), -np.inf, np.nan, np.log(0.25) - 2]
    np.testing.assert_allclose(stacked, expected, rtol=1e-6)  # float32
    np.testing.assert_array_equal(logpdf.mixture(list(components.T), [0.25, 0.75]), stacked)
    assert np.isnan(logpdf.mixture([0, 0], [-0.1, 1.1]))


def inflated(y, p, rate):
    return log(p * (y == 0) + (1 - p) * exp(exact.poisson(y, rate)))


def test_zero_inflated_matches_mpmath():
    assert_matches(
        lambda y, p, rate: logpdf.zero_inflated(y, logpdf.poisson(y, rate), p),
        inflated,
        [(y, p, 2) for y in (0, 3) for p in (0, TINY, 0.3, BELOW_ONE)] + [(0, 1, 2), (0, 0.3, 1e4)],
        constants=1,
    )


def test_zero_inflated_logit_matches_mpmath():
    assert_matches(
        lambda y, logit, rate: logpdf.zero_inflated_logit(y, logpdf.poisson(y, rate), logit),
        lambda y, v, rate: log(exp(v) * (y == 0) + exp(exact.poisson(y, rate))) - log(1 + exp(v)),
        [(y, logit, 2) for y in (0, 3) for logit in (0, -2, 40, 1e4, -1e4)],
        constants=1,
    )


def test_zero_inflation_keeps_the_conventions():
    y = np.array([-1, 2.5, np.nan])
    for inflate in (logpdf.zero_inflated, logpdf.zero_inflated_logit):
        np.testing.assert_array_equal(inflate(y, logpdf.poisson(y, 1), 0.3), [-np.inf, -np.inf, np.nan])
        assert np.isnan(inflate(0, np.nan, 0.3))
    assert np.isnan(logpdf.zero_inflated(0, -1, [-0.1, 1.1])).all()


def test_censoring_ignores_an_infinite_unused_term():
    assert_matches(
        lambda t, seen, *row: logpdf.censored(logpdf.weibull(t, *row), logpdf.weibull_logsf(t, *row), seen),
        lambda t, seen, shape, scale: exact.weibull(t, shape, scale) if seen else -((t / scale) ** shape),
        [(3, 1, 2, 1.5), (3, 0, 2, 1.5), (0, 0, 0.5, 1.5), (0, 0, 2, 1.5)],
        constants=2,
    )
    np.testing.assert_array_equal(logpdf.censored(-1, -2, [1, 0, 2, np.nan]), [-1, -2, -np.inf, np.nan])
