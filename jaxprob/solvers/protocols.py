"""What solvers ask of a loss, and what they hand back."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxprob.solvers.box import Box


class Loss(Protocol):
    """A function to minimise. A rise of 0.5 is one standard error."""

    size: int
    eps: float

    @property
    def hessian_cost(self) -> float: ...
    def value(self, x: np.ndarray) -> float: ...
    def gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]: ...
    def hessian(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]: ...
    def curvature(self, x: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]: ...
    def product(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray: ...
    def sample(self) -> "Loss | None": ...


class Minibatches(Protocol):
    """The same loss as JAX code on a few rows at a time, for loops that are compiled whole."""

    rows: int  # in the data
    total_weight: float
    batch_size: int | None  # None for all rows at every step
    dtype: np.dtype
    journal: Any  # a checkpoint, or None

    @property
    def most_steps(self) -> int: ...
    def locate(self, indices: np.ndarray) -> np.ndarray: ...
    def fetch(self, indices: np.ndarray | None) -> Any: ...
    def gradient(self, x: Any, data: Any, step: Any) -> tuple[Any, Any]: ...
    def value(self, x: Any, data: Any, step: Any) -> Any: ...
    def jumps(self, x: Any, offsets: Any, data: Any) -> Any: ...
    def compile(self, key: Hashable | None, function: Callable[..., Any], *arguments: Any) -> Any: ...
    def to_tree(self, x: Any) -> Any: ...
    def from_tree(self, tree: Any) -> Any: ...


class Subsets(Protocol):
    """The loss where most coordinates are zero. Hessians are over those in `index`; an estimate reuses earlier work."""

    def gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]: ...

    def cost(self, count: int) -> float: ...
    def exact(self, x: np.ndarray, index: np.ndarray) -> np.ndarray: ...
    def estimate(self, x: np.ndarray, index: np.ndarray) -> np.ndarray: ...


class L1(NamedTuple):
    """The part of a loss that is the sum of weights * |x|. The loss itself includes it."""

    mask: np.ndarray
    tiny: float  # stands for zero, on one side or the other
    weights: Callable[[np.ndarray], np.ndarray]  # at a point, since they may depend on a scale
    subsets: Subsets


def tiny_for(eps: float) -> float:
    return 1e-100 if eps < 1e-10 else 1e-30


@dataclass
class Log:
    """The steps taken so far, and how many may be."""

    max_steps: int
    keep_iterates: bool = False
    report: Callable[[int, float], None] = lambda steps, value: None
    steps: int = 0
    values: list[np.ndarray] = field(default_factory=list)
    iterates: list[np.ndarray] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return self.max_steps - self.steps

    def record(self, x: np.ndarray | None, value: float | np.ndarray) -> None:
        """Note one step, or, given a leading axis, several."""
        self.values.append(np.atleast_1d(value))
        self.steps += len(self.values[-1])
        if self.keep_iterates and x is not None:
            self.iterates.append(np.atleast_2d(x))
        self.report(self.steps, self.values[-1][-1])


class Task(NamedTuple):
    """What a solver is given."""

    loss: Loss
    box: Box
    start: np.ndarray
    log: Log
    l1: L1 | None
    rows: int  # in the data
    minibatches: Callable[[int | None], Minibatches]  # of a given size
    seed: int


class Resume(NamedTuple):
    """Where a compiled loop left a fit."""

    x: np.ndarray
    exit: int
    peak: np.ndarray
    last_step: np.ndarray
    history: np.ndarray


class Outcome(NamedTuple):
    """Where a search ended, and what is known of that point. Masks and directions are over the coordinates."""

    x: np.ndarray
    value: float
    status: str
    distance: float  # to the optimum, in standard errors; NaN if unknown
    root: np.ndarray | None = None  # root @ root.T is the covariance; None if there is no valid one
    at_bound: np.ndarray | None = None
    unbounded: np.ndarray | None = None
    loose: np.ndarray | None = None  # columns span the directions that the loss does not determine
    zero: np.ndarray | None = None
    cause: str = ""  # a key to the message, where the status alone does not say enough
