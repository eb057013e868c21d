"""The shape of the loss at a point, measured to the accuracy of a QR factorisation.

A Hessian in the user's coordinates has the square of the problem's condition number. Where that is large, it
is computed again along a basis that nearly whitens it, so that rounding acts before the squaring.
"""

from typing import NamedTuple

import numpy as np

from jaxprob.solvers.backend import HOST, Array, Backend
from jaxprob.solvers.protocols import Loss
from jaxprob.solvers.subproblem import RESOLUTION


class Geometry(NamedTuple):
    """Three sets of directions, as columns, which together span the free coordinates."""

    rising: np.ndarray  # positive curvature, one standard error long: rising @ rising.T inverts the Hessian
    falling: np.ndarray  # negative curvature, scaled likewise
    level: np.ndarray  # no curvature that rounding could not explain
    refined: bool

    def decrement(self, gradient: np.ndarray) -> float:
        return float(np.linalg.norm(gradient @ np.hstack([self.rising, self.falling])))


def nudge(be: Backend, gradient: Array, basis: Array, eps: float) -> tuple[Array, Array]:
    """A move to where the Hessian must still be the same: well beyond the Newton step, and a little across it.

    `basis` whitens the Hessian. Also returns the length of the move in standard errors.
    """
    xp = be.xp
    slopes = be.apply(basis.T, gradient)
    distance = xp.sqrt(slopes @ slopes)
    reach = xp.maximum(xp.minimum(30 * distance, xp.maximum(0.1, distance)), 0.7 * eps**0.5)
    onward = -slopes * be.select(distance > 0, reach / distance, 0 * reach)
    return be.apply(basis, onward + xp.minimum(reach / 2, 1e-3) * scattered(len(slopes)).astype(slopes.dtype)), reach


def scattered(size: int) -> np.ndarray:
    """A unit vector that favours no coordinate."""
    return np.asarray(np.random.default_rng(0).choice([-1.0, 1.0], size) / np.sqrt(size))


def is_near_identity(be: Backend, whitened: Array, factor: float) -> Array:
    """A quick test that is sufficient for `agrees`."""
    return ((whitened - be.xp.eye(len(whitened))) ** 2).sum() < (1 - 1 / factor) ** 2


def is_well_conditioned(condition: float, eps: float) -> bool:
    """Whether inverting the Hessian as it is keeps more than half the digits."""
    return bool(condition < eps**-0.45)


def measure(loss: Loss, x: np.ndarray, hessian: np.ndarray, free: np.ndarray, reference: np.ndarray) -> Geometry:
    """`reference` is a scale for each coordinate, used where the Hessian's diagonal vanishes."""
    block = hessian if free.all() else hessian[np.ix_(free, free)]
    own, none = np.sqrt(abs(np.diagonal(block))), np.zeros((len(x), 0))

    def embed(columns: np.ndarray) -> np.ndarray:
        basis = np.zeros((len(x), columns.shape[1]))
        basis[free] = columns / own[:, None]
        return basis

    whitener = HOST.whiten(block / np.outer(own, own))
    if is_well_conditioned((whitener**2).sum(), loss.eps):
        return Geometry(embed(whitener.T), none, none, refined=False)
    own = np.maximum(own, loss.eps**0.75 * reference[free])
    values, vectors = np.linalg.eigh(block / np.outer(own, own))
    basis = embed(vectors / np.sqrt(np.maximum(abs(values), RESOLUTION * loss.eps * max(abs(values).max(), 1))))
    values, vectors = np.linalg.eigh(restrict(loss, x, basis)[2])
    is_level = abs(values) < loss.eps**0.75
    basis = basis @ (vectors / np.sqrt(np.where(is_level, 1, abs(values))))
    return Geometry(basis[:, ~is_level & (values > 0)], basis[:, ~is_level & (values < 0)], basis[:, is_level], True)


def restrict(loss: Loss, x: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The loss, with its gradient and Hessian along the columns of `basis`."""
    value, gradient, products = loss.curvature(x, basis)
    moved = basis.any(axis=1)  # a held coordinate may have NaN derivatives
    hessian = basis[moved].T @ products[moved]
    return value, gradient[moved] @ basis[moved], (hessian + hessian.T) / 2


def agrees(whitened: np.ndarray, factor: float) -> bool:
    """Whether a symmetric matrix is within `factor` of the identity in every direction."""
    if not np.isfinite(whitened).all():
        return False
    identity = np.eye(len(whitened))
    if is_near_identity(HOST, whitened, factor):
        return True
    try:
        np.linalg.cholesky(np.stack([whitened - identity / factor, factor * identity - whitened]))
    except np.linalg.LinAlgError:
        return False
    return True


class Rebased:
    """A loss with some coordinates replaced by steps along a basis, from an anchor at which they are zero."""

    hessian_cost = 1.0

    def __init__(self, loss: Loss, anchor: np.ndarray, replaced: np.ndarray, columns: np.ndarray) -> None:
        self.loss, self.size, self.eps = loss, loss.size, loss.eps
        self.origin, self.basis = np.where(replaced, anchor, 0.0), np.eye(loss.size)
        self.basis[:, replaced] = columns
        self.start = anchor - self.origin

    def to_coordinates(self, point: np.ndarray) -> np.ndarray:
        return np.asarray(self.origin + self.basis @ point)

    def hessian(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return restrict(self.loss, self.to_coordinates(point), self.basis)
