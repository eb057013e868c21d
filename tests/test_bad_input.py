"""Bad input is refused with its cause; awkward input gives the clean answer."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from common import T8, T8_SLOPE, close, flat, logistic, logistic_data, normal, normal_mean
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import gammaln

import jaxprob as jp
from jaxprob import logpdf, models, priors


def refused(model, data, match, **options):
    with pytest.raises(jp.InputError, match=match):
        jp.map_estimate(model, data, **options)


@pytest.mark.parametrize("labels", [(False, True), (-1, 1), (1, 2), (0.0, 1.0), ("no", "yes")])
@pytest.mark.parametrize(
    "container",
    [np.array, list, pd.Series, pl.Series, lambda y: pd.Series(y, dtype="category"), lambda y: np.array(y)[:, None]],
)
def test_class_labels(labels, container):
    fit = jp.mle_estimate(models.logistic_regression(), {"X": T8["X"], "y": container([labels[y] for y in T8["y"]])})
    close(fit.params["w"], T8_SLOPE)
    assert list(fit.classes) == list(labels)
    assert f"positive class is {fit.classes.tolist()[1]!r}" in fit.summary()


def test_classes_can_be_named():
    data = {"X": T8["X"], "y": np.where(T8["y"], "case", "control")}
    close(jp.mle_estimate(models.logistic_regression(classes=["control", "case"]), data).params["w"], T8_SLOPE)
    refused(
        models.logistic_regression(classes=["control", "Case"]),
        data,
        "'case' in row 0, which is not one of the classes",
    )
    refused(models.logistic_regression(), {"X": [1, 2, 3], "y": [0, 1, 2]}, "must have 2 classes, but has 3")
    refused(models.logistic_regression(), {"X": [1, 2, 3], "y": [0, 1, 0.5]}, "0.5 in row 2")
    refused(models.bernoulli(), {"y": ["yes", "yes"]}, "classes=")
    assert list(jp.mle_estimate(models.bernoulli(), {"y": [1, 1]}).classes) == [0, 1]


@pytest.mark.parametrize("reduce", [lambda rows: rows, jnp.sum, lambda rows: rows.sum(axis=1)])
def test_a_column_that_broadcasts(reduce):
    model = jp.Model(lambda p, d: reduce(logpdf.normal(d["y"], p["slope"] * d["x"])), {"slope": 0.0})
    refused(model, {"x": [1, 2, 3], "y": [[1], [2], [3]]}, r"data\['y'\] has shape \(3, 1\)")


def test_columns_that_agree_and_pairs_on_purpose_are_fine():
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], p["slope"] * d["x"]), {"slope": 0.0})
    close(jp.mle_estimate(model, {"x": [[1], [2], [3]], "y": [[1], [2], [3]]}).params["slope"], 1)
    model = jp.Model(lambda p, d: -jnp.sum((d["x"][:, None] + d["x"][None, :] - p["a"]) ** 2), {"a": 0.0})
    close(jp.mle_estimate(model, {"x": [1, 2, 3]}).params["a"], 4)


LOOKUPS = [
    lambda u, g: u[g],
    lambda u, g: jnp.take(u, g),
    lambda u, g: jax.vmap(lambda i: u[i])(g),
    lambda u, g: jnp.tile(u, (3, 1))[jnp.arange(3), g],
    lambda u, g: jax.lax.map(lambda i: u[i], g),
    lambda u, g: u[(1.0 * g).astype(int)],
    lambda u, g: u + 0 * jax.ops.segment_sum(u, g, 3),
]


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_index_out_of_range(lookup):
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], lookup(p["u"], d["group"])), {"u": jp.real(3)})
    refused(model, {"y": [1.0, 2, 3], "group": [1, 2, 3]}, r"data\['group'\].*index 3")
    close(jp.mle_estimate(model, {"y": [1.0, 2, 3], "group": [0, 1, 2]}).params["u"], [1, 2, 3])


def test_other_bad_indices():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["a"] * d["level"][d["group"]]),
        {"a": 0.0},
        predict=lambda p, d: p["a"] * d["level"][d["group"]],
    )
    data = {"y": [1.0, 2, 3], "level": [1.0, 2.0]}
    refused(model, {**data, "group": [0, -1, 1]}, r"data\['group'\], in row 1, gives the index -1")
    refused(model, {**data, "group": [0, 1, 2]}, "index 2")
    refused(model, {**data, "group": [0.0, 1.0, 1.0]}, r"astype\(int\)")
    with pytest.raises(jp.InputError, match="index 5"):
        jp.mle_estimate(model, {**data, "group": [0, 1, 1]}).predict({**data, "group": [5]})


def test_a_constant_index_out_of_range():
    refused(jp.Model(lambda p, d: logpdf.normal(d["y"], p["c"][1] + p["c"][2]), {"c": jp.real(2)}), T8, "index 2")


def test_series_in_different_orders():
    y = pd.Series([1.0, 2.0, 4.0])
    refused(models.linear_regression(), {"X": y[::-1], "y": y}, "different orders")


def test_an_index_that_a_where_discards_is_fine():
    def rows(params, data):
        y, cuts = data["y"], params["cuts"]
        return jnp.log(
            jnp.where(y == 2, 1, jax.nn.sigmoid(cuts[y])) - jnp.where(y == 0, 0, jax.nn.sigmoid(cuts[y - 1]))
        )

    close(
        jp.mle_estimate(jp.Model(rows, {"cuts": jp.ordered(2)}), {"y": [0, 1, 1, 2]}).params["cuts"],
        [-np.log(3), np.log(3)],
    )


def test_values_that_are_not_finite():
    x = np.ones((4, 2))
    x[2, 1] = np.inf
    refused(logistic(2), {"X": x, "y": [0, 1, 0, 1]}, r"data\['X'\] is infinite in row 2, column 1")
    refused(logistic(2), {"X": x, "y": [np.nan, 1, 0, 1]}, r"data\['X'\] is infinite in row 2", missing="drop")
    for y in (
        [1, np.nan],
        [1, None],
        np.ma.array([1, 2], mask=[0, 1]),
        pd.array([1, None], "Int64"),
        pl.Series([1, None]),
    ):
        refused(normal_mean(), {"y": y}, r"data\['y'\] is missing \(NaN\) in row 1")
    refused(models.bernoulli(), {"y": ["a", None, "b"]}, r"data\['y'\] is missing \(NaN\) in row 1")


@pytest.mark.parametrize("model", [logistic(), models.logistic_regression(), models.linear_regression()])
def test_lengths(model):
    refused(model, {"X": np.ones((0, 1)), "y": []}, "no rows")
    refused(model, {"X": T8["X"], "y": T8["y"][:7]}, r"unequal length.*7 rows")
    refused(model, {"X": T8["X"], "y": [1]}, r"data\['y'\] has 1 row")
    refused(model, T8, "weights has 7 rows", weights=np.ones(7))
    refused(model, T8, "weights has 9 rows", weights=np.arange(9))
    refused(model, T8, "weights is -1.0 in row 2", weights=[1, 1, -1, 1, 1, 1, 1, 1])
    refused(model, T8, "no positive", weights=np.zeros(8))


@pytest.mark.parametrize("count", [-1, 2.5])
@pytest.mark.parametrize("model", [models.poisson_regression(), models.negative_binomial_regression()])
def test_a_count_that_is_not_one(count, model):
    refused(
        model,
        {"X": [1, 2, 3, 4], "y": [5, 1, count, 0]},
        rf"data\['y'\] is {count} in row 2.*count",
        weights=[0, 1, 1, 1],
    )


def test_other_data_outside_the_support():
    refused(models.binomial(), {"y": [1, 5], "n": [3, 4]}, r"data\['y'\] is 5.* in row 1|data\['n'\] is 4.* in row 1")
    refused(logistic(), {"X": T8["X"], "y": 2 * T8["y"] - 1}, r"data\['y'\] is -1 in row 1.*0 or 1")
    by_hand = jp.Model(lambda p, d: d["y"] * p["a"] - jnp.exp(p["a"]) - gammaln(d["y"] + 1), {"a": 0.0})
    refused(by_hand, {"y": [3, -1]}, r"data\['y'\] is -1 in row 1")
    classes = jp.Model(lambda p, d: logpdf.categorical(d["y"], p["p"]), {"p": jp.simplex(3)})
    refused(classes, {"y": [1, 2, 3]}, r"data\['y'\] is 3 in row 2")


def test_a_row_of_weight_zero_is_deleted():
    fit = jp.mle_estimate(normal_mean(), {"y": [1, np.nan, 3]}, weights=[1, 0, 1])
    close([fit.params["mean"], fit.stderr["mean"], fit.n_obs], [2, 0.5**0.5, 2])


@given(st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_weights_are_repeated_rows(counts):
    data, weights = logistic_data(12, 1), np.array([*counts, *[1] * 9])
    weighted = jp.mle_estimate(logistic(), {**data, "count": weights}, weights="count")
    repeated = jp.mle_estimate(logistic(), {name: np.repeat(values, weights, axis=0) for name, values in data.items()})
    for field in ("params", "stderr"):
        close(flat(getattr(weighted, field)), flat(getattr(repeated, field)))
    close([weighted.bic, weighted.n_obs], [repeated.bic, repeated.n_obs])


@pytest.mark.parametrize("container", [dict, pd.DataFrame, pl.DataFrame])
def test_dropping_missing_rows(container):
    data = container(
        {
            "y": [1.0, None, 3.0, 5.0, 9.0, 7.0],
            "g": [0, 0, 0, 1, None, 1],
            "unread": [np.nan] * 6,
            "text": list("abcdef"),
        }
    )
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["u"][d["g"].astype(int)]), lambda d: {"u": jp.real(int(d["g"].max()) + 1)}
    )
    fit = jp.mle_estimate(model, data, missing="drop", weights=[1, 1, 3, 1, 1, 1])
    close(fit.params["u"], [2.5, 6])
    assert (fit.n_obs, list(fit.dropped)) == (6, [1, 4])
    assert "Dropped 2 rows" in fit.summary()
    refused(model, data, "is missing")


def test_entries_that_are_not_read_are_not_touched():
    class Untouchable:
        def __array__(self, *args, **kwargs):
            raise AssertionError

    fit = jp.mle_estimate(
        normal_mean(), {"y": [1, 2], "a": [np.nan], "b": Untouchable(), "c": np.full(2, np.nan)}, missing="drop"
    )
    assert fit.n_obs == 2


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda p, d: -np.exp(p["a"]) * d["y"], "jnp.exp"),
        (lambda p, d: -math.exp(p["a"]) * d["y"], "jnp.exp"),
        (lambda p, d: d["y"] * (p["a"] if p["a"] > 0 else 0), "jnp.where"),
        (lambda p, d: d["y"][d["y"] > 1] * p["a"], "jnp.where"),
        (lambda p, d: d["Y"] * p["a"], "Did you mean 'y'"),
        (lambda p, d: d["y"] * p["aa"], "Did you mean 'a'"),
        (lambda p, d: None, "must return one array"),
        (lambda p, d: d["y"][:, None] * p["a"] * jnp.ones(3), "one value per row"),
    ],
)
def test_mistakes_in_the_likelihood(function, advice):
    for y in ([1.0, 2.0], np.array([1.0, 2.0])):
        refused(jp.Model(function, {"a": 0.0}), {"y": y}, advice)


def test_bad_arguments():
    y = {"y": [1.0, 2.0]}
    refused(normal(), y, "Did you mean 'mean'", fixed={"meen": 1})
    refused(normal(), y, r"must be in \[0, inf\]", init={"sd": -1})
    refused(normal(), y, "has shape", init={"sd": [1, 2]})
    refused(normal(), y, "cov must be one of", cov="robust")
    refused(normal(), y, "dtype", dtype="float16")
    refused(normal(), y, "solver must", solver="newton")
    refused(normal(), y, "starts", starts=0)
    refused(normal(), np.ones(3), "mapping")
    refused(normal(), {"y": ["1", "2"]}, "not real numbers")
    refused(normal(), {"y": [[1], [2, 3]]}, "rectangular")
    refused(models.ridge, y, "must be a jp.Model")
    for build in (
        lambda: priors.Normal(0),
        lambda: models.bernoulli(priors.Normal(1)),
        lambda: models.ridge(-1),
        lambda: jp.real(0.5),
    ):
        with pytest.raises(jp.InputError):
            build()


def test_tracers_are_refused():
    for call in (
        lambda y: jp.mle_estimate(normal(), {"y": y}),
        lambda y: jp.mle_estimate(normal(), {"y": [1, 2]}, fixed={"sd": y[0]}),
    ):
        with pytest.raises(jp.InputError, match="tracer"):
            jax.jit(call)(jnp.ones(2))


def test_what_would_not_fit_in_memory_is_refused(monkeypatch):
    model, data = jp.models.linear_regression(), {"X": np.arange(900.0), "y": np.cos(np.arange(900.0))}
    fit = jp.mle_estimate(model, data)
    monkeypatch.setattr("jaxprob.data.memory.memory_bytes", lambda: 1e4)
    for call in (
        lambda: jp.simulate(model, fit.params, data, 100),
        lambda: fit.predict_interval(data),
        lambda: jp.sample(model, data),
        lambda: jp.mle_estimate(jp.models.linear_regression("y ~ X"), data),
    ):
        with pytest.raises(jp.InputError, match="the limit is half of the machine's"):
            call()


def test_a_missing_integer_in_a_long_column():
    y = np.ma.MaskedArray(np.ones(2**20 + 5, int), np.arange(2**20 + 5) == 2**20)
    with pytest.raises(jp.InputError, match=r"missing \(NaN\) in row 1048576"):
        jp.mle_estimate(jp.models.poisson_regression(), {"X": np.zeros(len(y)), "y": y})
