"""Telling data that a likelihood cannot take from a bad starting point."""

import copy
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.errors import InputError, name_some, renumber
from jaxprob.logpdf.support import MARK_PREFIX, SUPPORTS
from jaxprob.objective import runtime
from jaxprob.objective.arguments import to_working
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs
from jaxprob.tracing.graph import Slot

_BY_ROWS = "the log-likelihood is"


def explain_start(problem: Problem, x: np.ndarray) -> str:
    """Say where the loss at `x` is not finite. Raises InputError if no parameter values could mend it."""
    if problem.parts is None:
        return _explain(problem, x)
    found = []
    for part in map(copy.copy, problem.parts.load()):
        part.prior = problem.prior
        with problem.parts.numbering(part):
            found = [renumber(_explain(part.with_layout(problem.layout), x), part.first_row)]
        if found[0].startswith(_BY_ROWS):
            break
    faults = [fault for theirs in problem.hosts.gather("blame", found) for fault in theirs]
    return str(max(faults, key=lambda fault: fault.startswith(_BY_ROWS)))


def _explain(problem: Problem, x: np.ndarray) -> str:
    problem.scan()
    traced, program = problem.likelihood, problem.program
    graph = traced.graph
    from_data = graph.downstream(traced.entries.values()) - graph.downstream(traced.leaves)
    marks = [
        (node.inputs[0], SUPPORTS[node.params["name"].removeprefix(MARK_PREFIX)])
        for node in graph.nodes
        if node.name == "name" and node.params["name"].startswith(MARK_PREFIX) and node.inputs[0] in from_data
    ]
    # Terms of the data alone, such as log(y!), at the point where they join the parameters.
    joining = [
        node.inputs for node in graph.nodes if node.name in ("add", "sub", "mul") and node.outputs[0] not in from_data
    ]
    terms = [slot for slot in (*sum(joining, ()), *graph.outputs) if slot in from_data and graph.is_float(slot)]
    excluding = [
        node.inputs
        for node in graph.nodes
        if node.name == "select_n" and node.inputs[0] in from_data and node.outputs[0] not in from_data
    ]

    def look(point: Array, inputs: Inputs) -> tuple[Array, Array, list[Array]]:
        known = program.known(point, inputs)
        faults = [~support.contains(graph.evaluate(known, [slot])[0]) for slot, support in marks]
        faults += [~jnp.isfinite(value) for value in graph.evaluate(known, terms)]
        for test, *cases in excluding:  # where(y >= 0, ..., -inf)
            chosen, *values = graph.evaluate(known, [test, *cases])
            is_constant = [slot not in graph.downstream(traced.leaves) for slot in cases]
            faults.append(
                sum((chosen == i) & ~jnp.isfinite(v) & is_constant[i] for i, v in enumerate(values))
                > jnp.zeros((), int)
            )
        return graph.evaluate(known)[0], program.penalty(point, inputs), faults

    arguments = to_working(x), problem.whole()
    values, penalty, faults = runtime.compiled(("blame", program.key), look, *arguments)(*arguments)
    bad = ~np.isfinite(np.asarray(values)).ravel()
    if problem.weights is not None:
        bad &= problem.weights > 0
    causes: list[tuple[Slot, str]] = [
        (slot, f"where the likelihood needs {support.description}") for slot, support in marks
    ]
    causes += [
        (slot, "which the likelihood rules out whatever the parameters")
        for slot in (*terms, *(s[0] for s in excluding))
    ]
    for (slot, cause), fault in zip(causes, faults, strict=True):
        _refuse(problem, slot, cause, np.atleast_1d(np.asarray(fault)), bad)
    if bad.any():
        name = next(iter(problem.row_entries), None)
        row = f" in row {problem.table.row_number(name, int(np.argmax(bad)))}" if name else ""
        return f"{_BY_ROWS} {np.asarray(values).ravel()[np.argmax(bad)]}{row}"
    if not np.isfinite(np.asarray(penalty)):
        return f"the log-prior is {-np.asarray(penalty)}"
    return "the derivatives are not finite (as at sqrt(0), or in the branch that a jnp.where discards)"


def _refuse(problem: Problem, slot: Slot, cause: str, fault: np.ndarray, bad: np.ndarray) -> None:
    by_row = np.asarray(fault.reshape(len(fault), -1).any(axis=1))
    rows = np.flatnonzero(by_row & (bad if len(bad) == len(by_row) else bad.any()))
    if not rows.size:
        return
    table, row = problem.table, int(rows[0])
    names = problem.likelihood.sources([slot])
    aligned = [name for name in names if table[name].shape[:1] == by_row.shape]

    def shown(name: str) -> Any:
        return np.array2string(np.asarray(table[name][row] if name in aligned else table[name]), threshold=8).rstrip(
            "."
        )

    where = f" in row {table.row_number(aligned[0], row)}" if aligned else ""
    others = f" ({rows.size:,} rows are like it)" if rows.size > 1 else ""
    raise InputError(f"{name_some(f'data[{name!r}] is {shown(name)}' for name in names)}{where}, {cause}{others}.")
