"""What one feature costs beside another: profiles, cross-validation, and ten times the rows."""

import numpy as np

from benchmarks import data as simulated
from benchmarks.harness import Workload
from benchmarks.paths import sparse_data
from benchmarks.single_fits import jax_float64, logistic_by_hand, logistic_loss, ours


def profiles(data):
    import jaxprob as jp

    fit = jp.mle_estimate(logistic_by_hand(jp, data), data)
    return lambda: np.vstack(list(fit.confint(method="profile").values()))


def minos(data):
    jax = jax_float64()
    from iminuit import Minuit

    placed = jax.device_put(data)
    value = jax.jit(lambda x, data: logistic_loss(data, x, jax.numpy))
    gradient = jax.jit(jax.grad(lambda x, data: logistic_loss(data, x, jax.numpy)))
    minuit = Minuit(lambda x: float(value(x, placed)), np.zeros(10), grad=lambda x: np.asarray(gradient(x, placed)))
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.migrad().hesse()

    def call():
        errors = minuit.minos(cl=0.95).merrors.values()
        return np.array(minuit.values)[:, None] + [[error.lower, error.upper] for error in errors]

    return call


def cross_validation(data):
    import jaxprob as jp

    model = jp.models.logistic_regression(prior=jp.priors.Laplace())
    return lambda: jp.cross_validate(model, data, "scale", 1 / data["penalties"])


def ten_paths(data):
    import jaxprob as jp

    model = jp.models.logistic_regression(prior=jp.priors.Laplace())
    return lambda: [jp.path(model, data, "scale", 1 / data["penalties"]) for _ in range(10)]


def twelve_tenths(data):
    fit = ours(logistic_by_hand, "w", "b")({name: values[: len(values) // 10] for name, values in data.items()})
    return lambda: [fit() for _ in range(12)]


WORKLOADS = {
    "profile": Workload(
        "95% profile intervals for all 10 parameters of a logistic model, 2,000 rows",
        "2x",
        lambda scale, seed: simulated.logistic(2000 * scale, 9, seed, raw=False),
        lambda data, ends: ends.ravel().tolist(),
        {"jaxprob": profiles, "iminuit minos on JAX": minos},
        notes=["The last column is the largest difference between the ends."],
    ),
    "folds": Workload(
        "ten-fold cross-validation of a logistic lasso, 5,000 x 200",
        "1x of ten paths",
        lambda scale, seed: sparse_data(5000 * scale, 200, "binomial", seed),
        lambda data, _: 0.0,
        {"jaxprob cross_validate": cross_validation, "ten paths": ten_paths},
    ),
    "rows": Workload(
        "S1 beside twelve fits to a tenth of its rows",
        "1x",
        lambda scale, seed: simulated.logistic(1e6 * scale, 50, seed, raw=True),
        lambda data, _: 0.0,
        {"jaxprob, 1e6 rows": ours(logistic_by_hand, "w", "b"), "twelve fits of 1e5": twelve_tenths},
    ),
}
