"""Choosing a hyperparameter by the log-likelihood of held-out rows."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprob import plots
from jaxprob.data.batched import batched
from jaxprob.data.checks import to_codes
from jaxprob.data.table import Table
from jaxprob.errors import FitWarning, InputError, require_count
from jaxprob.estimate import run
from jaxprob.fitting.profiles import Profiler
from jaxprob.fitting.request import Request
from jaxprob.inference.paths import Sweep, to_values
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.objective.evaluation import evaluate
from jaxprob.objective.problem import Problem
from jaxprob.parameters.domains import Domain
from jaxprob.progress import Progress
from jaxprob.results.fit import Fit
from jaxprob.results.summary import Summarised, Summary, number


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Summarised):
    """How well each value of a hyperparameter predicts held-out rows.

    Attributes:
        values: of the hyperparameter.
        mean: for each, the held-out log-likelihood per row. NaN where some fold's fit did not converge.
        stderr: of that mean, from its spread over the folds.
        best: the value with the highest mean.
        one_se: the most regularised value whose mean is within one standard error of the highest.
        fit: the MAP on all rows at `best`.
        scores: the mean of each fold, as (folds, values).
        folds: each row's fold; -1 for a row that was left out.
    """

    over: str
    values: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray
    best: float
    one_se: float
    fit: Fit
    scores: np.ndarray
    folds: np.ndarray

    def summary(self) -> Summary:
        """The `best` and `one_se` values, with their scores."""
        rows = [["", self.over, "held-out log-likelihood per row", "std. error", ""]]
        for name, value in (("best", self.best), ("one_se", self.one_se)):
            i = np.argmax(self.values == value)
            rows.append([name, number(value, 6), number(self.mean[i], 5), number(self.stderr[i], 2)])
        is_at_end = len(self.values) > 2 and self.best in (self.values.min(), self.values.max())
        return Summary(
            [f"Cross-validation of {self.over} over {len(self.values)} values, {len(self.scores)} folds"],
            rows,
            ["The best value is at an end of the grid, so one beyond it may be better."] if is_at_end else [],
        )

    def plot(self, **options: Any) -> Any:
        """The held-out log-likelihood at each value, by `jp.plots.cross_validation`."""
        return plots.cross_validation(self, **options)


def cross_validate(
    model: Model,
    data: Any,
    over: str,
    values: Any = None,
    folds: Any = 10,
    *,
    progress: bool | str = "auto",
    **options: Any,
) -> CrossValidation:
    """Fit a path without each fold in turn, score it on that fold, and refit at the best value.

    `folds` is a count, or each row's fold. Counted folds are seeded, stratified by class for a classifier, and keep
    clusters whole. `options` are those of `map_estimate`. The prior is the same in each fold, though it has fewer rows.
    """
    request = Request("MAP", model, data, **options)
    is_count = np.ndim(folds) == 0 and not isinstance(folds, str)
    with runtime.precision(request.dtype):
        whole = Sweep(request, over)
        problem = whole.problem
        problem.require_independent("Cross-validation")
        values = whole.grid() if values is None else to_values(values)
        strengths, kept = (
            whole.strengths(values),
            np.arange(problem.length) if problem.table.rows is None else problem.table.rows,
        )
        ids = _draw_folds(problem, folds, request.seed) if is_count else _given_folds(problem, folds, data, kept)
        weights = np.ones(problem.length) if problem.weights is None else problem.weights
        held_out, sizes = [], np.bincount(ids, weights)
        frozen, rows = problem.frozen()
        plain = request.replace(model=frozen, data=rows, sampling_weights=None, cluster=None, cov=None, missing="raise")
        with Progress(progress, "fits", len(sizes) * len(values)) as bar:
            for fold in range(len(sizes)):
                sweep = Sweep(plain.replace(weights=weights * (ids != fold)), over)
                fits = sweep.results(values, lambda done, fold=fold: bar.update(fold * len(values) + done))  # type: ignore[misc]
                held_out.append(_HeldOut(problem, fits, np.flatnonzero(ids == fold), weights))
        scale = _collapsing_scale(problem)
        scales = None if scale is None else _best_scales(held_out, scale)
        scores = np.array([part.total(scale, scales) for part in held_out]) / sizes[:, None]
        mean = sizes @ scores / sizes.sum()
        stderr = np.sqrt(sizes @ (scores - mean) ** 2 / sizes.sum() / (len(sizes) - 1))
    if not np.isfinite(mean).any():
        raise InputError(
            f"At no value of {over!r} did every fold converge to a finite score. The last fit: {fits[0].message}"
        )
    best = int(np.nanargmax(mean))
    one_se = int(np.argmax(np.where(mean >= mean[best] - stderr[best], strengths, -np.inf)))
    refit = request.replace(fixed={**request.fixed, over: whole.held_at(values[best])})
    fit = dataclasses.replace(run(refit, False), profiler=Profiler(refit))
    failed = (
        f"{np.isnan(mean).sum()} of {len(mean)} values have no score, as a fold's fit did not converge there."
        * bool(np.isnan(mean).any())
    )
    if trouble := " ".join(filter(None, [failed, fit.trouble()])):
        warnings.warn(trouble, FitWarning, stacklevel=2)
    numbered = np.full(len(kept) if problem.table.rows is None else problem.table.source_length, -1)
    numbered[kept] = ids
    return CrossValidation(
        over, values, mean, stderr, float(values[best]), float(values[one_se]), fit, scores, numbered
    )


def _draw_folds(problem: Problem, count: int, seed: int) -> np.ndarray:
    """Deal the shuffled rows, or clusters, round the folds; rows are first sorted by class."""
    require_count("folds", count, least=2)
    units = np.unique(problem.extras["cluster"], return_inverse=True)[1] if "cluster" in problem.extras else None
    total = problem.length if units is None else int(units.max()) + 1
    if count > total:
        raise InputError(f"folds is {count}, but there are only {total} {'rows' if units is None else 'clusters'}.")
    order = np.random.default_rng(seed).permutation(total)
    if problem.model.classes is not None and units is None:
        order = order[np.argsort(problem.table[problem.model.classes.entry][order], kind="stable")]
    ids = np.empty(total, int)
    ids[order] = np.arange(total) % count
    return ids if units is None else ids[units]


def _given_folds(problem: Problem, folds: Any, data: Any, kept: np.ndarray) -> np.ndarray:
    codes = to_codes(folds, "folds", Table(data))[1]
    length = len(kept) if problem.table.rows is None else problem.table.source_length
    if len(codes) != length:
        raise InputError(f"folds has {len(codes)} ids, but there are {length} rows.")
    ids = np.unique(codes[kept], return_inverse=True)[1]
    if not ids.any():
        raise InputError("folds has only one id, but at least two are needed.")
    return ids


class _HeldOut:
    """One fold's rows, and the estimates that were fitted without them."""

    def __init__(self, problem: Problem, fits: list[Fit], rows: np.ndarray, weights: np.ndarray) -> None:
        table, self.problem, self.weights = problem.table, problem, weights[rows]
        self.data = table.to_dict(problem.likelihood.entries)
        self.data |= {name: table.take(name, rows) for name in problem.row_entries}
        self.values, self.converged = np.stack([fit.elements.values for fit in fits]), [fit.converged for fit in fits]

    def total(self, element: int | None = None, replacements: np.ndarray | None = None) -> np.ndarray:
        """Each estimate's log-likelihood of these rows, with one element replaced if that is given."""
        structure, values, weights = self.problem.structure, self.values.copy(), self.weights
        if element is not None:
            values[:, element] = replacements
        leaves = [batched(leaf) for leaf in structure.split(values)]
        found = evaluate(self.problem.model.log_likelihood, "log_likelihood", structure, leaves, self.data)
        found = found.reshape(len(values), -1)
        if found.shape[1] != len(weights) and np.ptp(weights):
            raise InputError("With weights, cross-validation needs a log_likelihood that returns one value per row.")
        return np.where(
            self.converged, found @ weights if found.shape[1] == len(weights) else found[:, 0] * weights[0], np.nan
        )


def _collapsing_scale(problem: Problem) -> int | None:
    """The element of the model's one noise scale, if there are so many parameters that its estimate collapses.

    A wide model fits its own rows far better than others, and a score at that scale would reject every useful value.
    """
    scales = [
        leaf for leaf, _, _ in problem.layout.variables if leaf.spec.domain == Domain(0.0) and not leaf.spec.shape
    ]
    return scales[0].elements.start if len(scales) == 1 and 2 * problem.layout.dimension >= problem.n_obs else None


def _best_scales(held_out: list[_HeldOut], element: int) -> np.ndarray:
    """For each value, the scale that suits all held-out rows best, by Newton steps on its log."""
    logs = np.log(np.clip(np.median([part.values[:, element] for part in held_out], axis=0), 1e-30, 1e30))
    logs[:] = logs.max()
    for _ in range(30):
        below, at, above = (
            sum(part.total(element, np.exp(logs + shift)) for part in held_out) for shift in (-0.01, 0, 0.01)
        )
        step = np.nan_to_num(0.005 * (above - below) / abs(above - 2 * at + below))
        logs += np.clip(step, -1, 1)
        if abs(step).max() < 1e-3:
            break
    return np.asarray(np.exp(logs))
