"""Each feature on a GPU against the CPU: pytest -m gpu"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from common import close, flat, logistic, logistic_data, newton_logistic
from mixed import intercepts
from scipy import sparse

import jaxprob as jp
from jaxprob import models, priors
from jaxprob.fitting import group_kernel
from jaxprob.objective import plan
from jaxprob.solvers import GD, LBFGS, SGD, Optax

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]

SMALL = logistic_data(300, 5)
COUNTS = models.negative_binomial_regression(), {"w": np.full(5, 0.2), "b": 1, "size": 9}, {"X": SMALL["X"]}
SITES = (np.arange(300) % 10) // 2 * 2 + SMALL["y"].astype(int) * (np.arange(300) % 3 == 0)
SPARSE = models.logistic_regression(prior=priors.Laplace(0.1))


def numbers(fit):
    return np.concatenate([flat(fit.params), flat(fit.stderr)])


FEATURES = {
    "one fit": lambda: numbers(jp.mle_estimate(logistic(5), SMALL)),
    "row blocks": lambda: numbers(jp.mle_estimate(logistic(20), logistic_data(400_000, 20, raw=True))),
    "ill-conditioned": lambda: numbers(jp.mle_estimate(logistic(5), {**SMALL, "X": SMALL["X"] + 1e5})),
    "bounds": lambda: numbers(jp.mle_estimate(models.categorical(classes=range(3)), {"y": [1, 2, 2]})),
    "lbfgs": lambda: numbers(jp.mle_estimate(logistic(5), SMALL, solver=LBFGS())),
    "gd": lambda: numbers(jp.mle_estimate(logistic(5), SMALL, solver=GD(0.5))),
    "sgd": lambda: numbers(jp.mle_estimate(logistic(5), SMALL, solver=SGD(0.1, tol=None, max_steps=500))),
    "optax": lambda: numbers(
        jp.mle_estimate(logistic(5), SMALL, solver=Optax(optax.adam(0.1), tol=None, max_steps=99))
    ),
    "clusters": lambda: numbers(jp.mle_estimate(logistic(5), SMALL, cluster=np.arange(300) // 5)),
    "profile": lambda: flat(jp.mle_estimate(logistic(5), SMALL).confint(method="profile")),
    "predict": lambda: jp.mle_estimate(models.logistic_regression(), SMALL).predict(SMALL),
    "simulate": lambda: np.asarray(
        jp.simulate(models.linear_regression(), {"w": 1, "b": 0, "sigma": 1}, COUNTS[2], 9)["y"]
    ),
    "batch": lambda: numbers(
        jp.mle_estimate(
            COUNTS[0], {**COUNTS[2], "y": jp.batched(np.random.default_rng(0).negative_binomial(9, 0.7, (50, 300)))}
        )
    ),
    "groups": lambda: numbers(jp.mle_estimate(logistic(5), SMALL, by=np.arange(300) // 170)),
    "bootstrap": lambda: flat(jp.bootstrap(logistic(5), SMALL, 200).confint(method="bca")),
    "empirical bayes": lambda: numbers(jp.empirical_bayes(intercepts("g", family="binomial"), SMALL | {"g": SITES})),
    "sparse": lambda: numbers(jp.mle_estimate(logistic(5), SMALL | {"X": sparse.csr_array(SMALL["X"].clip(0))})),
    "path": lambda: flat(jp.path(SPARSE, SMALL, "scale").params),
}


@pytest.mark.parametrize("name", FEATURES)
def test_the_gpu_agrees_with_the_cpu(name):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = FEATURES[name]()
    np.testing.assert_allclose(FEATURES[name](), expected, rtol=1e-6, atol=1e-7)


def test_argmax():
    def slope(scale):
        return jp.argmax(models.logistic_regression(prior=priors.Normal()), SMALL, fixed={"scale": scale})[0]["w"][0]

    with jax.enable_x64(True):
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.vmap(jax.grad(slope))(jnp.array([0.1, 1.0]))
        close(jax.vmap(jax.grad(slope))(jnp.array([0.1, 1.0])), expected)


def on_device(data):
    with jax.enable_x64(True):
        return jax.device_put(data)


def in_members(data, count):
    with jax.enable_x64(True):
        return {name: jp.batched(values.reshape(count, -1, *values.shape[1:])) for name, values in data.items()}


@pytest.mark.parametrize("model", [logistic(5), models.logistic_regression()], ids=["by hand", "built in"])
def test_data_on_the_device(model, monkeypatch):
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "accelerator", 2**18)  # so that there are blocks, and a sample
    data = logistic_data(200_000, 5, raw=True)
    close(numbers(jp.mle_estimate(model, on_device(data))), np.concatenate(newton_logistic(data)))


@pytest.mark.parametrize("model", [logistic(5), models.logistic_regression()], ids=["by hand", "built in"])
def test_members_on_the_device(model, monkeypatch):
    monkeypatch.setitem(group_kernel.LARGEST_GROUP, "accelerator", 64)
    data = logistic_data(200_000, 5)
    data["y"][400:800] = data["X"][400:800, 0] > 0
    with pytest.warns(jp.FitWarning, match="1 of 500 fits need attention .1 unbounded.: members 1"):
        fits = jp.mle_estimate(model, in_members(on_device(data), 500))
    for i in (0, 250, 499):
        member = {name: values[400 * i : 400 * (i + 1)] for name, values in data.items()}
        close(numbers(fits[i]), np.concatenate(newton_logistic(member)), 1e-6)


@pytest.mark.parametrize(
    ("entry", "value", "message"), [("X", np.nan, "missing"), ("X", np.inf, "infinite"), ("y", 0.5, "is 0.5 in row")]
)
def test_bad_values_on_the_device(entry, value, message):
    data = logistic_data(300, 5)
    data[entry][207] = value
    for given in (on_device(data), in_members(on_device(data), 3)):
        with pytest.raises(jp.InputError, match=message):
            jp.mle_estimate(models.logistic_regression(), given)


def test_argmax_under_jit_checks_data_on_the_device():
    model, placed = models.logistic_regression(prior=priors.Normal()), on_device(SMALL)
    with jax.enable_x64(True):
        found = jax.jit(lambda scale: jp.argmax(model, placed, fixed={"scale": scale})[0])(0.5)
    close(flat(found, "w", "b"), flat(jp.map_estimate(model, SMALL, fixed={"scale": 0.5}).params, "w", "b"))


def test_float32_products_have_full_precision():
    data = logistic_data(100_000, 32)
    wide, narrow = (jp.mle_estimate(logistic(32), data, dtype=dtype) for dtype in ("float64", "float32"))
    close((flat(narrow.params) - flat(wide.params)) / flat(wide.stderr), 0, 1e-3)  # TF32 would give about 0.1


def test_data_larger_than_the_device_and_a_mesh(monkeypatch):
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "accelerator", 2**18)
    data = logistic_data(100_000, 5, raw=True)
    expected = np.concatenate(newton_logistic(data))
    close(numbers(jp.mle_estimate(logistic(5), data, mesh=jax.sharding.Mesh(jax.devices(), "rows"))), expected)
    monkeypatch.setattr("jaxprob.objective.runtime.room_on", lambda device: 0)
    close(numbers(jp.mle_estimate(logistic(5), data)), expected)


def test_sampling():
    draws = jp.sample(models.bernoulli(priors.Beta(2, 2)), {"y": [1, 1, 1, 0]}, chains=2).draws["p"]
    close([draws.mean(), draws.std()], [5 / 8, (15 / 576) ** 0.5], 0.015)
