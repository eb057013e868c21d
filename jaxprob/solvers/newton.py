"""Trust-region Newton as an ask/tell step. It never calls the loss, and runs on NumPy or inside a compiled loop."""

from jaxprob.solvers.backend import Array, Backend
from jaxprob.solvers.box import Box
from jaxprob.solvers.proposal import propose
from jaxprob.solvers.state import Exit, Settings, State, blank

_HANDOVER = 0.1  # standard errors from the optimum at which steps become straight
_LEAP = 2  # receding steps in a row after which infinity itself is tried
LEAP_ACCURACY = 0.05  # how well the loss out there must match its expansion in 1 / x


def begin(
    be: Backend, box: Box, settings: Settings, x: Array, value: Array, gradient: Array, hessian: Array, searching: Array
) -> State:
    return tell(be, box, settings, blank(be, x, searching & settings.bounded), value, gradient, hessian)


def tell(
    be: Backend, box: Box, settings: Settings, state: State, value: Array, gradient: Array, hessian: Array
) -> State:
    """Take the loss and its derivatives at `state.trial`, and choose the next trial."""
    xp, before, is_first = be.xp, state, state.steps < 0
    gradient, hessian, finite = _screen(be, box, settings, value, gradient, hessian)
    noise = 8 * settings.eps * abs(state.value) + xp.minimum(state.rounding, 1.0)
    ratio = be.select(finite, _gain_ratio(be, state, value, gradient, hessian, noise), -xp.inf)

    accepted = finite & (is_first | (ratio > 1e-4))
    rejections = be.select(accepted, 0, state.rejections + 1)
    shrunk = state.length * be.select(accepted, 0.5, 0.25 ** xp.clip(rejections - 2, 1, 6))
    grown = be.select(ratio > 0.75, xp.maximum(state.radius, 2 * state.length), state.radius)
    progressed = accepted & (is_first | (value < state.lowest - noise))
    expanding = (ratio > 0.75) & (state.length > 0.9 * state.radius)
    wasted = ~expanding & (accepted | (state.predicted <= noise))

    moved = state._replace(
        x=state.trial,
        value=value,
        gradient=gradient,
        hessian=hessian,
        lowest=xp.minimum(state.lowest, value),
        peak=xp.maximum(state.peak, xp.sqrt(abs(xp.diagonal(hessian)))),
        last_step=state.trial - state.x,
    )
    state = be.select(accepted, moved, state)._replace(
        radius=be.select(is_first | (state.receding == _LEAP), state.radius, be.select(ratio >= 0.25, grown, shrunk)),
        steps=state.steps + 1,
        rejections=rejections,
        idle=be.select(progressed, 0, state.idle + wasted),
        least=be.select(progressed, xp.inf, state.least),
    )
    state = _ask(be, box, settings, state)
    is_witness = accepted & ~is_first & ~before.searching & (before.decrement > 100 * state.decrement)
    is_bad_start = is_first & ~finite
    return state._replace(
        value=be.select(is_bad_start, value, state.value),
        exit=be.select(is_bad_start, 0 * state.exit + int(Exit.NON_FINITE), state.exit),
        witness=be.select(is_witness, before.hessian, state.witness),
        witness_distance=be.select(is_witness, before.decrement, state.witness_distance),
    )


def revise(be: Backend, box: Box, settings: Settings, state: State, hessian: Array) -> State:
    """Choose the trial again, with a better Hessian at `state.x`."""
    _, hessian, finite = _screen(be, box, settings, state.value, state.gradient, hessian)
    radius = be.select(state.rejections > 0, 4 * state.radius, state.radius)
    state = state._replace(hessian=hessian, radius=radius, decrement=be.xp.inf + state.decrement, idle=0 * state.idle)
    return be.when(
        finite, lambda s: _ask(be, box, settings, s), state._replace(exit=0 * state.exit + int(Exit.STALLED))
    )


def is_receding(box: Box, state: State) -> Array:
    """Marks the positive coordinates whose step is about half their size, as it is where the loss is a + b / x."""
    return (box.ceiling == float("inf")) & (state.trial - state.x > 0.42 * (state.x - box.floor))


def fall_towards_infinity(be: Backend, box: Box, state: State, share: Array) -> Array:
    """For each coordinate, how far the loss falls over this share of the way to 1 / x = 0, if it is quadratic there."""
    distance = state.x - box.floor
    slope, bend = state.gradient * distance, be.xp.diagonal(state.hessian) * distance**2
    return be.xp.where((bend > 0) & (bend < -3 * slope), -(slope + (bend + 2 * slope) * share / 2) * share, 0.0)


def _gain_ratio(be: Backend, state: State, value: Array, gradient: Array, hessian: Array, noise: Array) -> Array:
    """How far the loss fell, over how far the model said that it would."""
    move, fall, predicted = state.trial - state.x, state.value - value, state.predicted
    # The slopes at both ends measure a small fall better than the difference of two large values does.
    by_slopes = -0.5 * ((state.gradient + gradient) @ move)
    bend = move @ be.apply(state.hessian, move)
    as_modelled = (abs(by_slopes - predicted) < 0.1 * predicted) & (
        abs(move @ be.apply(hessian, move) - bend) < 0.1 * bend
    )
    trusted = abs(fall - by_slopes) <= be.select(as_modelled, be.xp.maximum(noise, 1e-2), noise)
    leapt = 1.0 * (abs(fall - predicted) <= LEAP_ACCURACY * predicted + noise)
    ratio = be.select(state.receding == _LEAP, leapt, be.select(trusted, by_slopes, fall) / predicted)
    return be.select(predicted > 0, ratio, -be.xp.inf)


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
    state = _ask_within_bounds(be, box, settings, state) if settings.bounded else propose(be, box, settings, state)
    decrement, unresolved = state.decrement, state.unresolved
    idle = be.select(decrement < 0.7 * state.least, 0, state.idle)
    is_singular = (unresolved > 0.7 * decrement) | ((unresolved > 0) & (decrement < 1e-3))
    singular = be.select(is_singular, state.singular + 1, 0)
    at_rounding = (decrement <= 4 * state.rounding) & (decrement > 0.5 * before.decrement)
    exits = (
        ((decrement <= settings.tol) | at_rounding, Exit.STATIONARY),
        ((idle >= 8) | (state.rejections >= 40) | ~xp.isfinite(state.length) | (state.length == 0), Exit.STALLED),
        ((singular >= 4) & settings.watchful, Exit.SINGULAR),
        ((state.receding > _LEAP) & settings.watchful, Exit.RECEDING),
    )
    exit_ = 0 * state.exit
    for reached, code in reversed(exits):
        exit_ = be.select(reached, 0 * exit_ + int(code), exit_)
    return state._replace(least=xp.minimum(state.least, decrement), idle=idle, singular=singular, exit=exit_)


def _ask_within_bounds(be: Backend, box: Box, settings: Settings, state: State) -> State:
    """Propose along curves, and again in straight lines if that comes near; or propose infinity."""
    xp = be.xp

    def is_due(carry: tuple[State, Array]) -> Array:
        state, count = carry
        return (count == 0) | (state.searching & (state.decrement <= xp.maximum(_HANDOVER, settings.tol)))

    def propose_once(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, count = carry
        scale = xp.where(box.bounded & (count > 0), 0.0, state.scale)
        return propose(
            be, box, settings, state._replace(searching=state.searching & (count == 0), scale=scale)
        ), count + 1

    state, _ = be.loop(is_due, propose_once, (state, 0))
    outward = is_receding(box, state)
    receding = be.select(~state.searching & (state.decrement < 2 * _HANDOVER) & outward.any(), state.receding + 1, 0)

    def leap(state: State) -> State:
        predicted = xp.where(outward, fall_towards_infinity(be, box, state, 1.0), 0.0).sum()
        return state._replace(trial=xp.where(outward, box.upper, state.x), predicted=predicted)

    return be.when(receding == _LEAP, leap, state._replace(receding=receding))
