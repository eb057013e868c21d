"""Finding where a profile of the loss has risen by a given number of standard errors."""

from collections.abc import Callable

import numpy as np

from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Loss

_ACCURACY = 1e-8  # in standard errors
_FARTHEST = 1e8  # strides, beyond which a profile that has not risen is taken never to
_MOST_TRIALS = 120


def find_crossing(
    rise: Callable[[float], tuple[float, float]], origin: float, stride: float, limit: float, reach: float
) -> float:
    """The point between `origin` and `limit` at which the rise is reach**2 / 2; `limit` if it is less even there.

    `rise` gives the rise and its slope, which may be NaN. The root of twice the rise is nearly linear, so this takes
    Newton steps on that, within a bracket.
    """
    side = np.sign(limit - origin)
    inside, outside, trial = origin, np.nan, origin + side * stride
    for _ in range(_MOST_TRIALS):
        trial = limit if side * (trial - limit) >= 0 else trial
        height, slope = rise(trial)
        root = np.sqrt(2 * max(height, 0))
        newton = trial + (reach - root) * root / slope if 0 < side * slope < np.inf and root > 1e-2 else np.nan
        if abs(root - reach) < _ACCURACY**0.5 and np.isfinite(newton):  # whose error is the square of that
            return float(newton)
        if root < reach and (trial == limit or abs(trial) > _FARTHEST * max(stride, abs(origin))):
            return limit
        inside, outside = (trial, outside) if root < reach else (inside, trial)
        if abs(root - reach) < _ACCURACY or abs(outside - inside) <= _ACCURACY * min(
            stride, abs(inside) + abs(outside)
        ):
            return float(trial)
        far = outside if np.isfinite(outside) else inside + 4 * (inside - origin)
        if side * (newton - inside) > 0 > side * (newton - far):
            trial = newton
        else:
            trial = _between(inside, outside) if np.isfinite(outside) else far
    return np.nan


def solve_crossing(loss: Loss, box: Box, x: np.ndarray, at: int, side: int, level: float, reach: float) -> float | None:
    """The same point, by Newton steps in the coordinate `at` and all others together (Venzon and Moolgavkar, 1988).

    `x` is a guess and `level` the least loss. None if a bound, or a loss that is not convex, is in the way.
    """
    others = np.flatnonzero(~box.held & (np.arange(len(x)) != at))
    for _ in range(8):
        if (box.clip(np, x) != x).any():
            return None
        value, gradient, hessian = loss.hessian(x)
        whitener = HOST.whiten(hessian[np.ix_(others, others)])
        slopes, coupling = whitener @ gradient[others], whitener @ hessian[others, at]
        root, slope = np.sqrt(2 * (value - level) - slopes @ slopes), gradient[at] - coupling @ slopes
        if not (0 < side * slope < np.inf and slopes @ slopes < 1 and abs(root - reach) < 1):
            return None
        step, x = (reach - root) * root / slope, x.copy()
        x[at], x[others] = x[at] + step, x[others] - (slopes + coupling * step) @ whitener
        if abs(root - reach) < _ACCURACY**0.5 and slopes @ slopes < _ACCURACY ** (2 / 3):
            return float(x[at])
    return None


def _between(a: float, b: float) -> float:
    """The middle, on a log scale if the two are of very different sizes."""
    small, large = sorted([abs(a), abs(b)])
    if a * b >= 0 and large > 1e3 * small:
        return float(np.sign(a + b) * np.sqrt(large * max(small, 1e-12 * large)))
    return (a + b) / 2
