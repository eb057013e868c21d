"""Refusing indices that are out of range. JAX would clamp them, and the fit would be silently wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from jaxprob.data.table import Table
from jaxprob.errors import InputError, name_some
from jaxprob.objective import runtime
from jaxprob.objective.arguments import constants_of, to_working
from jaxprob.tracing.graph import Graph, Node, Slot
from jaxprob.tracing.trace import Trace

_LOOPS = ("scan", "while", "cond")
_RESHAPING = ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "squeeze")


def require_indices_in_range(traced: Trace, table: Table, leaves: Callable[[], Sequence[np.ndarray]]) -> None:
    """Check every index that comes from the data. `leaves` gives parameter values to try, should any be needed."""
    graph = traced.graph
    lookups = [node for node in graph.nodes if _is_lookup(node)]
    loops = [node for node in graph.nodes if node.name in _LOOPS]
    if not lookups and not loops:
        return
    given = [*traced.entries.values(), *graph.constants]
    from_data = graph.downstream(given) - graph.downstream(traced.leaves)
    lookups = [
        node for node in lookups if not from_data.isdisjoint(_index_slots(node)) and not _clips_on_purpose(graph, node)
    ]
    varying = graph.downstream(traced.leaves)  # params["w"][3] is a dynamic_slice only if 3 is out of range
    lookups += [
        n for n in graph.nodes if n.name == "dynamic_slice" and varying.isdisjoint(n.inputs[1:]) and n not in lookups
    ]
    integers = {slot for slot in from_data if graph.avals[slot].dtype.kind in "iu"}
    loops = [
        node
        for node in loops
        if not integers.isdisjoint(node.inputs) and any(_is_lookup(n) for inner in node.inner() for n in inner.walk())
    ]
    if lookups:
        _check_lookups(traced, table, leaves(), lookups)
    if loops:
        names = traced.sources([slot for node in loops for slot in node.inputs if slot in integers])
        _check_loops(traced, table, leaves(), names)


def index_sources(traced: Trace) -> list[str]:
    """The entries that any index may be computed from."""
    graph = traced.graph
    slots = [slot for node in graph.nodes if _is_lookup(node) for slot in _index_slots(node)]
    slots += [slot for node in graph.nodes if node.name in _LOOPS for slot in node.inputs if not graph.is_float(slot)]
    return traced.sources(slots) if slots else []


def _is_lookup(node: Node) -> bool:
    return node.name in ("gather", "dynamic_slice") or node.name.startswith("scatter")


def _clips_on_purpose(graph: Graph, node: Node) -> bool:
    """As `jnp.take(mode="clip")` does. Plain indexing under `vmap` clips too, but wraps negative indices first."""
    return node.params.get("mode") == GatherScatterMode.CLIP and not _wrappings(graph, _index_slots(node))


def _index_slots(node: Node) -> tuple[Slot, ...]:
    return node.inputs[1:] if node.name == "dynamic_slice" else node.inputs[1:2]


def _run(name: str, traced: Trace, table: Table, leaves: Sequence[np.ndarray], function: Any, needs: set[Slot]) -> Any:
    """`function` of the graph's known values, compiled. Entries outside `needs` are not passed."""
    entries = [to_working(table[name]) if slot in needs else None for name, slot in traced.entries.items()]
    arguments = [to_working(leaf) for leaf in leaves], entries, constants_of(traced)
    return runtime.compiled((name, traced.key), lambda *a: function(traced.known(*a)), *arguments)(*arguments)


def _check_lookups(traced: Trace, table: Table, leaves: Sequence[np.ndarray], lookups: list[Node]) -> None:
    graph = traced.graph

    def any_outside(known: dict[Slot, Any]) -> Array:
        return jnp.stack([_outside(traced, node, known)[0].any() for node in lookups])

    needs = graph.upstream(slot for node in lookups for slot in _index_slots(node))
    found = np.asarray(_run("indices", traced, table, leaves, any_outside, needs))
    for number in np.flatnonzero(found):
        node = lookups[number]
        outside, indices, matters = _run(
            f"index {number}", traced, table, leaves, lambda known, node=node: _inspect(traced, node, known), graph.used
        )
        if matters:
            raise InputError(_describe(traced, table, node, np.asarray(outside), np.asarray(indices)))


def _outside(traced: Trace, node: Node, known: dict[Slot, Any]) -> tuple[Array, Array]:
    """Which indices are out of range, and all the indices; the last axis runs over the indexed dimensions."""
    graph = traced.graph
    # JAX wraps negative indices, but a negative code in the data is a mistake, or pandas' mark for missing.
    unwrapped = {
        wrapped: known[source]
        for wrapped, source in _wrappings(graph, _index_slots(node))
        if source in traced.entries.values()
    }
    values = graph.evaluate(known | unwrapped, _index_slots(node))
    indices = jnp.stack(values) if node.name == "dynamic_slice" else values[0]
    return (indices < 0) | (indices >= _index_counts(graph, node)), indices


def _index_counts(graph: Graph, node: Node) -> np.ndarray:
    """How many positions each index may take."""
    counts = np.array(graph.shape(node.inputs[0]))
    if "slice_sizes" in node.params:
        counts = counts - node.params["slice_sizes"] + 1
    if node.name == "dynamic_slice":
        return counts
    numbers = node.params["dimension_numbers"]
    return counts[list(numbers.start_index_map if node.name == "gather" else numbers.scatter_dims_to_operand_dims)]


def _wrappings(graph: Graph, slots: Sequence[Slot]) -> list[tuple[Slot, Slot]]:
    """(result, i) for each `where(i < 0, i + size, i)` that makes these indices."""
    pairs = []
    for node in filter(None, map(graph.producers.get, slots)):
        test = graph.producers.get(node.inputs[0]) if node.name == "select_n" else None
        if test and test.name == "lt" and test.inputs[0] == node.inputs[1]:
            pairs.append((node.outputs[0], node.inputs[1]))
        elif node.name in _RESHAPING:
            pairs += _wrappings(graph, node.inputs)
    return pairs


def _inspect(traced: Trace, node: Node, known: dict[Slot, Any]) -> tuple[Array, Array, Array]:
    """Also whether the values looked up out of range reach the result. A `where` often discards them."""
    outside, indices = _outside(traced, node, known)
    if node.name != "gather":
        return outside, indices, jnp.array(True)
    graph, (operand,) = traced.graph, traced.graph.evaluate(known, node.inputs[:1])
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    clamped = jax.lax.gather(operand, indices, numbers, sizes, mode="clip")
    inside = jax.lax.gather(jnp.ones(operand.shape, bool), indices, numbers, sizes, mode="fill", fill_value=False)
    changed = jnp.where(jnp.isfinite(clamped), clamped + 1, 0).astype(clamped.dtype)
    results = [graph.evaluate(known | {node.outputs[0]: v}) for v in (clamped, jnp.where(inside, clamped, changed))]
    same = [jnp.array_equal(a, b, equal_nan=True) for a, b in zip(*results, strict=True)]
    return outside, indices, ~jnp.stack(same).all()


def _describe(traced: Trace, table: Table, node: Node, outside: np.ndarray, indices: np.ndarray) -> str:
    at = np.unravel_index(np.argmax(outside), outside.shape)
    graph, slots = traced.graph, _index_slots(node)
    count, joined = _index_counts(graph, node)[at[-1]], graph.producers.get(slots[0])
    if joined and joined.name == "concatenate" and len(joined.inputs) == outside.shape[-1]:
        slots = joined.inputs[at[-1] : at[-1] + 1]
    names = traced.sources(slots)
    source = name_some(f"data[{name!r}]" for name in names) or "The model itself"
    if len(names) == 1 and table[names[0]].shape[:1] == outside.shape[:1] and outside.ndim > 1:
        source += f", in row {table.row_number(names[0], int(at[0]))},"
    return (
        f"{source} gives the index {indices[at]}, which is out of range for an axis of length {count}. Indices must "
        f"run from 0 to {count - 1}: np.unique(ids, return_inverse=True)[1] codes any ids that way."
    )


def _check_loops(traced: Trace, table: Table, leaves: Sequence[np.ndarray], names: list[str]) -> None:
    from jax.experimental import checkify

    def first_error(known: dict[Slot, Any]) -> Any:
        return checkify.checkify(lambda: traced.graph.evaluate(known), checkify.index_checks)()[0]

    try:
        message = _run("loop indices", traced, table, leaves, first_error, traced.graph.used).get()
    except (ValueError, NotImplementedError):  # checkify cannot enter some batched loops
        return
    if message:
        source = name_some(f"data[{name!r}]" for name in names) or "An array that the model captures"
        raise InputError(f"{source} gives an index that is out of range inside a loop: {message.strip()}")
