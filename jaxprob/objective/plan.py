"""Choosing how a problem is evaluated: whole, in blocks of rows, or through its moments."""

import contextlib
from math import prod

import numpy as np

from jaxprob.data.sparse import SparseRows
from jaxprob.objective import runtime
from jaxprob.objective.blocks import Objective
from jaxprob.objective.moments import match_moments
from jaxprob.objective.problem import Problem
from jaxprob.objective.rows import Rows
from jaxprob.objective.sparse_designs import SparseObjective
from jaxprob.tracing.degree import polynomial_degree
from jaxprob.tracing.rows import DependentRows

# Elements in a block's widest array. On a CPU a block stays in cache; on an accelerator it fills the cores.
BLOCK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**26}
_LEAST_WORK = 2**19  # rows times parameters times width, below which looking for structure costs more than it saves
_SPARSE_PART_ROWS = 2**15
_NARROWEST = 16  # so that a narrow model's many temporaries stay in cache too


def plan_objective(problem: Problem, true_rows: bool = False) -> Objective:
    """The fastest way to evaluate a problem that gives the whole-data answer. `true_rows` rules out moments."""
    rows, table, size = problem.row_count if problem.rows else 1, problem.table, problem.layout.size
    columns = sum(prod(table[name].shape[1:]) for name in problem.row_entries)
    is_sparse = any(isinstance(table[name], SparseRows) for name in problem.row_entries)
    is_split = problem.parts is not None or len(problem.devices) > 1
    objective = None
    if problem.row_entries and (
        is_split or is_sparse or (rows * max(columns, _NARROWEST) * max(size, 1) > _LEAST_WORK and rows > 64)
    ):
        with contextlib.suppress(DependentRows):
            objective = _by_scipy(problem) if is_sparse and not true_rows else None
            block = _block_rows(problem, size if true_rows and is_sparse else columns if not is_sparse else 0)
            if not is_split and not is_sparse and not true_rows and rows > 2 * block:
                objective = _from_moments(problem, columns)
            objective = objective or _in_blocks(problem, block)
    objective = objective or Objective(problem, problem.likelihood)
    # A NaN or an infinity in a design matrix always reaches the gradient, where the objective looks for it.
    designs = {predictor.design for predictor in objective.cut.predictors} if objective.cut else set()
    designs -= {
        slot for name, slot in objective.program.likelihood.entries.items() if isinstance(table[name], SparseRows)
    }
    entries = objective.program.likelihood.entries
    problem.scan(name for name in problem.unscanned if entries[name] not in designs)
    return objective


def _in_blocks(problem: Problem, block: int) -> Objective:
    rows = problem.row_count
    if problem.parts is not None or len(problem.devices) > 1:
        block = max(2, min(block, -(-rows // (len(problem.devices) or 1) // problem.hosts.count)))
    elif 2 * rows <= 3 * block:
        block = rows
    try:
        objective = Objective(problem, *problem.resize(block))
    except DependentRows:
        if problem.parts is None:
            raise
        return Objective(problem, problem.retrace(block))  # the model has vouched for its rows
    if any(isinstance(values, SparseRows) for values in objective.columns.values()):
        objective.cut = None  # whose product would make each block dense
    return objective


def _by_scipy(problem: Problem) -> Objective | None:
    if not runtime.on_cpu() or len(problem.devices) > 1:
        return None
    rows = problem.row_count if problem.parts is None else min(problem.row_count, _SPARSE_PART_ROWS)
    objective = SparseObjective(problem, *problem.resize(rows))
    return objective if objective.suits else None


def _block_rows(problem: Problem, columns: int) -> int:
    graph, size, count = problem.likelihood.graph, problem.layout.size, problem.rows or 1
    sparse = {slot for name, slot in problem.likelihood.entries.items() if isinstance(problem.table[name], SparseRows)}
    widest = max(prod(graph.shape(slot)) // count for slot in graph.used - sparse if count in graph.shape(slot))
    rows = BLOCK_ELEMENTS["cpu" if runtime.on_cpu() else "accelerator"] // max(columns, widest, _NARROWEST)
    # Each block returns a whole gradient or Hessian, which must not cost more than its rows do.
    rows = max(rows, min(4 * size, 4096), 64)
    return 1 << (rows.bit_length() - 1)


def _from_moments(problem: Problem, width: int) -> Objective | None:
    columns = {name: problem.table[name] for name in problem.row_entries}
    likelihood = problem.likelihood
    if not runtime.on_cpu() or problem.dtype != np.float64 or 16 * width > (problem.rows or 0):
        return None
    if not width or polynomial_degree(likelihood.graph, [likelihood.entries[name] for name in columns]) > 2:
        return None
    try:
        resized, axes = problem.resize(2 * width, as_floats=True)
    except DependentRows:
        return None
    with runtime.single_threaded_blas():
        matched = match_moments(columns, problem.weights)
    if matched is None:
        return None
    problem.unscanned = [name for name in problem.unscanned if name not in columns]  # their moments are finite
    return Objective(problem, resized, axes, Rows(*matched))
