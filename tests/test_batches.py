"""Each member of a batch is its own single fit."""

import os
import signal
import threading
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from common import close, compilations, design, flat, logistic, logistic_data, normal, normal_mean
from hypothesis import given
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob import batched, logpdf, models, priors
from jaxprob.data.batched import member_of
from jaxprob.fitting import group_kernel
from jaxprob.fitting.groups import padded_lengths
from jaxprob.objective import runtime
from jaxprob.solvers import GD, LBFGS, SGD, Newton, Optax


def quietly(model, data, **options):
    with warnings.catch_warnings(action="ignore", category=jp.FitWarning):
        return jp.map_estimate(model, data, **options)


def same(member, single):
    assert (member.status, member.n_obs, member.n_params) == (single.status, single.n_obs, single.n_params)
    flags = flat(single.flags)
    assert list(flat(member.flags)) == list(flags)
    free, exact = flags == "", np.isin(flags, ["fixed", "at_bound"])
    if single.converged:
        assert (abs(flat(member.params)[free] - flat(single.params)[free]) <= 1e-6 * flat(single.stderr)[free]).all()
        close(flat(member.params)[exact], flat(single.params)[exact], 1e-12)
        np.testing.assert_allclose(
            member.covariance, single.covariance, 1e-5, 1e-6 * np.nanmax([0, *flat(single.stderr)]) ** 2
        )
        close([member.log_likelihood, member.log_posterior], [single.log_likelihood, single.log_posterior], 1e-7)


def equals_single_fits(model, data, **options):
    fits = quietly(model, data, **options)
    for i in range(len(fits)):
        same(
            fits[i], quietly(model, member_of(data, i), **{key: member_of(value, i) for key, value in options.items()})
        )
    return fits


X = design(40, 2, raw=True)[0] / [1, 100]
TRUTH = {"w": [2.0, -0.5], "b": 0.3}
BUILT_IN = {
    "bernoulli": (models.bernoulli(), {"p": 0.2}, {"y": np.zeros(6)}),
    "bernoulli with a prior": (models.bernoulli(priors.Beta(2, 3)), {"p": 0.2}, {"y": np.zeros(6)}),
    "binomial": (models.binomial(), {"p": [0.1, 0.5, 0.9]}, {"n": [5, 9, 4]}),
    "categorical": (models.categorical(classes=list("abc")), {"p": [0.1, 0.3, 0.6]}, {"y": list("aaaaaaa")}),
    "linear": (models.linear_regression(), {**TRUTH, "sigma": 30}, {"X": X}),
    "ridge": (models.ridge(2), {**TRUTH, "sigma": 0.5}, {"X": X}),
    "logistic": (models.logistic_regression(), TRUTH, {"X": X}),
    "softmax": (
        models.softmax_regression(prior=priors.Normal(2)),
        {"w": [[0, 1, 2], [0, 0.3, -0.3]], "b": [0, 0, 0]},
        {"X": X},
    ),
    "poisson": (models.poisson_regression(), TRUTH, {"X": X, "offset": np.linspace(0, 2, 40)}),
    "negative binomial": (models.negative_binomial_regression(), {**TRUTH, "size": 8}, {"X": X}),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_models(name):
    model, truth, data = BUILT_IN[name]
    fits = equals_single_fits(model, jp.simulate(model, truth, data, 30))
    assert not fits.alone  # bounds and limits at infinity are settled in compiled code
    if name in ("bernoulli", "binomial", "categorical", "negative binomial"):
        assert (flat(fits.flags) == "at_bound").any()


def test_hand_written_bounds():
    def rows(params, data):
        return logpdf.normal(data["y"], params["low"] + params["steps"][data["g"]], jnp.sqrt(1 + params["tau"] ** 2))

    model = jp.Model(rows, {"low": jp.interval(-0.3, 0.3), "steps": jp.ordered(3), "tau": jp.positive()})
    data = {"y": batched(np.random.default_rng(0).normal(size=(40, 12))), "g": np.arange(12) % 3}
    fits = equals_single_fits(model, data, fixed={"steps[0]": 0.0})
    assert 0 < np.count_nonzero(fits.params["tau"] == 0) < 40
    assert 0 < np.count_nonzero(fits.params["low"] == -0.3) < 40


def test_covariance_matrices():
    model = jp.Model(
        lambda p, d: logpdf.multivariate_normal(d["X"], p["mean"], p["S"]), {"mean": jp.real(2), "S": jp.covariance(2)}
    )
    data = {"X": batched(np.random.default_rng(0).normal(size=(5, 20, 2)))}
    equals_single_fits(model, data)
    equals_single_fits(model, data, fixed={"S[0,1]": batched(np.linspace(-0.2, 0.2, 5))})


def test_linear_algebra_on_two_threads_does_not_deadlock():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(400, 60, 20)), random.normal(size=(400, 60))
    fits = jp.mle_estimate(models.linear_regression(intercept=False), {"X": batched(x), "y": batched(y)})
    close(fits.params["w"][-1], np.linalg.lstsq(x[-1], y[-1])[0])


def test_many_columns():
    data = [logistic_data(150, 20, seed) for seed in range(4)]
    equals_single_fits(logistic(20), {name: batched([part[name] for part in data]) for name in "Xy"})


@pytest.mark.parametrize(
    "options",
    [
        {"weights": batched(np.random.default_rng(0).integers(0, 3, (4, 60)))},
        {"fixed": {"scale": batched([0.1, 1, 2, 9]), "w[0]": batched([0, 1, 2, 3]), "w[1]": 0.5}},
        {"fixed": {"w": batched(np.eye(4)[:, :2])}, "weights": np.arange(60) % 3},
        {"init": {"w": batched([-1, 0, 1, 2]), "b": 1.0}, "fixed": {"w[1]": 0}},
        {"fixed": {"b": batched([0, 1, 2, 3])}, "cov": "sandwich"},
        {"sampling_weights": batched(np.random.default_rng(0).random((4, 60))), "weights": 1 + np.arange(60) % 2},
        {"weights": batched(np.random.default_rng(0).integers(0, 2, (4, 60))), "cluster": np.arange(60) // 3},
    ],
)
def test_batched_arguments(options):
    equals_single_fits(models.logistic_regression(prior=priors.Normal(1)), logistic_data(60, 2), **options)


@pytest.mark.parametrize(
    "options",
    [{"solver": solver} for solver in (Newton(), LBFGS(), GD(), SGD(), Optax(optax.adam(0.1)))] + [{"starts": 2}],
)
def test_every_solver(options):
    equals_single_fits(normal(), {"y": batched(np.random.default_rng(0).normal(size=(3, 30)))}, **options)


def test_iterates_gain_the_axis():
    fits = jp.mle_estimate(
        normal_mean(), {"y": batched([[1.0], [2.0]])}, solver=GD(0.5, tol=None, max_steps=2, keep_iterates=True)
    )
    close(fits.iterates["mean"], [[0.5, 0.75], [1, 1.5]])


def test_failures_stay_with_their_members():
    data = logistic_data(30, 1)
    y = jp.simulate(models.logistic_regression(), {"w": 0.3, "b": 0}, {"X": data["X"]}, 1000)["y"]
    clean = jp.mle_estimate(logistic(), {"X": data["X"], "y": y}, init={"b": batched(np.zeros(1000))})
    y, start = np.array(y), np.zeros(1000)
    y[17], start[500] = data["X"][:, 0] > 0, np.inf
    with pytest.warns(jp.FitWarning, match=r"2 of 1,000 fits.*members 17, 500") as caught:
        fits = jp.mle_estimate(logistic(), {"X": data["X"], "y": batched(y)}, init={"b": batched(start)})
    assert (len(caught), fits.status[17], fits.status[500], fits.flags["w"][17, 0]) == (
        1,
        "unbounded",
        "non_finite",
        "unbounded",
    )
    assert sorted(fits.alone) == [17, 500]
    for field in ("params", "stderr"):
        assert np.array_equal(getattr(fits, field)["w"][fits.converged], getattr(clean, field)["w"][fits.converged])
    assert np.isnan(fits.stderr["b"][500])


def test_small_samples_get_the_same_diagnosis():
    model = models.logistic_regression()
    x = np.random.default_rng(0).integers(0, 2, (40, 7, 2))
    fits = equals_single_fits(model, jp.simulate(model, {"w": [1, -1], "b": 0}, {"X": batched(x)}, 40))
    assert (fits.status == "unbounded").any()


def test_the_piece_size_changes_nothing(monkeypatch):
    model, truth, data = BUILT_IN["logistic"]
    fits = [jp.mle_estimate(model, jp.simulate(model, truth, data, 70, seed=3))]
    monkeypatch.setitem(group_kernel.LARGEST_GROUP, "cpu", 8)
    fits.append(jp.mle_estimate(model, jp.simulate(model, truth, data, 70, seed=3)))
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    fits.append(jp.mle_estimate(model, jp.simulate(model, truth, data, 70, seed=3)))
    for other in fits[1:]:
        close(other.params["w"], fits[0].params["w"], 1e-12)


def test_one_compilation_for_new_data_and_any_count():
    def fit(seed):
        y = np.random.default_rng(seed).normal(size=(5 + seed, 40))
        jp.map_estimate(models.ridge(1.0 + seed), {"X": X, "y": batched(y)})

    fit(0)
    with compilations() as seen:
        for seed in range(1, 100):
            fit(seed)
    assert not seen


@pytest.mark.parametrize("shared", ["X", "y"])
def test_a_shared_entry_is_not_copied(shared):
    random = np.random.default_rng(0)
    data = {"X": random.normal(size=(1000, 8 if shared == "X" else 1)), "y": random.normal(size=1000)}
    varying = "y" if shared == "X" else "X"
    data[varying] = batched(random.normal(size=(2000, *data[varying].shape)))
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], d["X"] @ p["w"]), {"w": jp.real(data["X"].shape[-1])})
    jp.mle_estimate(model, data)
    tracemalloc.start()
    fits = jp.mle_estimate(model, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * data[shared].nbytes / 4
    close(fits[7].params["w"], np.linalg.lstsq(*member_of(data, 7).values())[0])


def test_missing_values_by_member():
    y = np.random.default_rng(0).normal(size=(3, 6))
    y[0, 0] = y[2, 4] = np.nan
    data = {"y": batched(y), "X": np.array([1, 2, 3, np.nan, 5, 7.0])}
    assert list(equals_single_fits(models.linear_regression(), data, missing="drop").n_obs) == [4, 5, 4]
    equals_single_fits(normal(), {"y": batched(y)}, weights=batched(1 - np.isnan(y)))
    with pytest.raises(jp.InputError, match=r"data\['y'\] in member 0, row 0 is missing"):
        jp.mle_estimate(normal(), {"y": batched(y)})


def test_bad_members_are_named():
    groups = jp.Model(lambda p, d: logpdf.normal(d["y"], p["u"][d["g"]]), {"u": jp.real(2)})
    for model, data, options, match in (
        (normal(), {"y": batched(np.eye(3))}, {"fixed": {"sd": batched([1, 2])}}, "same number of members"),
        (normal(), {"y": [1, 2]}, {"fixed": {"sd": batched([1, 2, -1])}}, "member 2.*sd"),
        (normal(), {"y": [1, 2]}, {"weights": batched([[1, 1], [1, -1]])}, "member 1, row 1"),
        (normal(), {"y": [1, 2]}, {"weights": batched([[1, 1], [0, 0]])}, "member 1 is 0 in every row"),
        (normal(), {"y": batched([[1, 2], [np.inf, 1]])}, {}, "member 1, row 0 is infinite"),
        (
            models.poisson_regression(),
            {"X": [1, 2, 3], "y": batched([[1, 2, 1], [1, 2, -1]])},
            {},
            "member 1.*-1 in row 2",
        ),
        (groups, {"y": [1, 2], "g": batched([[0, 1], [1, 0], [0, 2]])}, {}, "member 2.*index 2"),
    ):
        with pytest.raises(jp.InputError, match=match):
            jp.mle_estimate(model, data, **options)


def ragged(count=25):
    random = np.random.default_rng(0)
    ids = random.permutation(np.repeat([f"shop {i:02}" for i in range(count)], np.geomspace(4, 150, count).astype(int)))
    x = random.normal(size=len(ids))
    return pd.DataFrame(
        {
            "shop": ids,
            "X": x,
            "y": random.poisson(np.exp(1 + x / 2)),
            "visits": random.integers(1, 3, len(ids)),
            "day": np.arange(len(ids)) % 4,
        }
    )


@pytest.mark.parametrize("options", [{}, {"weights": "visits", "cov": "sandwich"}])
def test_ragged_groups(options):
    frame = ragged()
    frame.loc[3, "X"] = np.nan
    fits = jp.mle_estimate(models.poisson_regression(), frame, by="shop", missing="drop", **options)
    assert list(fits.groups) == sorted(set(frame["shop"]))
    for fit, (_, part) in zip(fits, frame.groupby("shop"), strict=True):
        same(fit, jp.mle_estimate(models.poisson_regression(), part, missing="drop", **options))
    assert list(fits.to_frame().query("parameter == 'b'")["group"]) == list(fits.groups)


def test_groups_with_clusters_and_their_own_fixed_values():
    frame = ragged(4).query("shop != 'shop 00'")
    fits = jp.mle_estimate(
        models.poisson_regression(), frame, by=frame["shop"].to_numpy(), cluster="day", fixed={"w": batched([0, 1, 2])}
    )
    for w, (_, part) in enumerate(frame.groupby("shop")):
        same(fits[w], jp.mle_estimate(models.poisson_regression(), part, cluster="day", fixed={"w": w}))


def test_groups_of_time_series_are_not_padded():
    model = jp.Model(lambda p, d: logpdf.normal(d["X"][1:], p["a"] * d["X"][:-1]), {"a": 0.0})
    frame = ragged(3)
    for fit, (_, part) in zip(jp.mle_estimate(model, frame, by="shop"), frame.groupby("shop"), strict=True):
        x = part["X"].to_numpy()
        close(fit.params["a"], x[1:] @ x[:-1] / (x[:-1] @ x[:-1]))


def test_groups_of_a_model_with_a_parameter_per_row():
    data = {"y": [1, 2, 3, 4], "n": [5, 5, 5, 5]}
    close(jp.mle_estimate(models.binomial(), data, by=[0, 1, 0, 1]).params["p"], [[0.2, 0.6], [0.4, 0.8]])
    with pytest.raises(jp.InputError, match="groups of equal size"):
        jp.mle_estimate(models.binomial(), data, by=[0, 1, 1, 1])


def test_a_group_too_small_to_fit():
    with pytest.warns(jp.FitWarning, match="groups 'a'"):
        fits = jp.mle_estimate(normal(), {"y": [1.0, 2, 4], "g": list("abb")}, by="g")
    assert list(fits.status) == ["unbounded", "converged"]
    close(fits.params["mean"], [1, 3])


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=40))
def test_padding_at_most_doubles_the_rows(sizes):
    lengths = padded_lengths(np.array(sizes))
    assert (lengths >= sizes).all()
    assert lengths.sum() <= 2 * sum(sizes)


def test_what_a_batch_offers():
    model, truth, data = BUILT_IN["logistic"]
    fits = jp.mle_estimate(model, jp.simulate(model, truth, data, 5))
    shapes = [
        fits.params["w"],
        fits.pvalues["b"],
        fits.covariance,
        fits.confint()["w"],
        fits.aic,
        fits.bic,
        fits.message,
    ]
    assert [array.shape for array in shapes] == [(5, 2), (5,), (5, 3, 3), (5, 2, 2), (5,), (5,), (5,)]
    close(fits.predict(data)[3], fits[3].predict(data))
    close(np.array(fits.derive(lambda p: p["w"].sum()))[:, -1], fits[-1].derive(lambda p: p["w"].sum()))
    close(fits[1:3].params["b"], fits.params["b"][1:3])
    close(fits[2].history[-1], -fits.log_posterior[2])
    assert fits.to_frame().shape == (15, 9)
    assert "5 fits, 5 converged" in fits.summary()
    assert jp.mle_estimate(model, jp.simulate(model, truth, data, 5), cov=None).covariance is None


def test_float32():
    model, truth, data = BUILT_IN["poisson"]
    data = jp.simulate(model, truth, data, 50)
    wide, narrow = jp.mle_estimate(model, data), jp.mle_estimate(model, data, dtype="float32")
    assert narrow.params["w"].dtype == np.float32
    close((narrow.params["w"] - wide.params["w"]) / wide.stderr["w"], 0, 1e-4)


def test_an_interrupt_stops_the_work(request):
    # A shell's background job starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    calls = []

    def work(item):
        calls.append(item)
        if item == 3:
            os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(0.01)
        return 1

    with pytest.raises(KeyboardInterrupt):
        runtime.for_each(work, range(1, 100_000), np.dtype(float), lambda done: None)
    jp.mle_estimate(normal_mean(), {"y": batched(jax.numpy.ones((2, 3)))})  # the threads are free again
    assert len(calls) < 10_000


def test_histories_of_any_length_are_kept(monkeypatch):
    monkeypatch.setitem(group_kernel.LARGEST_GROUP, "cpu", 2)
    model = jp.Model(lambda p, d: logpdf.poisson_log(d["y"], p["log_rate"]), {"log_rate": jp.real()})
    fits = jp.mle_estimate(model, {"y": np.array([0, 1, 2])}, init={"log_rate": batched([0.1, 1, 20, 25, 0.5])})
    assert fits.steps.min() < 10 < fits.steps.max()
    np.testing.assert_array_equal(np.isnan(fits.history), np.arange(fits.steps.max()) >= fits.steps[:, None])
    close(fits.history[np.arange(5), fits.steps - 1], -fits.log_likelihood)
