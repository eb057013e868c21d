"""A few weighted rows with the same means and covariances as many.

A likelihood that is quadratic in each row's data cannot tell the two apart, so one pass over the data serves
the whole fit.
"""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from jaxprob.objective import runtime

# Moments square the condition number. Above this least eigenvalue of the correlations, nine digits survive.
_LEAST_EIGENVALUE = 1e-6
_BLOCK_ELEMENTS = 2**16


def match_moments(
    columns: Mapping[str, np.ndarray], weights: np.ndarray | None
) -> tuple[dict[str, np.ndarray], np.ndarray] | None:
    """Twice as many rows as there are columns, and their weights; None if that would lose digits."""
    edges = np.cumsum([0, *(prod(values.shape[1:]) for values in columns.values())])
    rows, width = len(next(iter(columns.values()))), edges[-1]
    step = max(_BLOCK_ELEMENTS // width, 4 * width)
    # Moments about a typical row, so that large means cost nothing and a constant column is exactly zero.
    probe = np.linspace(0, rows - 1, 33).astype(int)
    centre = np.concatenate([np.median(v[probe].astype(float), axis=0).ravel() for v in columns.values()])

    def accumulate(starts: Sequence[int]) -> np.ndarray:
        total, buffer = np.zeros((width + 1, width + 1)), np.ones((step, width + 1))
        for start in starts:
            block = buffer[: rows - start]
            for values, left, right in zip(columns.values(), edges[:-1], edges[1:], strict=True):
                part = values[start : start + step].reshape(len(block), -1)
                np.subtract(part, centre[left:right], out=block[:, left:right])
            if weights is not None:
                block = block * np.sqrt(weights[start : start + step, None])
            total += block.T @ block
        return total

    moments = np.add.reduce(runtime.in_parallel(accumulate, range(0, rows, step), np.dtype(float)))
    if not np.isfinite(moments).all():
        return None
    mass = moments[-1, -1]
    mean, squares = moments[-1, :-1] / mass, moments[:-1, :-1] / mass
    covariance, scale = squares - np.outer(mean, mean), np.sqrt(np.diag(squares))
    varies = np.flatnonzero(scale)
    correlation = covariance[np.ix_(varies, varies)] / np.outer(scale[varies], scale[varies])
    try:  # the first succeeds only if every eigenvalue is above the least
        factor = np.linalg.cholesky(np.stack([correlation - _LEAST_EIGENVALUE * np.eye(varies.size), correlation]))[1]
    except np.linalg.LinAlgError:
        return None
    spread = np.zeros((width, width))
    spread[: varies.size, varies] = np.sqrt(width) * factor.T * scale[varies]
    points = centre + mean + np.concatenate([spread, -spread])
    matched = {
        name: points[:, left:right].copy().reshape(-1, *values.shape[1:])
        for (name, values), left, right in zip(columns.items(), edges[:-1], edges[1:], strict=True)
    }
    return matched, np.full(2 * width, mass / (2 * width))
