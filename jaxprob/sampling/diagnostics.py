"""R-hat and effective sample sizes, as defined by Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).

They run in NumPy, where blackjax's would compile again for every number of draws.
"""

import numpy as np

from jaxprob.results.posterior import Mixing

_PIECE_ELEMENTS = 2**19


def measure_mixing(values: np.ndarray) -> Mixing:
    """The diagnostics of each element of (chains, draws, elements). They are NaN for one that never changes."""
    results = np.full((len(Mixing._fields), values.shape[-1]), np.nan)
    varying = np.flatnonzero((np.ptp(values, axis=(0, 1)) > 0) & np.isfinite(values).all(axis=(0, 1)))
    width = max(1, _PIECE_ELEMENTS // values[..., 0].size)
    for first in range(0, len(varying), width):
        at = varying[first : first + width]
        results[:, at] = _measure(np.ascontiguousarray(np.moveaxis(values[..., at], -1, 0)))
    return Mixing(*results)


def _measure(draws: np.ndarray) -> Mixing:
    """From here on, arrays have shape (elements, chains, draws)."""
    half = draws.shape[-1] // 2
    split = np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)
    scores = _normal_scores(split)
    folded = _normal_scores(abs(split - np.median(split, axis=(1, 2), keepdims=True)))
    ends = np.quantile(draws, [0.05, 0.95], axis=(1, 2), keepdims=True)
    tail = np.fmin(*(_effective_size(1.0 * (split <= end)) for end in ends))
    error = draws.std(axis=(1, 2), ddof=1) / np.sqrt(_effective_size(split))
    return Mixing(np.fmax(_rhat(scores), _rhat(folded)), _effective_size(scores), tail, error)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """The normal quantiles of the ranks among all chains. Ties, as when a chain stays put, share their mean rank."""
    from scipy.special import ndtri

    flat = draws.reshape(len(draws), -1)
    count, order = flat.shape[1], np.argsort(flat, axis=1)
    ordered: np.ndarray = np.take_along_axis(flat, order, axis=1)
    is_new = np.diff(ordered, axis=1, prepend=-np.inf, append=np.inf) != 0
    ranks = np.arange(count)
    starts, ends = np.where(is_new[:, :-1], ranks, 0), np.where(is_new[:, 1:], ranks, count)
    first, last = np.maximum.accumulate(starts, axis=1), np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
    by_half_rank = ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, by_half_rank[first + last], axis=1)
    return scores.reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean variance within chains, and the estimate that adds the variance between them."""
    within, length = draws.var(axis=2, ddof=1).mean(axis=1), draws.shape[2]
    return within, within * (length - 1) / length + draws.mean(axis=2).var(axis=1, ddof=1)


def _rhat(draws: np.ndarray) -> np.ndarray:
    within, total = _variances(draws)
    return np.asarray(np.sqrt(total / within))


def _effective_size(draws: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence of sums of neighbouring autocorrelations."""
    (_, chains, length), (within, total) = draws.shape, _variances(draws)
    spectrum = np.fft.rfft(draws - draws.mean(axis=2, keepdims=True), 2 * length)
    covariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), 2 * length)[:, :length] / length
    correlation = 1 - (within[:, None] - covariance) / total[:, None]
    correlation[:, 0] = 1
    count = max(1, (length - 1) // 2)
    pairs = correlation[:, : 2 * count].reshape(len(draws), count, 2).sum(axis=2)
    is_counted = np.logical_and.accumulate(pairs > 0, axis=1) & (np.arange(count) < count - 1)
    following = np.take_along_axis(correlation, 2 * is_counted.sum(axis=1, keepdims=True), axis=1)[:, 0]
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * is_counted).sum(axis=1) - 1 + np.maximum(following, 0)
    return np.asarray(chains * length / np.maximum(time, 1 / np.log10(chains * length)))
