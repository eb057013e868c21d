"""Arrays as the arguments of kernels."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxprob.data.sparse import SparseRows, Triplets
from jaxprob.objective import runtime
from jaxprob.tracing.trace import Trace, working_dtype

_SMALL_ARRAY = 2**16  # bytes; passing a smaller NumPy array at each call is cheaper than placing it once


def to_working(values: Any) -> Any:
    """An array in the working precision. A NumPy array is a new view, since JAX caches conversions by identity."""
    if isinstance(values, SparseRows):
        return values.to_triplets(working_dtype(float))
    if isinstance(values, Triplets):
        return dataclasses.replace(values, values=to_working(values.values))
    dtype = working_dtype(values.dtype)
    return np.asarray(values, dtype, order="C").view() if isinstance(values, np.ndarray) else values.astype(dtype)


def constants_of(traced: Trace) -> tuple[Any, ...]:
    return tuple(value.view() if isinstance(value, np.ndarray) else value for value in traced.graph.constants.values())


def place(inputs: Any, device: Any = None) -> Any:
    """Put large arrays on the default device once, not at every call; or all of them on a given one."""
    if device is not None:
        return jax.device_put(inputs, device)
    least = _SMALL_ARRAY if runtime.on_cpu() else 0
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) and a.nbytes > least else a, inputs)
