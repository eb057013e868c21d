"""Trust-region Newton as an ask/tell step. It never calls the loss, and runs on NumPy or inside a compiled loop.

Far from the optimum, bounded coordinates move on a log or logit scale, which is quick and cannot leave the
box. Near it they move in straight lines and stop on their bounds, which makes an optimum there exact.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from jaxprob.solvers.backend import Array, Backend
from jaxprob.solvers.box import Box
from jaxprob.solvers.subproblem import Step, solve

_HANDOVER = 0.1  # standard errors from the optimum at which steps become straight
_LONGEST_CURVE = 4.0  # the most that one step moves on a log scale
_MEMORY = 1e4  # how far the metric may stay above a curvature that has fallen
_FIRST_RADIUS = 1e2
_CAUTION = 0.3  # the share of its size by which a chosen start may change in one step, where the loss is not convex
_CAUTIOUS_STEPS = 50
_JITTER = 1e-3


class Exit(IntEnum):
    RUNNING = 0
    STATIONARY = 1  # within the tolerance, or rounding, of a point with no slope
    STALLED = 2
    NON_FINITE = 3
    SINGULAR = 4  # what is left to do lies along directions that this basis cannot resolve
    RECEDING = 5  # a positive coordinate seems to be heading for infinity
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
    scale: Array  # the metric of the trust region: the largest recent root of the Hessian's diagonal
    radius: Array
    searching: Array  # whether bounded coordinates still move along curves
    trial: Array  # the point at which to evaluate next
    predicted: Array  # the fall in the loss that the model expects there
    length: Array  # of the step to it
    decrement: Array
    condition: Array
    rounding: Array  # how many standard errors rounding alone can move the optimum
    lowest: Array  # loss so far; a step may raise it by its rounding
    least: Array  # the least decrement since that last fell by more than its rounding
    steps: Array
    rejections: Array  # each count is of steps in a row
    idle: Array
    singular: Array
    receding: Array
    exit: Array


def begin(
    be: Backend,
    box: Box,
    settings: Settings,
    x: Array,
    value: Array,
    gradient: Array,
    hessian: Array,
    searching: Array = True,
) -> State:
    xp = be.xp
    gradient, hessian, finite = _screen(be, box, settings, value, gradient, hessian)
    zero, count = xp.zeros((), x.dtype)[()], xp.zeros((), int)[()]
    state = State(
        *(x, value, gradient, hessian, 0 * gradient, zero - 1, xp.asarray(searching & settings.bounded)[()], x),
        *(zero, zero, zero + xp.inf, zero + xp.inf, zero, value, zero + xp.inf, count, count, count, count, count),
        count + Exit.NON_FINITE,
    )
    return be.when(finite, lambda s: _ask(be, box, settings, s), state)


def tell(
    be: Backend, box: Box, settings: Settings, state: State, value: Array, gradient: Array, hessian: Array
) -> State:
    """Take the loss and its derivatives at `state.trial`, and choose the next trial."""
    xp = be.xp
    gradient, hessian, finite = _screen(be, box, settings, value, gradient, hessian)
    move, fall = state.trial - state.x, state.value - value
    noise = 8 * settings.eps * abs(state.value) + xp.minimum(state.rounding, 1.0)

    # The slopes at both ends measure a small fall better than the difference of two large values does.
    by_slopes = -0.5 * ((state.gradient + gradient) @ move)
    bend = move @ state.hessian @ move
    as_modelled = (abs(by_slopes - state.predicted) < 0.1 * state.predicted) & (
        abs(move @ hessian @ move - bend) < 0.1 * bend
    )
    trusted = abs(fall - by_slopes) <= be.select(as_modelled, xp.maximum(noise, 1e-2), noise)
    ratio = be.select(finite & (state.predicted > 0), be.select(trusted, by_slopes, fall) / state.predicted, -xp.inf)

    accepted = ratio > 1e-4
    rejections = be.select(accepted, 0, state.rejections + 1)
    shrunk = state.length * be.select(accepted, 0.5, 0.25 ** xp.clip(rejections - 2, 1, 6))
    grown = be.select(ratio > 0.75, xp.maximum(state.radius, 2 * state.length), state.radius)
    progressed = accepted & (value < state.lowest - noise)
    expanding = (ratio > 0.75) & (state.length > 0.9 * state.radius)
    wasted = ~expanding & (accepted | (state.predicted <= noise))
    x, value, gradient, hessian = be.select(
        accepted, (state.trial, value, gradient, hessian), (state.x, state.value, state.gradient, state.hessian)
    )
    state = state._replace(
        x=x,
        value=value,
        gradient=gradient,
        hessian=hessian,
        radius=be.select(ratio >= 0.25, grown, shrunk),
        steps=state.steps + 1,
        rejections=rejections,
        idle=be.select(progressed, 0, state.idle + wasted),
        lowest=xp.minimum(state.lowest, value),
        least=be.select(progressed, xp.inf, state.least),
    )
    return _ask(be, box, settings, state)


def revise(be: Backend, box: Box, settings: Settings, state: State, hessian: Array) -> State:
    """Choose the trial again, with a better Hessian at `state.x`."""
    _, hessian, finite = _screen(be, box, settings, state.value, state.gradient, hessian)
    radius = be.select(state.rejections > 0, 4 * state.radius, state.radius)
    state = state._replace(hessian=hessian, radius=radius, decrement=be.xp.inf + state.decrement, idle=0 * state.idle)
    return be.when(finite, lambda s: _ask(be, box, settings, s), state._replace(exit=0 * state.exit + Exit.STALLED))


def is_receding(box: Box, state: State) -> Array:
    """Marks the positive coordinates whose step is about half their size, as it is where the loss is a + b / x."""
    return (box.ceiling == float("inf")) & (state.trial - state.x > 0.42 * (state.x - box.floor))


def _screen(
    be: Backend, box: Box, settings: Settings, value: Array, gradient: Array, hessian: Array
) -> tuple[Array, Array, Array]:
    """The derivatives without those of held coordinates, and whether all is finite."""
    xp = be.xp
    if settings.bounded:
        held = box.held
        gradient, hessian = xp.where(held, 0.0, gradient), xp.where(held[:, None] | held, 0.0, hessian)
    return gradient, hessian, xp.isfinite(value + gradient.sum() + hessian.sum())


def _ask(be: Backend, box: Box, settings: Settings, state: State) -> State:
    xp, before = be.xp, state
    state, unresolved = _propose(be, box, settings, state)
    if settings.bounded:
        straighten = state.searching & (state.decrement <= xp.maximum(_HANDOVER, settings.tol))

        def in_straight_lines(carry: tuple[State, Array]) -> tuple[State, Array]:
            scale = xp.where(box.bounded, 0.0, carry[0].scale)
            return _propose(be, box, settings, carry[0]._replace(searching=carry[0].searching & False, scale=scale))

        state, unresolved = be.when(straighten, in_straight_lines, (state, unresolved))

    decrement = state.decrement
    idle = be.select(decrement < 0.7 * state.least, 0, state.idle)
    singular = be.select(
        (unresolved > 0.7 * decrement) | ((unresolved > 0) & (decrement < 1e-3)), state.singular + 1, 0
    )
    receding = state.receding
    if settings.bounded:
        outward = is_receding(box, state).any()
        receding = be.select(~state.searching & (decrement < 2 * _HANDOVER) & outward, receding + 1, 0)

    at_rounding = (decrement <= 4 * state.rounding) & (decrement > 0.5 * before.decrement)
    exits = (
        ((decrement <= settings.tol) | at_rounding, Exit.STATIONARY),
        ((idle >= 8) | (state.rejections >= 40) | ~xp.isfinite(state.length) | (state.length == 0), Exit.STALLED),
        ((singular >= 4) & settings.watchful, Exit.SINGULAR),
        ((receding >= 2) & settings.watchful, Exit.RECEDING),
    )
    exit_ = 0 * state.exit
    for reached, code in reversed(exits):
        exit_ = be.select(reached, 0 * exit_ + code, exit_)
    least = xp.minimum(state.least, decrement)
    return state._replace(least=least, idle=idle, singular=singular, receding=receding, exit=exit_)


def _propose(be: Backend, box: Box, settings: Settings, state: State) -> tuple[State, Array]:
    xp, x, eps = be.xp, state.x, settings.eps
    gradient, hessian, magnitude = state.gradient, state.hessian, settings.magnitude(x)
    if settings.bounded:
        curved, pressed = state.searching & box.inside(x), box.pressed(x, gradient)
        magnitude = xp.where(pressed, 0.0, magnitude / box.curve(xp, x, curved)[0])
        gradient, hessian, own = box.bend(xp, x, gradient, hessian, curved)
    else:
        own = xp.sqrt(abs(xp.diagonal(hessian)))
    rounding = eps * xp.sqrt(((magnitude * own) ** 2).sum())
    scale = xp.where(own > 0, xp.maximum(own, xp.minimum(state.scale, _MEMORY * own)), state.scale)
    metric = xp.where(scale > 0, scale, 1.0)
    own = xp.where(own > 0, own, metric)
    radius = be.select(state.radius < 0, _FIRST_RADIUS * xp.sqrt(1 + ((gradient / metric) ** 2).sum()), state.radius)
    # A start's size is a hint of how far the basin reaches, unless it is mere jitter beside the other starts.
    hints = settings.sizes * metric
    hinted = (hints > _JITTER * hints.max()) & (state.steps < _CAUTIOUS_STEPS)
    reach = xp.where(hinted, _CAUTION * xp.maximum(abs(x), 0.1 * settings.sizes), xp.inf)

    if not settings.bounded:
        first = solve(be, gradient, hessian, own, metric, radius, reach, eps)
        step = first.step
        trial = box.clip(xp, x + step)
    else:

        def without(blocked: Array, forced: Array) -> Step:
            """The step of the other coordinates, when the blocked ones move by `forced`."""
            rest = xp.where(blocked[:, None] | blocked, xp.diag(own**2), hessian)
            result = solve(
                be, xp.where(blocked, 0.0, gradient + hessian @ forced), rest, own, metric, radius, reach, eps
            )
            return result._replace(step=xp.where(blocked, forced, result.step))

        def crossing(step: Array, blocked: Array) -> Array:
            return ~curved & ~blocked & ((x + step < box.lower) | (x + step > box.upper))

        def stop_on_bounds(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            step, blocked, count = carry
            blocked = blocked | crossing(step, blocked)
            return (without(blocked, xp.where(blocked, box.clip(xp, x + step) - x, 0.0)).step, blocked, count + 1)

        first = without(pressed, 0 * x)
        step, blocked, _ = be.loop(
            lambda c: crossing(c[0], c[1]).any() & (c[2] < 10), stop_on_bounds, (first.step, pressed, 0)
        )
        step = step / xp.maximum(xp.where(curved, abs(step), 0.0).max() / _LONGEST_CURVE, 1.0)
        trial = box.clip(xp, box.move(xp, x, step, curved))
        # x + (bound - x) need not be the bound.
        landed = blocked & ~pressed & ~curved & (step != 0) & ~(curved & (abs(step) >= _LONGEST_CURVE * 0.999)).any()
        trial = xp.where(landed, xp.where(step < 0, box.lower, box.upper), trial)
    length = xp.sqrt(((metric * step) ** 2).sum())
    step = xp.where(curved, step, trial - x) if settings.bounded else trial - x
    state = state._replace(
        scale=scale,
        radius=first.radius,
        trial=trial,
        predicted=-(gradient + 0.5 * (hessian @ step)) @ step,
        length=length,
        decrement=first.decrement,
        condition=first.condition,
        rounding=rounding + eps * xp.sqrt(xp.minimum(first.condition, 1 / eps) * xp.isfinite(first.condition)),
    )
    return state, first.unresolved
