"""The optional packages that experiments use."""

import importlib
from typing import Any


def require(module: str) -> Any:
    """Import a module of the `experiments` extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = "pip install 'jaxprob[experiments]'"
        raise ModuleNotFoundError(f"Experiments need {error.name}, from the extra: {advice}", name=error.name) from None
