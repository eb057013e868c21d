"""The driver: from a model and data to a Posterior."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprob.data.memory import require_room
from jaxprob.errors import FitWarning, InputError, name_some, suggest
from jaxprob.fitting.batch import is_batch
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import check_indices
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.parameters.structure import Structure
from jaxprob.results.posterior import Mixing, Posterior
from jaxprob.sampling.density import Density
from jaxprob.sampling.diagnostics import measure_mixing
from jaxprob.sampling.methods import METHODS, Options
from jaxprob.sampling.predictive import Predictive

# The limits of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).
_LARGEST_RHAT, _LEAST_ESS_PER_CHAIN = 1.01, 100


def sample(
    model: Model,
    data: Any = None,
    *,
    method: str = "nuts",
    draws: int = 1000,
    chains: int = 4,
    seed: int = 0,
    priors: Mapping[str, Callable[[Any], Any]] | None = None,
    init: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    weights: Any = None,
    missing: str = "raise",
    dtype: Any = "float64",
    warmup: int | None = None,
    target_acceptance: float | None = None,
    max_tree_depth: int | None = None,
    mass: str | None = None,
    family: str | None = None,
    by: None = None,
    progress: bool | str = "auto",
) -> Posterior:
    """Draw from the posterior: the likelihood times the prior, as a density of the parameters on the user's scale.

    >>> import jaxprob as jp
    >>> coin = jp.models.bernoulli(jp.priors.Beta(2, 2))
    >>> posterior = jp.sample(coin, {"y": [1, 1, 1, 1, 1, 0]})
    >>> print(posterior.draws["p"].shape, posterior.mean["p"].round(1))
    (4, 1000) 0.7

    Args:
        model, data, fixed, weights, missing, dtype, progress: as for `map_estimate`.
        method: "nuts"; or a Gaussian approximation in unconstrained coordinates, "laplace" or "vi".
        draws: kept per chain.
        chains: run in parallel, one per core at a time.
        seed: the same seed gives the same draws, on any number of cores.
        priors: names mapped to functions `value -> log density`, which are added to the model's log-prior. A
            hyperparameter that is named here is sampled; the others are held.
        init: where the search for a mode starts. The chains start around the mode, or around here if there is none.
        warmup: NUTS steps that adapt and are discarded. By default 200 for a nearly Gaussian posterior, else 1000.
        target_acceptance: for NUTS' step size. By default 0.8 for a nearly Gaussian posterior, else 0.95.
        max_tree_depth: NUTS takes fewer than 2**max_tree_depth steps a draw. By default 10.
        mass: NUTS' mass matrix, "dense", "low-rank" or "diagonal". By default dense if that is cheap, else low-rank.
        family: for "vi", "full-rank" or "mean-field". By default full-rank up to 50 parameters.
        by: not supported, nor are batched inputs.

    Raises:
        InputError: if an argument cannot be used, no start has a finite density, or the posterior is found to be
            improper and has no mode.

    Warns:
        FitWarning: once, for divergences, a poor R-hat, ESS or Pareto k, several modes, or an improper posterior.
    """
    options = Options(method, draws, chains, warmup, target_acceptance, max_tree_depth, mass, family, progress)
    arguments: dict[str, Any] = {"init": init, "fixed": fixed, "weights": weights, "missing": missing, "dtype": dtype}
    request = Request("MAP", model, data, seed=seed, by=by, **arguments)
    if is_batch(request):
        raise InputError(
            "sample draws from one posterior, so it takes neither by= nor batched inputs. Call it in a loop."
        )
    with runtime.precision(request.dtype):
        problem = request.replace(model=_with_priors(model, priors)).problem()
        problem.scan()
        check_indices(problem)
        if not problem.layout.dimension:
            raise InputError("Every parameter is held, so there is nothing to sample.")
        require_room(2 * chains * draws * problem.structure.size, "The draws", "Ask for fewer draws or chains.")
        density = Density(problem)
        with runtime.single_threaded_blas():
            drawn = METHODS[method](density, options, np.random.default_rng(seed))
        values = density.coordinates.to_elements(drawn.points)
        mixing, held = measure_mixing(values), problem.layout.owners() < 0
        poor = _describe_mixing(problem.structure, mixing, held, chains) if method == "nuts" else []
        predictive = Predictive.of(problem, model)
    posterior = Posterior(
        structure=problem.structure,
        values=values,
        held=held,
        dtype=request.dtype,
        mixing=mixing,
        method=method,
        description=drawn.description,
        message=" ".join(drawn.troubles + poor),
        stats=drawn.stats,
        pareto_k=drawn.pareto_k,
        n_obs=problem.n_obs,
        dropped=problem.dropped,
        classes=problem.classes,
        predictive=predictive,
    )
    if posterior.message:
        warnings.warn(posterior.message, FitWarning, stacklevel=2)
    return posterior


def _with_priors(model: Model, priors: Any) -> Model:
    """The model with these terms added to its log-prior, and the hyperparameters among them made parameters."""
    if priors is None:
        return model
    if not isinstance(priors, Mapping) or not all(map(callable, priors.values())):
        raise InputError(
            'priors must map names to functions, as in {"scale": lambda value: logpdf.half_normal(value, 2.0)}, '
            f"not {priors!r:.80}."
        )
    hyper = dict(model.hyper or {})
    freed = {name: hyper.pop(name) for name in list(hyper) if name in priors}
    declared = model.params

    def log_prior(params: Any) -> Any:
        for name in priors:
            if name not in params:
                raise InputError(f"priors names {name!r}, which the model does not have. {suggest(name, params)}")
        own = 0.0 if model.log_prior is None else jnp.sum(model.log_prior(params))
        return own + sum(jnp.sum(prior(params[name])) for name, prior in priors.items())

    params: Any = (lambda data: {**declared(data), **freed}) if callable(declared) else {**declared, **freed}
    return dataclasses.replace(model, params=params, hyper=hyper, log_prior=log_prior)


def _describe_mixing(structure: Structure, mixing: Mixing, held: np.ndarray, chains: int) -> list[str]:
    def worst_first(badness: np.ndarray, limit: float) -> str:
        at = np.flatnonzero(badness > limit)
        names = [structure.label(i) if n < 4 else "" for n, i in enumerate(at[np.argsort(-badness[at])])]
        return name_some(names, 4)

    # An element that is free but never moved, or overflowed, has no R-hat.
    rhat = np.where(held, 1.0, np.where(np.isnan(mixing.rhat), np.inf, mixing.rhat))
    ess, least = np.fmin(np.fmin(mixing.ess, mixing.ess_tail), np.inf), _LEAST_ESS_PER_CHAIN * chains
    parts = []
    if names := worst_first(rhat, _LARGEST_RHAT):
        parts.append(f"The chains disagree: R-hat is above {_LARGEST_RHAT} for {names} (up to {rhat.max():.3f}).")
    if names := worst_first(-ess, -least):
        parts.append(f"The effective sample size is below {least} for {names} (down to {ess.min():.0f}).")
    advice = "Take more draws; if that does not help, the posterior may be improper or have several modes."
    return [*parts, advice] if parts else []
