"""Showing that a likelihood is quadratic in each row's data, as a Gaussian one is."""

from collections.abc import Iterable
from math import inf

from jaxprob.tracing.graph import Graph, Node, Slot

_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate copy cumsum expand_dims name neg pad reduce_sum reshape rev slice split
    squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)


def polynomial_degree(graph: Graph, variables: Iterable[Slot]) -> float:
    """The output's degree as a polynomial in the variables; infinite if it is not shown to be one."""
    degrees: dict[Slot, float] = dict.fromkeys(variables, 1)
    for node in graph.nodes:
        inputs = [degrees.get(slot, 0) for slot in node.inputs]
        if any(inputs):
            degrees.update(dict.fromkeys(node.outputs, _degree(graph, node, inputs)))
    return degrees.get(graph.outputs[0], 0)


def _degree(graph: Graph, node: Node, inputs: list[float]) -> float:
    name = node.name
    if name in _LINEAR or (name == "convert_element_type" and graph.is_float(node.outputs[0])):
        return max(inputs)
    if name in ("mul", "dot_general"):
        return sum(inputs)
    if name == "square" or (name == "pow" and graph.literals.get(node.inputs[1]) == 2):
        return 2 * inputs[0]
    if name == "integer_pow" and node.params["y"] > 0:
        return node.params["y"] * inputs[0]
    if name in ("select_n", "triangular_solve") and not inputs[0]:
        return max(inputs)
    if name in ("div", "gather") and not inputs[1] and graph.is_float(node.outputs[0]):
        return inputs[0]
    return inf
