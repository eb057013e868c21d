"""Small models and data that several test files use."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxprob as jp
from jaxprob import logpdf

T8 = {"X": np.array([0.0, 0, 0, 0, 1, 1, 1, 1])[:, None], "y": np.array([1, 0, 0, 0, 1, 1, 1, 0])}
T8_SLOPE, T8_SLOPE_ERROR = np.log(9), np.sqrt(8 / 3)
T8_INTERCEPT, T8_INTERCEPT_ERROR = -np.log(3), np.sqrt(4 / 3)


def close(actual, expected, tolerance=1e-8):
    """Equal to a relative tolerance, or an absolute one for numbers below 1."""
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def logistic_rows(params, data):
    return logpdf.bernoulli_logit(data["y"], data["X"] @ params["w"] + params["b"])


def logistic(d=1, **more):
    return jp.Model(logistic_rows, {"w": jp.real(d), "b": jp.real()}, **more)


def normal_mean(**more):
    return jp.Model(lambda params, data: logpdf.normal(data["y"], params["mean"]), {"mean": jp.real()}, **more)


def normal():
    return jp.Model(
        lambda p, data: logpdf.normal(data["y"], p["mean"], p["sd"]), {"mean": jp.real(), "sd": jp.positive()}
    )


def probit(d):
    def rows(params, data):
        return jax.scipy.special.log_ndtr((2 * data["y"] - 1) * (jnp.dot(data["X"], params["w"]) + params["b"]))

    return jp.Model(rows, {"w": jp.real(d), "b": jp.real()})


def design(n, d, seed=0, raw=False):
    """Correlated columns; `raw` gives them scales and means from 0.1 to 100. Also returns a linear predictor."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((n, d))
    x[:, 1:] += 0.7 * x[:, :-1]
    predictor = x @ random.normal(size=d) / np.sqrt(d)
    return ((x + 1) * np.geomspace(0.1, 100, d) if raw else x), predictor, random


def logistic_data(n, d, seed=0, raw=False):
    x, predictor, random = design(n, d, seed, raw)
    return {"X": x, "y": (random.random(n) < expit(predictor)).astype(float)}


def newton_logistic(data, weights=1.0):
    """Estimates and standard errors of (w, b) by plain Newton steps in NumPy."""
    x = np.column_stack([data["X"], np.ones(len(data["y"]))]).astype(float)
    beta = np.zeros(x.shape[1])
    for _ in range(25):
        p = expit(x @ beta)
        information = x.T @ (x * (weights * p * (1 - p))[:, None])
        beta += np.linalg.solve(information, x.T @ (weights * (data["y"] - p)))
    return beta, np.sqrt(np.diag(np.linalg.inv(information)))


def flat(values, *names):
    return np.concatenate([np.ravel(values[name]) for name in names or values])


def same_fit(fit, expected):
    """To 1e-6 standard errors, with the same flags."""
    assert (fit.status, fit.labels, fit.n_obs) == (expected.status, expected.labels, expected.n_obs)
    assert flat(fit.flags).tolist() == flat(expected.flags).tolist()
    errors = flat(expected.stderr)
    close((flat(fit.params) - flat(expected.params)) / np.where(errors > 0, errors, 1), 0, 1e-6)
    np.testing.assert_allclose(flat(fit.stderr), errors, rtol=1e-6)
    close([fit.log_likelihood, fit.log_posterior], [expected.log_likelihood, expected.log_posterior])


@contextlib.contextmanager
def compilations():
    """Collects an entry for each compilation by XLA."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
