"""Recovering the float64 arrays that a function captured.

JAX caches the conversion of a NumPy array by identity, whatever the precision in force. Once the user's own
float32 `jit` has captured an array, a float64 trace that captures it too is handed the rounded copy.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxprob.tracing.graph import Graph

_DEPTH = 8
_LARGEST_CONTAINER = 1000


def restore_precision(graph: Graph, function: Callable[..., Any]) -> None:
    """Put the original in place of each constant that is a rounded copy of an array the function can reach."""
    rounded = [slot for slot, c in graph.constants.items() if isinstance(c, np.ndarray) and c.dtype == np.float32]
    if not rounded:
        return
    originals = [array for array in _reachable_arrays(function, (), {}, _DEPTH) if array.dtype == np.float64]
    for slot in rounded:
        constant = graph.constants[slot]
        for array in originals:
            if array.shape == constant.shape and np.array_equal(array.astype(np.float32), constant, equal_nan=True):
                graph.constants[slot] = array
                break


def _reachable_arrays(value: Any, names: tuple[str, ...], seen: dict[int, Any], depth: int) -> Iterator[np.ndarray]:
    """Arrays behind globals, closures, defaults, containers and attributes. `names` are those that code uses."""
    if depth == 0 or (id(value) in seen and not isinstance(value, types.ModuleType)):
        return
    seen[id(value)] = value
    children: list[Any] = []
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, types.FunctionType):
        names = tuple(_names_in(value.__code__))
        if value.__module__.partition(".")[0] not in ("jax", "numpy"):
            children += [value.__globals__.get(name) for name in names]
        for cell in value.__closure__ or ():
            try:
                children.append(cell.cell_contents)
            except ValueError:  # a variable that is not assigned yet
                continue
        children += [value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, types.ModuleType):
        children += [vars(value).get(name) for name in names]
    elif isinstance(value, types.MethodType):
        children += [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        children += [value.func, value.args, value.keywords]
    elif isinstance(value, dict | list | tuple):
        if len(value) <= _LARGEST_CONTAINER:
            children += value.values() if isinstance(value, dict) else value
    elif hasattr(value, "__dict__"):
        children += [*vars(value).values(), vars(type(value)).get("__call__")]
    for child in children:
        yield from _reachable_arrays(child, names, seen, depth - 1)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
