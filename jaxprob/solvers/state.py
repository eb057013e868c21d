"""What the Newton step carries from one call to the next."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from jaxprob.solvers.backend import Array, Backend


class Exit(IntEnum):
    RUNNING = 0
    STATIONARY = 1  # within the tolerance, or rounding, of a point with no slope
    STALLED = 2
    NON_FINITE = 3
    SINGULAR = 4  # what is left to do lies along directions that this basis cannot resolve
    RECEDING = 5  # a positive coordinate seems to be heading for infinity, but the loss disagrees out there
    OUT_OF_STEPS = 6  # set by the loop


class Settings(NamedTuple):
    tol: Array
    eps: float  # the precision of the loss
    bounded: bool  # whether any coordinate has a bound or is held
    watchful: bool = True  # whether to stop for SINGULAR and RECEDING
    magnitude: Callable[[Array], Array] = abs  # the size of the numbers that each coordinate is rounded with
    sizes: Array = 0.0  # typical sizes of unbounded coordinates, from a chosen start; 0 where there is none


class State(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    hessian: Array
    searching: Array  # whether bounded coordinates still move along curves
    exit: Array

    scale: Array  # the metric of the trust region: the largest recent root of the Hessian's diagonal
    radius: Array
    trial: Array  # the point at which to evaluate next
    predicted: Array  # the fall in the loss that the model expects there
    length: Array  # of the step to it

    decrement: Array  # these three are as in `subproblem.Step`
    condition: Array
    unresolved: Array
    rounding: Array  # how many standard errors rounding alone can move the optimum

    lowest: Array  # loss so far; a step may raise it by its rounding
    least: Array  # the least decrement since that last fell by more than its rounding
    steps: Array
    rejections: Array  # these four count steps in a row
    idle: Array
    singular: Array
    receding: Array

    peak: Array  # the root of the largest diagonal of the Hessian on the way
    last_step: Array
    witness: Array  # the Hessian at the last point from which one step came a hundred times nearer
    witness_distance: Array  # the decrement there; 0 if there was no such point


def blank(be: Backend, x: Array, searching: Array) -> State:
    """The state before anything is known. Its trial is `x`."""
    xp = be.xp
    zero, count, zeros = xp.zeros((), x.dtype)[()], xp.zeros((), "int32")[()], xp.zeros_like(x)
    far, identity = zero + xp.inf, xp.eye(len(x), dtype=x.dtype)
    return State(
        *(x, far, zeros, identity, xp.asarray(searching)[()], count),
        *(zeros, zero - 1, x, zero, zero),
        *(far, far, zero, zero),
        *(far, far, count - 1, count, count, count, count),
        *(zeros, zeros, identity, zero),
    )


def has_witness(state: State) -> Array:
    """Whether `state.witness` is from much farther out than the optimum now is."""
    return state.witness_distance > 100 * state.decrement


def slack(be: Backend, state: State, tol: Array, eps: float) -> Array:
    """How many standard errors from the optimum count as there. Where no step helps, the loss's noise decides."""
    return be.xp.maximum(be.xp.maximum(tol, 4 * state.rounding), (state.exit == Exit.STALLED) * eps**0.28)
