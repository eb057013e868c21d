"""Going on where plain Newton steps cannot: along a wall, across kinks, and off a plateau."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.protocols import Log, Loss, Outcome
from jaxprob.solvers.state import Exit, State

_MOST_PROBED = 200  # coordinates
_SCOUTS, _SCOUT_STEPS = 12, 40


def find_blocked(loss: Loss, box: Box, state: State) -> np.ndarray:
    """Marks the coordinates along which a short move downhill makes the loss worse, or not finite."""
    x, gradient, blocked = state.x, state.gradient, np.zeros(len(state.x), bool)
    for j in np.flatnonzero(~box.pressed(x, gradient) & (gradient != 0))[:_MOST_PROBED]:
        point = x.copy()
        point[j] -= 1e-3 * gradient[j] / max(abs(state.hessian[j, j]), gradient[j] ** 2)
        blocked[j] = not loss.value(box.clip(np, point)) <= state.value + 100 * loss.eps * abs(state.value)
    return blocked


def round_kinks(smoothed: Callable[[np.ndarray, float], Loss], box: Box, start: np.ndarray, log: Log) -> Outcome:
    """Follow the optimum while the kinks of a loss sharpen. `smoothed` rounds them over a share of their spread."""
    x, share, behind = start, 0.3, None
    while True:
        loss = smoothed(x, share)
        is_last = share < loss.eps**0.6
        if behind is not None:  # the optimum moves in step with the width
            ahead = box.clip(np, x + (x - behind) / 4)
            behind, x = x, ahead if loss.value(ahead) < loss.value(x) else x
        else:
            behind = x
        state = descend(
            loss, box, settings_for(loss, box, 1e-5 if is_last else 1e-2 * share**0.5, watchful=False), x, log
        )
        x, share = state.x, share / 4
        if is_last or not log.remaining or state.exit == Exit.NON_FINITE:
            break
    # The last loss is within its width of the true one everywhere, so a minimum of one is as good as the other's.
    status = "converged" if is_last and state.decrement < 1e-3 else "stalled" if log.remaining else "max_steps"
    return Outcome(x, state.value, status, np.nan, at_bound=box.pressed(x, state.gradient) & ~box.held, cause="kink")


def is_convex(loss: Loss, box: Box, points: list[np.ndarray]) -> bool:
    """Whether the unbounded coordinates show no negative curvature at any of the points."""
    free = ~box.bounded & ~box.held
    for point in points:
        hessian = loss.hessian(point)[2][np.ix_(free, free)]
        own = np.sqrt(abs(np.diagonal(hessian))) + 1e-150
        if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian / np.outer(own, own)).min(initial=0) < -1e-3:
            return False
    return True


def guesses(
    loss: Loss, box: Box, start: np.ndarray, groups: list[np.ndarray], columns: list[np.ndarray], seed: int
) -> Iterator[np.ndarray]:
    """Starts in the units of the data: each group of coordinates takes a column's values, spread or its reciprocal.

    A few greedy sweeps choose among those, so that a location meets its column and a rate its time scale.
    """
    random, is_positive = np.random.default_rng(seed), np.isfinite(box.floor)

    def draws(group: np.ndarray) -> Iterator[np.ndarray]:
        size, floor = len(group), np.where(is_positive[group], box.floor[group], 0.0)
        for i in random.permutation(len(columns))[:4]:
            spread, jitter = columns[i].std() or 1.0, random.lognormal(0, 0.5, size)
            sign = np.where(is_positive[group], 1, random.choice([-1, 1]))
            yield np.quantile(columns[i], (random.permutation(size) + random.random(size)) / size)
            yield from (floor + sign * jitter * value for value in (spread, spread / 3, 1 / spread, 3 / spread))

    def changed(x: np.ndarray, group: np.ndarray) -> Iterator[np.ndarray]:
        for values in draws(group):
            if (values > box.floor[group]).all():
                point = x.copy()
                point[group] = values
                yield point

    for count in itertools.count():
        x, value = start, np.inf
        for group in groups if count % 2 else []:  # at the default start, one parameter may hide another
            options = list(changed(x, group))
            x = options[random.integers(len(options))]
        for group in [groups[i] for _ in range(4) for i in random.permutation(len(groups))]:
            for point in changed(x, group):
                if (reached := loss.value(point)) < value:
                    x, value = point, reached
        yield x


def scout(loss: Loss, box: Box, starts: Iterator[np.ndarray], value: float) -> np.ndarray | None:
    """The best place that a few steps from a few starts reach, if its loss is clearly below `value`."""
    settings = settings_for(loss, box, 1e-2)
    states = [descend(loss, box, settings, next(starts), Log(_SCOUT_STEPS)) for _ in range(_SCOUTS)]
    # A scale on its way to zero is no better answer, however low it takes the loss.
    states = [state for state in states if state.value < value - 1e-2 and state.rounding < 1e-4]
    return min(states, key=lambda state: (state.exit != Exit.STATIONARY, state.value)).x if states else None
