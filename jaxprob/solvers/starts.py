"""Other starting points."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Loss

Test = Callable[[np.ndarray], bool]
_SPREADS = (1.0, 3.0, 0.3)


def is_finite_at(loss: Loss, box: Box, x: np.ndarray) -> bool:
    value, gradient = loss.gradient(x)
    return bool(np.isfinite(value + gradient[~box.held].sum()))


def scatter(is_finite: Test, box: Box, start: np.ndarray, found: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Seeded random starts in mirrored pairs, spread by the size of the first start and of the optimum `found`."""
    random, centre = np.random.default_rng(seed), box.to_free(np, start)
    size = np.maximum(abs(centre), abs(np.where(abs(found) < 1e12, found, 0)))
    size = np.where(box.bounded | (size < 1e-8), 1.0, size)
    for spread in itertools.cycle(_SPREADS):
        shift = spread * size * random.standard_normal(len(start))
        for sign in (1, -1):
            points = (box.from_free(np, centre + sign * shift / 4**k)[0] for k in range(12))
            yield next((point for point in points if is_finite(point)), start)


def find_finite(is_finite: Test, box: Box, start: np.ndarray, movable: np.ndarray) -> np.ndarray | None:
    """A nearby point at which the loss is finite, moving only the marked coordinates. Scales first grow."""
    random, centre = np.random.default_rng(0), box.to_free(np, start)
    for size in (0.1, 1.0, 3.0, 10.0, 30.0, 1e2, 1e3, 1e4, 1e6):
        scales, noise = np.log1p(size) * box.bounded, random.uniform(0.5, 1, len(start))
        reals = size * noise * ~box.bounded
        for shift in (
            reals + scales,
            2 * scales + 0.1 * noise,
            -reals + scales,
            reals * random.choice([-1, 1], len(start)) - scales,
        ):
            point = np.where(movable, box.from_free(np, centre + shift)[0], start)
            if is_finite(point):
                return point
    return None
