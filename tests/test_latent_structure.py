"""Each structure of the latent Hessian, and each rule of integration, against dense algebra and plain integrals."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import close, compilations, flat
from hypothesis import given
from hypothesis import strategies as st
from mixed import intercepts, normal_marginal, slopes
from scipy import optimize, special, stats

import jaxprob as jp
from jaxprob import logpdf
from jaxprob.marginal.elimination import Elimination, SparseFactor


@given(st.integers(0, 99), st.integers(2, 400), st.sampled_from([0.3, 1, 5]))
def test_elimination_agrees_with_dense_algebra(seed, size, density):
    random = np.random.default_rng(seed)
    ends = np.unique(np.sort(random.integers(0, size, (int(density * size) + 1, 2))), axis=0)
    first, second = ends[ends[:, 0] != ends[:, 1]].T
    matrix = np.zeros((size, size))
    matrix[first, second] = matrix[second, first] = random.normal(size=len(first))
    matrix += np.diag(abs(matrix).sum(axis=1) + 0.1)
    plan, inverse = Elimination(first, second, random.integers(0, 2, size)), np.linalg.inv(matrix)
    factor = SparseFactor(plan, np.r_[np.diag(matrix), matrix[first, second]])
    close(factor.log_determinant, np.linalg.slogdet(matrix)[1])
    close(factor.solve(np.eye(size)), inverse)
    close(factor.inverse(), np.r_[np.diag(inverse), inverse[first, second]])


def two_factors(is_nested, rows=400):
    random = np.random.default_rng(0)
    a = np.arange(rows) % 80
    b = a // 8 if is_nested else random.integers(0, 10, rows)
    x = np.c_[np.ones(rows), 2000 + 5 * random.normal(size=rows)]
    return {
        "X": x,
        "a": a,
        "b": b,
        "y": x[:, 1] / 5 + random.normal(size=(3, rows)).take([a, 100 + b, 400 + np.arange(rows)]).sum(0),
    }


@pytest.mark.parametrize(("is_nested", "structure"), [(True, "block diagonal"), (False, "crossed")])
def test_two_factors(is_nested, structure):
    data = two_factors(is_nested)
    fit = jp.empirical_bayes(intercepts("a", "b"), data, integrate=["a", "b"])
    assert structure in fit.message
    close(fit.log_marginal_likelihood, normal_marginal(data, fit.params, "ab"), 1e-11)
    for name in ("sigma", "sd_a", "sd_b"):
        ends = [normal_marginal(data, fit.params | {name: fit.params[name] + step}, "ab") for step in (-1e-4, 1e-4)]
        close(np.diff(ends) / 2e-4 * fit.stderr[name], 0, 1e-5)


def test_reml_with_crossed_factors_has_the_conditional_covariance():
    data = two_factors(False)
    fit = jp.empirical_bayes(intercepts("a", "b"), data, integrate=["w", "a", "b"])
    design, p = np.c_[data["X"], np.eye(80)[data["a"]], np.eye(10)[data["b"]]], fit.params
    precision = np.repeat([0, p["sd_a"] ** -2, p["sd_b"] ** -2], [2, 80, 10])
    covariance = np.linalg.inv(design.T @ design / p["sigma"] ** 2 + np.diag(precision))
    close(fit.covariance[:92, :92], covariance, 1e-6)
    close(flat(p, "w", "a", "b"), covariance @ design.T @ data["y"] / p["sigma"] ** 2, 1e-6)


def test_effects_scaled_before_they_are_indexed():
    def log_likelihood(p, d):
        return logpdf.poisson_log(d["y"], p["w"][0] + (p["sd_a"] * p["a"])[d["a"]] + (p["sd_b"] * p["b"])[d["b"]])

    data = two_factors(False)
    data |= {"X": np.ones((400, 1)), "y": np.random.default_rng(0).poisson(np.exp((data["y"] - 400) / 2))}
    centred = intercepts("a", "b", family="poisson")
    scaled = dataclasses.replace(
        centred, log_likelihood=log_likelihood, log_prior=lambda p: logpdf.normal(jnp.concatenate([p["a"], p["b"]]))
    )
    fits = [jp.empirical_bayes(model, data, integrate=["a", "b"]) for model in (centred, scaled)]
    assert all("Laplace approximation; the latent Hessian is crossed" in fit.message for fit in fits)
    close(*(np.r_[fit.log_marginal_likelihood, flat(fit.stderr, "w", "sd_a", "sd_b")] for fit in fits), 1e-6)
    with pytest.raises(jp.InputError, match="quadrature=5 needs"):
        jp.empirical_bayes(centred, data, integrate=["a", "b"], quadrature=5)


def test_a_chain_longer_than_the_dense_limit():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    random = np.random.default_rng(0)
    y = np.cumsum(random.normal(0, 0.3, 7000)) + random.normal(size=7000)
    model = jp.Model(
        lambda p, data: logpdf.normal(data["y"], p["level"], p["sigma"]),
        {"level": jp.real(7000), "sigma": jp.positive()},
        lambda p: logpdf.normal(jnp.diff(p["level"]), 0.0, p["step"]),
        {"step": jp.positive()},
    )
    fit = jp.empirical_bayes(model, {"y": y})
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # statsmodels' own use of NumPy
        peer = UnobservedComponents(y, "llevel", use_exact_diffuse=True)
        smoothed = peer.smooth(flat(fit.params, "sigma", "step") ** 2)
    close(fit.log_marginal_likelihood, smoothed.llf + np.log(2 * np.pi) / 2)
    close(fit.params["level"], smoothed.smoothed_state[0], 1e-6)
    close(fit.stderr["level"] ** 2, smoothed.smoothed_state_cov[0, 0], 1e-6)


def test_a_coupling_that_the_start_hides():
    """Neighbours are coupled only beyond 1, and the start is 0."""

    def log_prior(p):
        return logpdf.normal(p["u"], 0.0, 10.0) - jnp.maximum(p["u"] + jnp.roll(p["u"], 1) - 1, 0) ** 4 / 50

    model = jp.Model(lambda p, data: logpdf.normal(data["y"], p["u"]), {"u": jp.real(12)}, log_prior)
    data = {"y": np.linspace(2, 4, 12)}
    fit, mode = jp.empirical_bayes(model, data), jp.map_estimate(model, data)
    close(fit.log_marginal_likelihood, mode.log_posterior + np.linalg.slogdet(2 * np.pi * mode.covariance)[1] / 2)


def binary_pairs():
    random = np.random.default_rng(3)
    group, x = np.arange(120) // 4, np.c_[np.ones(120), random.normal(size=120)]
    effects = random.normal(size=(30, 2)) * [2, 1.5]
    return {"X": x, "g": group, "group": group, "y": 1 * (random.logistic(size=120) < (x * effects[group]).sum(axis=1))}


def on_a_grid(data, w, root):
    """The log marginal likelihood by the trapezoid rule, which is exact to rounding for so smooth an integrand."""
    axis = np.linspace(-8, 8, 81)
    grid = np.stack(np.meshgrid(*[axis] * root.shape[1]), axis=-1).reshape(-1, root.shape[1])
    rows = special.log_expit((2 * data["y"] - 1) * ((w + grid @ root.T) @ data["X"].T))
    logs = rows.reshape(len(grid), 30, 4).sum(axis=2) + (stats.norm.logpdf(grid) + np.log(0.2)).sum(axis=1)[:, None]
    return special.logsumexp(logs, axis=0).sum()


@pytest.mark.parametrize("is_total", [False, True])
def test_quadrature_takes_the_points_that_it_needs(is_total):
    def log_likelihood(p, data):
        predictor = data["X"] @ p["w"] + p["g"][data["g"]]
        return data["y"] @ predictor - jnp.sum(jax.nn.softplus(predictor))

    def log_prior(p):
        return -p["g"] @ p["g"] / (2 * p["sd_g"] ** 2) - 15 * jnp.log(2 * np.pi * p["sd_g"] ** 2)

    data, model = binary_pairs(), intercepts("g", family="binomial")
    model = dataclasses.replace(model, log_likelihood=log_likelihood, log_prior=log_prior) if is_total else model
    fit = jp.empirical_bayes(model, data)
    best = optimize.minimize(lambda v: -on_a_grid(data, v[:2], np.array([[v[2]], [0]])), [0, 0, 1], jac="3-point")
    assert "quadrature" in fit.message
    close(flat(fit.params, "w", "sd_g"), best.x, 1e-5)
    close(fit.log_marginal_likelihood, -best.fun)


def test_quadrature_over_blocks():
    data, model = binary_pairs(), slopes(30, lambda y, mean, p: logpdf.bernoulli_logit(y, mean), scale=False)

    def exact(values):
        return on_a_grid(data, values[:2], np.linalg.cholesky(values[[[2, 3], [3, 4]]]))

    fit = jp.empirical_bayes(model, data, quadrature=25)
    found = np.r_[fit.params["w"], fit.params["cov"][np.tril_indices(2)]]
    close(fit.log_marginal_likelihood, exact(found), 1e-6)
    close(optimize.approx_fprime(found, exact, 1e-7), 0, 1e-4)


@pytest.mark.parametrize(("seed", "unit"), [(4, 1e6), (6, 1e-6), (9, 1e6), (16, 1), (29, 1)])
def test_singular_covariance_matrices(seed, unit):
    random, group = np.random.default_rng(seed), np.arange(50) // 5
    x = np.c_[np.ones(50), random.normal(size=50)]
    effects = random.normal(size=(10, 2)) * random.choice([0, 0.3, 1, 5], 2)
    y = (x * ([3, 1] + effects[group])).sum(axis=1) + random.normal(size=50)

    def profiled(factor):
        z = x @ np.array([[factor[0], 0], factor[1:]])
        inverse = np.linalg.inv(np.eye(50) + (group[:, None] == group) * (z @ z.T))
        residual = y - x @ np.linalg.solve(x.T @ inverse @ x, x.T @ inverse @ y)
        return 25 * (1 + np.log(2 * np.pi * residual @ inverse @ residual / 50)) - np.linalg.slogdet(inverse)[1] / 2

    fit = jp.empirical_bayes(slopes(10), {"X": x, "group": group, "y": unit * y})
    best = min(optimize.minimize(profiled, start).fun for start in ([1, 0, 1], [0.1, -0.2, 0.1]))
    assert abs(fit.log_marginal_likelihood + 50 * np.log(unit) + best) < 1e-4


def test_new_data_compile_nothing():
    data, model = two_factors(False), intercepts("a")
    jp.empirical_bayes(model, data)
    with compilations() as seen:
        assert jp.empirical_bayes(model, data | {"y": data["y"][::-1], "a": data["a"][::-1]}).converged
    assert not seen
