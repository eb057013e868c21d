"""The closed box that coordinates live in, and the log and logit curves that run inside it."""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.solvers.backend import Array


class Box(NamedTuple):
    """A loss is never evaluated on a bound, where its derivatives may be NaN, but a hair inside."""

    floor: Array  # the true bounds, which may be infinite
    ceiling: Array
    lower: Array  # the nearest points at which the loss is evaluated; equal for a held coordinate
    upper: Array

    @classmethod
    def between(cls, floor: np.ndarray, ceiling: np.ndarray, dtype: Any) -> "Box":
        # Second derivatives reach the fourth power of a scale, which must stay finite.
        far = 1e70 if dtype == np.float64 else 1e9
        lower, upper = np.full(floor.shape, -far), np.full(floor.shape, far)
        for inner, bound, other in ((lower, floor, np.inf), (upper, ceiling, -np.inf)):
            finite = np.isfinite(bound)
            if finite.any():
                inside = np.nextafter(bound.astype(dtype), np.array(other, dtype))
                inner[finite] = np.where(bound == 0, np.sign(other) / far, inside)[finite]
        if dtype != np.float64:  # a real coordinate may be as large as the data
            lower, upper = (
                np.where(lower == -far, -1e30, lower),
                np.where((upper == far) & (floor == -np.inf), 1e30, upper),
            )
        return cls(floor, ceiling, lower, upper)

    def place(self, xp: Any, start: Array, pinned: Array) -> tuple["Box", Array]:
        """This box with the pinned coordinates held, and the start moved inside it. An infinite start stays so."""
        start = xp.where(xp.isfinite(start) | pinned, self.clip(xp, start), start)
        return self._replace(
            lower=xp.where(pinned, start, self.lower), upper=xp.where(pinned, start, self.upper)
        ), start

    def hold(self, mask: np.ndarray, x: np.ndarray) -> "Box":
        """This box with the marked coordinates held where they are in `x`."""
        return self._replace(lower=np.where(mask, x, self.lower), upper=np.where(mask, x, self.upper))

    @property
    def held(self) -> Array:
        return self.lower >= self.upper

    @property
    def bounded(self) -> Array:
        return (self.floor > -np.inf) | (self.ceiling < np.inf)

    def clip(self, xp: Any, x: Array) -> Array:
        return xp.minimum(xp.maximum(x, self.lower), self.upper)

    def pressed(self, x: Array, gradient: Array) -> Array:
        """Marks the coordinates that cannot move: held, or on a bound with the loss falling beyond it."""
        return self.held | ((x <= self.lower) & (gradient > 0)) | ((x >= self.upper) & (gradient < 0))

    def inside(self, x: Array) -> Array:
        """Marks the coordinates that have a bound and are not on it."""
        return self.bounded & (x > self.lower) & (x < self.upper)

    def curve(self, xp: Any, x: Array, curved: Array) -> tuple[Array, Array]:
        """The first derivative of `move` in the step, and the ratio of the second to the first."""
        below, above = self._closeness(xp, x, curved)
        return 1 / (below + above), xp.where(curved, (below - above) / (below + above), 0.0)

    def bend(self, xp: Any, x: Array, gradient: Array, hessian: Array, curved: Array) -> tuple[Array, Array, Array]:
        """The gradient and Hessian in the steps of `move`, and the root of that Hessian's diagonal."""
        slope, bend = self.curve(xp, x, curved)
        gradient = gradient * slope
        hessian = hessian * (slope[:, None] * slope) + xp.diag(gradient * bend)
        # A scale that is far too large has a slope on the log scale, but no curvature to size the step.
        return (gradient, hessian, xp.sqrt(xp.maximum(abs(xp.diagonal(hessian)), xp.where(curved, abs(gradient), 0.0))))

    def move(self, xp: Any, x: Array, step: Array, curved: Array) -> Array:
        """Step from `x`; in the marked coordinates, on the log scale of one bound or the logit scale of two."""
        below, above = self._closeness(xp, x, curved)
        growth = xp.exp(xp.clip(xp.where(curved, step, 0.0), -80, 80))
        ratio = (below + above) / (below + above * growth)
        from_floor = curved & (below > 0)
        bound = xp.where(from_floor, self.floor, xp.where(curved, self.ceiling, 0.0))
        return xp.where(curved, bound + (x - bound) * ratio * xp.where(from_floor, growth, 1.0), x + step)

    def to_free(self, xp: Any, x: Array) -> Array:
        """Log and logit coordinates, which have no bounds. A point on a bound is first moved off it."""
        curved, middle = self.bounded & ~self.held, self._middle(xp)
        x = xp.where(curved & ~self.inside(x), x + 0.01 * (middle - x), x)
        below, above = self._closeness(xp, x, curved)
        return xp.where(curved, xp.log(xp.where(above > 0, above, 1.0) / xp.where(below > 0, below, 1.0)), x)

    def from_free(self, xp: Any, z: Array) -> tuple[Array, Array]:
        """The inverse of `to_free`, and its derivative, which is 0 for a held coordinate."""
        curved = self.bounded & ~self.held
        x = self.move(xp, xp.where(curved, self._middle(xp), 0.0), z, curved)
        x = xp.where(self.held | (x < self.lower), self.lower, xp.where(x > self.upper, self.upper, x))
        return x, xp.where(self.held, 0.0, self.curve(xp, x, curved)[0])

    def _middle(self, xp: Any) -> Array:
        low = xp.where(self.floor > -np.inf, self.floor, xp.where(self.ceiling < np.inf, self.ceiling - 2, -1.0))
        return (low + xp.where(self.ceiling < np.inf, self.ceiling, low + 2)) / 2

    def _closeness(self, xp: Any, x: Array, curved: Array) -> tuple[Array, Array]:
        return 1 / xp.where(curved, x - self.floor, 1.0), 1 / xp.where(curved, self.ceiling - x, np.inf)
