"""Choosing how a problem is evaluated: whole, in blocks of rows, or through its moments."""

from math import prod

import numpy as np

from jaxprob.objective import runtime
from jaxprob.objective.blocks import Objective
from jaxprob.objective.moments import match_moments
from jaxprob.objective.problem import Problem
from jaxprob.tracing.degree import polynomial_degree
from jaxprob.tracing.rows import DependentRows

# Elements in a block's widest array. On a CPU a block stays in cache; on an accelerator it fills the cores.
BLOCK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**26}
_LEAST_WORK = 2**19  # rows times parameters times width, below which looking for structure costs more than it saves
_NARROWEST = 16  # so that a narrow model's many temporaries stay in cache too


def plan_objective(problem: Problem, true_rows: bool = False) -> Objective:
    """The fastest way to evaluate a problem that gives the whole-data answer. `true_rows` rules out moments."""
    rows, table, size = problem.rows or 1, problem.table, problem.layout.size
    graph = problem.likelihood.graph
    columns = sum(prod(table[name].shape[1:]) for name in problem.row_entries)
    objective = None
    if problem.row_entries and rows * max(columns, _NARROWEST) * max(size, 1) > _LEAST_WORK and rows > 64:
        widest = max(prod(graph.shape(slot)) // rows for slot in graph.used if rows in graph.shape(slot))
        block = _block_rows(max(columns, widest, _NARROWEST), size)
        try:
            objective = _from_moments(problem, columns) if rows > 2 * block and not true_rows else None
            objective = objective or Objective(problem, *problem.resize(block if 2 * rows > 3 * block else rows))
        except DependentRows:
            pass
    objective = objective or Objective(problem, problem.likelihood)

    # A NaN or an infinity in a design matrix always reaches the gradient, where the objective looks for it.
    designs = {predictor.design for predictor in objective.cut.predictors} if objective.cut else set()
    entries = objective.program.likelihood.entries
    problem.scan(name for name in problem.unscanned if entries[name] not in designs)
    return objective


def _block_rows(width: int, size: int) -> int:
    rows = BLOCK_ELEMENTS["cpu" if runtime.on_cpu() else "accelerator"] // width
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
    matched = match_moments(columns, problem.weights)
    if matched is None:
        return None
    problem.unscanned = [name for name in problem.unscanned if name not in columns]  # their moments are finite
    return Objective(problem, resized, axes, *matched)
