"""NUTS. A time here is seconds per 1,000 effective draws of the parameter that mixed worst."""

import time
from collections.abc import Callable

import numpy as np
from scipy.special import expit

from benchmarks import data as simulated
from benchmarks.harness import Contestant, Data, Timed, Workload

CHAINS, DRAWS, SCALE = 4, 1000, 2.5


def per_effective_draws(draw: Callable[[], dict]) -> Callable[[], Timed]:
    def call() -> Timed:
        start = time.perf_counter()
        draws = draw()
        values = np.concatenate([draws["w"], np.asarray(draws["b"])[..., None]], axis=-1)
        seconds = time.perf_counter() - start
        from jaxprob.sampling.diagnostics import measure_mixing  # the same yardstick for all

        return Timed(1000 * seconds / measure_mixing(values).ess.min(), values)

    return call


def ours(data: Data):
    import blackjax  # noqa: F401  (jaxprob would on first use, and no contestant's imports are timed)

    import jaxprob as jp

    model = jp.Model(
        lambda params, data: jp.logpdf.bernoulli_logit(data["y"], data["X"] @ params["w"] + params["b"]),
        {"w": jp.real(data["X"].shape[1]), "b": jp.real()},
        lambda params: jp.logpdf.normal(params["w"], 0.0, SCALE).sum() + jp.logpdf.normal(params["b"], 0.0, SCALE),
    )
    return per_effective_draws(lambda: jp.sample(model, data, chains=CHAINS, draws=DRAWS).draws)


def numpyro_nuts(dense_mass: bool, warmup: int) -> Contestant:
    def prepare(data: Data):
        import jax
        import numpyro
        from numpyro import distributions, infer

        numpyro.set_host_device_count(CHAINS)
        numpyro.enable_x64()

        def model(x, y):
            w = numpyro.sample("w", distributions.Normal(0.0, SCALE).expand(x.shape[1:]))
            b = numpyro.sample("b", distributions.Normal(0.0, SCALE))
            numpyro.sample("y", distributions.Bernoulli(logits=x @ w + b), obs=y)

        kernel = infer.NUTS(model, dense_mass=dense_mass)
        chains = infer.MCMC(kernel, num_warmup=warmup, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False)

        def draw():
            chains.run(jax.random.key(0), data["X"], data["y"])
            return chains.get_samples(group_by_chain=True)

        return per_effective_draws(draw)

    return prepare


def stein_error(data: Data, values: np.ndarray) -> float:
    """Under the posterior, each parameter has covariance 1 with the loss's slope in it. The largest departure."""
    x, draws = np.column_stack([data["X"], np.ones(len(data["y"]))]), values.reshape(-1, values.shape[-1])
    slopes = np.concatenate([(expit(part @ x.T) - data["y"]) @ x for part in np.array_split(draws, 40)])
    return float(abs(np.mean((draws - draws.mean(axis=0)) * (slopes + draws / SCALE**2), axis=0) - 1).max())


WORKLOADS = {
    "S15": Workload(
        "NUTS, logistic 2,000 x 20, 4 chains of 1,000 draws",
        "2x on the first call",
        lambda scale, seed: simulated.logistic(2000 * scale, 20, seed, raw=False),
        stein_error,
        {
            "jaxprob": ours,
            "NumPyro": numpyro_nuts(False, 1000),
            "NumPyro, dense mass": numpyro_nuts(True, 1000),
            "NumPyro, dense mass, 300 warmup steps": numpyro_nuts(True, 300),
        },
        tolerance=0.2,  # about five Monte Carlo errors
        notes=["Times are seconds per 1,000 effective draws (bulk ESS) of the parameter that mixed worst."],
    )
}
