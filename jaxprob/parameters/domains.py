"""The sets that a parameter can live in, each written as the image of a closed box.

A domain has one coordinate per distinct element, so a bound on a coordinate is a bound on that element.
The coordinate of a held element is the element's own value. `to_value` runs on NumPy (complex too, which
gives its Jacobian) and on JAX, with any leading axes.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

Array = Any  # NumPy or JAX, as `xp` says
Shape = tuple[int, ...]

# Slack for sums and symmetries that users type in with a few digits or compute in float32.
_SLACK = 1e-6


@dataclass(frozen=True)
class Domain:
    """The interval [low, high] in every element. Subclasses couple the elements."""

    low: float = -np.inf
    high: float = np.inf
    elementwise: ClassVar[bool] = True
    redundant: ClassVar[int] = 0  # coordinates beyond the dimension of the set

    def describe(self) -> str:
        return "finite" if (self.low, self.high) == (-np.inf, np.inf) else f"in [{self.low:g}, {self.high:g}]"

    def default(self, shape: Shape) -> np.ndarray:
        if np.isfinite(self.low) and np.isfinite(self.high):
            return np.full(shape, (self.low + self.high) / 2)
        if np.isfinite(self.low):
            return np.full(shape, self.low + 1.0)
        return np.full(shape, self.high - 1.0 if np.isfinite(self.high) else 0.0)

    def contains(self, value: np.ndarray) -> bool:
        return bool(((value >= self.low) & (value <= self.high)).all())

    def extent(self, shape: Shape, element: int) -> tuple[float, float]:
        """The least and the greatest value that one element can take."""
        return self.low, self.high

    def owners(self, shape: Shape) -> np.ndarray:
        """For each element, the index of its coordinate; -1 for an element that is a constant."""
        return np.arange(np.prod(shape, dtype=int)).reshape(shape)

    def complete(self, value: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move the free elements of a start so that it agrees with the held ones, and hold what they imply."""
        return value, held

    def bounds(self, held: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        return np.full(held.size, self.low), np.full(held.size, self.high)

    def to_coordinates(self, value: np.ndarray, held: np.ndarray) -> np.ndarray:
        return value.ravel()

    def to_value(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        return u.reshape(u.shape[:-1] + shape)

    def gauge(self, xp: Any, u: Array, held: np.ndarray) -> Array:
        """A penalty that is zero at the optimum and pins the redundant coordinates."""
        return 0.0

    def log_jacobian(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        """log |det| of the map from the free coordinates of one point to its free elements, up to a constant.

        Redundant coordinates are taken to be where `gauge` is zero.
        """
        return 0.0


@dataclass(frozen=True)
class Simplex(Domain):
    """p = u / sum(u) with u >= 0, so that any element, the last too, can reach zero."""

    elementwise: ClassVar[bool] = False
    redundant: ClassVar[int] = 1

    def describe(self) -> str:
        return "non-negative with a sum of 1"

    def extent(self, shape: Shape, element: int) -> tuple[float, float]:
        return 0.0, 1.0

    def default(self, shape: Shape) -> np.ndarray:
        return np.full(shape, 1.0 / shape[0])

    def contains(self, value: np.ndarray) -> bool:
        return bool((value >= 0).all() and abs(value.sum() - 1) < _SLACK)

    def complete(self, value: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rest, free = 1 - value[held].sum(), np.where(held, 0.0, value)
        if free.sum() == 0:
            free = 1.0 * ~held
        value = np.where(held, value, max(rest, 0.0) * free / free.sum())
        return value, held | ((~held).sum() == 1 or rest <= 0)

    def bounds(self, held: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(held.size), np.full(held.size, np.inf)

    def to_coordinates(self, value: np.ndarray, held: np.ndarray) -> np.ndarray:
        return np.where(held, value, value / value[~held].sum())

    def to_value(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        if not held.any():
            return u / u.sum(axis=-1, keepdims=True)
        rest, total = (1 - (u * held).sum(axis=-1, keepdims=True)), (u * ~held).sum(axis=-1, keepdims=True)
        return xp.where(held, u, rest * u / total)

    def gauge(self, xp: Any, u: Array, held: np.ndarray) -> Array:
        # Times the number of rows, this turns a multinomial into independent Poissons, which is convex in u.
        total = (u * ~held).sum(axis=-1)
        return total - 1 - xp.log(total)


@dataclass(frozen=True)
class Ordered(Domain):
    """The first element, then the gaps. Below a held element, a gap is a share of the room that is left."""

    elementwise: ClassVar[bool] = False

    def describe(self) -> str:
        return "in increasing order"

    def default(self, shape: Shape) -> np.ndarray:
        return np.arange(shape[0]) - (shape[0] - 1) / 2

    def contains(self, value: np.ndarray) -> bool:
        return bool((np.diff(value) >= 0).all())

    def complete(self, value: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if (np.diff(value) > 0).all():
            return value, held
        at, size = np.flatnonzero(held), value.size
        knots = [value[at[0]] - at[0] - 1, *value[at], value[at[-1]] + size - at[-1]]
        return np.interp(np.arange(size), [-1, *at, size], knots), held

    def bounds(self, held: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.zeros(held.size), np.where(self._ceilings(held) >= 0, 1.0, np.inf)
        lower[0], upper[0] = (0.0 if held.any() else -np.inf), np.inf
        return lower, upper

    def to_coordinates(self, value: np.ndarray, held: np.ndarray) -> np.ndarray:
        ceilings = self._ceilings(held)
        u = np.diff(value, prepend=0.0)
        for j in np.flatnonzero(~held & (ceilings >= 0)):
            room = value[ceilings[j]] - value[max(int(j) - 1, 0)]
            u[j] = room if j == 0 else u[j] / room if room > 0 else 0.0
        return np.where(held, value, u)

    def to_value(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        if not held.any():
            return xp.cumsum(u, axis=-1)
        u = xp.moveaxis(u, -1, 0)
        values = [u[0] if held[0] else u[self._ceilings(held)[0]] - u[0]]
        for j, ceiling in list(enumerate(self._ceilings(held)))[1:]:
            room = u[ceiling] - values[-1] if ceiling >= 0 else 1.0
            values.append(u[j] if held[j] else values[-1] + u[j] * room)
        return xp.stack(values, axis=-1)

    def log_jacobian(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        value, ceilings = self.to_value(xp, u, held, shape), self._ceilings(held)
        shares = 1 + np.flatnonzero((~held & (ceilings >= 0))[1:])
        return xp.log(value[ceilings[shares]] - value[shares - 1]).sum() if shares.size else 0.0

    @staticmethod
    def _ceilings(held: np.ndarray) -> np.ndarray:
        """For each element, the first held element from it on, or -1."""
        at = np.flatnonzero(held)
        return np.append(at, -1)[np.searchsorted(at, np.arange(held.size))]


@dataclass(frozen=True)
class Covariance(Domain):
    """Standard deviations on the diagonal, and partial correlations below it."""

    elementwise: ClassVar[bool] = False
    diagonal: ClassVar[int] = 0  # the highest diagonal that has coordinates

    def describe(self) -> str:
        return "symmetric and positive semi-definite"

    def extent(self, shape: Shape, element: int) -> tuple[float, float]:
        return (-1.0, 1.0) if self.diagonal else (-np.inf if element % (shape[0] + 1) else 0.0, np.inf)

    def default(self, shape: Shape) -> np.ndarray:
        return np.eye(shape[0])

    def contains(self, value: np.ndarray) -> bool:
        if not np.isfinite(value).all() or (np.diag(value) < 0).any():
            return False
        unit = self._standardise(value)
        return bool(abs(unit - unit.T).max() < _SLACK and np.linalg.eigvalsh(unit)[0] > -1e-12)

    def owners(self, shape: Shape) -> np.ndarray:
        owners = np.full(shape, -1)
        rows, columns = np.tril_indices(shape[0], self.diagonal)
        owners[rows, columns] = owners[columns, rows] = np.arange(rows.size)
        return owners

    def complete(self, value: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.contains(value) and np.linalg.eigvalsh(value)[0] > 0:
            return value, held
        mask = self._spread(np, held, value.shape).astype(bool)
        value = np.where(mask | np.eye(len(value), dtype=bool), value, 0.0)
        for _ in range(200 if self.diagonal == 0 else 0):
            if np.linalg.eigvalsh(value)[0] > 0:
                break
            value = value + np.diag((np.diag(value) + 1) * ~np.diag(mask))
        return value, held

    def bounds(self, held: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        is_scale = np.equal(*np.tril_indices(shape[0], self.diagonal))
        return np.where(is_scale, 0.0, -1.0), np.where(is_scale, np.inf, 1.0)

    def to_coordinates(self, value: np.ndarray, held: np.ndarray) -> np.ndarray:
        # The ridge lets a start on the boundary through; it is far below any tolerance.
        factor = np.linalg.cholesky(self._standardise(value) + 2e-12 * np.eye(len(value)))
        room = np.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1]
        u = factor / np.sqrt(np.where(room > 0, room, 1.0))
        np.fill_diagonal(u, np.sqrt(np.diag(value)))
        lower = np.tril_indices(len(value), self.diagonal)
        return np.where(held, value[lower], u[lower])

    def to_value(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        return self._build(xp, u, held, shape)[0]

    def log_jacobian(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> Array:
        # Taken scales first and then column by column, each element depends on no later coordinate.
        _, scale, roots = self._build(xp, u, held, shape)
        rows, columns = (index[~held] for index in np.tril_indices(shape[0], self.diagonal))
        total, below = xp.log(scale[rows[rows == columns]]).sum(), rows != columns
        for ends in (rows[below], columns[below]) if below.any() else ():
            total += xp.log(scale[ends] * xp.stack(roots)[columns[below], ends]).sum()
        return total

    def _build(self, xp: Any, u: Array, held: np.ndarray, shape: Shape) -> tuple[Array, Array, list[Array]]:
        """The matrix, its scales, and before each column the root of the share of each variance that is left."""
        size, eye, roots = shape[0], np.eye(shape[0], dtype=bool), []
        square, mask = self._spread(xp, u, shape), self._spread(np, held, shape).astype(bool)
        scale = xp.diagonal(square, axis1=-2, axis2=-1) if self.diagonal == 0 else xp.ones_like(square[..., 0])
        if np.diag(mask).any():
            scale = xp.where(np.diag(mask), xp.sqrt(xp.where(np.diag(mask), scale, 1.0)), scale)
        scales = scale[..., :, None] * scale[..., None, :]
        correlation, room = xp.zeros_like(square), xp.ones_like(scale)
        for j in range(size - 1):  # add the Cholesky factor's columns one at a time
            below, root = np.arange(size) > j, xp.sqrt(room)
            roots.append(root)
            partial = square[..., j] * below
            if (mask[:, j] & below).any():
                wanted = square[..., j] / scales[..., j] - correlation[..., j]
                partial = xp.where(mask[:, j] & below, wanted / (root * root[..., j, None]), partial)
            column = (partial + eye[j]) * root
            correlation = correlation + column[..., :, None] * column[..., None, :]
            room = room * (1 - partial) * (1 + partial)
        # A held element can put the matrix outside the domain, which the square root reports as NaN.
        valid = 1 + 0 * xp.sqrt(room[..., -1, None, None]) if (mask & ~eye).any() else 1
        return xp.where(mask, square, xp.where(eye, 1.0, correlation) * scales) * valid, scale, roots

    def _spread(self, xp: Any, u: Array, shape: Shape) -> Array:
        owners = self.owners(shape)
        return u[..., owners] * (owners >= 0)

    @staticmethod
    def _standardise(value: np.ndarray) -> np.ndarray:
        scale = np.sqrt(np.diag(value))
        scale = np.where(scale > 0, scale, 1.0)
        unit = value / np.outer(scale, scale)
        np.fill_diagonal(unit, 1.0)
        return unit


@dataclass(frozen=True)
class Correlation(Covariance):
    """A covariance matrix with a unit diagonal."""

    diagonal: ClassVar[int] = -1

    def describe(self) -> str:
        return "symmetric and positive semi-definite, with ones on the diagonal"

    def contains(self, value: np.ndarray) -> bool:
        return super().contains(value) and bool(abs(np.diag(value) - 1).max() < _SLACK)
