"""Polynomial structure: whether a likelihood is quadratic in its data, and how linear it is in its parameters."""

from collections.abc import Iterable
from math import inf

from jaxprob.tracing.graph import Graph, Node, Slot

_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate copy cumsum expand_dims name neg pad reduce_sum reshape rev slice split
    squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)


def count_linear_forms(graph: Graph, leaves: list[Slot]) -> int:
    """How many different sets of leaves, combined linearly, go into something that is not linear.

    A generalised linear model has one, or two with a scale.
    """
    forms = {slot: frozenset([slot]) for slot in leaves}
    curved: set[Slot] = set()
    found: set[frozenset[Slot]] = set()
    for node in graph.nodes:
        inputs = [1 if slot in forms else inf if slot in curved else 0 for slot in node.inputs]
        used = [forms[slot] for slot in node.inputs if slot in forms]
        if any(inputs) and degree_of(graph, node, inputs) == 1:
            forms.update(dict.fromkeys(node.outputs, frozenset().union(*used)))
        elif any(inputs):
            curved.update(node.outputs)
            found.update(used)
    return len(found)


def polynomial_degree(graph: Graph, variables: Iterable[Slot]) -> float:
    """The output's degree as a polynomial in the variables; infinite if it is not shown to be one."""
    degrees: dict[Slot, float] = dict.fromkeys(variables, 1)
    for node in graph.nodes:
        inputs = [degrees.get(slot, 0) for slot in node.inputs]
        if any(inputs):
            degrees.update(dict.fromkeys(node.outputs, degree_of(graph, node, inputs)))
    return degrees.get(graph.outputs[0], 0)


def degree_of(graph: Graph, node: Node, inputs: list[float]) -> float:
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
