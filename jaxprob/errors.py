"""The exception and the warning that jaxprob raises."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

TRACER_ADVICE = "Under jit, vmap or grad, use jp.argmax; for many fits, jp.batched."


class InputError(ValueError):
    """The model, the data or an argument cannot be used. The message names the cause."""


class NoRows(InputError):
    """No row counts, which is no error in one part of the data."""


class FitWarning(UserWarning):
    """A fit did not converge, or some of its parameters are not identified."""


def name_some(names: Iterable[object], limit: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    names = list(names)
    shown = ", ".join(str(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def renumber(message: str, number: Callable[[int], Any] | int) -> str:
    """A message with each row's number mapped, or added to."""
    return re.sub(
        r"(?<=\brow )\d+", lambda row: str(number(int(row[0])) if callable(number) else number + int(row[0])), message
    )


def suggest(name: object, known: Iterable[object]) -> str:
    """The sentence that follows the report of an unknown name."""
    choices = [str(choice) for choice in known]
    close = get_close_matches(str(name), choices, n=1) or [c for c in choices if c.lower() == str(name).lower()]
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The names are: {name_some(map(repr, choices), 12)}." if choices else "There are none."


def require_choice(argument: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse an argument that is not one of a few values."""
    if not isinstance(value, str | bool | None) or value not in choices:
        raise InputError(f"{argument} must be one of {name_some(map(repr, choices))}, not {value!r}.")


def require_count(argument: str, value: object, least: int = 1) -> None:
    """Refuse an argument that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{argument} must be a whole number of at least {least}, not {value!r}.")
