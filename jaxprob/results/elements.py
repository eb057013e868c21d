"""A solver's outcome, carried from its coordinates to the elements of the parameters."""

from typing import NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.parameters.layout import Layout
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Outcome

FLAGS = np.array(["", "fixed", "at_bound", "zero", "unbounded", "not_identified"])
NONE, FIXED, AT_BOUND, ZERO, UNBOUNDED, NOT_IDENTIFIED = range(len(FLAGS))

MAX_COVARIANCE = 2**29  # numbers, which take 4 GiB
_CANCELLED = 1e-5  # a sum this small beside its terms is zero, to the accuracy with which directions are found


class Elements(NamedTuple):
    """Every element of every parameter along the last axis, in declared order."""

    values: np.ndarray
    flags: np.ndarray  # indices into FLAGS
    root: np.ndarray | None  # (elements, k), with root @ root.T the covariance of whatever is identified
    loose: np.ndarray | None  # (elements, m): the directions that the data do not determine
    # Integrated elements have errors that are conditional on the others, so they are not in `root`.
    variance: np.ndarray | None = None  # (elements,), which is 0 for the others
    inner: np.ndarray | None = None  # (elements, q): a root of their covariance, unless they are too many
    drift: np.ndarray | None = None  # (elements, k): how they move along the columns of `root`

    @property
    def stderr(self) -> np.ndarray:
        squares = np.nan if self.root is None else np.einsum("...k,...k->...", self.root, self.root)
        spread = np.sqrt(squares if self.variance is None else squares + self.variance)
        return np.where(self.flags == FIXED, 0, np.where(self.flags == NONE, spread, np.nan)).astype(self.values.dtype)

    @property
    def pvalues(self) -> np.ndarray:
        from scipy.special import erfc

        with np.errstate(all="ignore"):
            return np.where(self.flags == NONE, erfc(abs(self.values / self.stderr) * 0.5**0.5), np.nan)

    @property
    def estimated(self) -> np.ndarray:
        """Marks the elements that are not held, which are the same for every member of a batch."""
        return (
            np.asarray(self.flags.reshape(-1, self.flags.shape[-1])[0] != FIXED)
            if self.flags.size
            else np.zeros(0, bool)
        )

    @property
    def covariance(self) -> np.ndarray | None:
        if self.root is None:
            return None
        root, unknown = self.root[..., self.estimated, :], self.flags[..., self.estimated] != NONE
        if unknown.size * unknown.shape[-1] > MAX_COVARIANCE:
            raise InputError(
                f"The covariance would hold {unknown.size * unknown.shape[-1]:,} numbers, and the limit is "
                f"{MAX_COVARIANCE:,}. Use stderr or derive, or take part of a batch."
            )
        if self.inner is not None:
            root = np.concatenate([root, self.inner[..., self.estimated, :]], axis=-1)
        matrix = (root @ root.swapaxes(-1, -2)).astype(self.values.dtype, copy=False)
        if self.inner is None and self.variance is not None:
            variance, at = self.variance[..., self.estimated], np.arange(unknown.shape[-1])
            matrix[(variance[..., None] > 0) & (variance[..., None, :] > 0) & (at != at[:, None])] = np.nan
            matrix[..., at, at] += variance
        matrix[unknown[..., :, None] | unknown[..., None, :]] = np.nan
        return matrix

    def wald(self, reach: float) -> np.ndarray:
        half = reach * self.stderr
        return np.stack([self.values - half, self.values + half], axis=-1)

    def propagate(self, jacobian: np.ndarray) -> np.ndarray:
        """The standard errors of functions with this Jacobian, whose last axis runs over the elements."""
        if self.root is None:
            return np.full(jacobian.shape[:-1], np.nan)
        shape, leading = jacobian.shape[:-1], self.flags.shape[:-1]
        flags = self.flags[..., None, :]
        jacobian = np.where(flags == FIXED, 0, jacobian.reshape(*leading, -1, jacobian.shape[-1]))
        unknown = (((flags == AT_BOUND) | (flags == ZERO)) & (jacobian != 0)).any(axis=-1)
        if self.loose is not None:
            unknown |= _moves(jacobian @ self.loose, abs(jacobian) @ abs(self.loose))
        squares = np.sum((jacobian @ (self.root if self.drift is None else self.root + self.drift)) ** 2, axis=-1)
        if self.inner is not None:
            squares += np.sum((jacobian @ self.inner) ** 2, axis=-1)
        elif self.variance is not None:
            terms = jacobian**2 * self.variance[..., None, :]
            squares, unknown = squares + terms.sum(axis=-1), unknown | (np.count_nonzero(terms, axis=-1) > 1)
        return np.where(unknown, np.nan, np.sqrt(squares)).reshape(shape)


def to_elements(layout: Layout, box: Box, outcome: Outcome, dtype: np.dtype, covariance: bool) -> Elements:
    """The outcome's arrays may have a leading axis of members, unless it has loose or unbounded directions."""
    x, nothing = outcome.x, np.zeros(outcome.x.shape, bool)
    at_bound = nothing if outcome.at_bound is None else outcome.at_bound
    unbounded = nothing if outcome.unbounded is None else outcome.unbounded
    # The loss was evaluated a hair inside each bound, or as far out as it could be; the estimate is the bound.
    bound = np.where((x <= box.lower) & (box.floor > -np.inf), box.floor, box.ceiling)
    exact = np.where(nothing if outcome.zero is None else outcome.zero, 0.0, np.where(at_bound & box.bounded, bound, x))
    values = layout.to_elements(np.where(layout.pinned, layout.start, exact))
    if np.isnan(values).any():  # infinity within a matrix or a simplex
        values = np.where(np.isnan(values), layout.to_elements(x), values)

    owners = layout.owners()
    flags = np.broadcast_to(np.where(owners < 0, FIXED, NONE), values.shape).astype(np.int8)
    root = None if outcome.root is None else layout.push_forward(x, outcome.root)
    loose = None if outcome.loose is None else layout.push_forward(x, outcome.loose)
    if outcome.loose is not None and loose is not None:
        flags[_moves(loose, layout.push_forward(x, outcome.loose, absolute=True)) & (owners >= 0)] = NOT_IDENTIFIED
    if at_bound.any() or unbounded.any():
        flags[at_bound[..., owners] & (owners >= 0)] = AT_BOUND
        if root is not None:  # p = 1 in a simplex, where the others' coordinates are the ones on a bound
            flags[(flags == NONE) & (np.linalg.norm(root, axis=-1) < 1e-30) & _is_coupled(layout)] = AT_BOUND
        flags[unbounded[..., owners] & (owners >= 0)] = UNBOUNDED
    if outcome.zero is not None:
        flags[outcome.zero[..., owners] & (owners >= 0)] = ZERO
    if loose is None and unbounded.any() and root is not None:
        loose = layout.push_forward(x, np.eye(layout.size)[:, unbounded])
    return Elements(values.astype(dtype), flags, root if covariance else None, loose)


def _moves(change: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(change, axis=-1) > _CANCELLED * np.linalg.norm(terms, axis=-1))


def _is_coupled(layout: Layout) -> np.ndarray:
    leaves = layout.structure.leaves
    return np.repeat([not leaf.spec.domain.elementwise for leaf in leaves], [leaf.spec.init.size for leaf in leaves])
