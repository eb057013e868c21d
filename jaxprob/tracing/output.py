"""What a log-likelihood returns: one value per row, a total, or the sign of a mistake in shapes."""

from collections.abc import Collection, Mapping

import jax

from jaxprob.errors import InputError, name_some
from jaxprob.tracing.graph import Graph, Node, Slot
from jaxprob.tracing.rows import ELEMENTWISE
from jaxprob.tracing.trace import Trace


def check_output(traced: Trace, what: str, lengths: Mapping[str, int] | None = None) -> int | None:
    """The number of rows that a function returns, or None for a total. A prior has no `lengths`."""
    if not jax.tree_util.treedef_is_leaf(traced.tree) or traced.tree.num_leaves != 1:
        raise InputError(
            f"{what} must return one array, not {traced.tree.unflatten(['array'] * traced.tree.num_leaves)}."
        )
    graph = traced.graph
    if graph.avals[graph.outputs[0]].dtype.kind == "c":
        raise InputError(f"{what} must return real numbers, not complex ones.")
    if lengths is None:
        return None
    for length in set(lengths.values()):
        _refuse_outer_broadcast(traced, length)
    expose_rows(traced, set(lengths.values()))
    shape = graph.shape(graph.outputs[0])
    if not shape or (shape == (1,) and 1 not in lengths.values()):
        return None
    if any(size != 1 for size in shape[1:]):
        raise InputError(
            f"{what} returned shape {shape}, but must return one value per row, shape ({shape[0]},), or a total. "
            f"If a row has several terms, add them with .sum(axis=1); otherwise check the shapes that broadcast."
        )
    if shape[0] == 0:
        raise InputError(f"{what} has no rows. {name_some(f'data[{k!r}] has {n}' for k, n in lengths.items())}.")
    for name, length in lengths.items():
        if length == 1 and shape[0] > 1 and shape[0] in lengths.values() and _is_stretched(traced, name, shape[0]):
            raise InputError(
                f"data[{name!r}] has 1 row, but other entries have {shape[0]} rows. If it is the same for all rows, "
                "pass it without that axis."
            )
    return shape[0]


def expose_rows(traced: Trace, lengths: Collection[int]) -> None:
    """Make a function that ends in `rows.sum()`, or a multiple of it, return the rows themselves."""
    graph, slot = traced.graph, traced.graph.outputs[0]
    scalings: list[tuple[Node, Slot]] = []
    while not graph.shape(slot) and (node := graph.producers.get(slot)):
        operands = [operand for operand in node.inputs if operand not in graph.literals]
        if node.name not in ("neg", "mul", "reduce_sum") or len(operands) != 1:
            return
        slot = operands[0]
        if node.name != "reduce_sum":
            scalings.append((node, slot))
    if slot == graph.outputs[0] or len(graph.shape(slot)) != 1 or graph.shape(slot)[0] not in lengths:
        return
    for node, operand in reversed(scalings):
        inputs = tuple(slot if source == operand else source for source in node.inputs)
        slot = graph.add_slot(graph.avals[slot])
        graph.nodes.append(node._replace(inputs=inputs, outputs=(slot,)))
    graph.outputs = [slot]
    graph.prune()


def _refuse_outer_broadcast(traced: Trace, n: int) -> None:
    """A column of shape (n, 1) that meets a vector of shape (n,) pairs every row with every other."""
    graph = traced.graph
    squares = [node for node in graph.nodes if node.outputs and graph.shape(node.outputs[0]) == (n, n)]
    if n == 1 or not squares:
        return
    # Columns that nobody asked for with [:, None] or reshape.
    columns = {slot for slot in (*traced.entries.values(), *graph.constants) if graph.shape(slot) == (n, 1)}
    vectors: set[Slot] = set()
    for node in graph.nodes:
        shape = graph.shape(node.outputs[0]) if node.outputs else ()
        if shape == (n, 1) and (node.name == "dot_general" or not columns.isdisjoint(node.inputs)):
            columns.add(node.outputs[0])
        elif shape in ((1, n), (n, n)) and (_lays_along_columns(graph, node, n) or not vectors.isdisjoint(node.inputs)):
            vectors.add(node.outputs[0])
    stretched = [
        node
        for node in squares
        if (node.name in ELEMENTWISE or node.name == "broadcast_in_dim") and not columns.isdisjoint(node.inputs)
    ]
    for first in stretched:
        if not vectors.isdisjoint(graph.downstream(first.outputs)):
            names = traced.sources([slot for slot in first.inputs if slot in columns])
            culprits = [f"data[{name!r}]" for name in names if graph.shape(traced.entries[name]) == (n, 1)]
            raise InputError(
                f"{name_some(culprits) or 'A matrix product'} has shape ({n}, 1) and meets a vector of shape ({n},), "
                f"so the log_likelihood broadcasts to ({n}, {n}) and pairs every row with every other. Flatten it with "
                ".ravel(); to pair rows on purpose, write x.ravel()[:, None]."
            )


def _lays_along_columns(graph: Graph, node: Node, n: int) -> bool:
    is_vector = node.name == "broadcast_in_dim" and graph.shape(node.inputs[0]) == (n,)
    return is_vector and tuple(node.params["broadcast_dimensions"]) == (1,)


def _is_stretched(traced: Trace, name: str, rows: int) -> bool:
    """Whether an entry of one row is broadcast against many."""
    graph, single = traced.graph, {traced.entries[name]}
    for node in graph.nodes:
        if node.outputs and not single.isdisjoint(node.inputs):
            leading = graph.shape(node.outputs[0])[:1]
            if leading == (rows,) and (node.name in ELEMENTWISE or node.name == "broadcast_in_dim"):
                return True
            if leading == (1,):
                single.add(node.outputs[0])
    return False
