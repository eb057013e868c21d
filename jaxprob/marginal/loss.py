"""Minus the log marginal likelihood, as a loss that the usual solvers minimise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxprob.marginal.modes import Hessians, Mode, find_mode
from jaxprob.marginal.rules import Integral, laplace
from jaxprob.solvers.box import Box

Rule = Callable[[Hessians, np.ndarray, Mode], Integral]
_EXACT, _LOOSE = 1e-9, 1e-2  # conditional standard errors from the mode
_STEADY = 8.0  # standard errors over which a large problem's rough Hessian is kept
_SMALL = 2**12  # elements in the largest array; below this, central differences cost little
_FORWARD_STEP, _CENTRAL_STEP = 1e-5, 1e-4  # standard errors


class _Point(NamedTuple):
    x: np.ndarray
    value: float
    gradient: np.ndarray
    mode: Mode | None
    tol: float


class Marginal:
    """The gradient is exact, by the implicit function theorem. The Hessian is from differences of it."""

    eps = 1e-13  # what is left of float64 after an inner solve and a determinant

    def __init__(self, hessians: Hessians, box: Box, z: np.ndarray, is_scale: np.ndarray) -> None:
        """`z` is where the first inner solve starts. `is_scale` marks the coordinates that may act as variances do."""
        self.hessians, self.joint, self.box, self.is_scale = hessians, hessians.joint, box, is_scale
        self.size = len(is_scale)
        self.rule: Rule = laplace
        self.is_small = self.joint.largest * hessians.pattern.count < 4 * _SMALL and hessians.pattern.size < _SMALL
        self.hessian_cost = 1.0 + self.size
        self._anchor: tuple[np.ndarray | None, np.ndarray, float] = None, z, np.inf  # the best point so far
        self._drift: np.ndarray | None = None
        self._rough = np.full(self.size, np.nan), np.eye(self.size)
        self._last: _Point | None = None

    def use(self, rule: Rule) -> None:
        self.rule, self._last = rule, None
        self.forget()

    def forget(self) -> None:
        """Let the next point become the one that inner solves start from, even if it is worse."""
        self._anchor = *self._anchor[:2], np.inf

    def restart(self, z: np.ndarray) -> None:
        """Let the next inner solve start from `z`, which may be near another mode than the last."""
        self._anchor, self._last = (None, z, np.inf), None
        self._rough = np.full(self.size, np.nan), self._rough[1]

    def at(self, x: np.ndarray, tol: float = _EXACT) -> _Point:
        if self._last is not None and self._last.tol <= tol and np.array_equal(self._last.x, x):
            return self._last
        mode = self._find_mode(x, tol)
        point = _Point(x.copy(), np.nan, np.full(self.size, np.nan), mode, tol)
        if mode is not None and mode.is_found:
            value, by_x, by_z = self.rule(self.hessians, x, mode)
            # The last two terms are what the rest of the way to the mode would add.
            value += by_z @ mode.step - mode.gradient @ mode.step / 2 - self.joint.log_volume
            point = point._replace(value=value, gradient=by_x - self.joint.mixed(x, mode.z, mode.factor.solve(by_z)))
            if value <= self._anchor[2]:
                self._anchor = point.x, mode.z + mode.step, value
        self._last = point
        return point

    def value(self, x: np.ndarray) -> float:
        return self.at(x).value

    def gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        point = self.at(x)
        return point.value, point.gradient.copy()

    def hessian(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, rough = self.rough(x, _EXACT)
        free, hessian = ~self.box.pressed(x, gradient), np.diag(np.diagonal(rough))
        if np.isfinite(rough).all() and free.any():
            basis = self._whitening(x, rough, free)
            whitened = basis[free].T @ self._differences(x, basis)[free]
            inverse = np.linalg.inv(basis[free])
            hessian[np.ix_(free, free)] = inverse.T @ ((whitened + whitened.T) / 2) @ inverse
        return value, gradient, hessian

    def curvature(self, x: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return *self.gradient(x), self._differences(x, basis)

    def product(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return self._differences(x, direction[:, None])[:, 0]

    def sample(self) -> None:
        return None

    def rough(self, x: np.ndarray, tol: float = _LOOSE) -> tuple[float, np.ndarray, np.ndarray]:
        """With a Hessian that needs no further solve: the joint one's Schur complement, without the determinant's part.

        For the logs of scales, half the complement's second term gives the average information (Gilmour et al., 1995).
        """
        point = self.at(x, tol)
        if point.mode is None or not np.isfinite(point.value):
            return point.value, point.gradient, np.full((self.size, self.size), np.nan)
        if self._is_near(x, 0.0 if tol == _EXACT or self.is_small else _STEADY):
            return point.value, point.gradient.copy(), self._rough[1]
        slope, own, mixed = self.joint.outer(x, point.mode.z)
        drift = self._drift = -point.mode.factor.solve(np.where(self.box.held, 0.0, mixed.T))
        is_scale, (first, bend) = self.is_scale, self.box.curve(np, x, self.box.bounded)
        hessian = np.where(is_scale == is_scale[:, None], own + mixed @ drift * np.where(is_scale, 0.5, 1.0), 0.0)
        self._rough = x.copy(), hessian + np.diag((slope - point.gradient) * bend / first)
        return point.value, point.gradient.copy(), self._rough[1]

    @property
    def last_rough(self) -> np.ndarray:
        return self._rough[1]

    def _is_near(self, x: np.ndarray, reach: float) -> bool:
        """Whether the last rough Hessian is from less than this many standard errors away."""
        move, hessian = x - self._rough[0], self._rough[1]
        return bool(0 <= move @ hessian @ move < reach**2 and (abs(move) < self._room(x) / 10).all() and self.size)

    def drift(self, x: np.ndarray) -> np.ndarray:
        """How the mode moves with each coordinate."""
        if not self._is_near(x, _CENTRAL_STEP):
            self.rough(x, _EXACT)
        return np.asarray(self._drift)

    def noise(self, x: np.ndarray) -> float:
        """The rounding in the loss, and in its slope on a log scale. It grows as a variance nears 0."""
        mode, pattern = self.at(x, _LOOSE).mode, self.hessians.pattern
        if mode is None:
            return np.nan
        diagonal = pattern.diagonal(mode.factor.matrix)
        nodes = 0.0 if self.rule is laplace else abs(mode.z) @ np.sqrt(diagonal)
        return float(np.finfo(float).eps * (diagonal @ pattern.diagonal(mode.factor.inverse) + nodes))

    def _find_mode(self, x: np.ndarray, tol: float) -> Mode | None:
        origin, z, _ = self._anchor
        if origin is not None and self._drift is not None:
            move = np.where(self.box.held, 0.0, x - origin)
            if (abs(move) <= self._room(origin) / 3).all():
                mode = find_mode(self.hessians, x, z + self._drift @ move, tol)
                if mode is not None and mode.is_found:
                    return mode
        return find_mode(self.hessians, x, z, tol) or find_mode(self.hessians, x, self.joint.latents.start, tol)

    def _room(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(x - self.box.floor, self.box.ceiling - x))

    def _whitening(self, x: np.ndarray, rough: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Directions about one standard error long, so that differences keep their digits whatever the units."""
        own = np.maximum(np.sqrt(abs(np.diagonal(rough))), 1e-8 / np.maximum(abs(x), self._room(x).clip(0, 1)))
        basis, plain = np.diag(1 / own), np.ix_(*[free & ~self.is_scale] * 2)
        values, vectors = np.linalg.eigh((rough / np.outer(own, own))[plain])
        basis[plain] = basis[plain] @ (vectors / np.sqrt(np.maximum(abs(values), 1e-12)))
        return basis[:, free] if free.all() else np.compress(free, basis, axis=1)

    def _differences(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        centre, anchor, columns = self.at(x), self._anchor, []
        if centre.mode is None:
            return np.full(basis.shape, np.nan)

        def slope(move: np.ndarray) -> np.ndarray:
            assert centre.mode is not None
            self._anchor = centre.x, centre.mode.z + centre.mode.step, -np.inf
            return self.at(x + move).gradient

        for direction in basis.T:
            step = min(_CENTRAL_STEP if self.is_small else _FORWARD_STEP, 1e-3 * np.min(self._room(x) / abs(direction)))
            for _ in range(8):
                ahead = (slope(step * direction) - centre.gradient) / step
                behind = (centre.gradient - slope(-step * direction)) / step if self.is_small else ahead
                # Where the loss levels off, a standard error reaches far beyond the range of its curvature.
                bends = np.array([ahead, behind])[:, direction != 0] @ direction[direction != 0]
                is_short = (step * abs(direction) <= 1e-3 * np.maximum(abs(x), 1)).all()
                if np.isfinite(bends).all() and (
                    is_short or (abs(np.log(abs(bends))) < 3).all() or abs(bends).max() < 1e-9
                ):
                    break
                step /= 100
            columns.append((ahead + behind) / 2)
        self._last, self._anchor = centre, anchor
        return np.array(columns).reshape(basis.shape[::-1]).T


class Rough:
    """The same loss with the cheap Hessian, for the steps that are far from the optimum."""

    hessian_cost = 1.0

    def __init__(self, loss: Marginal) -> None:
        self.size, self.eps, self.hessian = loss.size, loss.eps, loss.rough
