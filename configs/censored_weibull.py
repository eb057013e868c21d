"""The model of coverage.toml: Weibull survival times, censored at the end of follow-up."""

import jax
import jax.numpy as jnp

import jaxprob as jp
from jaxprob import logpdf


def censored_weibull(follow_up):
    def scale(params, data):
        return jnp.exp(data["X"] @ params["w"] + params["b"])

    def log_likelihood(params, data):
        arguments = data["time"], params["shape"], scale(params, data)
        return jnp.where(data["died"], logpdf.weibull(*arguments), logpdf.weibull_logsf(*arguments))

    def simulate(key, params, data):
        time = scale(params, data) * jax.random.exponential(key, (len(data["X"]),)) ** (1 / params["shape"])
        return {"time": jnp.minimum(time, follow_up), "died": time < follow_up}

    def params(data):
        return {"w": jp.real(data["X"].shape[1]), "b": jp.real(), "shape": jp.positive()}

    return jp.Model(log_likelihood, params, simulate=simulate)
