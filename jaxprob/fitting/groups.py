"""`by=`: ragged groups of rows as cohorts, padded to a few lengths so that few kernels are compiled."""

import dataclasses
import functools
import itertools

import numpy as np

from jaxprob.data.batched import find_batched, member_of
from jaxprob.data.checks import to_codes
from jaxprob.data.sparse import SparseRows
from jaxprob.data.table import Table
from jaxprob.errors import InputError
from jaxprob.fitting.cohorts import Cohort, Piece
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import check_indices
from jaxprob.objective.problem import Problem
from jaxprob.solvers import SGD, Optax
from jaxprob.tracing.rows import DependentRows

# The padding that is worth one kernel fewer to compile: a share of all rows, or as many as take a few milliseconds.
_WORTH_MERGING, _FEW_ROWS = 0.15, 2**17


def grouped_cohorts(request: Request) -> tuple[np.ndarray, list[Cohort], Problem]:
    """The sorted ids, their cohorts, and the problem over all rows."""
    for name, _ in find_batched(data=request.data, weights=request.weights, sampling_weights=request.sampling_weights):
        raise InputError(f"{name} cannot be batched beside by=, which makes the members itself. init and fixed can.")
    names, codes = to_codes(request.by, "by", Table(request.data), request.missing == "drop")
    request = request.replace(init=member_of(request.init, 0), fixed=member_of(request.fixed, 0), by=None)
    whole = request.problem({"by": codes})
    whole.scan()
    check_indices(whole)
    counts = np.bincount(whole.extras["by"])
    present, sizes = np.flatnonzero(counts), counts[counts > 0]
    order, firsts = np.argsort(whole.extras["by"], kind="stable"), np.cumsum(sizes) - sizes
    by_row = [name for name in whole.likelihood.entries if whole.table[name].shape[:1] == (whole.length,)]
    for name in by_row:
        if isinstance(whole.table[name], SparseRows):
            whole.table.make_dense(name, "by=")
    is_padded = _may_pad(whole, request)
    lengths = padded_lengths(sizes) if is_padded else sizes

    def fetch(length: int, members: np.ndarray) -> Piece:
        is_real = np.arange(length) < sizes[members, None]
        rows = order[firsts[members, None] + np.arange(length) * is_real]  # padding repeats the group's first row
        weights = None if whole.weights is None else whole.weights[rows]
        if is_padded:
            weights = is_real * (1.0 if weights is None else weights)
        extras = {name: values[rows] for name, values in whole.extras.items() if name != "by"}
        return Piece({name: whole.table.take(name, rows) for name in by_row}, weights, extras)

    # Every group has the parameters and the classes of the whole, and its rows have been checked there.
    model = dataclasses.replace(request.model, params=whole.declared, classes=None, formulas=None)
    shared = whole.table.to_dict(whole.likelihood.entries)
    if not is_padded and any(leaf.spec.shape[:1] == (whole.length,) for leaf in whole.structure.leaves):
        if np.ptp(sizes):
            raise InputError("This model has a parameter for each row, so by= needs groups of equal size.")
        model = dataclasses.replace(model, params=request.model.params)
    cohorts = []
    for length in np.unique(lengths):
        members = np.flatnonzero(lengths == length)
        first = {name: values[0] for name, values in fetch(length, members[:1]).entries.items()}
        options = {"use_prior": request.estimator == "MAP", "init": request.init, "fixed": request.fixed}
        problem = Problem(model, shared | first, **options)  # type: ignore[arg-type]
        problem.scan()
        problem.classes, problem.coding, problem.devices = whole.classes, whole.coding, whole.devices
        cohorts.append(Cohort(problem, members, functools.partial(fetch, int(length))))
    return names[present], cohorts, cohorts[0].problem if callable(model.params) else whole


def padded_lengths(sizes: np.ndarray) -> np.ndarray:
    """A power of two for each group; short ones join longer while the rows stay within twice their count."""
    lengths = 2 ** np.ceil(np.log2(sizes)).astype(int)
    steps = np.unique(lengths)
    for length, longer in itertools.pairwise(steps):
        added = np.count_nonzero(lengths == length) * (longer - length)
        if added <= max(_WORTH_MERGING * sizes.sum(), _FEW_ROWS) and lengths.sum() + added <= 2 * sizes.sum():
            lengths[lengths == length] = longer
    return lengths


def _may_pad(whole: Problem, request: Request) -> bool:
    """Padding would change a time series, and which rows a minibatch draws."""
    if isinstance(request.solver, SGD) or (isinstance(request.solver, Optax) and request.solver.batch_size):
        return False
    try:
        whole.resize(7 if whole.rows != 7 else 11)
    except DependentRows:
        return False
    return True
