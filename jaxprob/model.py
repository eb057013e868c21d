"""A model: a log-likelihood, its parameters, and optionally a log-prior."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from jaxprob.data.classes import Classes
from jaxprob.data.table import Table
from jaxprob.errors import InputError, require_choice
from jaxprob.pickling import ByValue

Params = Mapping[str, Any]
Data = Mapping[str, Any]


class _FrozenDict(dict[str, Any]):
    """A dict that refuses changes and, unlike a mapping proxy, pickles."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("A Model is immutable. Build another, for example with dataclasses.replace.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _FrozenDict, (dict(self),)


class Recipe(NamedTuple):
    """The call that made a built-in model, less its formula. It stands for the model's functions in a file."""

    function: Callable[..., "Model"]
    arguments: dict[str, Any]

    def make(self, formulas: Any, context: Mapping[str, Any] | None) -> "Model":
        return self.mark(replace(self.function(**self.arguments), formulas=formulas, context=context))

    def mark(self, model: "Model") -> "Model":
        object.__setattr__(model, "recipe", self)
        return model


@dataclass(frozen=True, eq=False, repr=False)
class Model(ByValue):
    """A probabilistic model, written as pure JAX functions.

    >>> import jaxprob as jp
    >>> def log_likelihood(params, data):
    ...     return jp.logpdf.normal(data["y"], params["mean"], params["sd"])
    >>> model = jp.Model(log_likelihood, {"mean": jp.real(), "sd": jp.positive()})
    >>> print(jp.mle_estimate(model, {"y": [1.0, 2.0, 6.0]}).params["mean"].round(6))
    3.0

    Attributes:
        log_likelihood: `(params, data) ->` one value per row, or a scalar total.
        params: names mapped to specs, to starting values or to pytrees of either; or a function of the data
            that returns such a mapping.
        log_prior: `params ->` a scalar, or an array that is summed.
        hyper: specs of hyperparameters. Their values arrive in `params`, held at their `init`.
        predict: `(params, data) ->` predictions, for `Fit.predict`.
        simulate: `(key, params, data) ->` a dict of new entries.
        formulas: entries to build from a frame's columns: `{"X": "~ age + C(sex)", "group": "factor(subject)"}`.
            A fit's `coding` serves too, and keeps that fit's levels and transforms.
        context: the functions and constants that the formulas name. By default, those where the model is made.
        independent_rows: True vouches that each row's value depends on that row alone, where the trace does
            not show it. False says that it does not.
        classes: turns the class labels in one entry into codes 0..C-1.
        penalised: the prior is the point of the model, so `mle_estimate` warns that it ignores it.
        prior_inputs: `(data, weights) ->` a dict of arrays that `log_prior` also finds in `params`, such as the
            spreads of columns. It is given the rows that count, so it is computed afresh for each fold.
        bias_reducing: the prior only corrects the likelihood's bias, as Jeffreys' does. It identifies no
            reference element, and standard errors leave it out.
        notes: `fit ->` extra lines for the summary.
        latent: the parameter that `empirical_bayes` integrates out by default.
        marginal: `(params, data) ->` the log of that integral in closed form, per row or in total.
    """

    log_likelihood: Callable[[Any, Any], Any]
    params: Params | Callable[[Any], Params]
    log_prior: Callable[[Any], Any] | None = None
    hyper: Params | None = None
    predict: Callable[[Any, Any], Any] | None = None
    simulate: Callable[[Any, Any, Any], Data] | None = None
    formulas: Any = None
    independent_rows: bool | None = None
    _: KW_ONLY
    context: Mapping[str, Any] | None = None
    classes: Classes | None = None
    penalised: bool = False
    prior_inputs: Callable[[Any, Any], Data] | None = None
    bias_reducing: bool = False
    notes: Callable[[Any], list[str]] | None = None
    latent: str | None = None
    marginal: Callable[[Any, Any], Any] | None = None
    # No argument, so that a model changed with dataclasses.replace no longer passes for the built-in one.
    recipe: Recipe | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("log_likelihood", "log_prior", "predict", "simulate", "prior_inputs", "notes", "marginal"):
            function = getattr(self, name)
            if not callable(function) and (function is not None or name == "log_likelihood"):
                raise InputError(f"{name} must be a function, not {function!r:.80}.")
        require_choice("independent_rows", self.independent_rows, (None, True, False))
        if not callable(self.params):
            object.__setattr__(self, "params", _FrozenDict(require_specs(self.params, "params")))
        object.__setattr__(self, "hyper", _FrozenDict(require_specs(self.hyper or {}, "hyper")))
        if self.formulas is not None:
            from jaxprob.formulas.coding import Coding
            from jaxprob.formulas.reading import capture, check_formulas

            if not isinstance(self.formulas, Coding):
                check_formulas(self.formulas)
                object.__setattr__(self, "formulas", _FrozenDict(self.formulas))
                object.__setattr__(
                    self, "context", _FrozenDict(capture(self.formulas) if self.context is None else self.context)
                )

    def __repr__(self) -> str:
        functions = (self.log_likelihood, self.log_prior) if self.log_prior else (self.log_likelihood,)
        name = (
            self.recipe.function.__name__
            if self.recipe
            else ", ".join(getattr(f, "__name__", "function") for f in functions)
        )
        given = {"params": None if callable(self.params) else list(self.params), "hyper": list(self.hyper or ())}
        given["formulas"] = getattr(self.formulas, "formulas", self.formulas)
        return f"Model({', '.join([name, *(f'{key}={value}' for key, value in given.items() if value)])})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is not None and not self.context:
            return self.recipe.make, (self.formulas, {})
        try:
            return super().__reduce__()
        except (pickle.PicklingError, TypeError, AttributeError) as error:  # the estimates are still worth carrying
            return stand_in, (f"This model's functions could not be pickled ({error}).", self.classes)


def stand_in(reason: str, classes: Classes | None) -> Model:
    """Takes the place of a model whose functions are lost. Using it raises, with the reason."""

    def refuse(*arguments: Any) -> NoReturn:
        raise InputError(reason)

    return Model(refuse, refuse, predict=refuse, simulate=refuse, classes=classes)


def open_table(model: Model, data: Any, traced: bool = False) -> Table:
    """The data as the model sees it."""
    return Table(data, model.classes, traced).with_formulas(model.formulas, model.context)


def open_coding(model: Model, data: Any) -> Any:
    """The coding of the model's formulas on this data, before it has learnt anything. None without formulas."""
    formulas = open_table(model, data).formulas
    return formulas and formulas.plan


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(f"model must be a jp.Model, not {model!r:.80}. Call a built-in one: jp.models.ridge().")


def require_specs(declared: Any, argument: str) -> Params:
    if not isinstance(declared, Mapping):
        raise InputError(f'{argument} must map names to specs, as in {{"w": jp.real(3)}}, not {declared!r:.80}.')
    return declared
