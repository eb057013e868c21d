"""Each solver reaches the same optimum, and the textbook ones take the textbook's steps."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from common import close, design, flat, logistic, logistic_data, newton_logistic, normal, normal_mean
from scipy.special import expit

import jaxprob as jp
from jaxprob import logpdf, models
from jaxprob.solvers import GD, LBFGS, SGD, Newton, Optax, dispatch

DATA = logistic_data(200, 3)
PENALISED = logistic(3, log_prior=lambda params: logpdf.normal(params["w"], 0, 0.5))


def by_hand(rows_at, rate_at, steps, weights=None):
    """w <- w - rate * gradient of (the mean loss of some rows + the prior's penalty / n)."""
    x, w, path = np.column_stack([DATA["X"], np.ones(200)]), np.zeros(4), []
    weights = np.ones(200) if weights is None else weights
    for k in range(steps):
        rows = rows_at(k)
        slope = x[rows].T @ (weights[rows] * (expit(x[rows] @ w) - DATA["y"][rows])) / len(rows) / weights.mean()
        w = w - rate_at(k) * (slope + np.append(4 * w[:3], 0) / weights.sum())
        path.append(w)
    return np.array(path)


def path_of(fit):
    return np.column_stack([fit.iterates["w"], fit.iterates["b"]])


@pytest.mark.parametrize(
    ("step_size", "rate_at"),
    [
        (0.5, lambda k: 0.5),
        (lambda k: 1 / (1 + k), lambda k: 1 / (1 + k)),
        (lambda k: 0.5 if k < 9 else 0.1, lambda k: 0.5 if k < 9 else 0.1),
        (optax.exponential_decay(0.7, 10, 0.5), lambda k: 0.7 * 0.5 ** (k / 10)),
    ],
)
def test_gd_step_for_step(step_size, rate_at):
    fit = jp.map_estimate(PENALISED, DATA, solver=GD(step_size, tol=None, max_steps=37, keep_iterates=True))
    expected = by_hand(lambda k: np.arange(200), rate_at, 37)
    close(path_of(fit), expected, 1e-13)
    close(flat(fit.params), expected[-1], 1e-13)
    assert (fit.steps, len(fit.history), fit.status) == (37, 37, "max_steps")
    assert (np.diff(fit.history) < 0).all()


@pytest.mark.parametrize(("shape", "weights"), [((20_000,), None), ((300, 7), 1.0 + np.arange(200) % 3)])
def test_sgd_step_for_step(shape, weights):
    indices = np.random.default_rng(0).integers(0, 200, shape)
    expected = by_hand(lambda k: np.atleast_1d(indices[k]), lambda k: 1 / np.sqrt(k + 1), len(indices), weights)
    options = {"indices": indices, "tol": None, "keep_iterates": True}
    fit = jp.map_estimate(
        PENALISED, DATA, weights=weights, solver=SGD(lambda k: (k + 1) ** -0.5, average=False, **options)
    )
    close(path_of(fit), expected, 1e-12)
    close(flat(fit.params), expected[-1], 1e-12)
    fit = jp.map_estimate(PENALISED, DATA, weights=weights, solver=SGD(lambda k: (k + 1) ** -0.5, **options))
    close(flat(fit.params), expected[len(indices) // 2 :].mean(axis=0), 1e-12)


def test_a_constant_step_stalls_and_a_decreasing_one_does_not():
    best = jp.map_estimate(PENALISED, DATA).log_posterior

    def gap(step_size):
        return (
            best
            - jp.map_estimate(
                PENALISED, DATA, solver=SGD(step_size, 1, False, tol=None, max_steps=100_000)
            ).log_posterior
        )

    assert gap(lambda k: 10 / (k + 100)) < gap(0.1) / 10


def test_the_seed_decides_the_rows():
    fits = [jp.mle_estimate(PENALISED, DATA, solver=SGD(0.1, tol=None, max_steps=50), seed=seed) for seed in (1, 1, 2)]
    assert fits[0].params["b"] == fits[1].params["b"] != fits[2].params["b"]


def test_optax_matches_its_own_loop():
    fit = jp.map_estimate(PENALISED, DATA, solver=Optax(optax.sgd(0.5), tol=None, max_steps=20))
    close(flat(fit.params), by_hand(lambda k: np.arange(200), lambda k: 0.5, 20)[-1], 1e-13)
    frozen = optax.multi_transform({"go": optax.adam(0.1), "stay": optax.set_to_zero()}, {"w": "go", "b": "stay"})
    assert jp.map_estimate(PENALISED, DATA, solver=Optax(frozen, tol=None, max_steps=20)).params["b"] == 0


AUTOMATIC = [Newton(), LBFGS(), GD(), SGD(), SGD(batch_size=1), SGD(average=False), Optax(optax.lbfgs())]


@pytest.mark.parametrize("solver", AUTOMATIC)
def test_raw_units_need_no_tuning(solver):
    data = logistic_data(2000, 5, raw=True)
    fit, (estimate, error) = jp.mle_estimate(logistic(5), data, solver=solver), newton_logistic(data)
    assert fit.converged
    close((flat(fit.params) - estimate) / error, 0, solver.tol)
    close(flat(fit.stderr) / error, 1, max(solver.tol, 1e-8))


@pytest.mark.parametrize("solver", [*AUTOMATIC, Optax(optax.adam(0.1))])
def test_scales_and_bounds(solver):
    y = 50 + 10 * np.random.default_rng(0).normal(size=300)
    fit = jp.mle_estimate(normal(), {"y": y}, solver=solver)
    close((flat(fit.params) - [y.mean(), y.std()]) / flat(fit.stderr), 0, solver.tol)
    fit = jp.mle_estimate(models.categorical(classes=[0, 1, 2]), {"y": [1, 2] * 3}, solver=solver)
    assert (fit.params["p"][0], fit.flags["p"][0]) == (0, "at_bound")


def test_an_explicit_step_is_cut_off_at_a_bound():
    model = jp.Model(normal_mean().log_likelihood, {"mean": jp.positive()})
    fit = jp.mle_estimate(model, {"y": [-1.0, 0.0]}, solver=GD(0.5))
    assert (fit.params["mean"], fit.flags["mean"]) == (0, "at_bound")


@pytest.mark.parametrize(
    "solver", [SGD(batch_size=10), SGD(0.05, 10, tol=0.05), Optax(optax.sgd(lambda k: 1 / (k + 1)), 10, tol=0.1)]
)
def test_the_prior_is_scaled_for_minibatches(solver):
    y = np.random.default_rng(0).normal(size=1000)
    model = normal_mean(log_prior=lambda params: logpdf.normal(params["mean"], 0, 0.1))
    fit = jp.map_estimate(model, {"y": y - y.mean() + 1}, solver=solver)
    assert abs(fit.params["mean"] - 1 / 1.1) <= solver.tol / np.sqrt(1100)


@pytest.mark.parametrize("kind", [Newton, LBFGS, GD, SGD])
def test_step_limits(kind):
    data = logistic_data(500, 5, raw=True)
    with pytest.warns(jp.FitWarning, match="limit of 2 steps"):
        assert jp.mle_estimate(logistic(5), data, solver=kind(max_steps=2)).status == "max_steps"
    fit = jp.mle_estimate(logistic(5), data, solver=kind(tol=None, max_steps=300, keep_iterates=True))
    assert fit.steps == len(fit.history) == len(fit.iterates["w"]) == 300
    assert fit.converged or kind is SGD


@pytest.mark.parametrize("solver", [LBFGS(), GD(), SGD()])
def test_no_solver_calls_separation_converged(solver):
    with pytest.warns(jp.FitWarning):
        assert not jp.mle_estimate(
            logistic(), {"X": [[-2], [-1], [1], [2]], "y": [0, 0, 1, 1]}, solver=solver
        ).converged


def test_a_step_that_is_too_large():
    with pytest.warns(jp.FitWarning, match="Lower step_size"):
        assert jp.mle_estimate(normal_mean(), {"y": [1.0, 2.0]}, solver=GD(3.0)).status == "non_finite"


def test_minibatches_need_independent_rows():
    model = jp.Model(lambda p, d: logpdf.normal(d["y"][1:], p["a"] * d["y"][:-1]), {"a": 0.0})
    with pytest.raises(jp.InputError, match="rows depend on each other"):
        jp.mle_estimate(model, DATA, solver=SGD())
    with pytest.raises(jp.InputError, match="indices has 200"):
        jp.mle_estimate(PENALISED, DATA, solver=SGD(indices=[0, 200]))


def test_many_parameters_with_bounds_and_no_hessian():
    y = np.random.default_rng(0).normal(size=20_000)
    model = jp.Model(lambda p, d: logpdf.logistic(d["y"], p["at"]), {"at": jp.positive(len(y))})
    fit = jp.mle_estimate(model, {"y": y})
    close(fit.params["at"], np.maximum(y, 0), 1e-7)
    assert ((fit.params["at"] == 0) == (y < 0)).all()
    assert fit.covariance is None
    assert "dense Hessian" in fit.message
    with pytest.raises(jp.InputError, match="Use LBFGS"):
        jp.mle_estimate(model, {"y": y}, solver=Newton())


def test_separation_with_no_hessian(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_DENSE", 0)
    with pytest.warns(jp.FitWarning):
        assert not jp.mle_estimate(logistic(), {"X": [[0], [0], [1], [1]], "y": [0, 1, 1, 1]}, solver=LBFGS()).converged


def test_hundreds_of_group_effects():
    random = np.random.default_rng(0)
    groups = np.arange(6000) % 600
    y = random.poisson(5, 6000)
    model = jp.Model(lambda p, d: logpdf.poisson_log(d["y"], p["u"][d["g"]]), {"u": jp.real(600)})
    fit = jp.mle_estimate(model, {"y": y, "g": groups})
    close(fit.params["u"], np.log(np.bincount(groups, y) / 10))
    close(fit.stderr["u"], np.bincount(groups, y) ** -0.5)


def test_a_network_of_100000_parameters():
    x, predictor, random = design(64, 500)
    net = {"hidden": random.normal(size=(500, 200)) / 30, "out": random.normal(size=200) / 15}

    def predict(params, data):
        return jnp.tanh(data["X"] @ params["net"]["hidden"]) @ params["net"]["out"]

    model = jp.Model(lambda p, d: logpdf.normal(d["y"], predict(p, d), 0.1), {"net": net}, predict=predict)
    fit = jp.mle_estimate(model, {"X": x, "y": np.sin(predictor)})
    close(fit.predict({"X": x}), np.sin(predictor), 1e-6)
    assert fit.solver == "LBFGS"
    assert "more" in fit.summary()
