"""Naming a parameter's elements after the columns that multiply them, or the levels that index them."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

from jaxprob.parameters.specs import Spec
from jaxprob.parameters.structure import Structure
from jaxprob.tracing.graph import Graph, Node, Slot
from jaxprob.tracing.rows import ELEMENTWISE
from jaxprob.tracing.trace import Trace

_VALUES = -1  # stands for an axis: the one that an entry's values index
_RESHAPING = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")


def label_specs(
    traced: Trace, structure: Structure, columns: Mapping[str, Sequence[str]], levels: Mapping[str, Sequence[object]]
) -> list[Spec]:
    """Each leaf's spec, with labels on every bare axis that runs along exactly one list of columns or levels."""
    graph, parents = traced.graph, dict[Hashable, Hashable]()

    def root(axis: Hashable) -> Hashable:
        while axis in parents:
            axis = parents[axis]
        return axis

    for node in graph.nodes:
        for one, other in _paired_axes(graph, node):
            if root(one) != root(other):
                parents[root(one)] = root(other)
    found: dict[Hashable, set[tuple[str, ...]]] = {}
    for axis, named in ((1, columns), (_VALUES, levels)):
        for name, labels in named.items():
            if name in traced.entries:
                found.setdefault(root((traced.entries[name], axis)), set()).add(tuple(map(str, labels)))

    specs = []
    for leaf, slot in zip(structure.leaves, traced.leaves, strict=True):
        axes = list(leaf.spec.labels)
        for axis, size in enumerate(leaf.spec.shape):
            options = found.get(root((slot, axis)), set())
            if axes[axis] is None and [(len(o), len(set(o))) for o in options] == [(size, size)]:
                axes[axis] = next(iter(options))
        if not leaf.spec.domain.elementwise:  # both axes of a covariance run over the same variables
            axes = [next(filter(None, axes), None)] * len(axes)
        specs.append(dataclasses.replace(leaf.spec, labels=tuple(axes)))
    return specs


def _paired_axes(graph: Graph, node: Node) -> Iterator[tuple[tuple[Slot, int], tuple[Slot, int]]]:
    """Pairs of axes, of an operation's inputs and output, whose positions correspond."""
    if not node.inputs or not node.outputs:
        return
    first, out = node.inputs[0], node.outputs[0]
    before, after = graph.shape(first), graph.shape(out)
    kept: list[tuple[Slot, int, int]] = []  # an input, its axis, and the output's
    if node.name in ELEMENTWISE:
        kept = [(slot, axis, axis) for slot in node.inputs for axis in range(len(graph.shape(slot)))]
    elif node.name == "broadcast_in_dim":
        kept = [(first, *pair) for pair in enumerate(node.params["broadcast_dimensions"])]
    elif node.name == "transpose":
        kept = [(first, source, axis) for axis, source in enumerate(node.params["permutation"])]
    elif node.name in _RESHAPING and [n for n in before if n != 1] == [n for n in after if n != 1]:
        long = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (before, after))
        kept = [(first, source, axis) for source, axis in zip(*long, strict=True)]
    elif node.name == "slice":
        kept = [(first, axis, axis) for axis in range(len(before))]
    elif node.name == "dot_general":
        contracted, batch = node.params["dimension_numbers"]
        for left, right in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
            yield (first, left), (node.inputs[1], right)
        order = [(first, axis) for axis in batch[0]] + [
            (slot, axis)
            for side, slot in enumerate(node.inputs)
            for axis in range(len(graph.shape(slot)))
            if axis not in (*contracted[side], *batch[side])
        ]
        kept = [(slot, source, axis) for axis, (slot, source) in enumerate(order)]
    elif node.name == "gather":
        numbers = node.params["dimension_numbers"]
        gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        whole = [axis for axis in range(len(before)) if axis not in gone]
        kept = [(first, *pair) for pair in zip(whole, numbers.offset_dims, strict=True)]
        indices = _index_origins(graph, node.inputs[1])
        if len(indices) == len(numbers.start_index_map):
            yield from (((first, a), (slot, _VALUES)) for a, slot in zip(numbers.start_index_map, indices, strict=True))
    yield from (((slot, a), (out, b)) for slot, a, b in kept if graph.shape(slot)[a] == after[b])


def _index_origins(graph: Graph, slot: Slot) -> list[Slot]:
    """The value behind each column of a gather's indices, through reshaping and the wrapping of negative ones."""
    node = graph.producers.get(slot)
    if node is None:
        return [slot]
    if node.name == "concatenate":
        return [origin for source in node.inputs for origin in _index_origins(graph, source)]
    test = graph.producers.get(node.inputs[0]) if node.name == "select_n" else None
    if test is not None and test.name == "lt" and test.inputs[0] == node.inputs[1]:
        return _index_origins(graph, node.inputs[1])
    return _index_origins(graph, node.inputs[0]) if node.name in _RESHAPING else [slot]
