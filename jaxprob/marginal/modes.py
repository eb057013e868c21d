"""The mode of the joint density in the integrated coordinates, and the Hessian there."""

import contextlib
from typing import NamedTuple

import numpy as np

from jaxprob.marginal.joint import Joint
from jaxprob.marginal.pattern import Factor, Matrix, Pattern
from jaxprob.objective.arguments import place

EDGE = 25.0  # on a log or logit scale, the distance from the start that stands for a bound
_LONGEST_CURVE = 4.0
_MOST_STEPS = 200
_ROUNDING = 1e-14
_PATIENCE = 4  # steps that gain ever less, after which a point with no definite Hessian is not a saddle to leave


class Mode(NamedTuple):
    z: np.ndarray
    value: float
    gradient: np.ndarray
    factor: Factor
    step: np.ndarray  # Newton's, which is what is left to go
    is_found: bool

    def spread(self) -> np.ndarray:
        """A move of about one conditional standard error in each element."""
        signs = np.random.default_rng(0).choice([-1, 1], len(self.z))
        return np.asarray(signs / np.sqrt(self.factor.pattern.diagonal(self.factor.matrix)))


class Hessians:
    """Reads the latent Hessian on a pattern, as many colours at a time as memory allows."""

    def __init__(self, joint: Joint, pattern: Pattern) -> None:
        self.joint, self.pattern = joint, pattern
        calls = -(-pattern.count // joint.batch)
        numbers = np.arange(calls * -(-pattern.count // calls)).reshape(calls, -1, 1)
        pairs = 1.0 * (pattern.colours == pattern.crossed[..., None]) if pattern.crossed.size else None
        self._calls = place([(1.0 * (pattern.colours == part), None) for part in numbers])
        self._calls[-1] = self._calls[-1][0], place(pairs)
        self._padding = np.arange(pattern.count * pattern.size, numbers.size * pattern.size)
        self._length = 0
        self._last: Factor | None = None

    def read(self, x: np.ndarray, z: np.ndarray) -> tuple[float, np.ndarray, Matrix]:
        results = [self.joint.read(x, z, *call) for call in self._calls]
        readings = results[0][2]
        if len(results) > 1:
            readings = np.delete(np.concatenate([result[2] for result in results]), self._padding)
        self._length = len(readings)
        return results[0][0], results[0][1], self.pattern.assemble(readings)

    def pull(self, x: np.ndarray, z: np.ndarray, weights: Matrix, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in `x` and `z` of `share` of the loss plus trace(weights @ Hessian) / 2."""
        factors = self.pattern.spread(weights, self._length)
        factors = np.insert(factors, self._padding[:1].repeat(len(self._padding)), 0.0)
        parts = np.split(factors, self._calls[0][0].size * np.arange(1, len(self._calls)))
        total = np.add.reduce([
            self.joint.pull(x, z, seeds, pairs, part, 0.0 if i else share)
            for i, ((seeds, pairs), part) in enumerate(zip(self._calls, parts, strict=True))
        ])  # fmt: skip
        return total[: len(x)], total[len(x) :]

    def factor(self, matrix: Matrix) -> tuple[Factor, bool]:
        """Also whether it is of the matrix itself, which otherwise has its diagonal raised until it is definite."""
        if self._last is not None and self._last.is_of(matrix):  # as at every step in a Gaussian model
            return self._last, True
        pattern, damping = self.pattern, 1e-3
        with contextlib.suppress(np.linalg.LinAlgError):
            self._last = Factor(pattern, matrix)
            return self._last, True
        with contextlib.suppress(np.linalg.LinAlgError):  # so that one block does not slow the others down
            return Factor(pattern, matrix, is_lenient=True), False
        diagonal = abs(pattern.diagonal(matrix))
        diagonal[diagonal == 0] = diagonal.max() or 1.0
        while True:
            try:
                return Factor(pattern, pattern.with_diagonal(matrix, (1 + damping) * diagonal)), False
            except np.linalg.LinAlgError:
                damping *= 30


def find_mode(hessians: Hessians, x: np.ndarray, z: np.ndarray, tol: float, may_leave: bool = False) -> Mode | None:
    """Damped Newton steps from `z`; None if the loss is not finite there.

    With `may_leave`, a bounded element whose mode is on its bound stops `EDGE` from where it started.
    """
    pattern, is_curved, origin = hessians.pattern, hessians.joint.latents.box.bounded, z
    value, gradient, matrix = hessians.read(x, z)
    if not _is_finite(value, gradient, matrix):
        return None
    before, patience = np.inf, _PATIENCE if tol < np.inf else 0
    for _ in range(_MOST_STEPS):
        if may_leave and (gone := is_curved & (abs(z - origin) >= EDGE)).any():
            gradient = np.where(gone, 0.0, gradient)
            matrix = pattern.with_diagonal(matrix, np.where(gone, 1e100, pattern.diagonal(matrix)))
        factor, is_definite = hessians.factor(matrix)
        step = -factor.solve(gradient)
        gain = float(-gradient @ step)
        mode = Mode(z, value, gradient, factor, step, is_definite)
        if gain <= tol**2 or before / 4 < gain < 1e-8:  # the second is as near as rounding allows
            patience -= gain <= before
            if is_definite or patience < 0:
                return mode
            if gain < _ROUNDING**2:  # by symmetry, nothing pulls either way
                step = 1e-6 * abs(factor.solve(np.sqrt(abs(pattern.diagonal(matrix)))))
        if is_curved.any():
            step = np.where(is_curved, np.clip(step, -_LONGEST_CURVE, _LONGEST_CURVE), step)
            step = step if gradient @ step <= 0 else mode.step
        before, length = gain, np.ones(())
        while True:
            reached = hessians.read(x, z + length * step)
            if _is_finite(*reached) and reached[0] <= value + _ROUNDING * abs(value) + (gain < 1e-6) * 1e-6:
                break
            length = length / np.where(
                _overshoots(pattern, step, gradient, reached[1]), np.where(length > 0.2, 2, 8), 1
            )
            if length.min() < 1e-30:
                return mode._replace(is_found=False)
        z, (value, gradient, matrix) = z + length * step, reached
    return mode._replace(is_found=False)


def _overshoots(pattern: Pattern, step: np.ndarray, gradient: np.ndarray, reached: np.ndarray) -> np.ndarray:
    """Marks the elements of the independent blocks whose slopes blame them for a rise; or else all."""
    if (blocks := pattern.blocks) is None:
        return np.array(True)
    is_rising = ~(np.bincount(blocks, step * (gradient + reached)) < 1e-6)
    return np.asarray(is_rising[blocks] | ~is_rising.any())


def _is_finite(value: float, gradient: np.ndarray, matrix: Matrix) -> bool:
    return bool(np.isfinite(value + gradient.sum() + matrix.values.sum() + matrix.border.sum()))
