"""Checking a model's formulas when it is made, and finding the user's own names in them."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.formulas.expressions import Expression
from jaxprob.formulas.syntax import parse

_LONGEST_CONSTANT = 32  # knots or levels; anything longer is data, which belongs in the frame


class Regression(str):
    """`y ~ x`, as the built-in regressions take it: it builds `y`, `offset`, and a design with no intercept column."""


def read_regression(formula: Any, intercept: bool) -> tuple[Regression, bool]:
    """The formula, and whether the model has an intercept."""
    if not isinstance(formula, str):
        raise InputError(f'formula must be text, such as "y ~ x", not {formula!r:.80}. Pass a prior as prior=.')
    if parse(formula).outcome is None:
        raise InputError(f'The formula {formula!r} needs an outcome on the left, as in "y ~ x".')
    text = Regression(formula if intercept else f"{formula} - 1")
    return text, () in parse(text).terms


def check_formulas(formulas: Any) -> None:
    if not isinstance(formulas, Mapping) or not all(isinstance(v, str) for pair in formulas.items() for v in pair):
        raise InputError(f'formulas must map entries to text, as in {{"X": "~ age"}}, not {formulas!r:.80}.')
    for name, text in formulas.items():
        parsed = parse(text)
        if isinstance(text, Regression):
            continue
        if parsed.outcome is not None or (parsed.offsets and parsed.has_tilde):
            raise InputError(
                f"formulas[{name!r}] builds one entry, so it takes no outcome and no offset. Give each its own: "
                '{"y": "claims", "X": "~ age", "offset": "log(years)"}.'
            )
        if not parsed.has_tilde and len(parsed.codes) != 1:
            raise InputError(f'formulas[{name!r}] is {text!r}. A design matrix starts with a tilde: "~ {text}".')


def capture(formulas: Mapping[str, str]) -> dict[str, Any]:
    """The functions and constants that the formulas name, as the code that called jaxprob sees them."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in ("jaxprob", "dataclasses"):
        frame = frame.f_back
    scope = {} if frame is None else {**frame.f_globals, **frame.f_locals}
    names = {name for text in formulas.values() for code in parse(text).codes for name in Expression(code, ()).names}
    return {name: scope[name] for name in sorted(names & scope.keys()) if _is_no_data(scope[name])}


def _is_no_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 or len(value) <= _LONGEST_CONSTANT
    return callable(value) or np.isscalar(value) or isinstance(value, ModuleType | list | tuple | dict)
