"""The bootstrap: the same fit under resampled weights, or on data simulated from it."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxprob.data.batched import Batched
from jaxprob.data.entries import Entry
from jaxprob.errors import InputError, require_choice, require_count
from jaxprob.estimate import run, warn_once
from jaxprob.fitting.batch import is_batch
from jaxprob.fitting.request import Request
from jaxprob.inference.simulation import simulate
from jaxprob.model import Model, require_model
from jaxprob.objective import runtime
from jaxprob.objective.plan import plan_objective
from jaxprob.objective.problem import Problem
from jaxprob.results.bootstrap import BootstrapFit
from jaxprob.results.elements import FIXED, NONE
from jaxprob.results.fit import Fit

_BLOCK_ELEMENTS = 2**14  # drawn from one generator; changing it changes every seed's results


def bootstrap(
    model: Model,
    data: Any,
    replicates: int = 1000,
    *,
    method: str = "rows",
    cluster: Any = None,
    estimator: str | None = None,
    seed: int = 0,
    progress: bool | str = "auto",
    **options: Any,
) -> BootstrapFit:
    """Refit on `replicates` resamples. `confint()` gives percentile intervals, and `method="bca"` there BCa ones.

    Args:
        method: "rows" resamples rows or, given `cluster`, whole clusters. "parametric" simulates from the fit.
        estimator: "MLE" or "MAP". By default the MAP if the model has a prior.
        options: as for `mle_estimate`: `init`, `fixed`, `weights`, `solver`, `missing` and so on.
    """
    require_model(model)
    require_count("replicates", replicates, least=2)
    require_choice("method", method, ("rows", "clusters", "parametric"))
    require_choice("estimator", estimator, (None, "MLE", "MAP", "mle", "map"))
    estimator = (estimator or ("MLE" if model.log_prior is None else "MAP")).upper()
    request = Request(estimator, model, data, seed=seed, cluster=cluster, **options)
    if is_batch(request):
        raise InputError("bootstrap makes the batch itself, so it takes neither by= nor batched inputs.")
    if (method == "clusters" and cluster is None) or (method == "parametric" and cluster is not None):
        raise InputError('cluster= gives the ids for method="clusters", and has no use with "parametric".')
    with runtime.precision(request.dtype):
        problem = request.problem()
        if method != "parametric":
            problem.require_independent("Resampling rows")
    original = run(request.replace(cov=request.cov or "observed"), False)
    if original.status in ("non_finite", "unbounded"):
        raise InputError(f"There is no estimate to bootstrap. {original.message}")

    # Every replicate has the original's rows, parameters and classes, and starts from its estimate.
    frozen, rows = problem.frozen()
    is_sound = original.converged and np.isin(original.elements.flags, (NONE, FIXED)).all()
    kept = request.replace(model=frozen, init=original.params if is_sound else request.init, starts=1, missing="raise")
    kept = kept.replace(data=rows, cluster=None, weights=None, sampling_weights=None)
    if method == "parametric":
        if problem.weights is not None:
            raise InputError("A parametric bootstrap draws each row once, so it takes no weights. Repeat the rows.")
        kept = kept.replace(data=simulate(frozen, original.params, kept.data, replicates, seed))
    else:
        kept = kept.replace(weights=Batched(Entry(_Resamples(problem, replicates, seed))))
    fits = run(kept, progress)
    fields: dict[str, Any] = {field.name: getattr(fits, field.name) for field in dataclasses.fields(fits)}
    known: dict[str, Any] = {"model": model, "coding": original.coding, "columns": original.columns}
    alone = {i: dataclasses.replace(fit, **known) for i, fit in fits.alone.items()}
    fields.update(known, dropped=original.dropped, alone=alone)
    with runtime.precision(request.dtype):
        acceleration = _acceleration(problem, original)
    result = BootstrapFit(**fields, original=original, acceleration=acceleration)
    warn_once(request, result)
    return result


class _Resamples:
    """The weights of each replicate, drawn when asked for. They depend on the seed and its number alone."""

    ndim, dtype = 2, np.dtype(float)

    def __init__(self, problem: Problem, replicates: int, seed: int) -> None:
        self.shape, self.seed, self.weights = (replicates, problem.length), seed, problem.weights
        self.units = (
            np.unique(problem.extras["cluster"], return_inverse=True)[1] if "cluster" in problem.extras else None
        )
        weights = problem.weights
        # Whole frequencies stand for that many rows, each of which is drawn by itself.
        self.is_frequency = (
            self.units is None and weights is not None and not problem.extras and not (weights % 1).any()
        )
        self.block = max(1, _BLOCK_ELEMENTS // problem.length)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, members: Any) -> np.ndarray:
        draw = functools.cache(self._draw)
        numbers = range(len(self))[members] if isinstance(members, slice) else members
        return np.stack([draw(member // self.block)[member % self.block] for member in numbers])

    def _draw(self, block: int) -> np.ndarray:
        random, weights = np.random.default_rng([self.seed, block]), self.weights
        if self.is_frequency and weights is not None:
            return random.multinomial(int(weights.sum()), weights / weights.sum(), self.block).astype(float)
        count = self.shape[1] if self.units is None else self.units.max() + 1
        drawn = random.integers(0, count, (self.block, count)) + count * np.arange(self.block)[:, None]
        times = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        return np.asarray(
            (times if self.units is None else times[:, self.units]) * (1.0 if weights is None else weights)
        )


def _acceleration(problem: Problem, original: Fit) -> np.ndarray:
    """BCa's a for each element: the skewness of the rows' influences, over 6 (Efron, 1987). NaN if there are none."""
    acceleration = np.full(problem.structure.size, np.nan)
    point = original.point
    try:
        problem.require_independent("BCa")
    except InputError:
        return acceleration
    if point is None or point.root is None or not point.root.size:
        return acceleration
    to_elements = problem.layout.push_forward(point.x, point.root).T
    blocks = plan_objective(problem, true_rows=True).influences(point.x, point.root, problem.counted())
    weights = np.ones(problem.length) if problem.weights is None else problem.weights
    influences = np.concatenate([slopes @ to_elements for _, slopes in blocks])
    if problem.extras:  # a cluster, or a row with its sampling weight, is one unit
        units = np.unique(problem.extras.get("cluster", np.arange(problem.length)), return_inverse=True)[1]
        influences = np.column_stack([np.bincount(units, weights * column) for column in influences.T])
        weights = np.ones(len(influences))
    influences -= weights @ influences / weights.sum()  # a prior leaves them off centre
    # An element on a bound, or at zero, has no influences.
    return np.asarray(np.nan_to_num(weights @ influences**3 / (6 * (weights @ influences**2) ** 1.5)))
