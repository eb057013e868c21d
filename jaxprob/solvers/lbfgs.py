"""L-BFGS with a weak Wolfe line search, as an ask/tell step. It has no bounds; its caller removes them."""

from typing import NamedTuple

from jaxprob.solvers.backend import Array, Backend

_MOST_TRIES = 40


class State(NamedTuple):
    z: Array
    value: Array
    gradient: Array
    pairs: tuple[tuple[Array, Array, Array], ...]  # (step, change in gradient, 1 / their product), newest first
    direction: Array
    distance: Array  # of the trial along it
    near: Array  # the line search's bracket
    far: Array
    tries: Array  # since the last step; 0 just after one

    @property
    def trial(self) -> Array:
        return self.z + self.distance * self.direction

    @property
    def decrement(self) -> Array:
        """The estimated distance to the optimum, in standard errors."""
        return abs(self.gradient @ self.direction) ** 0.5

    @property
    def stalled(self) -> Array:
        return (self.tries >= _MOST_TRIES) | ~(self.gradient @ self.direction < 0)


def begin(be: Backend, memory: int, z: Array, value: Array, gradient: Array) -> State:
    zero = 0 * value
    pairs = ((0 * z, 0 * z, zero),) * memory
    return State(z, value, gradient, pairs, -gradient, zero + 1, zero, zero + be.xp.inf, be.xp.zeros((), int)[()])


def tell(be: Backend, state: State, value: Array, gradient: Array, eps: float) -> State:
    xp, distance = be.xp, state.distance
    slope, new_slope = state.gradient @ state.direction, gradient @ state.direction
    fall = state.value - value
    # Within the rounding of the loss, the slope tells whether it fell (Hager and Zhang, 2005).
    fell = (fall >= -1e-4 * distance * slope) | ((fall >= -8 * eps * abs(value)) & (new_slope < -0.8 * slope))
    fell = fell & xp.isfinite(value + new_slope)
    flattened = (new_slope >= 0.9 * slope) | (state.tries >= _MOST_TRIES // 2)

    def step_there(state: State) -> State:
        step, change = distance * state.direction, gradient - state.gradient
        pairs = be.select(step @ change > 0, ((step, change, 1 / (step @ change)), *state.pairs[:-1]), state.pairs)
        zero = 0 * value
        direction = _direction(be, pairs, gradient)
        return State(state.trial, value, gradient, pairs, direction, zero + 1, zero, zero + xp.inf, 0 * state.tries)

    near, far = be.select(fell, distance, state.near), be.select(fell, state.far, distance)
    share = -slope * distance / (2 * (-fall - slope * distance))  # the minimum of the parabola through both ends
    share = be.select(near > 0, 0.5, be.select(xp.isfinite(share), xp.clip(share, 0.02, 0.5), 0.1))
    following = be.select(xp.isfinite(far), near + share * (far - near), 4 * distance)
    searching = state._replace(distance=following, near=near, far=far, tries=state.tries + 1)
    return be.select(fell & flattened, be.when(fell & flattened, step_there, state), searching)


def _direction(be: Backend, pairs: tuple[tuple[Array, Array, Array], ...], gradient: Array) -> Array:
    """The two-loop recursion (Nocedal and Wright, 2006, algorithm 7.4). Unused pairs are zero."""
    direction, weights = -gradient, []
    for step, change, inverse in pairs:
        weights.append(inverse * (step @ direction))
        direction = direction - weights[-1] * change
    _, change, inverse = pairs[0]
    direction = direction / be.select(inverse > 0, inverse * (change @ change), 1.0)
    for (step, change, inverse), weight in zip(pairs[::-1], weights[::-1], strict=True):
        direction = direction + (weight - inverse * (change @ direction)) * step
    return direction
