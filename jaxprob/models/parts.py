"""What the built-in models share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.errors import InputError
from jaxprob.model import Model, Recipe
from jaxprob.parameters.specs import Spec, real
from jaxprob.priors import Prior

_LARGEST_RATE = 1e5


P = ParamSpec("P")


def built_in(function: Callable[P, Model]) -> Callable[P, Model]:
    """Gives the model its recipe, with which a saved fit makes it again."""

    @functools.wraps(function)
    def make(*given: P.args, **named: P.kwargs) -> Model:
        model, arguments = function(*given, **named), inspect.signature(function).bind(*given, **named).arguments
        if (formula := arguments.pop("formula", None)) is not None:
            arguments["intercept"] = read_formula(formula, arguments.get("intercept", True))[1]
        return Recipe(make, arguments).mark(model)

    return make


def require_prior(prior: Any, kind: type[Prior]) -> None:
    if not isinstance(prior, kind):
        options = [option.__name__ for option in kind.__subclasses__()] or [kind.__name__]
        raise InputError(f"This model's prior must be jp.priors.{' or '.join(options)}(...), not {prior!r:.80}.")


def prior_on(name: str, prior: Prior | None, kind: type[Prior], marginal: Any) -> dict[str, Any]:
    """The arguments of `Model` that put a conjugate `prior` on one parameter."""
    if prior is None:
        return {}
    require_prior(prior, kind)
    return {
        "log_prior": lambda params: prior.log_density(params[name], params),
        "hyper": prior.hyper,
        "latent": name,
        "marginal": marginal,
    }


def read_formula(formula: str | None, intercept: bool) -> tuple[dict[str, str] | None, bool]:
    """A regression's `formulas`, and whether it has an intercept."""
    if formula is None:
        return None, intercept
    from jaxprob.formulas.reading import read_regression

    text, intercept = read_regression(formula, intercept)
    return {"X": text}, intercept


def column(data: Any, name: str) -> Array:
    """An entry with one value per row, whether it has shape (n,) or (n, 1)."""
    values = jnp.asarray(data[name])
    if values.ndim > 1 and values.size != len(values):
        raise InputError(f"data[{name!r}] must have one value per row, but has shape {values.shape}.")
    return values.ravel() if values.ndim else values


def linear_predictor(params: Any, data: Any) -> Array:
    """X w + b + offset. A vector X is one column."""
    design = data["X"][:, None] if data["X"].ndim == 1 else data["X"]
    if design.shape[1] != len(params["w"]):
        raise InputError(f"data['X'] has {design.shape[1]} columns, but the model was fitted with {len(params['w'])}.")
    predictor = design @ params["w"]
    if "b" in params:
        predictor += params["b"]
    if "offset" in data:
        offset = column(data, "offset") if predictor.ndim == 1 else jnp.asarray(data["offset"])
        if predictor.ndim == 2 and offset.shape[1:] != predictor.shape[1:]:
            raise InputError(f"data['offset'] needs a column per class, shape {predictor.shape}, not {offset.shape}.")
        predictor += offset
    return jnp.asarray(predictor)


def coefficients(data: Any, intercept: bool, classes: np.ndarray | None = None) -> dict[str, Spec]:
    """`w`, named after the columns of X if it has names, and `b`. With classes, the first is the reference."""
    shape = np.shape(data["X"])
    if len(shape) not in (1, 2):
        raise InputError(f"data['X'] must be a matrix with one row per observation, but has shape {shape}.")
    width, names = shape[1] if len(shape) == 2 else 1, data.column_names("X")
    if classes is None:
        specs = {"w": real(width, labels=names), "b": real()}
    else:
        first, labels = np.arange(len(classes)) == 0, classes.tolist()
        specs = {
            "w": real((width, len(classes)), labels=[names, labels], reference=first),
            "b": real(len(classes), labels=labels, reference=first),
        }
    return specs if intercept else {"w": specs["w"]}


def draw_poisson(key: Array, rate: Array) -> Array:
    """JAX's sampler works in float32, which distorts its draws at large rates; those come from a normal."""
    keys, large = jax.random.split(key), rate > _LARGEST_RATE
    # There the skew is below 0.003, so a normal with Cornish and Fisher's correction for it is as good as exact.
    noise = jax.random.normal(keys[0], rate.shape)
    approximate = jnp.round(rate + jnp.sqrt(rate) * noise + (noise**2 - 1) / 6)
    return jnp.where(large, approximate.astype(int), jax.random.poisson(keys[1], jnp.where(large, 1.0, rate)))
