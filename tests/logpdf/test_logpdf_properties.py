"""Identities that hold for all parameters, on seeded random ones."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from logpdf_oracles import ABSOLUTE, RELATIVE
from scipy import special

from jaxprob import logpdf

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
reals = st.floats(-30, 30)


def magnitudes(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@seeded
@given(reals, magnitudes(-5, 20), magnitudes(-5, 20), st.lists(reals, min_size=4, max_size=4))
def test_probabilities_sum_to_one(logit, a, b, cuts):
    y = np.arange(-1, 14)
    with jax.enable_x64(True):
        for log_p in (
            logpdf.binomial_logit(y, 12, logit),
            logpdf.beta_binomial(y, 12, a, b),
            logpdf.categorical_logit(y, cuts),
            logpdf.ordered_logistic(y, logit, sorted(cuts)),
        ):
            assert abs(special.logsumexp(np.asarray(log_p))) < RELATIVE


@seeded
@given(st.integers(0, 500), reals, magnitudes(-8, 70))
def test_negative_binomial_forms_agree(y, log_mean, size):
    with jax.enable_x64(True):
        found = logpdf.negative_binomial_log(y, log_mean, size)
        np.testing.assert_allclose(found, logpdf.negative_binomial(y, np.exp(log_mean), size), RELATIVE, ABSOLUTE)


@seeded
@given(magnitudes(-3, 4), st.floats(0.3, 3))
def test_gamma_tails_match_scipy(shape, ratio):
    x = ratio * (shape + 1)
    with jax.enable_x64(True):
        found = np.exp([logpdf.gamma_logcdf(x, shape), logpdf.gamma_logsf(x, shape)])
    expected = special.gammainc(shape, x), special.gammaincc(shape, x)
    np.testing.assert_allclose(found, expected, RELATIVE, atol=1e-300)  # SciPy underflows


@seeded
@given(reals, magnitudes(-1, 6))
def test_student_tail_matches_scipy(x, df):
    with jax.enable_x64(True):
        np.testing.assert_allclose(np.exp(logpdf.student_t_logcdf(x, df)), special.stdtr(df, x), RELATIVE)
