"""Simulation and the bootstrap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import close, design, normal, normal_mean
from scipy import special, stats

import jaxprob as jp
from jaxprob import batched, logpdf, models
from jaxprob.fitting import group_kernel
from jaxprob.objective import evaluation

ONE = {"X": np.ones((1, 1))}


@pytest.mark.parametrize(
    ("model", "params", "data", "distribution"),
    [
        (models.bernoulli(), {"p": 0.3}, {"y": [0]}, stats.bernoulli(0.3)),
        (models.binomial(), {"p": [0.3]}, {"n": [20]}, stats.binom(20, 0.3)),
        (models.categorical(), {"p": [0.25, 0.5, 0.25]}, {"y": [0]}, stats.binom(2, 0.5)),
        (models.linear_regression(), {"w": 1, "b": 2, "sigma": 3}, ONE, stats.norm(3, 3)),
        (models.logistic_regression(), {"w": 1, "b": 0}, ONE, stats.bernoulli(special.expit(1))),
        (models.softmax_regression(), {"w": np.log([[1, 2, 1]]), "b": [0, 0, 0]}, ONE, stats.binom(2, 0.5)),
        (models.poisson_regression(), {"w": 1, "b": 2}, ONE, stats.poisson(np.exp(3))),
        (models.poisson_regression(), {"w": 20, "b": 2}, ONE, stats.poisson(np.exp(22))),
        (models.negative_binomial_regression(), {"w": np.log(6), "b": 0, "size": 2}, ONE, stats.nbinom(2, 0.25)),
        (models.negative_binomial_regression(), {"w": 1, "b": 0, "size": np.inf}, ONE, stats.poisson(np.e)),
    ],
)
def test_built_in_draws_have_the_right_moments(model, params, data, distribution):
    y = np.asarray(jp.simulate(model, params, data, 40_000)["y"])[:, 0]
    mean, variance, _, excess = distribution.stats("mvsk")
    assert abs(y.mean() - mean) < 4 * np.sqrt(variance / len(y))
    assert abs(y.var() / variance - 1) < 4 * np.sqrt((excess + 2) / len(y))


def test_a_replicate_depends_on_its_seed_and_number_alone(monkeypatch):
    def draw(count, **options):
        return np.asarray(
            jp.simulate(models.linear_regression(), {"w": 1, "b": 0, "sigma": 1}, ONE, count, **options)["y"]
        )

    whole = draw(50, seed=4)
    assert not np.array_equal(whole, draw(50, seed=5))
    monkeypatch.setitem(evaluation.PIECE_ELEMENTS, "cpu", 8)
    assert np.array_equal(whole[20:45], draw(25, seed=4, first=20))


def test_labels_and_batched_values():
    data = jp.simulate(models.bernoulli(), {"p": batched([0, 1])}, {"y": ["no", "yes", "no"], "note": "kept"}, 2)
    assert np.asarray(data["y"]).tolist() == [["no"] * 3, ["yes"] * 3]
    assert data["note"] == "kept"


def test_bad_simulations():
    for model, params, match in (
        (normal(), {"mean": 0, "sd": 1}, "no simulate function"),
        (models.linear_regression(), {"w": 1, "b": 0}, "needs a value for 'sigma'"),
        (models.linear_regression(), {"w": 1, "b": 0, "sigma": -1}, "must be in"),
        (models.linear_regression(), {"w": [1, 2], "b": 0, "sigma": 1}, "has shape"),
    ):
        with pytest.raises(jp.InputError, match=match):
            jp.simulate(model, params, ONE, 3)


SKEWED = np.random.default_rng(0).exponential(size=30)


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_intervals_match_scipy_on_the_same_replicates(method):
    fits = jp.bootstrap(normal_mean(), {"y": SKEWED}, 2000)
    given = stats.bootstrap((SKEWED,), np.mean, n_resamples=2, method="percentile")
    given.bootstrap_distribution = fits.params["mean"]
    expected = stats.bootstrap(
        (SKEWED,), np.mean, n_resamples=0, bootstrap_result=given, method=method, confidence_level=0.9
    )
    close(fits.confint(0.9, method)["mean"], expected.confidence_interval)
    close(fits.original.params["mean"], SKEWED.mean())
    assert "2,000 replicates" in fits.summary()


def spread(fits):
    return fits.params["mean"].std()


def test_rows_weights_and_clusters():
    tolerance = 4 / np.sqrt(2 * 4000)  # four Monte Carlo errors of a standard deviation
    error = SKEWED.std() / np.sqrt(30)
    close(spread(jp.bootstrap(normal_mean(), {"y": SKEWED}, 4000)) / error, 1, tolerance)
    close(spread(jp.bootstrap(normal_mean(), {"y": SKEWED}, 4000, weights=np.full(30, 4))) / error, 0.5, tolerance)
    close(
        spread(jp.bootstrap(normal_mean(), {"y": SKEWED}, 4000, sampling_weights=np.full(30, 4))) / error, 1, tolerance
    )
    data = {"y": np.append(np.repeat(SKEWED, 5), np.nan), "id": np.arange(151) // 5}
    close(spread(jp.bootstrap(normal_mean(), data, 4000, cluster="id", missing="drop")) / error, 1, tolerance)


def test_parametric():
    x, y, random = design(25, 1)
    fits = jp.bootstrap(
        models.linear_regression(), {"X": x, "y": y + random.normal(size=25)}, 4000, method="parametric"
    )
    close(fits.params["w"].std() / fits.original.stderr["w"], 1, 4 / np.sqrt(2 * 4000))


def test_the_same_seed_whatever_the_piece_size(monkeypatch):
    first = jp.bootstrap(normal(), {"y": SKEWED}, 700, seed=2)
    monkeypatch.setitem(group_kernel.LARGEST_GROUP, "cpu", 16)
    close(jp.bootstrap(normal(), {"y": SKEWED}, 600, seed=2).params["sd"], first.params["sd"][:600], 1e-12)


def test_dependent_rows_are_refused_unless_simulated():
    def draw(key, params, data):
        noise = jax.random.normal(key, data["y"].shape)
        return {"y": jax.lax.scan(lambda y, e: (params["a"] * y + e,) * 2, jnp.zeros(()), noise)[1]}

    model = jp.Model(lambda p, d: logpdf.normal(d["y"][1:], p["a"] * d["y"][:-1]), {"a": 0.0}, simulate=draw)
    with pytest.raises(jp.InputError, match="rows depend on each other"):
        jp.bootstrap(model, {"y": SKEWED})
    low, high = jp.bootstrap(model, {"y": SKEWED}, 200, method="parametric").confint()["a"]
    assert low < jp.mle_estimate(model, {"y": SKEWED}).params["a"] < high
