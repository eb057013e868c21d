"""Hand-written hierarchical models, and their marginal likelihoods computed another way."""

import numpy as np
import pandas as pd
from scipy import stats

import jaxprob as jp
from jaxprob import logpdf


def codes(values):
    return pd.factorize(values, sort=True)[0]


def group_means(form="centred"):
    """y[j] ~ N(theta[j], sd[j]) with theta[j] ~ N(mean, tau), in the ways that people write it."""

    def theta(p):
        return p["u"] if form == "located" else p["mean"] + (p["tau"] * p["u"] if form == "scaled" else p["u"])

    def log_prior(p):
        spread = {"scaled": 1.0, "variance": p["tau"] ** 0.5, "precision": p["tau"] ** -0.5}.get(form, p["tau"])
        return logpdf.normal(p["u"], p["mean"] if form == "located" else 0.0, spread)

    return jp.Model(
        lambda p, data: logpdf.normal(data["y"], theta(p), data.get("sd", 1.0)),
        lambda data: {"mean": jp.real(), "u": jp.real(len(data["y"]))},
        log_prior,
        {"tau": jp.positive()},
    )


def intercepts(*factors, family="normal"):
    """X w, plus a random intercept for each factor."""

    def log_likelihood(p, data):
        predictor = data["X"] @ p["w"] + sum(p[name][data[name]] for name in factors)
        if family == "normal":
            return logpdf.normal(data["y"], predictor, p["sigma"])
        if family == "poisson":
            return logpdf.poisson_log(data["y"], predictor)
        return logpdf.binomial_logit(data["y"], data.get("n", 1), predictor)

    def params(data):
        effects = {name: jp.real(int(data[name].max()) + 1) for name in factors}
        return {"w": jp.real(data["X"].shape[1]), **effects} | ({"sigma": jp.positive()} if family == "normal" else {})

    def log_prior(p):
        return sum(logpdf.normal(p[name], 0.0, p[f"sd_{name}"]).sum() for name in factors)

    return jp.Model(log_likelihood, params, log_prior, {f"sd_{name}": jp.positive() for name in factors})


def slopes(groups, density=lambda y, mean, p: logpdf.normal(y, mean, p["sigma"]), scale=True):
    def log_likelihood(p, data):
        return density(data["y"], (data["X"] * (p["w"] + p["u"][data["group"]])).sum(axis=1), p)

    return jp.Model(
        log_likelihood,
        {"w": jp.real(2), "u": jp.real((groups, 2))} | ({"sigma": jp.positive()} if scale else {}),
        lambda p: logpdf.multivariate_normal(p["u"], np.zeros(2), p["cov"]),
        {"cov": jp.covariance(2)},
    )


def normal_marginal(data, params, factors):
    """Of `intercepts`, from the covariance of all rows."""
    covariance = params["sigma"] ** 2 * np.eye(len(data["y"]))
    for name in factors:
        covariance += params[f"sd_{name}"] ** 2 * (data[name][:, None] == data[name])
    return stats.multivariate_normal.logpdf(data["y"], data["X"] @ params["w"], covariance)
