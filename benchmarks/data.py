"""Simulated data. Columns are correlated (AR(1), 0.7); raw units have scales from 0.1 to 100, and means to match."""

import numpy as np
from scipy.special import expit

from benchmarks.harness import Data


def features(n: float, d: int, seed: int, raw: bool, outputs: tuple[int, ...] = (), normal=None):
    """A design matrix, a linear predictor of about unit spread, and the generator. `normal` draws the matrix."""
    random = np.random.default_rng(seed)
    lags = abs(np.subtract.outer(np.arange(d), np.arange(d)))
    x = (normal or random.standard_normal)((int(n), d)) @ np.linalg.cholesky(0.7**lags).T
    predictor = x @ random.standard_normal((d, *outputs)) / np.sqrt(d)
    if raw:
        x += random.standard_normal(d)
        x *= random.permutation(np.geomspace(0.1, 100, d))
    return x, predictor, random


def logistic(n: float, d: int, seed: int, raw: bool) -> Data:
    x, predictor, random = features(n, d, seed, raw)
    return {"X": x, "y": (random.random(len(x)) < expit(predictor)).astype(float)}


def logistic_on_device(rows: tuple[float, ...], d: int, seed: int, raw: bool) -> Data:
    """As `logistic`, with any shape of rows, but drawn on JAX's default device: NumPy takes a minute over 8 GB."""
    import jax

    def draw(x_key, y_key):
        x, predictor, _ = features(np.prod(shape), d, seed, raw, normal=lambda size: jax.random.normal(x_key, size))
        y = jax.random.bernoulli(y_key, jax.nn.sigmoid(predictor))
        return {"X": x.reshape(*shape, d), "y": y.astype(float).reshape(shape)}

    shape = tuple(map(int, rows))
    with jax.enable_x64(True):
        return jax.block_until_ready(jax.jit(draw)(*jax.random.split(jax.random.key(seed))))


def linear(n: float, d: int, seed: int) -> Data:
    x, predictor, random = features(n, d, seed, raw=False)
    return {"X": x, "y": predictor + 1 + random.standard_normal(len(x))}


def classes(n: float, d: int, count: int, seed: int) -> Data:
    x, predictor, random = features(n, d, seed, raw=False, outputs=(count,))
    return {"X": x, "y": np.argmax(predictor + random.gumbel(size=predictor.shape), axis=1)}


def survival(n: float, d: int, seed: int) -> Data:
    x, predictor, random = features(n, d, seed, raw=True)
    time, limit = np.exp(1 + predictor / 2) * random.weibull(1.5, len(x)), random.exponential(6, len(x))
    return {"X": x, "time": np.minimum(time, limit), "event": (time <= limit).astype(float)}
