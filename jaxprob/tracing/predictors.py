"""Finding the linear predictors, `X @ w`, through which most parameters reach the rows."""

from collections.abc import Collection
from math import prod
from typing import NamedTuple

from jaxprob.tracing.graph import Graph, Node, Slot
from jaxprob.tracing.rows import Axes


class Predictor(NamedTuple):
    design: Slot  # a matrix made from the data alone
    coefficients: Slot  # a vector or matrix made from the parameters alone
    output: Slot
    feature_axis: int  # of the coefficients
    width: int  # predictors per row
    intercept: Slot | None = None  # added to every row, and so counted in `output`


class Cut(NamedTuple):
    """All the values through which the parameters reach the rows."""

    predictors: list[Predictor]
    shared: list[Slot]  # the rest, which are the same for every row: an intercept, a scale
    width: int  # numbers per row, in both


def find_cut(graph: Graph, axes: Axes, parameters: Collection[Slot]) -> Cut:
    """`parameters` are the slots of the leaves that are estimated."""
    varying = graph.downstream(parameters)
    predictors: list[Predictor] = []
    shared: set[Slot] = set()

    def size(slot: Slot) -> int:
        return prod(graph.shape(slot))

    def add_shared(slot: Slot) -> None:
        # Several values often come from one small parameter (a scale, its log): cut at that one.
        node = graph.producers.get(slot)
        sources = [source for source in node.inputs if source in varying] if node else []
        if sources and all(size(source) <= size(slot) for source in sources):
            for source in set(sources) - visited:
                visited.add(source)
                add_shared(source)
        else:
            shared.add(slot)

    visited: set[Slot] = set()
    absorbed: set[Slot] = set()
    for node in graph.nodes:
        if axes.keys().isdisjoint(node.outputs) or node.outputs[0] in absorbed:
            continue
        if predictor := _as_predictor(graph, node, axes, varying):
            predictors.append(_with_intercept(graph, predictor, axes, varying))
            absorbed.add(predictors[-1].output)
        else:
            for slot in node.inputs:
                if slot in varying and slot not in axes:
                    add_shared(slot)
    width = sum(p.width for p in predictors) + sum(size(slot) for slot in shared if graph.is_float(slot))
    return Cut(predictors, sorted(shared), width)


def _with_intercept(graph: Graph, predictor: Predictor, axes: Axes, varying: Collection[Slot]) -> Predictor:
    """`X @ w + b` is one predictor, with a column of ones, if nothing else reads `X @ w`."""
    readers = [node for node in graph.nodes if predictor.output in node.inputs]
    if len(readers) != 1 or readers[0].name != "add" or predictor.output in graph.outputs:
        return predictor
    others, total = [slot for slot in readers[0].inputs if slot != predictor.output], readers[0].outputs[0]
    if (
        len(others) != 1
        or others[0] in axes
        or others[0] not in varying
        or graph.shape(total) != graph.shape(predictor.output)
    ):
        return predictor
    return predictor._replace(output=total, intercept=others[0])


def _as_predictor(graph: Graph, node: Node, axes: Axes, varying: Collection[Slot]) -> Predictor | None:
    if node.name != "dot_general":
        return None
    contracted, batched = node.params["dimension_numbers"]
    side = 0 if node.inputs[0] in axes else 1
    design, coefficients = node.inputs[side], node.inputs[1 - side]
    shape = graph.shape(coefficients)
    if batched[0] or len(contracted[0]) != 1 or len(graph.shape(design)) != 2 or len(shape) > 2 or 0 in shape:
        return None
    if design in varying or coefficients not in varying or coefficients in axes or design not in axes:
        return None
    feature_axis = contracted[1 - side][0]
    return Predictor(design, coefficients, node.outputs[0], feature_axis, prod(shape) // shape[feature_axis])
