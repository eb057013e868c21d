"""What a solver's step needs from its surroundings, so that one step serves NumPy and compiled loops alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

Array = Any
T = TypeVar("T")


class Backend(NamedTuple):
    xp: Any
    when: Callable[[Any, Callable[[Any], Any], Any], Any]  # when(test, change, value): change(value) if test
    loop: Callable[[Callable[[Any], Any], Callable[[Any], Any], Any], Any]  # as lax.while_loop
    select: Callable[[Any, Any, Any], Any]  # select(test, a, b) for one test and any two like values
    apply: Callable[[Array, Array], Array]  # a matrix times a vector
    whiten: Callable[[Array], Array]  # the inverse of a Cholesky factor; NaN if there is none
    eigh: Callable[[Array, Array], tuple[Array, Array]]  # eigh(matrix, is_needed)


def _loop(test: Callable[[T], Any], change: Callable[[T], T], value: T) -> T:
    while test(value):
        value = change(value)
    return value


def _whiten(matrix: np.ndarray) -> np.ndarray:
    try:
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)
    if len(factor) < 64:  # not worth the import
        return np.linalg.inv(factor)
    from scipy.linalg.lapack import dtrtri

    return np.asarray(dtrtri(factor.T, lower=0)[0].T)


HOST = Backend(
    xp=np,
    when=lambda test, change, value: change(value) if test else value,
    loop=_loop,
    select=lambda test, a, b: a if test else b,
    apply=np.dot,
    whiten=_whiten,
    eigh=lambda matrix, _: np.linalg.eigh(matrix),
)
