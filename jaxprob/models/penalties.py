"""Putting a prior on a regression's coefficients: as they are, standardised, or Jeffreys'."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.sparse import SparseRows
from jaxprob.models.parts import linear_predictor, require_prior
from jaxprob.priors import CoefficientPrior, Jeffreys

# (params, linear predictor) -> each row's Fisher information in its predictor; for classes, a matrix without the first
Information = Callable[[Any, Array], Array]


def coefficient_prior(prior: CoefficientPrior | None, standardize: bool, information: Information) -> dict[str, Any]:
    """The arguments of `Model` for a regression's prior."""
    if prior is None:
        return {}
    require_prior(prior, CoefficientPrior)
    if isinstance(prior, Jeffreys):  # which is the same in any units
        return {
            "log_prior": lambda params: _half_log_determinant(params, information),
            "prior_inputs": _design,
            "bias_reducing": True,
        }
    return {"hyper": prior.hyper, "latent": "w", **standardised(prior.log_density, standardize)}


def standardised(log_density: Callable[[Array, Any], Array], standardize: bool) -> dict[str, Any]:
    """`w` is transposed, so that an array with one value per column of X serves every class of a softmax."""
    if not standardize:
        return {"log_prior": lambda params: log_density(params["w"].T, params)}
    return {
        "log_prior": lambda params: log_density(params["w"].T * params["spread"], params) + jnp.log(params["spread"]),
        "prior_inputs": _Spreads(),
    }


class _Spreads:
    def __call__(self, data: Any, weights: np.ndarray | None) -> dict[str, np.ndarray]:
        """Each column's standard deviation, with n in the denominator; 1 for a constant column."""
        spread = _moments(data["X"], weights)[1]
        return {"spread": np.where(spread > 0, spread, 1.0)}

    def condense(self, data: Any, weights: np.ndarray | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Two weighted rows that stand for a part of the data."""
        (mean, spread), mass = _moments(data["X"], weights), len(data["X"]) if weights is None else weights.sum()
        return {"X": np.array([mean - spread, mean + spread])}, np.full(2, mass / 2)


def _moments(x: Any, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    shares = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
    if isinstance(x, SparseRows):
        columns = x.matrix.tocsc()
        columns.sum_duplicates()
        mean, counts = shares @ columns, np.diff(columns.indptr)
        at, stored = np.repeat(np.arange(len(mean)), counts), shares[columns.indices]
        zeros = np.where(counts < len(x), 1 - np.bincount(at, stored, len(mean)), 0).clip(0)
        spread = np.sqrt(np.bincount(at, stored * (columns.data - mean[at]) ** 2, len(mean)) + zeros * mean**2)
        return mean, np.where(spread > 1e-12 * abs(mean), spread, 0)
    x = x.reshape(len(x), -1)
    origin, step = np.asarray(x[np.argmax(shares)], float), max(1, 2**17 // max(x.shape[1], 1))
    mean, square = np.zeros((2, x.shape[1]))
    for start in range(0, len(x), step):
        block, share = x[start : start + step] - origin, shares[start : start + step]
        mean, square = mean + share @ block, square + share @ block**2
    return origin + mean, np.sqrt(np.maximum(square - mean**2, 0))


def _design(data: Any, weights: np.ndarray | None) -> dict[str, Any]:
    entries = {
        name: 1.0 * np.asarray(data[name]) if isinstance(data[name], SparseRows) else 1.0 * data[name]
        for name in ("X", "offset")
        if name in data
    }
    return {"design": entries, "frequency": np.ones(len(data["X"])) if weights is None else weights.view()}


def _half_log_determinant(params: Any, information: Information) -> Array:
    x, frequency = jnp.asarray(params["design"]["X"]).reshape(len(params["frequency"]), -1), params["frequency"]
    if "b" in params:  # centring changes no determinant, and keeps its digits
        x = jnp.column_stack([x - frequency @ x / frequency.sum(), jnp.ones(len(x))])
    rows = information(params, linear_predictor(params, params["design"]))
    rows = (rows.T * frequency).T.reshape(len(x), *(rows.shape[1:] or (1, 1)))
    matrix = jnp.einsum("nkl,ni,nj->kilj", rows, x, x).reshape(rows.shape[1] * x.shape[1], -1)
    return jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))).sum()
