"""Densities of vectors and matrices: batch shapes, supports and shape errors."""

import jax
import numpy as np
import pytest
from logpdf_oracles import RELATIVE
from scipy import special, stats

from jaxprob import logpdf

COVARIANCE = np.array([[2.0, 0.5, 0.1], [0.5, 1.0, -0.3], [0.1, -0.3, 3.0]])
ROWS = np.random.default_rng(0).dirichlet([2, 2, 2], size=4)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_each_row_may_have_its_own_probabilities():
    y, counts = np.array([2, 0, 1, 1]), np.array([[1, 0, 4], [0, 0, 0], [2, 2, 2], [9, 1, 0]])
    expected = np.log(ROWS[np.arange(4), y])
    np.testing.assert_allclose(logpdf.categorical(y, ROWS), expected, RELATIVE)
    np.testing.assert_allclose(logpdf.categorical_logit(y, np.log(ROWS) + 3), expected, RELATIVE)
    expected = [stats.multinomial.logpmf(c, c.sum(), p) for c, p in zip(counts, ROWS, strict=True)]
    np.testing.assert_allclose(logpdf.multinomial(counts, ROWS), expected, RELATIVE)
    np.testing.assert_allclose(logpdf.multinomial_logit(counts, np.log(ROWS) + 3), expected, RELATIVE)


def test_dirichlet_matches_scipy():
    np.testing.assert_allclose(logpdf.dirichlet(ROWS, [1, 2, 3]), stats.dirichlet.logpdf(ROWS.T, [1, 2, 3]), RELATIVE)
    np.testing.assert_allclose(logpdf.dirichlet(ROWS, 0.5), stats.dirichlet.logpdf(ROWS.T, [0.5] * 3), RELATIVE)


@pytest.mark.parametrize("covariance", [COVARIANCE, np.stack([COVARIANCE] * 4)], ids=["shared", "per row"])
def test_multivariate_normal_matches_scipy(covariance):
    expected = stats.multivariate_normal.logpdf(ROWS, [1, 2, 3], COVARIANCE)
    np.testing.assert_allclose(logpdf.multivariate_normal(ROWS, [1, 2, 3], covariance), expected, RELATIVE)


def test_lkj_is_normalised():
    volumes = [1, 2, np.pi**2 / 2, 32 * np.pi**2 / 27]  # of the sets of correlation matrices
    for order, volume in enumerate(volumes, start=1):
        assert np.exp(-logpdf.lkj(np.eye(order), 1)) == pytest.approx(volume, rel=RELATIVE)
    # For order 3, the partial correlations are independent, and Beta distributed on (-1, 1).
    r, s, partial, eta = 0.3, -0.5, 0.4, 2.5
    jacobian = np.sqrt((1 - r * r) * (1 - s * s))
    t = r * s + partial * jacobian
    shapes = [eta + 0.5, eta + 0.5, eta]
    expected = stats.beta.logpdf([r, s, partial], shapes, shapes, -1, 2).sum() - np.log(jacobian)
    assert float(logpdf.lkj([[1, r, s], [r, 1, t], [s, t, 1]], eta)) == pytest.approx(expected, rel=RELATIVE)


def test_values_outside_the_support():
    outside = [-np.inf, -np.inf, np.nan]
    np.testing.assert_array_equal(logpdf.multinomial([[-1, 2], [0.5, 2], [np.nan, 1]], [0.5, 0.5]), outside)
    np.testing.assert_array_equal(logpdf.dirichlet([[0, 0.7], [-0.5, 1.5], [np.nan, 1]], 0.5), outside)
    matrices = [[[1, 2], [2, 1]], [[2, 0], [0, 1]], [[1, np.nan], [np.nan, 1]]]
    np.testing.assert_array_equal(logpdf.lkj(matrices, 2), outside)


def test_invalid_parameters():
    indefinite, factor = [[1, 2], [2, 1]], [[1, 0], [0.5, 1]]
    assert np.isnan(logpdf.multivariate_normal([0, 0], 0, [indefinite, factor])).all()
    assert np.isnan(logpdf.multinomial([1, 2], special.expit([1, 2])))
    assert np.isnan(logpdf.dirichlet([0.5, 0.5], [0, 1]))
    assert np.isnan(logpdf.lkj(np.eye(2), 0))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (logpdf.categorical, (0, 0.5), "`p` must be an array"),
        (logpdf.multinomial, ([1, 2], [1.0]), "2 classes but `p` has 1"),
        (logpdf.dirichlet, (0.5, [1, 1]), "`x` must be an array"),
        (logpdf.multivariate_normal, ([0, 0], 0, [1, 1]), "must be square"),
        (logpdf.multivariate_normal, ([0, 0], 0, COVARIANCE), "3 by 3"),
        (logpdf.mixture, (np.zeros((2, 5)), [0.5, 0.5]), "last axis"),
    ],
)
def test_wrong_shapes_are_explained(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
