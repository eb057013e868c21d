"""Evaluating a user's function at given parameters: predictions, simulations, and Jacobians of derived quantities.

Leaves and entries may be batched, and the results then gain that axis.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.batched import Batched, count_members, member_of
from jaxprob.data.checks import require_finite
from jaxprob.data.memory import require_room
from jaxprob.data.table import Table
from jaxprob.objective import runtime
from jaxprob.objective.arguments import constants_of, to_working
from jaxprob.objective.indexing import index_sources, require_indices_in_range
from jaxprob.parameters.structure import Structure
from jaxprob.tracing.degree import polynomial_degree
from jaxprob.tracing.trace import Trace, trace, working_dtype

PIECE_ELEMENTS = {"cpu": 2**18, "accelerator": 2**26}


def evaluate(
    function: Callable[..., Any], what: str, structure: Structure, leaves: Sequence[Any], data: Any, coding: Any = None
) -> Any:
    """`function(params, data)` as NumPy, with the data checked as it is for a fit. `coding` is a fit's."""
    traced, entries, count = _prepare(function, what, structure, leaves, data, coding)

    def call(leaves: list[Array], entries: list[Array], constants: tuple[Any, ...]) -> list[Array]:
        return traced.graph.evaluate(traced.known(leaves, entries, constants))

    return traced.tree.unflatten(_run(("call", traced.key), call, traced, list(leaves), entries, count))


def linearise(
    function: Callable[..., Any], what: str, structure: Structure, leaves: Sequence[Any], data: Any, coding: Any = None
) -> tuple[Any, Any, bool]:
    """As `evaluate`; also the Jacobian, whose last axis runs over all elements, and whether the function is linear."""
    traced, entries, count = _prepare(
        lambda *given: jax.tree.map(lambda v: jnp.asarray(v, float), function(*given)),
        what,
        structure,
        leaves,
        data,
        coding,
    )

    size = sum(prod(traced.graph.shape(slot)) for slot in traced.graph.outputs) * (count or 1)
    require_room(3 * size * structure.size, f"The derivatives of {size:,} values of {what}", "Ask for fewer at a time.")

    def both(leaves: list[Array], entries: list[Array], constants: tuple[Any, ...]) -> list[Array]:
        def call(point: list[Array]) -> list[Array]:
            return traced.graph.evaluate(traced.known(point, entries, constants))

        values = call(leaves)
        is_tall = sum(value.size for value in values) > structure.size
        return values + [
            jnp.concatenate([part.reshape(*value.shape, -1) for part in parts], axis=-1)
            for value, parts in zip(values, (jax.jacfwd if is_tall else jax.jacrev)(call)(leaves), strict=True)
        ]

    results = _run(("linearise", traced.key), both, traced, list(leaves), entries, count)
    values, jacobians = (
        traced.tree.unflatten(half) for half in (results[: len(results) // 2], results[len(results) // 2 :])
    )
    return values, jacobians, polynomial_degree(traced.graph, traced.leaves) <= 1


def _prepare(
    function: Callable[..., Any], what: str, structure: Structure, leaves: Sequence[Any], data: Any, coding: Any
) -> tuple[Trace, list[Any], int | None]:
    """The trace, the checked entries that it reads, and the number of members."""
    count = count_members(params=dict(enumerate(leaves)), data=data)
    coding, marked = marked_entries(data, coding)
    table = Table(member_of(data, 0)).with_formulas(coding)
    traced = trace(function, what, structure, table)
    marked = {name: value for name, value in marked.items() if name in traced.entries}
    require_finite(table, traced.entries)
    require_finite(Table({name: values.entry.values for name, values in marked.items()}), marked)
    for member in extreme_members(traced, marked):
        own = Table(member_of(data, member)).with_formulas(coding) if member else table
        require_indices_in_range(traced, own, lambda: [member_of(leaf, 0) for leaf in leaves])
    return traced, [marked[name] if name in marked else table[name] for name in traced.entries], count


def marked_entries(data: Any, coding: Any) -> tuple[Any, dict[str, Batched]]:
    """The entries that are batched, as given or built from batched columns; and the coding, having built those."""
    marked = {name: v for name, v in (data.items() if isinstance(data, Mapping) else ()) if isinstance(v, Batched)}
    if coding is None or not marked:
        return coding, marked
    coding, built = coding.build_batched(data)
    return coding, {name: value for name, value in marked.items() if name not in coding.parts} | built


def extreme_members(traced: Trace, marked: Mapping[str, Batched]) -> set[int]:
    """The first member, and those that hold the least and the greatest value of each entry that an index comes from."""
    names = [name for name in index_sources(traced) if name in marked and marked[name].entry.is_numeric]
    arrays = [np.asarray(marked[name]).reshape(len(marked[name]), -1) for name in names]
    return {0, *(int(at(values) // values.shape[1]) for values in arrays for at in (np.nanargmin, np.nanargmax))}


def _run(
    key: Hashable,
    function: Callable[..., list[Array]],
    traced: Trace,
    leaves: list[Any],
    entries: list[Any],
    count: int | None,
) -> list[np.ndarray]:
    def arguments(members: np.ndarray) -> tuple[Any, ...]:
        def pick(value: Any) -> Any:
            return to_working(value.take(members).values if isinstance(value, Batched) else value)

        return list(map(pick, leaves)), list(map(pick, entries)), constants_of(traced)

    if count is None:
        given = arguments(np.zeros(1, int))
        return [np.array(result) for result in runtime.compiled(key, function, *given)(*given)]

    numbers = count * sum(prod(traced.graph.shape(slot)) for slot in traced.graph.outputs)
    require_room(numbers, f"The results for {count:,} members", "Take the members in parts.")
    graph, axes = (
        traced.graph,
        [[0 if isinstance(value, Batched) else None for value in part] for part in (leaves, entries)],
    )
    varying = [
        slot
        for slot, axis in zip([*traced.leaves, *traced.entries.values()], axes[0] + axes[1], strict=True)
        if axis == 0
    ]
    largest = max([1, *(prod(graph.shape(slot)) for slot in graph.downstream(varying))])
    size = max(1, min(PIECE_ELEMENTS["cpu" if runtime.on_cpu() else "accelerator"] // largest, 2**14))
    size = min(1 << (size.bit_length() - 1), 1 << (count - 1).bit_length())
    first = arguments(np.resize(np.arange(count), size))
    executable = runtime.compiled((key, str(axes)), jax.vmap(function, (*axes, None)), *first)
    results = [np.empty((count, *part.shape[1:]), part.dtype) for part in executable.out_info]

    def fill(start: int) -> int:
        members = np.arange(start, min(start + size, count))
        for result, part in zip(results, executable(*arguments(np.resize(members, size))), strict=True):
            result[start : start + size] = np.asarray(part)[: len(members)]
        return len(members)

    runtime.for_each(
        fill,
        range(0, count, size),
        working_dtype(float),
        lambda _: None,
        runtime.needs_serial(node.name for node in graph.walk()),
    )
    return results
