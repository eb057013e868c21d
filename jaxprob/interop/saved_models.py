"""What a file keeps of a model, and the model and formulas with which a loaded fit predicts."""

import dataclasses
from typing import Any, NamedTuple

from jaxprob import models, priors
from jaxprob.data.classes import Classes
from jaxprob.errors import InputError, name_some
from jaxprob.interop.records import Kind, fields_of, is_plain
from jaxprob.model import Model, Recipe, stand_in
from jaxprob.parameters.structure import Structure

_PRIORS: list[type] = [
    value for value in vars(priors).values() if isinstance(value, type) and issubclass(value, priors.Prior)
]
MODEL_KINDS = {cls.__name__: Kind(cls, fields_of, cls) for cls in _PRIORS} | {
    "Classes": Kind(Classes, fields_of, Classes)
}


class SavedModel(NamedTuple):
    name: str | None  # of a built-in model
    arguments: dict[str, Any]
    classes: Classes | None

    @classmethod
    def of(cls, model: Model) -> "SavedModel":
        if model.recipe is None or not is_plain(model.recipe.arguments, MODEL_KINDS):
            return cls(None, {}, model.classes)
        return cls(model.recipe.function.__name__, model.recipe.arguments, model.classes)


def restore(saved: Any, coding: Any, structure: Structure, given: Model | None) -> tuple[Model, Any]:
    """The model, and the coding if it is safe to evaluate. The text of a stored formula is never parsed again."""
    foreign = [] if coding is None else _foreign_code(coding)
    if given is not None:
        _require_same(saved, coding, structure, given)
        return given, _with_own_functions(coding, foreign, given) if foreign else coding
    advice = "Pass the model again to predict: jp.load(path, model=model)."
    if foreign:
        cause = f"The saved formula has {foreign[0].code}, which is not among what a file may run."
        return stand_in(f"{cause} {advice}", saved.classes), None
    if saved.name is None:
        return stand_in(
            f"A file holds no functions, and this fit's model is not built in. {advice}", saved.classes
        ), coding
    function = {name: getattr(models, name) for name in models.__all__}[saved.name]
    return Recipe(function, saved.arguments).make(coding, None), coding


def _foreign_code(coding: Any) -> list[Any]:
    """The variables that use anything beyond the allowed syntax, functions and stored constants."""
    return [v for v in coding.variables if not (v.expression.is_plain and v.expression.names <= coding.context.keys())]


def _with_own_functions(coding: Any, foreign: list[Any], model: Model) -> Any:
    """Such code may run only if the user's own model has it too."""
    from jaxprob.formulas.syntax import parse

    if isinstance(model.formulas, type(coding)):
        own, context = {variable.code for variable in model.formulas.variables}, model.formulas.context
    else:
        own, context = {code for text in model.formulas.values() for code in parse(text).codes}, model.context
    context = {**context, **coding.context}
    for variable in foreign:
        if variable.code not in own:
            raise InputError(f"The saved formula has {variable.code}, which this model's formulas do not.")
        if absent := sorted(variable.expression.names - context.keys()):
            raise InputError(f"The formula uses {absent[0]}, which is not defined where this model was made.")
    return dataclasses.replace(coding, context=context)


def _require_same(saved: SavedModel, coding: Any, structure: Structure, model: Model) -> None:
    """Also gives the structure the model's own pytree classes, which a file cannot hold."""

    def refuse(fitted: object, given: object) -> InputError:
        return InputError(f"This is not the model of the saved fit, which has {fitted}, not {given}.")

    if saved.name is not None and model.recipe is not None and model.recipe.function.__name__ != saved.name:
        raise refuse(saved.name, model.recipe.function.__name__)
    texts = [getattr(formulas, "formulas", formulas) or {} for formulas in (coding, model.formulas)]
    squeezed = [{name: "".join(text.split()) for name, text in formulas.items()} for formulas in texts]
    if squeezed[0] != squeezed[1]:
        raise refuse(f"the formulas {texts[0]}", dict(texts[1]))
    if not callable(model.params):
        own = Structure(model.params, model.hyper or {})
        shapes = [{leaf.path: leaf.spec.shape for leaf in one.leaves} for one in (structure, own)]
        if shapes[0] != shapes[1]:
            fitted, given = (name_some(f"{path} {shape}" for path, shape in one.items()) for one in shapes)
            raise refuse(f"the parameters {fitted}", given)
        structure.trees = {name: own.trees[name] for name in structure.trees}
