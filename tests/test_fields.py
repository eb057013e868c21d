"""Likelihoods as researchers write them, from default starts, against SciPy started at the truth."""

import fields
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import close, flat
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree
from scipy import optimize

import jaxprob as jp
from jaxprob import logpdf
from jaxprob.fitting.doubts import Doubts
from jaxprob.objective import runtime
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem

# Seeds of a psychometric curve whose default start leads to a step, and of an HMM whose leads to a state never left.
CASES = [*((field, 0) for field in fields.FIELDS), (fields.psychometric, 3), (fields.psychometric, 25), (fields.hmm, 1)]


@pytest.mark.parametrize(("field", "seed"), CASES)
def test_from_a_default_start(field, seed):
    model, data, truth = field(seed)
    fit = jp.mle_estimate(model, data)
    found, errors = (flat(values, *sorted(truth)) for values in (fit.params, fit.stderr))
    free = flat(fit.flags, *sorted(truth)) == ""
    with jax.enable_x64(True):
        start, unravel = ravel_pytree(truth)
        both = jax.jit(jax.value_and_grad(lambda x: -jnp.sum(model.log_likelihood(unravel(x), data))))

        def scaled(moves):
            """In standard errors from the estimate, where the Hessian is the inverse of the correlations."""
            value, slope = both(found + np.eye(len(found))[:, free] @ (moves * errors[free]))
            return float(value), np.asarray(slope)[free] * errors[free]

        best = optimize.minimize(scaled, ((start - found) / errors)[free], jac=True, method="BFGS")
        hessian = np.array([scaled(move)[1] - scaled(-move)[1] for move in 1e-3 * np.eye(free.sum())]) / 2e-3
    close(fit.log_likelihood, -best.fun)
    close(np.diag(np.linalg.inv(hessian)), 1, 1e-3)


def decay(p, data):
    curve = odeint(lambda amount, _, rate: -rate * amount, p["dose"], jnp.arange(5.0), p["rate"])
    return jp.logpdf.normal(data["y"], curve[1:] / p["volume"], 0.03)


def test_odeint_in_a_whitened_basis_and_under_an_integral():
    model, data = jp.Model(decay, {"dose": 2.0, "volume": 1.0, "rate": 0.4}), {"y": [1.3, 0.9, 0.6, 0.42]}
    with runtime.precision(np.dtype(float)):
        loss, x = plan_objective(Problem(model, data, use_prior=False)), np.array([2, 1, 0.4])
        hessian = loss.curvature(x, np.eye(3))[2]  # some compiler options make this loop for ever
        close(hessian[0, 0], np.sum(np.exp(-0.8 * np.arange(1, 5))) / 0.03**2, 1e-6)
    try:
        fit = jp.empirical_bayes(model, data, integrate="dose", fixed={"volume": 1})
    except jp.InputError as error:  # older versions of JAX cannot differentiate odeint three times
        assert "three times" in str(error)
        assert "odeint" in str(error)
    else:
        solved = jp.Model(
            lambda p, d: jp.logpdf.normal(d["y"], p["dose"] * jnp.exp(-p["rate"] * jnp.arange(1, 5)), 0.03),
            {"dose": 2.0, "rate": 0.4},
        )
        close(
            fit.log_marginal_likelihood,
            jp.empirical_bayes(solved, data, integrate="dose").log_marginal_likelihood,
            1e-6,
        )


@pytest.mark.parametrize(
    ("density", "expected"),
    [
        (lambda p, y: jnp.log(p["a"] * jnp.exp(-y * p["b"]) + jnp.exp(-y * p["c"])), True),
        (lambda p, y: jnp.logaddexp(p["a"] - y * p["b"], -y * p["c"]), True),
        (lambda p, y: jp.logpdf.mixture([-y * p["b"], -y * p["c"]], [p["a"], 1.0]), True),
        (lambda p, y: jp.logpdf.normal(y, p["a"] * jnp.exp(-y * p["b"]), p["c"]), False),
        (lambda p, y: jp.logpdf.normal(y, p["a"] * y / (p["b"] + y), p["c"]), False),
    ],
)
def test_only_a_mixture_is_doubted_for_a_faint_component(density, expected):
    model = jp.Model(lambda p, data: density(p, data["y"]), dict.fromkeys("abc", jp.positive()))
    with runtime.precision(np.dtype(float)):
        assert (Doubts.of(Problem(model, {"y": np.ones(5)}, use_prior=False)) is not None) == expected


def test_a_peak_does_not_close_in_on_a_few_events_in_a_batch():
    (model, _, truth), masses = fields.unbinned(), np.array([fields.unbinned(seed)[1]["m"] for seed in (0, 2, 24, 29)])
    fits = jp.mle_estimate(model, {"m": jp.batched(masses)})
    close(fits.log_likelihood, jp.mle_estimate(model, {"m": jp.batched(masses)}, init=truth).log_likelihood)


def test_a_wrong_derivative_rule_is_named():
    square = jax.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, cotangent: (cotangent * (2 * x + 30),))
    with pytest.warns(jp.FitWarning, match="gradient disagrees with differences"):
        jp.mle_estimate(jp.Model(lambda p, _: -square(p["x"]), {"x": 1.0}))


def test_a_mixture_whose_free_scale_starts_far_below_the_noise():
    random = np.random.default_rng(1)
    data = {"y": 1e4 * random.normal(np.where(random.random(300) < 0.2, random.normal(0, 4, 300), 0))}

    def log_likelihood(p, d):
        scales = jnp.sqrt(jnp.array([100.0, p["tau"]]) ** 2 + 1e8)
        weights = jnp.log(jnp.array([1 - p["share"], p["share"]]))
        return jax.nn.logsumexp(weights + logpdf.normal(d["y"][:, None], 0.0, scales), 1)

    model = jp.Model(log_likelihood, {"share": jp.unit_interval(), "tau": jp.positive()})
    fit, informed = jp.mle_estimate(model, data), jp.mle_estimate(model, data, init={"share": 0.2, "tau": 4e4})
    close(flat(fit.params) / flat(informed.params), 1, 1e-6)
    close(flat(fit.stderr) / flat(informed.stderr), 1, 1e-5)


def test_a_harmless_abs_does_not_hide_a_parameter_that_is_not_identified():
    model = jp.Model(
        lambda p, d: logpdf.normal(d["y"], p["share"] + d["x"] * jnp.abs(p["extra"])),
        {"share": jp.unit_interval(), "extra": jp.real(init=1.0)},
    )
    with pytest.warns(jp.FitWarning, match="extra"):
        assert jp.mle_estimate(model, {"x": [0.0, 0.0], "y": [-1.0, -2.0]}).flags["extra"] == "not_identified"
