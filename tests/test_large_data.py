"""The tuned path gives the whole-data answer, and is taken only when rows are independent."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import close, compilations, design, flat, logistic, logistic_data, newton_logistic

import jaxprob as jp
from jaxprob import logpdf, models, priors
from jaxprob.objective import plan, runtime
from jaxprob.objective.problem import Problem


def planned(model, data, **options):
    with runtime.precision(np.dtype(float)):
        return plan.plan_objective(Problem(model, data, use_prior=True, **options))


def same_as_whole(model, data, driver=jp.map_estimate, **options):
    """Fit on the tuned path, and again with that ruled out."""
    fit = driver(model, data, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_LEAST_WORK", np.inf)
        whole = driver(model, data, **{**options, "cov": "observed"})
    errors = flat(whole.stderr)
    assert (abs(flat(fit.params) - flat(whole.params)) <= (1e-7 if fit.covariance is not None else 1e-5) * errors).all()
    if fit.covariance is not None:
        np.testing.assert_allclose(flat(fit.stderr), errors, rtol=1e-6)
    close([fit.log_likelihood, fit.log_posterior], [whole.log_likelihood, whole.log_posterior], 1e-11)
    return fit


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "cpu", 2**12)
    monkeypatch.setattr(plan, "_LEAST_WORK", 0)


N = 3001
CAPTURED = np.linspace(0, 1, N)


def mean_of(function):
    return jp.Model(
        lambda p, d: logpdf.logistic(d["y"], function(p, d)),
        {"w": jp.real(3), "u": jp.real(4, init=0.1)},
        lambda p: -p["u"] @ p["u"] - p["w"] @ p["w"],
    )


def mixed_data():
    x, predictor, random = design(N, 3)
    return {
        "X": x,
        "x": x[:, 0] + np.arange(N) / N,
        "y": predictor + random.logistic(size=N),
        "g": random.integers(0, 4, N),
    }


INDEPENDENT = {
    "group effects": lambda p, d: d["X"] @ p["w"] + p["u"][d["g"]],
    "own row": lambda p, d: jax.nn.log_softmax(d["x"][:, None] * p["u"])[jnp.arange(len(d["g"])), d["g"]],
    "own row by numpy": lambda p, d: (d["x"][:, None] * p["u"])[np.arange(len(d["g"])), d["g"]],
    "take along": lambda p, d: jnp.take_along_axis(d["x"][:, None] * p["u"], d["g"][:, None], axis=1)[:, 0],
    "column stack": lambda p, d: jnp.column_stack([jnp.ones(len(d["x"])), d["x"], d["x"] ** 2]) @ p["w"],
    "numpy ones": lambda p, d: jnp.column_stack([np.ones(len(d["x"])), d["X"]]) @ p["u"],
    "vmap": lambda p, d: jax.vmap(lambda x, g: jnp.dot(x, p["w"]) + p["u"][g])(d["X"], d["g"]),
    "vmap over the data": lambda p, d: jax.vmap(lambda row: jnp.tanh(row["X"] @ p["w"]))(d),
    "logsumexp": lambda p, d: jax.nn.logsumexp(d["X"] * p["w"], axis=1),
    "transposed": lambda p, d: jnp.where(d["x"] > 0, p["w"] @ d["X"].T, jax.nn.softplus(p["u"][0])),
    "one hot": lambda p, d: jax.nn.one_hot(d["g"], 4) @ p["u"] + jnp.cumsum(d["X"], axis=1) @ p["w"],
    "scan over columns": lambda p, d: jax.lax.scan(lambda s, x: (jnp.tanh(s) + x * p["w"][0], None), d["x"], d["X"].T)[
        0
    ],
    "set a column": lambda p, d: d["X"].at[:, 0].set(d["x"]) @ p["w"],
    "two predictors": lambda p, d: (d["X"] @ p["w"]) * jnp.exp(d["X"] @ p["u"][:3] / 9) + p["u"][3],
}
DEPENDENT = {
    "centred": lambda p, d: (d["x"] - d["x"].mean()) * p["w"][0],
    "largest": lambda p, d: d["x"] / d["x"].max() * p["w"][0],
    "cumsum": lambda p, d: jnp.cumsum(d["x"]) / 1000 * p["w"][0],
    "length": lambda p, d: d["x"] * p["w"][0] * 1000 / len(d["y"]),
    "length in an array": lambda p, d: d["X"] @ (p["w"] * np.array([1, 1, 1000 / len(d["y"])])),
    "branch on length": lambda p, d: d["x"] * p["w"][0] * (2 if len(d["y"]) > 3000 else 1),
    "lag": lambda p, d: jnp.roll(d["x"], 1) * p["w"][0],
    "padded lag": lambda p, d: jax.lax.pad(d["x"], 0.0, [(1, -1, 0)]) * p["w"][0],
    "reversed": lambda p, d: d["x"][::-1] * p["w"][0],
    "sorted": lambda p, d: jnp.sort(d["x"]) * p["w"][0],
    "first row": lambda p, d: (d["x"] - d["x"][0]) * p["w"][0],
    "set the first row": lambda p, d: d["x"].at[0].set(50.0) * p["w"][0],
    "trend": lambda p, d: jnp.arange(len(d["x"])) / 1000 * p["w"][0],
    "position as a group": lambda p, d: p["u"][jnp.arange(len(d["x"])) // 1000],
    "another row": lambda p, d: d["x"][d["g"]] * p["w"][0],
    "group means": lambda p, d: jax.ops.segment_sum(d["x"], d["g"], 4)[d["g"]] / 1000 * p["w"][0],
    "scan over rows": lambda p, d: jax.lax.scan(lambda s, x: (s / 2 + x, s), 0.0, d["x"])[1] * p["w"][0],
    "captured": lambda p, d: CAPTURED * p["w"][0],
    "inside a jit": lambda p, d: jax.jit(lambda x: jax.nn.softplus(x - x.mean()))(d["x"]) * p["w"][0],
    "inside a branch": lambda p, d: (
        jax.lax.cond(p["u"][0] < 9, lambda x: x - x.mean(), lambda x: x, d["x"]) * p["w"][0]
    ),
    "regrouped": lambda p, d: d["X"].reshape(3, -1)[0] * p["w"][0],
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_go_in_blocks(name, small_blocks):
    model, data = mean_of(INDEPENDENT[name]), mixed_data()
    assert planned(model, data).is_blocked
    same_as_whole(model, data)


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_stay_whole(name, small_blocks):
    model, data = mean_of(DEPENDENT[name]), mixed_data()
    assert not planned(model, data).is_blocked
    with pytest.raises(jp.InputError, match="rows depend on each other"):
        jp.map_estimate(model, data, weights=np.full(N, 2))


def test_a_long_series_gets_the_whole_data_answer():
    y = np.cumsum(np.random.default_rng(0).normal(size=200_000))
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"][1:], p["a"] * (d["y"][:-1] - d["y"].mean()) + p["b"]), {"a": 0.0, "b": 0.0}
    )
    close(flat(jp.mle_estimate(model, {"y": y}).params), np.polyfit(y[:-1] - y.mean(), y[1:], 1))


def test_vouching_allows_weights_but_not_blocks(small_blocks):
    model = jp.Model(lambda p, d: logpdf.normal(d["y"], p["a"] * CAPTURED), {"a": 0.0}, independent_rows=True)
    data, weights = mixed_data(), np.arange(N) % 3
    assert not planned(model, data).is_blocked
    close(
        jp.mle_estimate(model, data, weights=weights).params["a"],
        (weights * CAPTURED) @ data["y"] / (weights @ CAPTURED**2),
    )


def test_a_summed_likelihood_is_still_row_by_row(small_blocks):
    model = jp.Model(lambda p, d: -0.5 * jnp.sum(jnp.cosh(d["y"] - d["X"] @ p["w"])), {"w": jp.real(3)})
    assert planned(model, mixed_data()).is_blocked
    assert same_as_whole(model, mixed_data(), weights=1 + np.arange(N) % 2).n_obs == 4501


def test_sorted_rows_with_a_rare_dummy():
    data = logistic_data(1_000_000, 3)
    data = {name: values[np.argsort(data["y"], kind="stable")] for name, values in data.items()}
    data["X"][:, 2] = np.isin(np.arange(1_000_000), np.linspace(5, 999_990, 12).astype(int))
    fit, (estimate, error) = jp.mle_estimate(models.logistic_regression(), data), newton_logistic(data)
    close((flat(fit.params) - estimate) / error, 0, 1e-7)
    close(flat(fit.stderr) / error, 1, 1e-6)


@pytest.mark.parametrize("cov", ["observed", None])
def test_separation_in_a_few_of_many_rows(cov):
    data = logistic_data(200_000, 7)
    data["X"][:, 2] = 0
    data["X"][np.flatnonzero(data["y"])[::3000], 2] = 1
    with pytest.warns(jp.FitWarning, match=r"w\[2\] runs"):
        fit = jp.mle_estimate(logistic(7), data, cov=cov)
    assert np.count_nonzero(fit.flags["w"] != "") == 1


@pytest.mark.parametrize("cov", ["observed", None])
def test_softmax_with_many_classes(cov, small_blocks):
    x, _, random = design(12_000, 6)
    data = {"X": x, "y": np.argmax(x @ random.normal(size=(6, 5)) / 2 + random.gumbel(size=(len(x), 5)), axis=1)}
    model = models.softmax_regression(prior=priors.Normal(0.3))
    assert planned(model, data).cut is not None
    same_as_whole(model, data, cov=cov)


def test_every_kind_of_parameter_beside_a_predictor(small_blocks):
    x, predictor, random = design(9000, 24)
    y = predictor + random.standard_t(5, 9000) + 3 * (random.random(9000) < 0.3)

    def rows(params, data):
        centre = (data["X"] @ (params["w"] * params["sd"]))[:, None] + params["shifts"]
        return logpdf.mixture(logpdf.logistic(data["y"][:, None], centre, params["sd"]), params["mix"])

    specs = {"w": jp.real(24), "sd": jp.positive(), "shifts": jp.ordered(2), "mix": jp.simplex(2)}
    model = jp.Model(rows, specs, lambda params: logpdf.normal(params["w"], 0, params["sd"]))
    assert planned(model, {"X": x, "y": y}).cut is not None
    same_as_whole(model, {"X": x, "y": y}, weights=random.integers(0, 4, 9000), fixed={"w[3]": 0.1})


@pytest.mark.parametrize("weighted", [False, True])
def test_a_gaussian_likelihood_needs_only_moments(weighted):
    x, predictor, random = design(150_000, 6, raw=True)
    x[:, 0] += 1e3
    data = {
        "X": x,
        "y": np.round(10 * predictor + random.normal(size=len(x))).astype(int),
        "offset": np.full(len(x), 2.0),
    }
    weights = random.random(len(x)) if weighted else None
    assert planned(models.ridge(), data, weights=weights).rows == 16
    same_as_whole(models.ridge(3.0), data, weights=weights)


def test_moments_are_not_used_where_they_would_lose_digits():
    t = np.linspace(1, 2, 100_000)
    x = t[:, None] ** np.arange(1, 8)
    data = {"X": x, "y": np.sin(9 * t) + np.random.default_rng(0).normal(size=len(t))}
    fit = jp.mle_estimate(models.linear_regression(), data)
    full = np.column_stack([x, np.ones(len(t))])
    close(
        (flat(fit.params, "w", "b") - np.linalg.lstsq(full, data["y"], rcond=0)[0]) / flat(fit.stderr, "w", "b"),
        0,
        1e-6,
    )


@pytest.mark.parametrize(
    "arrange", [np.asfortranarray, lambda x: x.astype(np.float32), lambda x: np.repeat(x, 2, axis=1)[:, ::2]]
)
def test_other_layouts_are_not_copied_whole(arrange, tmp_path):
    data = logistic_data(400_000, 20)
    np.save(tmp_path / "x.npy", data["X"])
    for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), arrange(data["X"])):
        tracemalloc.start()
        fit = jp.mle_estimate(logistic(20), {"X": x, "y": data["y"]})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < data["X"].nbytes / 2
        residuals = data["y"] - 1 / (1 + np.exp(-(x @ fit.params["w"] + fit.params["b"])))
        close(residuals @ x * fit.stderr["w"], 0, 1e-7)


@pytest.mark.parametrize("model", [models.logistic_regression(), models.linear_regression()])
@pytest.mark.parametrize(("bad", "cause"), [(np.nan, "missing"), (-np.inf, "infinite")])
def test_a_bad_value_deep_in_a_large_matrix(model, bad, cause):
    data = logistic_data(120_000, 10)
    data["X"][77_777, 4] = bad
    with pytest.raises(jp.InputError, match=rf"data\['X'\] is {cause}.* row 77777, column 4"):
        jp.mle_estimate(model, data)


def test_one_compilation_serves_any_number_of_rows():
    jp.mle_estimate(logistic(9), logistic_data(150_000, 9))
    with compilations() as seen:
        jp.mle_estimate(logistic(9), logistic_data(170_001, 9, seed=1))
    assert not seen


def test_the_route_for_accelerators(monkeypatch):
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "accelerator", 2**15)
    same_as_whole(logistic(9), logistic_data(30_000, 9))
