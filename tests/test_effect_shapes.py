"""Random effects whose conditional density is no bell, against closed forms and sums over a fine grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import close, flat
from scipy import special, stats

import jaxprob as jp
from jaxprob import logpdf

SHARE = {"share": jp.unit_interval()}
# The hyperparameters; from those, the components' weights, means and scales; and the values that the data come from.
MIXTURES = {
    "spike and slab": (
        SHARE | {"tau": jp.positive()},
        lambda p: ([1 - p["share"], p["share"]], [0, 0], [1e-4, p["tau"]]),
        {"share": 0.5, "tau": 15.0},
    ),
    "far apart, of one curvature": (
        SHARE | {"means": jp.ordered(2)},
        lambda p: ([1 - p["share"], p["share"]], p["means"], [0.005, 0.005]),
        {"share": 0.3, "means": np.array([-1.0, 3.0])},
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_normal_means_with_a_mixture_prior(name):
    hyper, components, truth = MIXTURES[name]
    random, (weights, means, scales) = np.random.default_rng(0), map(np.array, components(truth))
    which, errors = random.choice(2, 120, p=weights), random.uniform(0.5, 2, 120)
    data = {"y": random.normal(random.normal(means[which], scales[which]), errors), "error": errors}

    def mixture(values, p, added=0.0):
        weights, means, scales = map(jnp.array, components(p))
        return jax.nn.logsumexp(
            jnp.log(weights) + logpdf.normal(values[:, None], means, jnp.sqrt(scales**2 + added)), 1
        )

    exact = jp.mle_estimate(jp.Model(lambda p, d: mixture(d["y"], p, d["error"][:, None] ** 2), hyper), data)
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["u"], d["error"]), {"u": jp.real(120)}, lambda p: mixture(p["u"], p), hyper
    )
    fit = jp.empirical_bayes(model, data)
    assert "adaptive panels." in fit.message
    close(fit.log_marginal_likelihood, exact.log_likelihood, 1e-7)
    close(flat(fit.params, *hyper), flat(exact.params, *hyper), 1e-6)
    close(flat(fit.stderr, *hyper) / flat(exact.stderr, *hyper), 1, 1e-4)

    # Each component gives a normal peak, and the highest is the mode.
    weights, means, scales = (np.array(part)[:, None] for part in components(exact.params))
    precision = 1 / scales**2 + 1 / errors**2
    heights = np.log(weights * precision**0.5) + stats.norm.logpdf(data["y"], means, np.hypot(scales, errors))
    peaks = (means / scales**2 + data["y"] / errors**2) / precision
    close(fit.params["u"], peaks[heights.argmax(axis=0), np.arange(120)], 1e-5)


def robust_data(groups, size, slope=0.0):
    random = np.random.default_rng(0)
    g, x = np.arange(groups * size) // size, random.normal(size=groups * size)
    effects = random.normal(0, [2, slope], (groups, 2))[g]
    return {"g": g, "x": x, "y": 10 + effects[:, 0] + (1 + effects[:, 1]) * x + random.standard_t(2, len(g)) / 2}


def test_student_t_errors_give_an_effect_several_modes():
    data, grid = robust_data(60, 2), np.linspace(-25, 25, 2501)
    model = jp.Model(
        lambda p, d: logpdf.student_t(d["y"], 2.0, p["a"] + p["b"] * d["x"] + p["u"][d["g"]], p["sigma"]),
        {"a": jp.real(), "b": jp.real(), "sigma": jp.positive(), "u": jp.real(60)},
        lambda p: logpdf.normal(p["u"], 0.0, p["tau"]),
        {"tau": jp.positive()},
    )

    def marginal(a, b, sigma, tau):
        rows = stats.t.logpdf(data["y"] - a - b * data["x"], 2, grid[:, None], sigma).reshape(len(grid), 60, 2)
        return special.logsumexp(rows.sum(axis=2) + stats.norm.logpdf(grid[:, None], 0, tau), 0, 0.02).sum()

    fit = jp.empirical_bayes(model, data)
    x, errors = (flat(part, "a", "b", "sigma", "tau") for part in (fit.params, fit.stderr))
    close(fit.log_marginal_likelihood, marginal(*x), 1e-7)
    close([(marginal(*x + move) - marginal(*x - move)) / 2e-4 for move in 1e-4 * np.diag(errors)], 0, 1e-5)


def test_many_blocks_that_are_not_convex_reach_their_modes():
    def log_likelihood(p, d):
        own = p["w"] + p["u"][d["g"]]
        return logpdf.student_t(d["y"], 2.0, own[:, 0] + own[:, 1] * d["x"], 0.5)

    def log_prior(p):
        return logpdf.normal(p["u"], 0.0, p["tau"])

    model = jp.Model(log_likelihood, {"w": jp.real(2), "u": jp.real((800, 2))}, log_prior, {"tau": jp.positive(2)})
    fit = jp.empirical_bayes(model, robust_data(800, 10, slope=1.0))
    assert (abs(flat(fit.params, "w", "tau") - [10, 1, 2, 1]) < 3 * flat(fit.stderr, "w", "tau")).all()


def test_an_effect_that_starts_between_two_equal_modes():
    random, grid = np.random.default_rng(0), np.linspace(-6, 6, 6001)[:, None]
    y = random.normal(size=50) ** 2 + random.normal(0, 0.3, 50)
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["u"] ** 2, 0.3),
        {"u": jp.real(50)},
        lambda p: logpdf.normal(p["u"], 0.0, p["tau"]),
        {"tau": jp.positive()},
    )
    fit = jp.empirical_bayes(model, {"y": y})
    logs = stats.norm.logpdf(y, grid**2, 0.3) + stats.norm.logpdf(grid, 0, fit.params["tau"])
    close(fit.log_marginal_likelihood, special.logsumexp(logs, 0, 0.002).sum(), 1e-7)
    close(np.sum(special.softmax(logs, 0) * grid**2) / 50, fit.params["tau"] ** 2, 1e-6)  # the fixed point of EM


def test_an_effect_with_no_prior_whose_rows_all_succeed():
    data = {"g": np.arange(12) // 4, "x": np.arange(12.0) % 4, "y": np.array([0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1])}
    model = jp.Model(
        lambda p, d: logpdf.bernoulli_logit(d["y"], p["b"] * d["x"] + p["u"][d["g"]]), {"b": jp.real(), "u": jp.real(3)}
    )
    with pytest.raises(jp.InputError, match=r"integral over u\[1\] is infinite"):
        jp.empirical_bayes(model, data, integrate="u")


def test_a_mixture_prior_on_coupled_effects_is_refused():
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 4))
    data = {"X": x, "y": random.normal(x @ [2, 0, 0, -1])}

    def fit(log_prior):
        hyper = {"tau": jp.positive()}
        model = jp.Model(lambda p, d: logpdf.normal(d["y"], d["X"] @ p["w"]), {"w": jp.real(4)}, log_prior, hyper)
        return jp.empirical_bayes(model, data)

    with pytest.raises(jp.InputError, match="is a mixture"):
        fit(lambda p: jax.nn.logsumexp(logpdf.normal(p["w"][:, None], 0.0, jnp.array([0.01, p["tau"]])), 1))
    # The logistic density is written as a sum of exponentials too.
    assert fit(lambda p: jax.scipy.stats.logistic.logpdf(p["w"], 0.0, p["tau"])).converged
