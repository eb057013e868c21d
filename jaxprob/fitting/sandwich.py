"""Sandwich covariances, from each row's slope along directions that whiten the Hessian.

In those directions the bread is the identity, so the covariance's root is the Hessian's times the meat's.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def count_observations(weights: Any, extras: Mapping[str, np.ndarray], rows: int) -> Any:
    """Rows, counted by their frequencies. Sampling weights are no frequencies."""
    if weights is None:
        return rows
    sampling = extras.get("sampling_weights", np.ones(1))
    return (weights / np.where(sampling > 0, sampling, 1)).sum(axis=-1)


def sandwich_root(
    root: np.ndarray,
    blocks: Iterable[tuple[slice, np.ndarray]],
    weights: Any,
    extras: Mapping[str, np.ndarray],
    clustered: bool,
) -> np.ndarray:
    """`blocks` gives (rows, their slopes along the columns of `root`). All may have a leading axis of members."""
    leading, size = root.shape[:-2], root.shape[-1]
    meat, sums, seen = np.zeros((*leading, size, size)), np.empty(0), np.empty(0)
    if clustered:
        codes = _compact(extras["cluster"])
        sums, seen = np.zeros((*leading, codes.max() + 1, size)), np.zeros((*leading, codes.max() + 1))
    for rows, slopes in blocks:
        weight = np.broadcast_to(1.0 if weights is None else weights[..., rows], slopes.shape[:-1])
        slopes = np.where(weight[..., None] > 0, slopes, 0.0)
        if clustered:
            offsets = seen.shape[-1] * np.arange(int(np.prod(leading))).reshape(*leading, 1)
            at = (codes[..., rows] + offsets).ravel()
            seen += np.bincount(at, weight.ravel(), seen.size).reshape(seen.shape)
            for k in range(size):
                sums[..., k] += np.bincount(at, (weight * slopes[..., k]).ravel(), seen.size).reshape(seen.shape)
        else:  # a frequency counts once, and a sampling weight squared
            factor = weight * (extras["sampling_weights"][..., rows] if "sampling_weights" in extras else 1)
            meat += (slopes * factor[..., None]).swapaxes(-1, -2) @ slopes
    if clustered:
        count = np.count_nonzero(seen, axis=-1, keepdims=True)[..., None]
        meat = sums.swapaxes(-1, -2) @ sums * np.where(count > 1, count / np.maximum(count - 1, 1), np.nan)
    is_finite = np.isfinite(meat).all(axis=(-2, -1), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(is_finite, meat, 0.0))
    return np.where(is_finite, root @ (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]), np.nan)


def _compact(codes: np.ndarray) -> np.ndarray:
    """Each member's codes renumbered from 0, so that memory follows its own clusters."""
    if codes.ndim == 1:
        return codes
    order = np.argsort(codes, axis=-1)
    ranks = np.cumsum(np.diff(np.take_along_axis(codes, order, -1), prepend=-1) != 0, axis=-1)
    compact = np.empty_like(codes)
    np.put_along_axis(compact, order, ranks, -1)
    return compact
