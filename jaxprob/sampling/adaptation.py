"""The warmup's schedule, and the mass matrix that it learns."""

from typing import Any

import numpy as np

from jaxprob.sampling.frames import LowRank

_FIRST_WINDOW = 10
_LAST_SHARE, _LEAST_LAST = 0.15, 50  # of the warmup, in which only the step size adapts
_IGNORED = 2.0  # a direction whose variance is off by a smaller factor is not worth the noise of correcting it
_RANK, _MOST_COMPARED = 8, 800  # of a low-rank correction, and the draws in which its directions are looked for
_RIDGE = 1e-8
_LARGEST_CHANGE = 1e3  # in one scale after one window


def plan_windows(warmup: int, is_gaussian: bool) -> list[int]:
    """The lengths of the warmup's windows, which double. The mass matrix is updated after all but the last."""
    last = min(warmup, max(_LEAST_LAST, round(_LAST_SHARE * warmup)))
    left, length, windows = warmup - last, _FIRST_WINDOW * (5 if is_gaussian else 1), []
    while left >= _FIRST_WINDOW:
        windows.append(length if left >= 3 * length else left)
        left, length = left - windows[-1], 2 * length
    return [*windows, last + left]


def diagonal_root(scale: np.ndarray, mass: str) -> Any:
    """The root with these scales, in the form of a "dense", "low-rank" or "diagonal" mass matrix."""
    if mass == "low-rank":
        rank = min(_RANK, len(scale))
        return LowRank(scale, np.zeros((len(scale), rank)), np.ones(rank))
    return np.diag(scale) if mass == "dense" else scale


def improve_root(root: Any, points: np.ndarray, gradients: np.ndarray) -> Any:
    """A better root of the inverse mass matrix, from draws and their gradients in the frame of the present one.

    Both have shape (chains, draws, size). The new matrix S solves S cov(gradients) S = cov(points), which minimises
    the Fisher divergence from a standard normal. For a Gaussian that is exact from `size` + 1 draws, even ones that
    have not mixed, where their covariance alone needs hundreds. Small corrections off the diagonal are left out.
    """
    size = points.shape[-1]
    # Each chain is centred by itself, so that chains in different places do not pass for a wide posterior.
    points, gradients = ((part - part.mean(axis=1, keepdims=True)).reshape(-1, size) for part in (points, gradients))
    if isinstance(root, LowRank):
        points, gradients = root.bend(points), root.bend(gradients, -1)
    widths, slopes = points.std(axis=0), gradients.std(axis=0)
    is_known = (widths > 0) & (slopes > 0) & np.isfinite(widths + slopes)
    scale = np.clip(np.where(is_known, np.sqrt(widths / slopes), 1.0), 1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
    if isinstance(root, LowRank):
        if not is_known.all():
            return root._replace(scale=root.scale * scale)
        return LowRank(root.scale * scale, *_long_directions(points / scale, gradients * scale, len(root.gains)))
    if root.ndim == 1 or len(points) < 2 * size + 10 or not is_known.all():
        return np.asarray(root * scale)
    spread, curvature = (_covariance(part) for part in (points / scale, gradients * scale))
    half, inverse_half = _power(curvature, 0.5), _power(curvature, -0.5)
    values, vectors = np.linalg.eigh(inverse_half @ _power(half @ spread @ half, 0.5) @ inverse_half)
    values = np.clip(values, _LARGEST_CHANGE**-2, _LARGEST_CHANGE**2)
    values = np.where(abs(np.log(values)) > np.log(_IGNORED), values, 1.0)
    return np.asarray((root * scale) @ (vectors * np.sqrt(values)) @ vectors.T)


def _long_directions(points: np.ndarray, gradients: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The draws' principal axes and their gains, such as the ridge between an intercept and its group effects.

    An axis that is long only by chance has gradients that are large by the same chance, so its gain is near 1.
    """
    some = points[:: 1 + len(points) // _MOST_COMPARED]
    axes = np.linalg.qr(some.T @ np.linalg.eigh(some @ some.T)[1][:, : -rank - 1 : -1])[0]
    vectors = np.pad(axes, ((0, 0), (0, rank - axes.shape[1])))
    ratios = (points @ vectors).std(axis=0) / (gradients @ vectors).std(axis=0)
    return vectors, np.where(ratios > _IGNORED, np.minimum(np.sqrt(ratios), _LARGEST_CHANGE), 1.0)


def _covariance(centred: np.ndarray) -> np.ndarray:
    matrix = centred.T @ centred / len(centred)
    return np.asarray(matrix + _RIDGE * np.diag(np.diag(matrix)))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray((vectors * np.maximum(values, 1e-16 * values[-1]) ** exponent) @ vectors.T)
