"""The functions with which a model declares its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxprob.errors import TRACER_ADVICE, InputError, require_count
from jaxprob.parameters.domains import Correlation, Covariance, Domain, Ordered, Shape, Simplex

Labels = Sequence[Any] | None
ShapeLike = int | Sequence[int]


@dataclass(frozen=True, eq=False)
class Spec:
    """One array of parameters: where it lives, where it starts, and what its elements are called."""

    domain: Domain
    init: np.ndarray
    labels: tuple[tuple[str, ...] | None, ...]  # one entry per axis
    reference: np.ndarray | None
    has_init: bool

    @property
    def shape(self) -> Shape:
        return self.init.shape


def real(shape: ShapeLike = (), *, init: Any = None, labels: Labels = None, reference: Any = None) -> Spec:
    """Any real numbers, starting at 0.

    `labels` names the elements of a vector; for more axes, give one list (or None) per axis.
    `reference` is a boolean mask of elements that only a prior could identify, such as the first class of a
    softmax. They are held at their start unless the fit uses a prior that reads this parameter.
    """
    return _declare(Domain(), shape, init, labels, reference)


def positive(shape: ShapeLike = (), *, init: Any = None, labels: Labels = None) -> Spec:
    """Numbers in [0, inf], starting at 1."""
    return _declare(Domain(0.0), shape, init, labels)


def unit_interval(shape: ShapeLike = (), *, init: Any = None, labels: Labels = None) -> Spec:
    """Numbers in [0, 1], starting at 0.5."""
    return _declare(Domain(0.0, 1.0), shape, init, labels)


def interval(low: float, high: float, shape: ShapeLike = (), *, init: Any = None, labels: Labels = None) -> Spec:
    """Numbers in [low, high], starting in the middle. One end may be infinite."""
    if np.ndim(low) or np.ndim(high) or not low < high:
        raise InputError(f"An interval needs two numbers with low < high, not {low!r} and {high!r}.")
    return _declare(Domain(float(low), float(high)), shape, init, labels)


def simplex(k: int, *, init: Any = None, labels: Labels = None) -> Spec:
    """`k` probabilities that sum to 1, starting equal."""
    require_count("The size of a simplex", k)
    return _declare(Simplex(), k, init, labels)


def ordered(k: int, *, init: Any = None, labels: Labels = None) -> Spec:
    """`k` numbers in increasing order, starting one apart around 0."""
    require_count("The size of an ordered vector", k)
    return _declare(Ordered(), k, init, labels)


def covariance(k: int, *, init: Any = None, labels: Labels = None) -> Spec:
    """A `k` by `k` covariance matrix, starting at the identity. `labels` names the `k` variables."""
    require_count("The size of a covariance matrix", k)
    return _declare(Covariance(), (k, k), init, None if labels is None else [labels, labels])


def correlation(k: int, *, init: Any = None, labels: Labels = None) -> Spec:
    """A `k` by `k` correlation matrix, starting at the identity. `labels` names the `k` variables."""
    require_count("The size of a correlation matrix", k, least=2)
    return _declare(Correlation(), (k, k), init, None if labels is None else [labels, labels])


def to_numbers(value: Any, what: str) -> np.ndarray:
    """A float64 copy of a concrete value, or an error that names it as `what`."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{what} is a JAX tracer, but the drivers take concrete arrays. {TRACER_ADVICE}")
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "USc" and value is not None:
            return array.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{what} must be a number or an array of numbers, not {value!r:.80}.")


def fit_shape(value: Any, shape: Shape, what: str) -> np.ndarray:
    """`value` as an array of the given shape. A single number fills it."""
    array = to_numbers(value, what)
    if array.shape == shape:
        return array
    if array.ndim and (array.size != 1 or np.prod(shape) != 1):
        raise InputError(f"{what} has shape {array.shape}, but the parameter has shape {shape}.")
    return np.full(shape, array.item())


def _declare(domain: Domain, shape: ShapeLike, init: Any, labels: Labels, reference: Any = None) -> Spec:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    for size in sizes:
        require_count("Each size in a parameter's shape (give a starting value as init=)", size, least=0)
    dimensions = tuple(int(size) for size in sizes)
    if not dimensions and init is not None:
        dimensions = to_numbers(init, "init").shape
    if not dimensions and labels is not None:
        dimensions = (len(labels),)
    start = domain.default(dimensions) if init is None else fit_shape(init, dimensions, "init")
    if init is not None and not domain.contains(start):
        raise InputError(f"init must be {domain.describe()}, not {start}.")
    start.flags.writeable = False
    mask = None if reference is None else np.broadcast_to(np.array(reference, bool), dimensions)
    return Spec(domain, start, _axis_labels(labels, dimensions), mask, init is not None)


def _axis_labels(labels: Labels, shape: Shape) -> tuple[tuple[str, ...] | None, ...]:
    if labels is None:
        return (None,) * len(shape)
    per_axis = [labels] if len(shape) == 1 else list(labels)
    if len(per_axis) != len(shape) or any(isinstance(axis, str) for axis in per_axis):
        raise InputError(f"labels for shape {shape} must be one list of names (or None) per axis.")
    axes = tuple(None if axis is None else tuple(str(label) for label in axis) for axis in per_axis)
    for axis, size in zip(axes, shape, strict=True):
        if axis is not None and not len(axis) == len(set(axis)) == size:
            raise InputError(f"An axis of length {size} needs {size} different labels, not {axis!r:.200}.")
    return axes
