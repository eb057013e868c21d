"""Compiled code is reused, never stale, and leaves JAX as it found it."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import (
    T8,
    T8_SLOPE,
    close,
    compilations,
    flat,
    logistic,
    logistic_data,
    newton_logistic,
    normal,
    normal_mean,
)

import jaxprob as jp
from jaxprob import logpdf, models, priors
from jaxprob.objective import runtime

Y = {"y": np.array([1.0, 2.0, 6.0])}


def shifted(shift):
    return jp.Model(lambda p, d: logpdf.normal(d["y"], p["mean"] + shift(p["mean"])), {"mean": 0.0})


def in_a_loop(value):
    return jax.lax.scan(lambda total, _: (total + jax.jit(lambda z: z + jnp.sum(value))(0.0), None), 0.0, length=1)[0]


@pytest.mark.parametrize("read", [jnp.sum, in_a_loop, lambda value: jax.jit(lambda: jnp.sum(value))()])
@pytest.mark.parametrize("kind", [float, np.atleast_1d, lambda value: jnp.array([value])])
def test_a_global_that_changes(read, kind):
    state = {}
    model = shifted(lambda _: read(state["shift"]))
    for value in (1.0, 2.0, 1.0):
        state["shift"] = kind(value)
        close(jp.mle_estimate(model, Y).params["mean"], 3 - value)


def test_arrays_changed_in_place():
    shift, data = np.zeros(3), {"y": Y["y"].copy()}
    model = shifted(lambda _: shift)
    close(jp.mle_estimate(model, data).params["mean"], 3)
    shift += 1
    data["y"] *= 2
    close(jp.mle_estimate(model, data).params["mean"], 5)


@pytest.mark.parametrize("kind", ["jvp", "jvps", "vjp"])
def test_a_derivative_rule_that_changes(kind):
    state = {}
    half_square = (jax.custom_vjp if kind == "vjp" else jax.custom_jvp)(lambda x: x**2 / 2)
    if kind == "jvp":
        half_square.defjvp(lambda x, t: (half_square(x[0]), state["factor"] * x[0] * t[0]))
    elif kind == "jvps":
        half_square.defjvps(lambda t, _, x: state["factor"] * x * t)
    else:
        half_square.defvjp(lambda x: (half_square(x), x), lambda x, g: (state["factor"] * x * g,))
    model = jp.Model(lambda p, d: -half_square(d["y"] - p["mean"]), {"mean": 0.0})
    for factor in (1.0, 1.21):
        state["factor"] = factor
        fit = jp.mle_estimate(model, Y)
        close([fit.params["mean"], fit.stderr["mean"]], [3, (3 * factor) ** -0.5])
    with compilations() as seen:
        jp.mle_estimate(model, Y)
    assert not seen


def test_a_while_loop():
    def root(a):
        return jax.lax.while_loop(lambda c: c[1] < 30, lambda c: ((c[0] + a / c[0]) / 2, c[1] + 1), (a, 0))[0]

    fit = jp.mle_estimate(jp.Model(lambda p, d: logpdf.normal(d["y"], root(p["a"])), {"a": jp.positive()}), Y)
    close([fit.params["a"], fit.stderr["a"]], [9, 6 / np.sqrt(3)])


def test_new_values_compile_nothing():
    def fit(seed):
        model = models.logistic_regression(prior=priors.Normal(1 + seed))
        fixed = {f"w[{seed % 3}]": 0.1 * seed}
        jp.map_estimate(
            model, logistic_data(50, 3, seed), fixed=fixed, init={"b": seed / 9}, weights=np.full(50, seed + 1)
        )

    fit(0)
    with compilations() as seen:
        for seed in range(1, 20):
            fit(seed)
    assert not seen


def test_the_cache_is_bounded_and_keeps_no_data(monkeypatch):
    monkeypatch.setattr(runtime, "CACHE_SIZE", 2)
    monkeypatch.setattr(runtime, "_executables", type(runtime._executables)())
    for n in range(2, 6):
        y, shift = np.arange(n, dtype=float), np.ones(n)
        fit = jp.mle_estimate(normal_mean(), {"y": y})
        jp.mle_estimate(shifted(lambda _, shift=shift: shift), {"y": y})
    references = weakref.ref(y), weakref.ref(shift)
    assert fit.converged
    del y, shift, fit  # a fit refers to its data, for profiles
    jax.jit(lambda x: x)(0.0).block_until_ready()  # XLA frees its hold on arguments at its next call
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert len(runtime._executables) == 2


def test_float32_code_beside_a_fit():
    x, y = np.array([0.1, 0.2, 0.7]), np.array([0.3, 0.5, 0.9])
    users = jax.jit(lambda a: a * x + y)
    before = users(2.0)
    for model in (
        jp.Model(lambda p, d: logpdf.normal(d["y"], p["a"] * d["x"]), {"a": 0.0}),
        jp.Model(lambda p, d: logpdf.normal(y, p["a"] * x), {"a": 0.0}),
    ):
        fit = jp.mle_estimate(model, {"x": x, "y": y})
        close(fit.params["a"], x @ y / (x @ x), 1e-13)
        assert isinstance(fit.params["a"], np.ndarray)
    after = jax.jit(lambda a: a * x + y)(2.0)
    assert before.dtype == after.dtype == jnp.ones(1).dtype == np.float32
    close(after, before, 0)


def test_float32_code_after_a_fit_that_captured_its_arrays():
    x = np.array([0.1, 0.2, 0.7])
    fit = jp.mle_estimate(jp.Model(lambda p, d: logpdf.normal(x, p["a"]), {"a": 0.0}), {})
    assert jax.jit(lambda a: a * x)(2.0).dtype == np.float32
    assert fit.n_obs == 3


def test_narrow_data_is_widened():
    y, flag = np.array([1000, 3000, 2000], np.int32), np.array([True, False, False])

    def rows(params, data):
        return -((data["flag"].mean() - params["a"]) ** 2) * jnp.where(~data["flag"], 1, 2) - jax.scipy.special.gammaln(
            data["y"]
        )

    fit = jp.mle_estimate(jp.Model(rows, {"a": 0.0}), {"y": y, "flag": flag})
    close(fit.params["a"], 1 / 3, 1e-14)
    close(fit.log_likelihood, -sum(np.log(np.arange(1, value)).sum() for value in y), 1e-13)


@pytest.mark.parametrize("n", [100, 100_000])
def test_float32_fits(n):
    data = logistic_data(n, 6, raw=True)
    fit, (estimate, error) = jp.mle_estimate(logistic(6), data, dtype="float32"), newton_logistic(data)
    assert fit.params["w"].dtype == fit.stderr["w"].dtype == np.float32
    close((flat(fit.params) - estimate) / error, 0, 1e-3)
    close(flat(fit.stderr) / error, 1, 1e-4)


def test_float32_bounds():
    assert jp.mle_estimate(models.bernoulli(), {"y": [1, 1]}, dtype="float32").params["p"] == 1
    close(flat(jp.mle_estimate(normal(), Y, dtype=np.float32).params), [3, Y["y"].std()], 1e-6)


def test_a_jitted_likelihood_and_other_threads():
    model = jp.Model(jax.jit(logistic().log_likelihood), logistic().params)
    with ThreadPoolExecutor(2) as pool:
        fits = pool.map(lambda data: jp.mle_estimate(model, data), [T8, {**T8, "y": list(T8["y"]), "note": "text"}] * 2)
    close([fit.params["w"] for fit in fits], T8_SLOPE)


def test_importing_loads_nothing_heavy():
    heavy = {"optax", "pandas", "narwhals", "tqdm"}
    code = f"import sys, jaxprob, jax; print(jax.config.jax_enable_x64, {heavy} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "False set()\n"
    )
