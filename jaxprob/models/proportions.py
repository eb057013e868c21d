"""Coins and dice."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import random

from jaxprob import logpdf
from jaxprob.data.classes import Classes
from jaxprob.model import Model
from jaxprob.models import conjugate
from jaxprob.models.parts import built_in, column, prior_on
from jaxprob.parameters.specs import simplex, unit_interval
from jaxprob.priors import Beta, Dirichlet


@built_in
def bernoulli(prior: Beta | None = None, *, classes: Sequence[Any] | None = None) -> Model:
    """y ~ Bernoulli(p), where `p` is the probability of the last of two classes."""
    return Model(
        lambda params, data: logpdf.bernoulli(data["y"], params["p"]),
        {"p": unit_interval()},
        predict=lambda params, data: params["p"],
        simulate=lambda key, params, data: {"y": 1 * random.bernoulli(key, params["p"], (len(data["y"]),))},
        classes=Classes("y", classes, count=2),
        **prior_on("p", prior, Beta, conjugate.beta_bernoulli),
    )


@built_in
def binomial(prior: Beta | None = None) -> Model:
    """y[i] ~ Binomial(n[i], p[i]), with one `p` per row."""
    return Model(
        lambda params, data: logpdf.binomial(column(data, "y"), column(data, "n"), params["p"]),
        lambda data: {"p": unit_interval(np.shape(data["y"])[:1])},
        predict=lambda params, data: params["p"] * column(data, "n"),
        simulate=lambda key, params, data: {"y": random.binomial(key, column(data, "n"), params["p"]).astype(int)},
        independent_rows=True,
        **prior_on("p", prior, Beta, conjugate.beta_binomial),
    )


@built_in
def categorical(prior: Dirichlet | None = None, *, classes: Sequence[Any] | None = None) -> Model:
    """y ~ Categorical(p). `classes` lists the labels, so that one that never occurs can have a probability."""
    arguments = prior_on("p", prior, Dirichlet, conjugate.DirichletCategorical())
    count = np.size(prior.alpha) if prior is not None and np.ndim(prior.alpha) else None
    return Model(
        lambda params, data: logpdf.categorical(data["y"], params["p"]),
        lambda data: {"p": simplex(len(data.classes), labels=data.classes.tolist())},
        predict=lambda params, data: params["p"],
        simulate=lambda key, params, data: {
            "y": random.categorical(key, jnp.log(params["p"]), shape=(len(data["y"]),))
        },
        classes=Classes("y", classes, count, keep_empty=True),
        **arguments,
    )
