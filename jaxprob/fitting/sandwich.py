"""Sandwich covariances, from each row's slope along directions that whiten the Hessian.

In those directions the bread is the identity, so the covariance's root is the Hessian's times the meat's.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem

Blocks = Iterable[tuple[slice, np.ndarray]]
Extras = Mapping[str, np.ndarray]


def robust_root(problem: Problem, x: np.ndarray, root: np.ndarray, clustered: bool) -> np.ndarray:
    """For one fit, whose clusters may span its parts."""
    loss, found = plan_objective(problem, true_rows=True), []
    for part in problem.each_part():
        extras, ids = part.extras, np.zeros(0)
        if clustered:
            ids, codes = np.unique(extras["cluster"], return_inverse=True)
            extras = extras | {"cluster": codes}
        blocks = loss.influences(x, root, part.counted())
        found.append([ids, *_add_up(root, blocks, part.weights, extras, clustered)])
        found = found if len(found) < 16 else [_merge(found)]
    everyone = problem.hosts.gather("sandwich", [_merge(found)] if found else [])
    ids, meat, sums, seen = _merge([one for theirs in everyone for one in theirs])
    if clustered and len(ids) < 2:
        raise InputError("cluster has only one id, but clustered errors need at least two.")
    return _finish(root, meat, sums, seen, clustered)


def _merge(found: list[list[np.ndarray]]) -> list[np.ndarray]:
    if len(found) == 1:
        return found[0]
    names, meats, *by_cluster = zip(*found, strict=True)
    ids, codes = np.unique(np.concatenate(names), return_inverse=True)
    totals = [np.zeros((len(ids), *parts[0].shape[1:])) for parts in by_cluster]
    for total, parts in zip(totals, by_cluster, strict=True):
        np.add.at(total, codes, np.concatenate(parts))
    return [ids, np.add.reduce(meats), *totals]


def sandwich_root(root: np.ndarray, blocks: Blocks, weights: Any, extras: Extras, clustered: bool) -> np.ndarray:
    """`blocks` gives (rows, their slopes along the columns of `root`). All may have a leading axis of members."""
    return _finish(root, *_add_up(root, blocks, weights, extras, clustered), clustered)


def _add_up(
    root: np.ndarray, blocks: Blocks, weights: Any, extras: Extras, clustered: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The meat; or else each cluster's sum of slopes, and its weight."""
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
    return meat, sums, seen


def _finish(root: np.ndarray, meat: np.ndarray, sums: np.ndarray, seen: np.ndarray, clustered: bool) -> np.ndarray:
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
