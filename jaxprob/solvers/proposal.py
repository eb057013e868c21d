"""Choosing the next trial point within the box.

Far from the optimum, bounded coordinates move on a log or logit scale, which is quick and cannot leave the
box. Near it they move in straight lines and stop on their bounds, which makes an optimum there exact.
"""

from jaxprob.solvers.backend import Array, Backend
from jaxprob.solvers.box import Box
from jaxprob.solvers.state import Settings, State
from jaxprob.solvers.subproblem import Quadratic, Step, solve

_LONGEST_CURVE = 4.0  # the most that one step moves on a log scale
_MEMORY = 1e4  # how far the metric may stay above a curvature that has fallen
_FIRST_RADIUS = 1e2  # times the scaled gradient
_CAUTION = 0.3  # the share of its size by which a chosen start may change in one step, where the loss is not convex
_CAUTIOUS_STEPS = 50
_JITTER = 1e-3
_MOST_SOLVES = 10


def propose(be: Backend, box: Box, settings: Settings, state: State) -> State:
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
    radius = be.select(state.radius < 0, _FIRST_RADIUS * xp.sqrt(1 + ((gradient / metric) ** 2).sum()), state.radius)

    # A start's size is a hint of how far the basin reaches, unless it is mere jitter beside the other starts.
    hints = settings.sizes * metric
    hinted = (hints > _JITTER * hints.max()) & (state.steps < _CAUTIOUS_STEPS)
    reach = xp.where(hinted, _CAUTION * xp.maximum(abs(x), 0.1 * settings.sizes), xp.inf)
    model = Quadratic(gradient, hessian, xp.where(own > 0, own, metric), metric, radius, reach)

    if settings.bounded:
        first, step, trial = _within_bounds(be, box, x, model, curved, pressed, eps)
        taken = xp.where(curved, step, trial - x)
    else:
        first = solve(be, model, eps)
        step, trial = first.step, box.clip(xp, x + first.step)
        taken = trial - x
    return state._replace(
        scale=scale,
        radius=first.radius,
        trial=trial,
        predicted=-(gradient + 0.5 * be.apply(hessian, taken)) @ taken,
        length=xp.sqrt(((metric * step) ** 2).sum()),
        decrement=first.decrement,
        condition=first.condition,
        unresolved=first.unresolved,
        rounding=rounding + eps * xp.sqrt(be.select(xp.isfinite(first.condition), first.condition, 0.0)),
    )


def _within_bounds(
    be: Backend, box: Box, x: Array, model: Quadratic, curved: Array, pressed: Array, eps: float
) -> tuple[Step, Array, Array]:
    """The solution over all free coordinates; then the step and the trial, with those that would cross stopped."""
    xp = be.xp

    def crossing(step: Array, blocked: Array) -> Array:
        return ~curved & ~blocked & ((x + step < box.lower) | (x + step > box.upper))

    def solve_rest(carry: tuple[Step, Array, Array, Array]) -> tuple[Step, Array, Array, Array]:
        first, step, blocked, count = carry
        blocked = blocked | crossing(step, blocked)
        forced = xp.where(blocked, box.clip(xp, x + step) - x, 0.0)
        rest = model._replace(
            gradient=xp.where(blocked, 0.0, model.gradient + be.apply(model.hessian, forced)),
            hessian=xp.where(blocked[:, None] | blocked, xp.diag(model.own**2), model.hessian),
        )
        result = solve(be, rest, eps)
        return be.select(count == 0, result, first), xp.where(blocked, forced, result.step), blocked, count + 1

    nothing = Step(0 * x, *[0 * model.radius] * 4)
    first, step, blocked, _ = be.loop(
        lambda c: (c[3] == 0) | (crossing(c[1], c[2]).any() & (c[3] < _MOST_SOLVES)),
        solve_rest,
        (nothing, nothing.step, pressed, 0),
    )
    excess = xp.where(curved, abs(step), 0.0).max() / _LONGEST_CURVE
    step = step / xp.maximum(excess, 1.0)
    trial = box.clip(xp, box.move(xp, x, step, curved))
    landed = blocked & (step != 0) & (excess <= 1)  # x + (bound - x) need not be the bound
    return first, step, xp.where(landed, xp.where(step < 0, box.lower, box.upper), trial)
