"""The traceable optimum, and its implicit derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import close, compilations, logistic, logistic_data, normal
from jax.test_util import check_grads

import jaxprob as jp
from jaxprob import logpdf, models, priors

DATA = logistic_data(40, 2)
MODEL = models.logistic_regression(prior=priors.Normal(1.0))


@pytest.fixture
def wide():
    with jax.enable_x64(True):
        yield


def slope(scale, x=DATA["X"], y=DATA["y"]):
    return jp.argmax(MODEL, {"X": x, "y": y}, fixed={"scale": scale})[0]["w"][0]


def by_the_driver(scale):
    return jp.map_estimate(MODEL, DATA, fixed={"scale": scale}).params["w"][0]


def test_the_callers_precision():
    params, converged = jax.jit(lambda data: jp.argmax(MODEL, data))({"X": DATA["X"].copy(), "y": 2 * DATA["y"] - 1})
    assert converged
    assert params["w"].dtype == jnp.float32
    close(params["w"][0], by_the_driver(1.0), 1e-5)


@pytest.mark.parametrize(
    "compose",
    [
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: jax.jit(jax.vmap(jax.jacfwd(f))),
        lambda f: jax.grad(lambda s: jax.vmap(jax.jit(f))(s).sum()),
    ],
)
def test_derivatives_in_a_hyperparameter(compose, wide):
    scales = np.array([0.3, 2.0])
    close(compose(slope)(scales), [(by_the_driver(s + 1e-5) - by_the_driver(s - 1e-5)) / 2e-5 for s in scales], 1e-7)


def test_derivatives_in_the_data_to_second_order(wide):
    check_grads(jax.jit(lambda x: slope(1.0, x)), (jnp.asarray(DATA["X"]),), order=2, modes=["rev"], eps=1e-5)


def test_closures_held_elements_and_bounds(wide):
    def optimum(y, held, pull):
        model = jp.Model(
            lambda p, d: logpdf.normal(d["y"], p["m"]),
            {"m": jp.positive(3)},
            lambda p: -pull * (p["m"][0] - p["m"][2]) ** 2 / 2,
        )
        return jp.argmax(model, {"y": y}, fixed={"m[2]": held})[0]["m"]

    arguments = jnp.array([3.0, -1.0, 0.0]), 1.0, 1.0
    assert optimum(*arguments).tolist() == pytest.approx([2, 0, 1], abs=0, rel=1e-12)
    by_y, by_held, by_pull = jax.jacrev(optimum, (0, 1, 2))(*arguments)
    close(by_y, np.diag([0.5, 0, 0]))
    close([by_held, by_pull], [[0.5, 0, 1], [-0.5, 0, 0]])


def test_a_simplex_and_a_scale(wide):
    model = jp.Model(lambda p, d: d["counts"] * jnp.log(p["p"]), {"p": jp.simplex(3)})
    counts = jnp.array([1.0, 2, 5])
    close(
        jax.jacobian(lambda c: jp.argmax(model, {"counts": c})[0]["p"])(counts),
        jax.jacobian(lambda c: c / c.sum())(counts),
    )
    close(jax.grad(lambda y: jp.argmax(normal(), {"y": y})[0]["sd"])(counts), jax.grad(jnp.std)(counts))


def test_failure_is_data():
    ys = jnp.array([[0, 1, 0, 1], [0, 0, 1, 1], [0, 1, 2, 1]])
    converged = jax.vmap(lambda y: jp.argmax(logistic(), {"X": jnp.array([[-2.0], [-1], [1], [2]]), "y": y})[1])(ys)
    assert converged.tolist() == [True, False, False]


def test_repeated_calls_compile_nothing():
    slope(1.0)
    with compilations() as seen:
        slope(2.0)
    assert not seen


def test_the_drivers_point_here():
    with pytest.raises(jp.InputError, match=r"jp\.argmax"):
        jax.grad(lambda y: jp.mle_estimate(normal(), {"y": y}).params["mean"])(jnp.ones(3))
