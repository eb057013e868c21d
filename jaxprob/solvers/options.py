"""The solvers that users choose between."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, cast

import numpy as np

from jaxprob.errors import InputError, require_count
from jaxprob.solvers.matrix_free import run_lbfgs
from jaxprob.solvers.protocols import Task

StepSize = float | Callable[[Any], Any] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Solver:
    """What all solvers share.

    Attributes:
        tol: stop within this many standard errors of a maximum. None runs exactly `max_steps` steps.
        max_steps: the most steps to take.
        keep_iterates: record the parameters after each step in `fit.iterates`.
    """

    tol: float | None = 1e-10
    max_steps: int | None = 3000
    keep_iterates: bool = False

    def __post_init__(self) -> None:
        if self.tol is not None:
            _require_positive("tol", self.tol)
        if self.max_steps is not None:
            require_count("max_steps", self.max_steps, least=0)

    def advance(self, task: Task) -> np.ndarray | None:
        """The point at which this solver stops, which is then checked; None if its iterates stop being finite."""
        raise InputError(f"solver must be one of jp.solvers.Newton(), LBFGS(), GD(), SGD() and Optax(), not {self!r}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Newton(Solver):
    """Trust-region Newton with exact Hessians, for up to a few thousand parameters."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LBFGS(Solver):
    """Limited-memory BFGS, for any number of parameters. `memory` is the number of steps it remembers."""

    tol: float | None = 1e-8
    max_steps: int | None = 2000
    memory: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("memory", self.memory)

    def advance(self, task: Task) -> np.ndarray:
        # On a log scale a bound is infinitely far, and the last stretch is quicker in straight lines.
        near = self.tol and max(self.tol, 1e-3 if task.box.bounded.any() else 0)
        return run_lbfgs(task.loss, task.box, task.start, near, self.memory, task.log)


class _FirstOrder(Solver):
    def advance(self, task: Task) -> np.ndarray | None:
        from jaxprob.solvers.first_order import run_first_order  # which tells these classes apart

        return run_first_order(cast(Any, self), task)


@dataclass(frozen=True, eq=False)
class GD(_FirstOrder):
    """Gradient descent: w <- w - step_size * gradient of the mean loss.

    `step_size` is a number or an optax schedule. None rescales the parameters and picks the step itself.
    """

    step_size: StepSize = None
    _: KW_ONLY
    tol: float | None = 1e-8
    max_steps: int | None = 100_000

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_step_size(self.step_size)


@dataclass(frozen=True, eq=False)
class SGD(_FirstOrder):
    """Stochastic gradient descent on the mean loss, with rows drawn uniformly with replacement.

    Attributes:
        step_size: a number or an optax schedule. None rescales the parameters, picks the step itself, and
            cancels most of the noise with an occasional full gradient (SVRG).
        batch_size: rows per step. By default it grows with the data, from 1 to 256.
        average: return the mean of the later iterates, not the last one.
        indices: the rows to visit, one row of indices per step, in place of random ones.
        max_steps: by default the length of `indices`, or else 100 passes over the data and at least 100,000.
    """

    step_size: StepSize = None
    batch_size: int | None = None
    average: bool = True
    indices: Any = None
    _: KW_ONLY
    tol: float | None = 0.01
    max_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_step_size(self.step_size)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)
        if self.indices is None:
            return
        indices = np.array(self.indices)
        indices = indices[:, None] if indices.ndim == 1 else indices
        if indices.ndim != 2 or indices.dtype.kind not in "iu" or not indices.size:
            raise InputError(
                f"indices must be integers of shape (steps, batch_size), not {indices.dtype} {indices.shape}."
            )
        if self.batch_size not in (None, indices.shape[1]):
            raise InputError(f"indices has {indices.shape[1]} rows per step, but batch_size is {self.batch_size}.")
        if (self.max_steps or 0) > len(indices):
            raise InputError(f"indices covers {len(indices)} steps, but max_steps is {self.max_steps}.")
        object.__setattr__(self, "indices", indices)


@dataclass(frozen=True, eq=False)
class Optax(_FirstOrder):
    """Any optax optimizer, on the mean loss. `batch_size=None` uses every row at each step.

    The optimizer sees the dict of estimated parameters, with bounded ones on a log or logit scale.
    """

    optimizer: Any
    batch_size: int | None = None
    _: KW_ONLY
    tol: float | None = 0.01
    max_steps: int | None = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise InputError(
                f"optimizer must be an optax optimizer, such as optax.adam(0.01), not {self.optimizer!r:.80}."
            )
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)


def _require_step_size(step_size: StepSize) -> None:
    if step_size is not None and not callable(step_size):
        _require_positive("step_size", step_size)


def _require_positive(argument: str, value: Any) -> None:
    is_number = isinstance(value, Real) or getattr(value, "shape", None) == ()
    if not is_number or not 0 < value < np.inf:
        raise InputError(f"{argument} must be a positive number or None, not {value!r}.")
