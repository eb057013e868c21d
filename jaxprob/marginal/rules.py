"""The integral around a mode: Laplace's approximation, or adaptive Gauss-Hermite quadrature over independent blocks."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.marginal.joint import Joint
from jaxprob.marginal.modes import Hessians, Mode
from jaxprob.marginal.pattern import Matrix
from jaxprob.marginal.survey import NONE, SEVERAL, decode, probes
from jaxprob.objective.arguments import place

MAX_NODES = 10_000  # for each block
MAX_NODE_VALUES = 2**28  # over all blocks
_NODES_AT_ONCE = 16


class Integral(NamedTuple):
    """Minus its log, and the gradients of that when the mode is not moved with `x`."""

    value: float
    by_x: np.ndarray
    by_z: np.ndarray


def laplace(hessians: Hessians, x: np.ndarray, mode: Mode) -> Integral:
    value = mode.value + (mode.factor.log_determinant - len(mode.z) * np.log(2 * np.pi)) / 2
    return Integral(value, *hessians.pull(x, mode.z, mode.factor.inverse, 1.0))


def blocks_of_terms(hessians: Hessians, x: np.ndarray, z: np.ndarray) -> np.ndarray | None:
    """The block that each term belongs to, with one more for the rest; None if a term spans several."""
    if (blocks := hessians.pattern.blocks) is None:
        return None
    directions, codes = probes(len(z), np.arange(len(z)), blocks)
    slopes = hessians.joint.term_slopes(x, z, directions * np.random.default_rng(2).uniform(1, 2, len(z)))
    at = np.array(SEVERAL) if slopes is None else decode(slopes, codes)
    return None if (at == SEVERAL).any() else np.where(at == NONE, len(codes), at).astype(np.int32)


def nodes_at_once(joint: Joint) -> int:
    return min(joint.batch, _NODES_AT_ONCE) if joint.largest < 2**12 else 1


class Quadrature:
    """`points` nodes along each axis of each block, centred on the mode and scaled by the Hessian there."""

    def __init__(self, hessians: Hessians, terms: np.ndarray, points: int) -> None:
        from scipy.special import roots_hermitenorm

        pattern = hessians.pattern
        self.hessians, self.points, self.terms = hessians, points, place(terms)
        self.blocks = np.asarray(pattern.blocks)
        self.sizes = np.bincount(self.blocks)
        self.count, self.width = len(self.sizes), int(self.sizes.max())
        if points**self.width > min(MAX_NODES, MAX_NODE_VALUES // self.count):
            raise InputError(
                f"quadrature={points} needs {points}**{self.width} nodes for each of {self.count:,} blocks of "
                f"{self.width}, and the limit is {min(MAX_NODES, MAX_NODE_VALUES // self.count):,}. Use fewer points."
            )
        order, self.places = np.argsort(self.blocks, kind="stable"), np.empty(pattern.size, int)
        self.places[order] = np.arange(pattern.size) - np.repeat(np.cumsum(self.sizes) - self.sizes, self.sizes)
        ends = [np.concatenate([np.arange(pattern.size), end]) for end in (pattern.first, pattern.second)]
        self.entries = self.blocks[ends[0]], self.places[ends[0]], self.places[ends[1]]
        roots, weights = roots_hermitenorm(points)
        grid = np.array(list(itertools.product(range(points), repeat=self.width)))
        self.nodes, self.log_weights = roots[grid], np.log(weights / weights.sum())[grid].sum(axis=1)
        at_once = nodes_at_once(hessians.joint)
        self.parts = [np.arange(start, start + at_once) for start in range(0, len(grid), at_once)]

    def __call__(self, hessians: Hessians, x: np.ndarray, mode: Mode) -> Integral:
        roots = self._roots(mode)
        value, shares = self._weigh(x, mode, roots)
        by_x, by_z, by_root = np.zeros(len(x)), np.zeros(len(mode.z)), np.zeros((len(mode.z), self.width))
        for part in self.parts:
            nodes, factors = self.nodes.take(part, 0, mode="clip"), shares.take(part, 0, mode="clip")
            factors[part >= len(shares)] = 0
            if factors.max() > 1e-30:
                # A node that counts for nothing may be where the derivatives are NaN.
                points = np.where(factors[:, self.blocks] > 0, self._points(mode, roots, nodes), mode.z)
                own, slopes = hessians.joint.pull_blocks(x, points, self.terms, factors)
                by_x, by_z, by_root = by_x + own, by_z + slopes.sum(axis=0), by_root + slopes.T @ nodes
        # Through the Cholesky factor, the slope in each root becomes one in its block of the Hessian.
        moments = np.zeros(roots.shape)
        moments[self.blocks, :, self.places] = by_root
        lower = np.tril(moments @ roots)
        inner = np.eye(self.width) - lower - np.tril(lower, -1).swapaxes(1, 2)
        weights = Matrix((roots @ inner @ roots.swapaxes(1, 2))[self.entries], mode.factor.matrix.border)
        more_x, more_z = hessians.pull(x, mode.z, weights, 0.0)
        return Integral(value, by_x + more_x, by_z + more_z)

    def value(self, x: np.ndarray, mode: Mode) -> float:
        return self._weigh(x, mode, self._roots(mode))[0]

    def describe(self) -> str:
        return f"by adaptive Gauss-Hermite quadrature with {self.points} points"

    def _roots(self, mode: Mode) -> np.ndarray:
        """For each block, the triangular R with R R' the inverse of its Hessian."""
        values, (blocks, rows, columns) = mode.factor.matrix.values, self.entries
        if self.width == 1:
            return np.asarray(values**-0.5)[:, None, None]
        matrices = np.tile(np.eye(self.width), (self.count, 1, 1))
        matrices[blocks, rows, columns] = matrices[blocks, columns, rows] = values
        return np.asarray(np.linalg.inv(np.linalg.cholesky(matrices))).swapaxes(1, 2)

    def _points(self, mode: Mode, roots: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        return np.asarray(mode.z + nodes @ (roots[:, 0] if self.width == 1 else roots[self.blocks, self.places]).T)

    def _weigh(self, x: np.ndarray, mode: Mode, roots: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log of the integral, and each node's share of each block's. The rest belongs to the centre."""
        logs, lifts = np.empty((len(self.nodes), self.count + 1)), np.cumsum(self.nodes**2, axis=1) / 2
        for part in self.parts:
            points = self._points(mode, roots, self.nodes.take(part, 0, mode="clip"))
            losses = self.hessians.joint.by_block(x, points, self.terms, self.count)
            logs[part[0] : part[-1] + 1] = -losses[part < len(logs)]
        centre, own = int(np.argmax(self.log_weights)), logs[:, :-1]
        rest = logs[centre, -1]
        own += self.log_weights[:, None] + (lifts if self.width == 1 else lifts[:, self.sizes - 1])
        own[~(own < np.inf)] = -np.inf
        top = own.max(axis=0)
        np.exp(np.subtract(own, top, out=own), out=own)
        totals = own.sum(axis=0)
        own /= totals
        logs[:, -1] = np.arange(len(logs)) == centre
        spread = (mode.factor.log_determinant - len(mode.z) * np.log(2 * np.pi)) / 2
        return float(spread - rest - (top + np.log(totals)).sum()), logs
